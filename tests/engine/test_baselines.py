"""Training, inference and export with the baseline detectors."""

import json
import socket

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import mmtiny
from helpers import build_named_model, run_cli
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.config.loader import load_config
from mmtiny.errors import UserError
from mmtiny.inference.tiling import compute_tiles
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.models.builder import build_stored_model

SHORT_RUN_OPTIONS = {"crop_size": 64, "batch_size": 2, "train_cfg.max_iters": 2}
SMALL_RETINANET_OPTIONS = {
    "model.backbone.name": "resnet18",
    "model.neck.in_channels": [64, 128, 256, 512],
    "model.neck.out_channels": 16,
    "model.bbox_head.in_channels": 16,
    "model.bbox_head.feat_channels": 16,
}


@pytest.fixture
def blocked_network(monkeypatch):
    def raise_on_network_access(*_, **__):
        raise AssertionError("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", raise_on_network_access)
    monkeypatch.setattr(socket.socket, "connect", raise_on_network_access)


@pytest.mark.usefixtures("blocked_network")
def test_baseline_supports_all_commands_except_export(synthetic_dataset, tmp_path):
    options = SHORT_RUN_OPTIONS | {
        "model.roi_head.bbox_head.fc_out_channels": 16,
        "model.train_cfg.rcnn.sampler.num": 8,
    }
    options |= {"model.test_cfg.rpn.max_per_img": 10, "model.backbone.name": "resnet18"}
    train_metrics = mmtiny.train(
        "mask_rcnn",
        synthetic_dataset,
        tmp_path,
        cfg_options=options | {"model.neck.in_channels": [64, 128, 256, 512]},
    )
    weights = tmp_path / "best.pth"
    image = synthetic_dataset / "val/val_0000.jpg"
    test_metrics = mmtiny.test(weights)
    assert (test_metrics["mAP50"], test_metrics["params"]) == (
        train_metrics["mAP50"],
        mmtiny.info(weights)["params"],
    )
    assert len(mmtiny.predict(weights, image, tmp_path / "out", score_threshold=0)[0].objects)
    assert mmtiny.explain(weights, image, tmp_path / "out")[0].is_file()
    with pytest.raises(UserError, match="mask_rcnn has no export"):
        mmtiny.export(weights, "onnx", tmp_path / "model.onnx")


@pytest.mark.usefixtures("blocked_network")
def test_pretrained_file_is_loaded_and_its_path_is_not_stored(synthetic_dataset, tmp_path):
    source = timm.create_model("resnet18").state_dict()
    save_file(source, tmp_path / "secret.safetensors")
    options = SHORT_RUN_OPTIONS | SMALL_RETINANET_OPTIONS | {"optim_wrapper.optimizer.lr": 1e-9}
    mmtiny.train(
        "retinanet",
        synthetic_dataset,
        tmp_path / "run",
        pretrained=tmp_path / "secret.safetensors",
        cfg_options=options,
    )
    stored = Checkpoint.load(tmp_path / "run/best.pth")
    torch.testing.assert_close(
        stored.state_dict["backbone.body.layer4.0.conv1.weight"], source["layer4.0.conv1.weight"]
    )
    assert "secret" not in str(stored.config)
    with pytest.raises(UserError, match=r"Cannot load weights for resnet18 from .*absent"):
        mmtiny.train(
            "retinanet",
            synthetic_dataset,
            tmp_path / "other",
            pretrained=tmp_path / "absent.pth",
            cfg_options=options,
        )
    save_file({"other.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=r"other\.safetensors lacks"):
        mmtiny.train(
            "retinanet",
            synthetic_dataset,
            tmp_path / "other",
            pretrained=tmp_path / "other.safetensors",
            cfg_options=options,
        )
    with pytest.raises(UserError, match="needs a backbone from timm"):
        mmtiny.train(
            "speck", synthetic_dataset, tmp_path / "other", pretrained=True, cfg_options=SHORT_RUN_OPTIONS
        )


@pytest.mark.usefixtures("blocked_network")
@pytest.mark.parametrize(
    "model_changes",
    [
        {"backbone": {"type": "mmtiny.TimmBackbone", "name": "hf-hub:a/resnet18", "input_channels": 3}},
        {"type": "mmdet.KnowledgeDistillationSingleStageDetector"},
        {"train_cfg": {"assigner": {"type": "mmdet.CameraMotionCompensation", "warp_mode": "exit()"}}},
        {"train_cfg": {"assigner": {"type": "mmdet.AppearanceFreeLink", "checkpoint": "other.pth"}}},
        {"test_cfg": {"nms": {"type": "exit()"}}},
    ],
)
def test_stored_config_cannot_download_or_evaluate_code(model_changes):
    with pytest.raises(UserError, match=r"timm has no model|allowlist"):
        build_stored_model(load_config("retinanet").model.to_dict() | model_changes, "model.pth")


def test_upstream_yolo_export_prints_only_json(synthetic_dataset, tmp_path):
    mmtiny.train("yolov5_n", synthetic_dataset, tmp_path, cfg_options=SHORT_RUN_OPTIONS, classes=["disc"])
    result = run_cli(
        "export", tmp_path / "best.pth", "--format", "onnx", "--out", tmp_path / "model.onnx", "--json"
    )
    assert json.loads(result.stdout)["box_difference_px"] < 0.01


def test_fixed_input_network_receives_only_that_size():
    assert [tile.window for tile in compute_tiles((500, 100), 1, 32, fixed_input_size=320)] == [
        (0, 0, 320, 100),
        (192, 0, 500, 100),
    ]
    predictor = build_predictor(
        build_named_model("speck"), ["a", "b"], PreprocessConfig(3, fixed_input_size=320)
    )
    input_sizes = set()
    predictor.backend.network.register_forward_pre_hook(
        lambda _, inputs: input_sizes.add(inputs[0].shape[1:3])
    )
    predictor.predict_image(np.random.default_rng(0).integers(256, size=(100, 500, 3), dtype=np.uint8))
    assert input_sizes == {(320, 320)}


def test_upstream_head_max_detections_scales_with_image_area():
    options = SMALL_RETINANET_OPTIONS | {"model.test_cfg.max_per_img": 10, "model.test_cfg.nms_pre": 500}
    predictor = build_predictor(
        build_named_model("retinanet", overrides=options), ["a", "b"], PreprocessConfig(3)
    )
    noise = np.random.default_rng(0).integers(256, size=(640, 1280), dtype=np.uint8)
    assert [len(predictor.predict_image(pixels)) for pixels in (noise[:, :640], noise)] == [10, 20]
