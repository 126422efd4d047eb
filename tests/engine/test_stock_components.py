"""Stock MMEngine and MMDetection components behave as they do in those libraries."""

import json
import re

import pytest
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook

import mmtiny
from helpers import write_file
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.config.loader import load_config
from mmtiny.registry import HOOKS, METRICS

SHORT_RUN_OPTIONS = {
    "crop_size": 64,
    "batch_size": 2,
    "train_cfg.max_iters": 4,
    "train_dataloader.num_workers": 0,
}


@HOOKS.register_module()
class RecordIterations(Hook):
    records = []  # noqa: RUF012

    def before_train(self, runner):
        self.initial = {name: value.clone() for name, value in runner.model.named_parameters()}

    def after_train_iter(self, runner, **_):
        parameters = runner.model.named_parameters()
        changed_modules = {
            name.split(".")[0] for name, value in parameters if not value.equal(self.initial[name])
        }
        self.records.append((runner.iter, self.is_last_train_iter(runner), sorted(changed_modules)))


@METRICS.register_module()
class BoxCount(BaseMetric):
    default_prefix = "count"

    def process(self, data_batch, data_samples):
        self.results += [len(sample["gt_instances"]["bboxes"]) for sample in data_samples]

    def compute_metrics(self, results):
        return {"boxes": sum(results)}


def test_stock_hooks_transforms_and_optimizer_options_take_effect(synthetic_dataset, tmp_path):
    options = SHORT_RUN_OPTIONS | {
        "train_cfg.val_interval": 4,
        "custom_hooks": [{"type": "RecordIterations"}, {"type": "NumClassCheckHook"}],
        "custom_metrics": [{"type": "BoxCount"}],
        "default_hooks.checkpoint": {"type": "CheckpointHook", "interval": 2, "by_epoch": False},
        "default_hooks.logger": {"type": "LoggerHook", "interval": 2},
        "default_hooks.visualization": {"type": "DetVisualizationHook", "draw": True, "interval": 7},
        "visualizer": {"type": "DetLocalVisualizer", "vis_backends": [{"type": "LocalVisBackend"}]},
        "optim_wrapper.paramwise_cfg": {"custom_keys": {"backbone": {"lr_mult": 0.0}}},
        "optim_wrapper.accumulative_counts": 2,
        "train_pipeline": [{"type": "ObjectCrop"}, {"type": "mmdet.RandomCrop", "crop_size": (32, 32)}],
    }
    metrics = mmtiny.train("speck", synthetic_dataset, tmp_path, cfg_options=options)
    assert [record[:2] for record in RecordIterations.records] == [
        (0, False),
        (1, False),
        (2, False),
        (3, True),
    ]
    assert RecordIterations.records[-1][2] == ["bbox_head", "neck"]
    assert metrics["count/boxes"] == metrics["boxes"]
    assert [Checkpoint.load(path).step for path in sorted(tmp_path.glob("iter_*.pth"))] == [2, 4]
    assert re.findall(r"\(train\) \[(\d)/4\].*loss", next(tmp_path.rglob("*.log")).read_text()) == ["2", "4"]
    assert len(list(tmp_path.rglob("val_img_*.png"))) == 1


def test_early_stopping_finishes_the_run(synthetic_dataset, tmp_path):
    hook = {"type": "EarlyStoppingHook", "monitor": "mAP", "rule": "greater", "patience": 1, "min_delta": 2.0}
    options = SHORT_RUN_OPTIONS | {"train_cfg.val_interval": 1, "custom_hooks": [hook]}
    mmtiny.train("speck", synthetic_dataset, tmp_path, cfg_options=options)
    mmtiny.train("speck", work_dir=tmp_path, resume=True)
    assert [row["step"] for row in json.loads((tmp_path / "history.json").read_text())["val"]] == [1, 2]


def test_stock_config_trains_and_its_checkpoint_opens(synthetic_dataset, tmp_path, capsys):
    base = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
    config = write_file(
        tmp_path / "model.py", f"_base_ = ['{base}']\nmodel = dict(backbone=dict(init_cfg=None))"
    )
    mmtiny.train(
        config,
        synthetic_dataset,
        tmp_path / "run",
        cfg_options=SHORT_RUN_OPTIONS | {"train_cfg.max_iters": 1},
    )
    assert "replaces model.data_preprocessor, train_dataloader" in capsys.readouterr().err
    assert Checkpoint.load(tmp_path / "run/best.pth").build_model("best.pth").bbox_head.num_classes == 3
    with pytest.raises(RuntimeError, match=r"mmtiny\.Detector"):
        _ = load_config(tmp_path / "run/config.py").test_dataloader
