import csv
import json
import re
import shutil
import subprocess
import sys
import time
from copy import replace

import pytest
import torch

import mmtiny
from helpers import write_file
from mmtiny.data.synthetic import write_scenes
from mmtiny.errors import UserError
from mmtiny.metrics.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from mmtiny.studies import worker
from mmtiny.studies.loader import load_study
from mmtiny.zoo.configs import list_model_configs, list_study_configs

MARKUP_NAME = "=<b>a_|&$x^{%</b> 车"
CFG_OPTIONS = {"crop_size": 64, "batch_size": 4, "train_cfg.val_interval": 20}


def write_study(directory, **keys):
    keys = {"models": ["speck"], "seeds": [0], "budget": {"steps": 2}, "cfg_options": CFG_OPTIONS} | keys
    return write_file(directory / "study.py", "\n".join(f"{key} = {value!r}" for key, value in keys.items()))


def read_result_rows(work_dir):
    return list(csv.DictReader((work_dir / "results.csv").read_text("utf-8-sig").splitlines()))


@pytest.fixture
def in_process_runs(monkeypatch):
    """Execute runs in the test process, which saves the workers' start-up time. Returns the executed runs."""
    executed_runs = []

    def execute_runs(runs, work_dir, environments):
        for run in runs:
            executed_runs.append(run)
            worker.run_task(run.to_task(work_dir))

    monkeypatch.setattr("mmtiny.studies.runner.execute_runs", execute_runs)
    return executed_runs


def test_killed_study_resumes_to_same_report(tmp_path, in_process_runs):
    dataset = {"name": "shapes", "generated": {"train": 24, "val": 4, "test": 8}}
    variant = {"model": "speck", "name": MARKUP_NAME, "cfg_options": {"optim_wrapper.optimizer.lr": 0.002}}
    study = write_study(tmp_path, models=["speck", variant], datasets=[dataset], budget={"steps": 100})
    killed_dir = tmp_path / "killed"
    command = [sys.executable, "-m", "mmtiny", "compare", study, "--work-dir", killed_dir]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while len(list(killed_dir.glob("runs/*/*/*/best.pth"))) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    first_record = killed_dir / "runs/shapes/speck/seed_0/record.json"
    first_record_mtime = first_record.stat().st_mtime_ns
    resumed = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    assert "Resuming" in "".join(log.read_text() for log in killed_dir.glob("runs/*/*/*/log.txt"))
    assert first_record.stat().st_mtime_ns == first_record_mtime

    reference_dir = tmp_path / "uninterrupted"
    expected_results = mmtiny.compare(study, reference_dir)["results"]
    assert json.loads(resumed.stdout)["results"] == expected_results
    assert (killed_dir / "results.csv").read_bytes() == (reference_dir / "results.csv").read_bytes()
    baseline_row, variant_row = expected_results
    test_metrics = mmtiny.test(first_record.with_name("best.pth"), split="test")
    assert baseline_row["mAP50"] == pytest.approx(test_metrics["mAP50"], abs=1e-5)
    difference = variant_row["mAP50_difference"]
    assert difference == pytest.approx(variant_row["mAP50"] - baseline_row["mAP50"], abs=2e-5)
    assert variant_row["mAP50_difference_low"] < difference < variant_row["mAP50_difference_high"]

    html, markdown, latex = (
        (reference_dir / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "md", "tex")
    )
    assert "<b>" not in html
    assert "=&lt;b&gt;a_|&amp;$x^{%&lt;/b&gt; 车" in html
    assert {url[:11] for url in re.findall(r'(?:src|href)="(.*?)"', html)} == {"data:image/"}
    assert r"| =\<b\>a\_\|\&\$x^{%\</b\> 车 |" in markdown
    assert "| mAP50 \N{MINUS SIGN} speck |" in markdown
    assert r"a\_\textbar{}\&\$x\textasciicircum{}\{\%" in latex
    assert "mAP50 $-$ speck" in latex
    assert read_result_rows(reference_dir)[1]["model"] == f"'{MARKUP_NAME}"


def test_failed_run_is_reported_and_other_runs_continue(synthetic_dataset, tmp_path):
    work_dir = tmp_path / "out"
    broken_model = {"model": "speck", "name": "broken", "cfg_options": {"model.neck.type": "MissingNeck"}}
    keys = {"models": [broken_model, "speck"], "baseline": "speck", "datasets": [str(synthetic_dataset)]}
    with pytest.raises(UserError, match=r"failed.*broken"):
        mmtiny.compare(write_study(tmp_path, **keys), work_dir, jobs=2)
    rows = read_result_rows(work_dir)
    assert [(row["missing"], bool(row["mAP50"])) for row in rows] == [("1", False), ("0", True)]
    report = (work_dir / "report.md").read_text("utf-8")
    failure_file = re.search(r"broken has no metrics, because seed 0 failed; see (.*)", report)[1]
    assert "MissingNeck" in (work_dir / failure_file).read_text()

    broken_model["cfg_options"] = {}
    fixed_row, _ = mmtiny.compare(write_study(tmp_path, **keys), work_dir)["results"]
    assert fixed_row["mAP50_difference"] == pytest.approx(0, abs=0.01)


def test_last_checkpoint_is_evaluated_without_test_split(
    synthetic_dataset, tmp_path, in_process_runs, monkeypatch
):
    checkpoint_names = []
    original_load_predictor = worker.load_predictor

    def load_predictor(weights, config):
        checkpoint_names.append(weights.name)
        return original_load_predictor(weights, config)

    monkeypatch.setattr(worker, "load_predictor", load_predictor)
    (row,) = mmtiny.compare(write_study(tmp_path), tmp_path / "out", data=synthetic_dataset)["results"]
    assert checkpoint_names == ["last.pth"]
    assert row["split"] == "val"


def test_final_validation_is_reused_without_test_split(
    synthetic_dataset, tmp_path, in_process_runs, monkeypatch
):
    study = write_study(tmp_path, budget={"steps": 60}, cfg_options={"crop_size": 64})
    with monkeypatch.context() as patch:
        patch.setattr("mmtiny.evaluation.dataset_inference.predict_with_progress", None)
        (row,) = mmtiny.compare(study, tmp_path / "out", data=synthetic_dataset)["results"]
    (last_checkpoint,) = tmp_path.glob("out/runs/*/*/*/last.pth")
    assert 0 < row["mAP"] == pytest.approx(mmtiny.test(last_checkpoint)["mAP"], abs=1e-5)


def test_runs_with_different_conditions_are_never_compared(synthetic_dataset, tmp_path, in_process_runs):
    root = shutil.copytree(synthetic_dataset, tmp_path / "data")
    work_dir = tmp_path / "out"
    dataset = {"name": "custom", "root": str(root)}
    study = write_study(tmp_path, datasets=[dataset])
    mmtiny.compare(study, work_dir)
    with pytest.raises(UserError, match="another budget"):
        mmtiny.compare(study, work_dir, time="1m")

    model_dir = work_dir / "runs/custom/speck"
    weights = (model_dir / "seed_0/last.pth").read_bytes()
    (row,) = mmtiny.compare(study, work_dir, cfg_options={"convention": "voc07"})["results"]
    assert "VOC07" in row["convention"]
    assert (model_dir / "seed_0/last.pth").read_bytes() == weights

    models = ["speck", {"model": "speck", "name": "larger", "cfg_options": {"batch_size": 8}}]
    with pytest.raises(UserError, match="requires one batch size, but the models use 4, 8"):
        mmtiny.compare(study, work_dir, cfg_options={"models": models})
    with pytest.raises(UserError, match="another dataset"):
        mmtiny.compare(study, work_dir, cfg_options={"datasets": [dataset | {"overhead": True}]})

    record_path = shutil.copytree(model_dir, model_dir.with_name("copied")) / "seed_0/record.json"
    write_file(record_path, json.loads(record_path.read_text()) | {"budget": {"steps": 2, "batch_size": 9}})
    models = ["speck", {"model": "speck", "name": "copied"}]
    with pytest.raises(UserError, match=r"differ in their budget \('2 steps of 4 samples' and '2 steps of 9"):
        mmtiny.compare(study, work_dir, cfg_options={"convention": "voc07", "models": models})

    (root / "val/val_0000.jpg").unlink()
    with pytest.raises(UserError, match="another data or split"):
        mmtiny.compare(study, work_dir)
    shutil.rmtree(root)
    assert mmtiny.compare(study, work_dir, cfg_options={"convention": "voc07"})["results"][0]["runs"] == 1


def test_finished_run_is_reused_after_protocol_title_changes(
    synthetic_dataset, tmp_path, in_process_runs, monkeypatch
):
    study = write_study(tmp_path, datasets=[str(synthetic_dataset)])
    mmtiny.compare(study, tmp_path / "out")
    monkeypatch.setitem(PROTOCOLS, "default", replace(DEFAULT_PROTOCOL, title="Reworded"))
    (row,) = mmtiny.compare(study, tmp_path / "out")["results"]
    assert len(in_process_runs) == 1
    assert row["convention"] == "Reworded"


def test_time_budget_rejects_different_processor(synthetic_dataset, tmp_path, in_process_runs, monkeypatch):
    work_dir = tmp_path / "out"
    study = write_study(tmp_path, budget={"time": "2s"}, datasets=[str(synthetic_dataset)])
    mmtiny.compare(study, work_dir)
    capabilities = {**torch.cpu.get_capabilities(), "cpu_name": "Other CPU"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    with pytest.raises(UserError, match=r"differ in their processor \(.* and 'Other CPU'\)"):
        mmtiny.compare(study, work_dir, cfg_options={"seeds": [0, 1]})

    record_path = work_dir / "runs" / synthetic_dataset.name / "speck/seed_0/record.json"
    mmtiny.compare(study, work_dir, cfg_options={"convention": "voc07"})
    assert json.loads(record_path.read_text())["protocol"] == "voc07"
    assert "Other CPU" not in record_path.read_text()
    record_path.unlink()
    with pytest.raises(UserError, match=r"started on .* cannot continue on Other CPU"):
        mmtiny.compare(study, work_dir)


def test_slurm_array_has_no_mean_until_all_folds_finish(tmp_path, in_process_runs, monkeypatch):
    write_scenes(tmp_path / "data", {"train": 12}, (120, 80))
    study = write_study(tmp_path, datasets=[str(tmp_path / "data")], folds=3)
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    summary = mmtiny.compare(study, tmp_path / "out")
    assert summary["results"][0]["mAP50"] is None
    assert summary["sections"][0]["problems"] == [
        "speck has no metrics, because fold 2, seed 0 is not finished"
    ]

    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert mmtiny.compare(study, tmp_path / "out")["results"][0]["runs"] == 3
    assert [run.fold for run in in_process_runs] == [1, 3, 2]
    folds = [json.loads(path.read_text())["folds"][0] for path in tmp_path.glob("out/runs/*/*/*/splits.json")]
    assert len({name for fold in folds for name in fold["test"]}) == 12


def test_external_predictions_are_paired_in_separate_table(synthetic_dataset, tmp_path, in_process_runs):
    annotations = json.loads((synthetic_dataset / "annotations/val.json").read_text())["annotations"]
    predictions = write_file(
        tmp_path / "oracle.json", [annotation | {"score": 0.9} for annotation in annotations]
    )
    study = write_study(
        tmp_path,
        datasets=[str(synthetic_dataset)],
        outside=[{"name": "oracle", "predictions": str(predictions)}],
    )
    summary = mmtiny.compare(study, tmp_path / "out")
    trained_row, external_row = summary["results"]
    assert external_row["mAP50"] == pytest.approx(1, abs=1e-4)
    assert external_row["mAP50_difference"] == pytest.approx(1 - trained_row["mAP50"], abs=1e-4)
    tables = summary["sections"][0]["tables"]
    assert [row[0] for row in tables["Accuracy"]] == ["Model", "speck"]
    external_table = next(rows for title, rows in tables.items() if title.startswith("External"))
    assert external_table[1][3].endswith("better")

    predictions.unlink()
    with pytest.raises(UserError, match=r"failed.*oracle"):
        mmtiny.compare(study, tmp_path / "out")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budget": {"steps": 2, "time": "1m"}}, "exactly one of"),
        ({"budget": {"time": "soon"}}, "not a duration"),
        ({"models": ["speck", "speck"]}, "'speck' twice"),
        ({"models": ["spek"]}, "closest names are speck"),
        ({"models": ["speck", "speck_oriented"]}, "Make two studies"),
        ({"models": [{"model": "speck", "cfg_options": {"train_cfg.max_iters": 9}}]}, "all runs must share"),
        ({"baseline": "yolov8_n"}, "not one of the models"),
        ({"seed": 1}, "unknown field `seed`.*convention, cfg_options, outside"),
        ({"seeds": [1, 1]}, "1 twice"),
        ({"folds": 10**9}, "limit"),
        ({"datasets": ["missing"]}, "Pass its directory as `data`"),
    ],
)
def test_invalid_study_is_rejected_before_training(synthetic_dataset, tmp_path, keys, message):
    study = write_study(tmp_path, **{"datasets": [str(synthetic_dataset)]} | keys)
    with pytest.raises(UserError, match=message):
        mmtiny.compare(study, tmp_path / "out")
    assert not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize("name", list_study_configs())
def test_builtin_study_references_existing_configs(name):
    study = load_study(name, None, {})
    runs = study.list_runs()[: len(study.models)]
    assert {run.model.model for run in runs} <= list_model_configs().keys()
    cfg = runs[-1].load_config()
    is_paper_study = "table" in name or name in ("aid_yolo_loss", "aid_yolo_vedai_paper")
    assert cfg.recipe == ("paper" if is_paper_study else "fast")
    assert cfg.dataset.classes or name == "smoke"
