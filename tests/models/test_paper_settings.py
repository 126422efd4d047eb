"""The settings that both papers inherit from Ultralytics, and the crop size that AS-YOLO needs."""

import math

import pytest
import torch
from mmcv.cnn import ConvModule

from helpers import build_named_model
from mmtiny.config.loader import load_config


@pytest.mark.parametrize("name", ["yolov8_n", "aid_yolo_oriented", "as_yolo", "as_yolo_paper", "yolov10_s"])
def test_conv_modules_have_pytorch_default_initialization(name):
    model = build_named_model(name, class_count=8)
    model.init_weights()
    for module_name, module in model.named_modules():
        if isinstance(module, ConvModule):
            weight = module.conv.weight
            bound = 1 / math.sqrt(weight[0].numel())
            assert bound / 2 < weight.abs().max() <= bound, module_name


def test_class_bias_keeps_its_prior():
    model = build_named_model("as_yolo_paper", class_count=8)
    model.init_weights()
    bias = model.bbox_head.head_module.cls_preds[0][-1].bias
    assert bias.tolist() == pytest.approx([math.log(5 / 8 / 80**2)] * 8)


@pytest.mark.parametrize(("dataset", "micro_batch_size"), [("dota", 16), ("soda_a", 32)])
def test_small_batches_accumulate_to_the_loss_scale(dataset, micro_batch_size):
    cfg = load_config(f"mmtiny::aid_yolo/{dataset}.py")
    assert cfg.train_dataloader.batch_size == micro_batch_size
    assert cfg.batch_size == cfg.optim_wrapper.loss_scale == 64


def test_adamw_preset_replaces_sgd():
    cfg = load_config("mmtiny::aid_yolo/vedai1024.py", overrides={"preset": "ultralytics_adamw"})
    expected = {
        "type": "AdamW",
        "lr": round(0.01 / (4 + 8), 6),
        "betas": (0.9, 0.999),
        "weight_decay": 0.0005,
    }
    assert cfg.optim_wrapper.optimizer == expected
    assert cfg.lr_schedule.warmup_bias_lr == 0


def count_trained_taps(backbone, crop_size):
    """The minimum number of taps with a gradient in any 7×7 kernel."""
    backbone.zero_grad()
    features = backbone(torch.rand(2, 3, crop_size, crop_size))[-1]
    (features * torch.randn_like(features)).sum().backward()
    kernels = [weight for weight in backbone.parameters() if weight.shape[2:] == (7, 7)]
    magnitudes = [weight.grad.abs().sum((0, 1)) for weight in kernels]
    return min(int(magnitude.count_nonzero()) for magnitude in magnitudes)


@pytest.mark.parametrize("name", ["as_yolo", "as_yolo_cfnext", "as_yolo_cfnext_dilation5"])
def test_min_crop_size_is_the_smallest_that_trains_every_dilated_tap(name):
    backbone = build_named_model(name).backbone
    min_crop_size = load_config(name).min_crop_size
    assert count_trained_taps(backbone, min_crop_size) == 49
    assert count_trained_taps(backbone, min_crop_size - 32) == 25
