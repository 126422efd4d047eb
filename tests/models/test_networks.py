import pytest
import torch

import mmtiny
from as_yolo.backbone import FocalNeXt
from helpers import build_data_sample, build_named_model, needs_cuda
from mmtiny.engine.optim.constructor import build_parameter_groups
from mmtiny.models.fusion import fuse_model, to_channels_last

# The published counts include 16 fixed DFL weights, which are not parameters here.
DFL_WEIGHT_COUNT = 16
VARIANT_KEY = "model.bbox_head.head_module.variant"
CFNEXT = {"model.backbone": {"_delete_": True, "type": "CFNeXt", "input_channels": 3}}
MLFF = {
    "model.backbone.out_indices": (1, 2, 3, 4),
    "model.neck.type": "MLFFNeck",
    "model.neck.in_channels": [32, 64, 128, 256],
}
EDSA = {"model.bbox_head.head_module.type": "EDSAHeadModule", VARIANT_KEY: "paper"}
MODEL_VARIANTS = [
    ("aid_yolo", {}),
    ("as_yolo", {}),
    ("as_yolo", {VARIANT_KEY: "paper", "model.backbone.norm": "BN"}),
    ("yolov8_n", {}),
    ("yolov8_s", {}),
]


@pytest.mark.parametrize(
    ("name", "class_count", "options", "params", "training_params", "gflops"),
    [
        ("yolov8_s", 8, {}, 11_128_680, 11_138_696, 28.45),
        ("aid_yolo", 8, {"model.neck.type": "PAFPN"}, 7_566_728, 7_654_904, 30.62),
        ("aid_yolo", 8, {}, 7_593_840, 7_682_016, 30.62),
        ("aid_yolo", 15, {}, 7_595_205, 7_683_381, 30.62),
        ("yolov8_n", 2, {}, 3_006_038, 3_011_238, 8.09),
        ("yolov8_n", 2, CFNEXT, 2_668_246, 2_672_774, 7.10),
        ("yolov8_n", 2, MLFF, 3_057_622, 3_063_206, 8.35),
        ("yolov8_n", 2, EDSA, 2_797_796, 2_803_008, 6.90),
        ("yolov8_n", 2, MLFF | EDSA, 2_849_380, 2_854_976, 7.16),
        ("as_yolo", 2, {VARIANT_KEY: "paper"}, 2_511_588, 2_516_512, 6.17),
        ("as_yolo", 2, {VARIANT_KEY: "paper", "model.backbone.dilation": 5}, 2_511_588, 2_516_512, 6.17),
        ("yolov8_n", 2, EDSA | {VARIANT_KEY: "wide"}, 2_641_366, None, 6.52),
        ("as_yolo", 2, {}, 2_355_158, None, 5.79),
    ],
)
def test_complexity_matches_hand_computed_values(name, class_count, options, params, training_params, gflops):
    model_info = mmtiny.info(name, cfg_options=options, classes=[f"c{index}" for index in range(class_count)])
    assert model_info["params"] == params - DFL_WEIGHT_COUNT
    assert training_params in (None, model_info["training_params"] + DFL_WEIGHT_COUNT)
    assert model_info["gflops"] == pytest.approx(gflops, abs=0.03)


@pytest.mark.parametrize(("name", "options"), MODEL_VARIANTS)
def test_fuse_model_preserves_outputs_and_is_idempotent(name, options):
    model = build_named_model(name, overrides=options)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
            torch.nn.init.normal_(norm.bias, std=0.3)
    images = torch.rand(4, 3, 96, 128)
    with torch.no_grad():
        model(images)
        expected = model.eval()(images)
        fused_model = fuse_model(model)
        assert expected[0][0].std() > 0.05
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused_model.modules())
        torch.testing.assert_close(fused_model(images), expected, atol=5e-3, rtol=1e-3)
        torch.testing.assert_close(fuse_model(fused_model)(images), fused_model(images))
        torch.testing.assert_close(model(images), expected)


@pytest.mark.parametrize(("name", "options"), MODEL_VARIANTS)
def test_every_parameter_has_gradient_and_one_optimizer_group(name, options):
    model = build_named_model(name, overrides=options)
    # Untrained levels predict boxes 15 strides wide, so each of these sizes is assigned to one level.
    samples = [build_data_sample([[20, 20, 20 + side, 20 + side]], [side % 2]) for side in (101, 240, 420)]
    model.parse_losses(model(torch.rand(3, 3, 448, 448), samples, mode="loss"))[0].backward()
    assert [
        name
        for name, parameter in model.named_parameters()
        if parameter.grad is None or not parameter.grad.any()
    ] == []
    groups = build_parameter_groups(model)
    assert sorted(id(parameter) for group in groups for parameter in group["params"]) == sorted(
        map(id, model.parameters())
    )
    decayed_parameters = [
        parameter for group in groups if group.get("weight_decay") != 0 for parameter in group["params"]
    ]
    assert {parameter.ndim for parameter in decayed_parameters} == {4}


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=needs_cuda),
        pytest.param("cuda", torch.float16, marks=needs_cuda),
    ],
)
@pytest.mark.parametrize("name", ["aid_yolo", "as_yolo"])
@pytest.mark.parametrize("boxes", [[], [[12, 4, 12, 30], [11.5, 11.5, 12.5, 12.5], [0, 0, 64, 64]]])
def test_mixed_precision_is_finite_for_degenerate_boxes(name, boxes, device, dtype):
    model = build_named_model(name).to(device)
    with torch.autocast(device, dtype):
        samples = [
            build_data_sample(boxes).to(device),
            build_data_sample([]).to(device),
        ]
        loss = model.parse_losses(model(torch.rand(2, 3, 64, 64, device=device), samples, mode="loss"))[0]
    loss.backward()
    assert loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_dilated_depthwise_gradient_in_mixed_precision_matches_float32():
    """torch's bfloat16 kernel reads uninitialized memory, so the test fills freed memory with NaN."""
    torch.manual_seed(0)
    block = to_channels_last(FocalNeXt(32, dilation=3, norm="LN", layer_scale=1.0))
    features = torch.randn(16, 32, 32, 32).bfloat16().contiguous(memory_format=torch.channels_last)
    (expected,) = torch.autograd.grad(block(features.float()).square().mean(), block.dilated_conv[0].weight)
    for _ in range(25):
        nan_buffers = [torch.full((size,), torch.nan) for size in (2_000, 20_000, 200_000, 1_000_000)]
        del nan_buffers
        with torch.autocast("cpu"):
            loss = block(features).float().square().mean()
        (actual,) = torch.autograd.grad(loss, block.dilated_conv[0].weight)
        torch.testing.assert_close(actual, expected, atol=0.05 * expected.abs().max().item(), rtol=0)
