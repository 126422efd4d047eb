import numpy as np
import pytest
import torch

import mmtiny
from helpers import build_batch, build_data_sample, build_named_model, needs_cuda
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.config.derive import derive_model_config
from mmtiny.config.loader import load_config
from mmtiny.engine.optim.constructor import build_optim_wrapper
from mmtiny.inference.loader import load_predictor
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.models.builder import build_model
from mmtiny.models.data_preprocessor import build_unlabeled_samples
from mmtiny.models.dense_heads.base import DenseHead
from mmtiny.models.fusion import fuse_model, to_channels_last
from mmtiny.ops.nms import PostprocessConfig
from mmtiny.zoo.configs import list_base_configs, list_model_configs

DFL_WEIGHT_COUNT = 16
OPTIM_WRAPPER_CONFIG = {"optimizer": {"type": "SGD", "lr": 1e-5}, "dtype": torch.bfloat16}
SMALL_RCNN_OVERRIDES = {
    "model.train_cfg.rcnn.sampler.num": 16,
    "model.test_cfg.rpn.max_per_img": 20,
}


def get_overrides(name):
    return SMALL_RCNN_OVERRIDES if "rcnn" in name else {}


@pytest.mark.parametrize("name", list_model_configs())
def test_model_trains_and_predicts_equally_after_checkpoint_round_trip(name, tmp_path):
    cfg = load_config(name, overrides=get_overrides(name))
    derive_model_config(cfg, num_classes=3, channels=1)
    torch.manual_seed(0)
    model = to_channels_last(build_model(cfg.model))
    model.init_weights()
    optim_wrapper = build_optim_wrapper(model, OPTIM_WRAPPER_CONFIG)
    keys_with_gradient = set()
    for key, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, key=key: keys_with_gradient.add(key))
    losses = model.train_step(
        build_batch([[[6, 8, 40, 30], [34, 30, 60, 62]], []], channels=1), optim_wrapper
    )
    assert all(loss.isfinite() for loss in losses.values())
    assert losses["loss"] > 0
    # DDP requires a gradient for every parameter on every rank.
    assert keys_with_gradient == dict(model.named_parameters()).keys()

    preprocess = PreprocessConfig(1)
    classes = ["a", "b", "c"]
    Checkpoint(cfg.to_dict(), ModelMetadata(classes, preprocess), model.state_dict()).save(
        tmp_path / "model.pth"
    )
    low_thresholds = {"score_thr": 0}
    if "mask_thr" in model.test_cfg:
        low_thresholds["mask_thr"] = 0.04
    test_cfg_key = "model.test_cfg.rcnn" if "rcnn" in name else "model.test_cfg"
    model.test_cfg.get("rcnn", model.test_cfg).update(low_thresholds)
    (getattr(model, "roi_head", None) or model.bbox_head).test_cfg.update(low_thresholds)
    loaded_predictor = load_predictor(
        tmp_path / "model.pth",
        overrides={f"{test_cfg_key}.{key}": value for key, value in low_thresholds.items()},
    )
    (tmp_path / "model.pth").unlink()
    pixels = np.random.default_rng(0).integers(256, size=(50, 90), dtype=np.uint8)
    expected = build_predictor(model, classes, preprocess).predict_image(pixels)
    actual = loaded_predictor.predict_image(pixels)
    assert len(actual)
    assert ((actual.boxes >= 0) & (actual.boxes <= (90, 50) * 2)).all()
    assert (actual.outlines is not None) == name.endswith("oriented")
    np.testing.assert_array_equal(np.c_[expected.boxes, expected.scores], np.c_[actual.boxes, actual.scores])


@pytest.mark.parametrize("name", list_base_configs("models"))
def test_all_models_share_score_threshold_and_detection_limits(name):
    postprocess = PostprocessConfig.from_test_cfg(load_config(name).model.test_cfg)
    assert postprocess.score_thr == 0.001
    assert postprocess.nms_pre == 10_000
    assert postprocess.max_per_img == 1000
    assert postprocess.suppress == (name not in ("yolov10_s", "rtdetr_r50", "unet", "transunet"))


@pytest.mark.parametrize(
    ("name", "params", "training_params", "gflops"),
    [
        ("yolov8_m", 25_844_392, 25_860_952, 78.71),
        ("yolov8_l", 43_612_776, 43_636_008, 164.85),
        ("yolov8_x", 68_131_272, 68_160_312, 257.43),
        ("yolov5_su", 9_114_632, 9_125_288, 23.84),
        ("yolov8_s_p2", 10_628_528, 10_639_056, 36.66),
        ("yolov8_s_ghost", 5_922_816, 5_932_208, 16.07),
        ("yolov9_s", 7_170_184, 7_290_504, 26.74),
        ("yolov10_s", 8_041_152, 8_072_544, 24.47 + 0.12),  # The reference omits attention.
    ],
)
def test_complexity_matches_hand_computed_values(name, params, training_params, gflops):
    model_info = mmtiny.info(name)
    assert model_info["params"] == params - DFL_WEIGHT_COUNT
    assert model_info["training_params"] == training_params - DFL_WEIGHT_COUNT
    assert model_info["gflops"] == pytest.approx(gflops, abs=0.03)


@pytest.mark.parametrize(
    "name",
    [
        "retinanet",
        "ssd",
        "mobilenetv2",
        "shufflenet",
        "efficientdet_d0",
        "yolov3",
        "yolov6_n",
        "yolov9_s",
        "yolov10_s",
    ],
)
def test_fuse_model_preserves_backbone_features(name):
    model = build_named_model(name).double()
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
            torch.nn.init.normal_(norm.bias, std=0.3)
    images = torch.rand(4, 3, 64, 64, dtype=torch.float64)
    with torch.no_grad():
        model.backbone(images)
        expected = model.eval().backbone(images)
        fused_model = fuse_model(model)
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused_model.backbone.modules())
        torch.testing.assert_close(fuse_model(fused_model).backbone(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["yolov3", "yolov5_n", "yolov6_n", "yolox_s"])
def test_decoded_predictions_match_upstream_head(name):
    head = build_named_model(name).bbox_head.eval()
    widths = [512, 256, 128] if name == "yolov3" else head.head_module.in_channels
    widths = [widths] * 3 if isinstance(widths, int) else widths
    features = [
        torch.randn(1, width, 64 // stride, 96 // stride)
        for width, stride in zip(widths, head.featmap_strides, strict=True)
    ]
    img_metas = [build_unlabeled_samples((64, 96), [(96, 64)])[0].metainfo]
    head.test_cfg.update(score_thr=0, conf_thr=0, max_per_img=30, yolox_style=False)
    with torch.no_grad():
        outputs = head(features)
        head.test_cfg.nms.iou_threshold = 1.0
        (actual,) = head.predict_by_feat(*outputs, batch_img_metas=img_metas)
        (expected,) = super(DenseHead, head).predict_by_feat(*outputs, batch_img_metas=img_metas)
    assert len(actual) == 30
    clipped_boxes = expected.bboxes.clamp(min=0).minimum(torch.tensor([96, 64] * 2))
    expected_rows = torch.column_stack([clipped_boxes, expected.scores])
    actual_rows = torch.column_stack([actual.bboxes, actual.scores])
    distances = torch.cdist(expected_rows, actual_rows, p=1)
    has_area = (clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1)
    assert has_area.sum() > 5
    assert distances[has_area].amin(1).max() < 1e-3


@pytest.mark.parametrize("name", ["yolov3", "yolov5_n", "yolov6_n", "yolox_s"])
def test_loss_is_mean_over_batch(name):
    model = build_named_model(name)
    batch = build_batch([[[6, 8, 40, 30]], [[30, 20, 60, 62]]])
    model.init_weights()
    repeated_batch = {"inputs": batch["inputs"].repeat(2, 1, 1, 1), "data_samples": batch["data_samples"] * 2}
    loss, repeated_loss = (
        model.parse_losses(model(**model.data_preprocessor(data), mode="loss"))[0].item()
        for data in (batch, repeated_batch)
    )
    assert repeated_loss == pytest.approx(loss, rel=0.01)


@pytest.mark.parametrize("name", ["yolov3", "yolov5_n", "yolov6_n", "yolox_s", "fcos", "shufflenet"])
def test_ignore_region_reduces_background_loss(name):
    model = build_named_model(name)
    batch = build_batch([[[6, 8, 30, 30]]] * 2, image_size=128)
    head = model.bbox_head
    losses = []
    with torch.no_grad():
        features = model.extract_feat(model.data_preprocessor(batch)["inputs"])
        for regions in ([], [[64, 0, 128, 128]]):
            samples = [build_data_sample([[6, 8, 30, 30]], ignored_boxes=regions) for _ in range(2)]
            for sample, batch_sample in zip(samples, batch["data_samples"], strict=True):
                sample.set_metainfo(batch_sample.metainfo)
            losses.append(model.parse_losses(head.loss(features, samples))[1])
    background_loss_key = next(key for key in ("loss_conf", "loss_obj", "loss_cls") if key in losses[0])
    assert losses[1][background_loss_key] < 0.8 * losses[0][background_loss_key]


@pytest.mark.parametrize("name", ["fcos", "yolox_s"])
def test_head_outputs_are_float32_under_autocast(name):
    with torch.autocast("cpu"), torch.no_grad():
        model = build_named_model(name)
        outputs = model.bbox_head(model.extract_feat(torch.rand(2, 3, 64, 64)))
    assert {output_map.dtype for output_maps in outputs for output_map in output_maps} == {torch.float32}


@needs_cuda
@pytest.mark.parametrize("name", list_base_configs("models"))
def test_train_step_on_gpu_has_finite_loss(name):
    model = to_channels_last(build_named_model(name, 3, get_overrides(name)).cuda())
    optim_wrapper = build_optim_wrapper(model, OPTIM_WRAPPER_CONFIG)
    assert model.train_step(build_batch([[[6, 8, 40, 30]], []]), optim_wrapper)["loss"].isfinite()
