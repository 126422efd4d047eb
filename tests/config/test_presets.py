"""The presets and size limits of model families."""

import pytest

from helpers import write_file
from mmtiny.config.dataset import load_config_dataset
from mmtiny.config.derive import derive_config
from mmtiny.config.loader import load_config


def test_config_and_overrides_take_priority_over_preset(tmp_path):
    assert (
        load_config("yolov8_n").optim_wrapper.optimizer.lr
        > load_config("retinanet").optim_wrapper.optimizer.lr
    )
    assert (
        load_config("retinanet", overrides={"preset": None}).optim_wrapper
        == load_config("speck").optim_wrapper
    )
    bases = [f"mmtiny::_base_/{name}.py" for name in ("models/rtdetr_r50", "schedules/paper")]
    child = write_file(
        tmp_path / "child.py", f"_base_ = {bases}\noptim_wrapper = dict(optimizer=dict(lr=0.5))"
    )
    optim_wrapper = load_config(child, overrides={"optim_wrapper.clip_grad.max_norm": 10.0}).optim_wrapper
    optimizer = {"type": "AdamW", "lr": 0.5, "weight_decay": 1e-4}
    assert optim_wrapper == {"optimizer": optimizer, "clip_grad": {"max_norm": 10}, "loss_scale": 1}


@pytest.mark.parametrize(
    ("name", "crop_size", "fixed_input_size"),
    [("yolov8_n", 128, None), ("fcos", 256, None), ("rtdetr_r50", 320, 320)],
)
def test_fast_recipe_respects_min_crop_size(synthetic_dataset, name, crop_size, fixed_input_size):
    cfg = load_config(name, overrides={"dataset.root": str(synthetic_dataset)})
    preprocess = derive_config(cfg, load_config_dataset(cfg))
    assert (cfg.train_pipeline[0].size, preprocess.fixed_input_size) == (crop_size, fixed_input_size)
