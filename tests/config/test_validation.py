"""Config keys and components without effect are rejected by name."""

import pytest

from helpers import write_file
from mmtiny.config.literals import parse_config_literal
from mmtiny.config.loader import load_config
from mmtiny.errors import UserError


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("custom_hooks", [{"type": "EMAHook"}], "default_hooks.ema"),
        ("custom_hooks", [{"type": "mmdet.PipelineSwitchHook"}], "close_mosaic_epochs"),
        ("custom_hooks", [{"type": "CheckpointHook", "interval": 1}], "by_epoch=False"),
        ("custom_hooks", [{"type": "EarlyStoppingHook", "monitor": "coco/bbox_mAP"}], "Use 'mAP'"),
        ("default_hooks.param_scheduler.type", "ParamSchedulerHook", "lr_schedule"),
        ("optim_wrapper.type", "AmpOptimWrapper", "set amp"),
        ("model.test_cfg.nms.type", "soft_nms", "soft_nms"),
        ("model.test_cfg.nms.iou_treshold", 0.3, "nms.iou_threshold"),
        ("model.test_cfg.score_threshold", 0.3, "test_cfg.score_thr"),
        ("lr_schedule.warm_up", 0.1, "lr_schedule.warmup"),
    ],
)
def test_option_without_effect_is_rejected(key, value, message):
    with pytest.raises(UserError, match=message):
        load_config("speck", overrides={key: value})


def test_config_literal_accepts_dict_calls_and_unquoted_names():
    assert parse_config_literal("key", "[dict(type=mmdet.Hook, n=(1, None))]") == [
        {"type": "mmdet.Hook", "n": (1, None)}
    ]
    with pytest.raises(UserError, match="Use a literal"):
        parse_config_literal("key", "[dict(type=print(1))]")


def test_misspelled_top_level_key_is_rejected_unless_it_is_a_variable(tmp_path):
    text = "_base_ = ['mmtiny::_base_/models/speck.py']\nbatchsize = 8\n"
    with pytest.raises(UserError, match="Set batch_size instead"):
        load_config(write_file(tmp_path / "misspelled.py", text))
    assert load_config(write_file(tmp_path / "variable.py", text + "batch_size = batchsize")).batch_size == 8
