"""Training runs from start to finish: outputs, budgets, signals and resuming."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image

import mmtiny
from helpers import TINY_MODEL_OPTIONS, TINY_RUN_OPTIONS, to_cfg_arguments, write_file, write_vedai
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.checkpoints.work_dir import WorkDirectory
from mmtiny.engine import val_loop
from mmtiny.errors import UserError
from mmtiny.registry import HOOKS


@HOOKS.register_module()
class SendSigintHook(Hook):
    """`stop_at` is a class attribute, so that the interrupted and the resumed run share one config."""

    stop_at = None

    def after_train_iter(self, runner, **_):
        if runner.iter + 2 == self.stop_at:
            os.kill(os.getpid(), signal.SIGINT)

    def before_val(self, runner):
        if self.stop_at == "val":
            os.kill(os.getpid(), signal.SIGINT)


def build_train_command(data, work_directory, options):
    arguments = ["train", "yolov8_n", "--data", data, "--work-dir", work_directory]
    return [sys.executable, "-m", "mmtiny", *arguments, *to_cfg_arguments(options)]


def test_train_writes_run_files_and_learns(trained_work_dir):
    history = json.loads((trained_work_dir / "history.json").read_text())
    assert [row["step"] for row in history["val"]] == [200, 400]
    assert history["val"][-1]["mAP50"] > 0.5
    assert Checkpoint.load(trained_work_dir / "best.pth").val_metrics["mAP"] == max(
        row["mAP"] for row in history["val"]
    )
    assert Image.open(trained_work_dir / "curves.png").size == (1000, 400)
    assert "num_classes=3" in (trained_work_dir / "config.py").read_text()


@pytest.mark.parametrize(
    ("recipe", "num_workers", "stop_at"), [("paper", 2, 12), ("fast", 0, 12), ("fast", 0, "val")]
)
def test_resumed_run_equals_uninterrupted_run(
    synthetic_dataset, tmp_path, monkeypatch, recipe, num_workers, stop_at
):
    """Four epochs of four steps; the paper recipe's mosaic ends after the second."""
    options = TINY_MODEL_OPTIONS | {
        "input_size" if recipe == "paper" else "crop_size": 64,
        "batch_size": 12,
        "train_cfg.max_epochs": 4,
        "train_cfg.val_interval": 4,
        "train_dataloader": {"batch_size": 6, "num_workers": num_workers},
        "augment_on_device": bool(num_workers),
        "custom_hooks": [{"type": "SendSigintHook"}],
    }
    mmtiny.train(
        "yolov8_n", synthetic_dataset, tmp_path / "uninterrupted", recipe=recipe, seed=3, cfg_options=options
    )
    monkeypatch.setattr(SendSigintHook, "stop_at", stop_at)
    with pytest.raises(KeyboardInterrupt):
        mmtiny.train(
            "yolov8_n", synthetic_dataset, tmp_path / "resumed", recipe=recipe, seed=3, cfg_options=options
        )
    assert Checkpoint.load(tmp_path / "resumed/last.pth").step == (16 if stop_at == "val" else stop_at)
    monkeypatch.setattr(SendSigintHook, "stop_at", None)
    mmtiny.train("yolov8_n", work_dir=tmp_path / "resumed", resume=True)
    expected = Checkpoint.load(tmp_path / "uninterrupted/last.pth")
    actual = Checkpoint.load(tmp_path / "resumed/last.pth")
    assert (actual.step, actual.training_state["finished"], actual.config) == (16, True, expected.config)
    torch.testing.assert_close(actual.state_dict, expected.state_dict, atol=0, rtol=0)
    torch.testing.assert_close(
        actual.training_state["weights"], expected.training_state["weights"], atol=0, rtol=0
    )
    assert (
        actual.training_state["optimiser"]["optimizer"]["param_groups"]
        == expected.training_state["optimiser"]["optimizer"]["param_groups"]
    )


def test_resume_succeeds_after_sigkill_during_save(synthetic_dataset, tmp_path):
    options = TINY_RUN_OPTIONS | {"train_cfg.max_iters": 100_000, "default_hooks.checkpoint.seconds": 0}
    command = build_train_command(synthetic_dataset, tmp_path, options)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        # The partial file shows that the next checkpoint is being written.
        while process.poll() is None and not (
            (tmp_path / "last.pth").exists() and (tmp_path / ".last.pth.partial").exists()
        ):
            time.sleep(0.001)
        process.kill()
    step = Checkpoint.load(tmp_path / "last.pth").step
    mmtiny.train("yolov8_n", work_dir=tmp_path, resume=True, cfg_options={"train_cfg.max_iters": step + 2})
    assert Checkpoint.load(tmp_path / "best.pth").step == step + 2


def test_sigterm_to_process_group_saves_checkpoint(synthetic_dataset, tmp_path):
    options = TINY_RUN_OPTIONS | {
        "train_cfg.max_iters": 100_000,
        "train_cfg.val_interval": 20,
        "train_dataloader.num_workers": 2,
    }
    command = build_train_command(synthetic_dataset, tmp_path, options)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if line.startswith("Step"))
        os.killpg(process.pid, signal.SIGTERM)
        stderr = process.stderr.read()
    assert process.returncode == 130
    assert f"Stopped at step {Checkpoint.load(tmp_path / 'last.pth').step} " in stderr


def test_finished_run_is_not_overwritten(trained_work_dir, synthetic_dataset, tmp_path):
    work_directory = shutil.copytree(trained_work_dir, tmp_path / "run")
    with pytest.raises(UserError, match="holds a run"):
        mmtiny.train("yolov8_n", synthetic_dataset, work_directory, cfg_options=TINY_RUN_OPTIONS)
    with pytest.raises(UserError, match="other settings: randomness"):
        mmtiny.train("yolov8_n", synthetic_dataset, work_directory, resume=True, seed=5)
    with (
        WorkDirectory(work_directory).acquire_lock(resume=True),
        pytest.raises(UserError, match="Another run"),
    ):
        mmtiny.train("yolov8_n", synthetic_dataset, work_directory, resume=True)
    assert mmtiny.train("yolov8_n", synthetic_dataset, work_directory, resume=True)["mAP50"] > 0.5
    assert all(
        (work_directory / name).read_bytes() == (trained_work_dir / name).read_bytes()
        for name in ("best.pth", "last.pth")
    )
    (work_directory / "last.pth").unlink()
    with pytest.raises(UserError, match="no last"):
        mmtiny.train("yolov8_n", synthetic_dataset, work_directory, resume=True)


def test_default_work_directories_are_numbered(synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work_directories = [
        mmtiny.train("yolov8_n", synthetic_dataset, resume=resume, cfg_options=TINY_RUN_OPTIONS)["work_dir"]
        for resume in (True, False, True)
    ]
    assert work_directories == ["work_dirs/yolov8_n", "work_dirs/yolov8_n-2", "work_dirs/yolov8_n-2"]


def test_time_budget_completes_schedule(synthetic_dataset, tmp_path):
    mmtiny.train(
        "yolov8_n", synthetic_dataset, tmp_path, time="8s", tensorboard=True, cfg_options=TINY_RUN_OPTIONS
    )
    state = Checkpoint.load(tmp_path / "last.pth").training_state
    assert (state["finished"], state["budget"]["progress"], state["budget"]["limit"][0]) == (True, 1, 8)
    assert b"val/mAP50" in next(tmp_path.rglob("events.out.tfevents*")).read_bytes()


def test_non_finite_loss_stops_training(synthetic_dataset, tmp_path):
    options = TINY_RUN_OPTIONS | {
        "optim_wrapper.optimizer.lr": 1e30,
        "train_cfg.max_iters": 50,
        "train_cfg.val_interval": 50,
    }
    with pytest.raises(UserError, match=r"The loss is (nan|inf)"):
        mmtiny.train("yolov8_n", synthetic_dataset, tmp_path, cfg_options=options)
    assert not (tmp_path / "best.pth").exists()


@pytest.mark.parametrize("name", ["train/train_0003.jpg", "val/val_0003.jpg"])
def test_corrupt_image_is_rejected_before_training(synthetic_dataset, tmp_path, name):
    image = shutil.copytree(synthetic_dataset, tmp_path / "data") / name
    image.write_bytes(image.read_bytes()[:2000])
    options = TINY_RUN_OPTIONS | {"default_hooks.checkpoint.seconds": 0}
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        mmtiny.train("yolov8_n", tmp_path / "data", tmp_path / "run", cfg_options=options)
    assert not (tmp_path / "run/last.pth").exists()


def test_unsplit_dataset_is_reported_on_generated_test_split(synthetic_dataset, tmp_path):
    data = synthetic_dataset / "annotations/train.json"
    metrics = mmtiny.train("yolov8_n", data, tmp_path / "run", cfg_options=TINY_RUN_OPTIONS)
    assert (metrics["split"], metrics["images"]) == ("test", 7)
    copied_checkpoint = shutil.copy(tmp_path / "run/best.pth", tmp_path)
    for test_metrics in (mmtiny.test(tmp_path / "run/best.pth"), mmtiny.test(copied_checkpoint, data)):
        assert (test_metrics["split"], test_metrics["boxes"], test_metrics["trained_on"]) == (
            "test",
            metrics["boxes"],
            [],
        )


def test_fused_pairs_train_and_predict(tmp_path):
    data = write_vedai(tmp_path / "data")
    mmtiny.train("yolov8_n", data, tmp_path / "run", modality="fused", cfg_options=TINY_RUN_OPTIONS)
    assert Checkpoint.load(tmp_path / "run/best.pth").metadata.preprocess.pair == ("_co", "_ir")
    images = mmtiny.predict(tmp_path / "run/best.pth", data, tmp_path / "out")
    assert [image.name for image in images] == [f"{number:08d}_co.jpg" for number in range(10)]


def test_config_selects_other_modality_for_test(tmp_path):
    data = write_vedai(tmp_path / "data")
    mmtiny.train("yolov8_n", data, tmp_path / "run", cfg_options=TINY_RUN_OPTIONS)
    config = write_file(tmp_path / "infrared.py", "_base_ = ['run/config.py']\ndataset = dict(modality='ir')")
    mmtiny.test(tmp_path / "run/best.pth", config=config, out=tmp_path / "predictions.json")
    assert [
        image["file_name"][-7:] for image in json.loads((tmp_path / "predictions.json").read_text())["images"]
    ] == ["_ir.jpg"] * 2
    with pytest.raises(UserError, match="takes single images"):
        mmtiny.test(tmp_path / "run/best.pth", modality="fused")


def test_short_time_budget_subsamples_val_and_test(synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(val_loop, "_measure_seconds_per_pixel", lambda predictor: 0.45 / (224 * 128))
    metrics = mmtiny.train(
        "yolov8_n",
        synthetic_dataset / "annotations/train.json",
        tmp_path,
        time="10s",
        cfg_options=TINY_RUN_OPTIONS,
    )
    history = json.loads((tmp_path / "history.json").read_text())
    assert (history["val"][-1]["images"], metrics["split"], metrics["images"]) == (4, "test", 3)


def test_interrupted_validation_is_repeated_on_resume(synthetic_dataset, tmp_path, monkeypatch):
    options = TINY_RUN_OPTIONS | {"train_cfg.val_interval": 2}
    with monkeypatch.context() as patch:
        patch.setattr(val_loop, "predict_dataset", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            mmtiny.train("yolov8_n", synthetic_dataset, tmp_path, cfg_options=options)
    mmtiny.train("yolov8_n", work_dir=tmp_path, resume=True)
    assert [row["step"] for row in json.loads((tmp_path / "history.json").read_text())["val"]] == [2, 4]


@pytest.mark.parametrize(
    ("limit", "message"), [(100, "Cannot write a temporary copy"), (8000, "Cannot write .*log")]
)
def test_file_size_limit_names_the_failed_write(synthetic_dataset, tmp_path, limit, message):
    command = build_train_command(synthetic_dataset, tmp_path, TINY_RUN_OPTIONS)
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 2
    assert re.search(message, result.stderr)
    assert "Traceback" not in result.stderr
