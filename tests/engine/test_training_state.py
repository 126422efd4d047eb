"""Checkpoints and reported metrics match the data, and every box contributes to the loss."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch

import mmtiny
from helpers import build_batch, write_vedai
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.checkpoints.metadata import DEFAULT_SCORE_THRESHOLD
from mmtiny.config.dataset import load_config_dataset
from mmtiny.config.derive import derive_config
from mmtiny.config.loader import load_config
from mmtiny.data.synthetic import write_scenes
from mmtiny.errors import UserError
from mmtiny.models.builder import build_model

SHORT_RUN_OPTIONS = {
    "crop_size": 64,
    "batch_size": 2,
    "train_cfg.max_iters": 2,
    "train_dataloader.num_workers": 0,
}


def build_derived_config(model, root, resumed_config=None, **overrides):
    cfg = load_config(model, overrides={"dataset.root": str(root)} | overrides)
    derive_config(cfg, load_config_dataset(cfg), resumed_config)
    return cfg


def remove_first_annotation(path):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"annotations": content["annotations"][1:]}))


def test_resume_reevaluates_changed_val_and_rejects_changed_train_annotations(tmp_path):
    write_scenes(tmp_path / "data", {"train": 6, "val": 3}, size_wh=(200, 120))
    box_count = mmtiny.train("speck", tmp_path / "data", tmp_path / "run", cfg_options=SHORT_RUN_OPTIONS)[
        "boxes"
    ]
    remove_first_annotation(tmp_path / "data/annotations/val.json")
    assert mmtiny.train("speck", work_dir=tmp_path / "run", resume=True)["boxes"] == box_count - 1
    remove_first_annotation(tmp_path / "data/annotations/train.json")
    with pytest.raises(UserError, match="annotations of the train split have changed"):
        mmtiny.train("speck", work_dir=tmp_path / "run", resume=True)


def test_zero_val_fraction_evaluates_last_weights_once_on_test(tmp_path):
    write_scenes(tmp_path / "data", {"train": 6, "test": 3}, size_wh=(200, 120))
    options = SHORT_RUN_OPTIONS | {"dataset.val_fraction": 0, "train_cfg.val_interval": 1}
    metrics = mmtiny.train("speck", tmp_path / "data", tmp_path / "run", cfg_options=options)
    best = Checkpoint.load(tmp_path / "run/best.pth")
    assert (metrics["split"], best.step, len(best.metadata.train_hashes)) == ("test", 2, 6)
    assert best.val_metrics["score_threshold"] is None
    assert best.metadata.score_threshold == DEFAULT_SCORE_THRESHOLD
    assert len(json.loads((tmp_path / "run/history.json").read_text())["val"]) == 1


def test_overhead_is_inferred_unless_set_or_resumed(tmp_path, synthetic_dataset):
    vedai = write_vedai(tmp_path)
    assert not build_derived_config("yolov8_n", synthetic_dataset).train_pipeline[0].overhead
    assert (
        not build_derived_config("yolov8_n", vedai, **{"dataset.overhead": False}).train_pipeline[0].overhead
    )
    cfg = build_derived_config("yolov8_n", vedai)
    assert cfg.train_pipeline[0].overhead
    stored_config = cfg.to_dict()
    stored_config["train_pipeline"][0] |= {"overhead": False, "size": 96}
    stored_config["model"]["train_cfg"] = {"assigner": stored_config["model"]["train_cfg"]["assigner"]}
    resumed_config = build_derived_config("yolov8_n", vedai, stored_config).to_dict()
    assert resumed_config["model"] == stored_config["model"]
    assert resumed_config["train_pipeline"] == stored_config["train_pipeline"]


@pytest.mark.parametrize("name", ["yolov8_n", "speck_oriented"])
def test_competing_boxes_each_get_a_positive_sample(name, synthetic_dataset):
    torch.manual_seed(0)
    model = build_model(build_derived_config(name, synthetic_dataset).model)
    corners = np.random.default_rng(0).uniform(24, 32, (16, 3, 2))
    batch = build_batch(np.concatenate([corners, corners + 3], axis=2))

    def compute_unassigned_fraction():
        return model(**model.data_preprocessor(deepcopy(batch), True), mode="loss")["unassigned"]

    assert compute_unassigned_fraction() == 0
    model.bbox_head.reserve_anchors = False
    assert compute_unassigned_fraction() > 0


def test_fine_tuning_keeps_better_initial_weights_with_their_scale_and_levels(synthetic_dataset, tmp_path):
    initial = mmtiny.train(
        "speck", synthetic_dataset, tmp_path / "first", weights="speck_hit_uav", cfg_options=SHORT_RUN_OPTIONS
    )
    options = SHORT_RUN_OPTIONS | {"image_scale": 0.125, "levels": [16, 32]}
    weights = tmp_path / "first/best.pth"
    actual = mmtiny.train(
        "speck", synthetic_dataset, tmp_path / "second", weights=weights, cfg_options=options
    )
    best = Checkpoint.load(tmp_path / "second/best.pth")
    assert actual["mAP"] == initial["mAP"] > 0
    assert (best.step, best.metadata.preprocess) == (0, Checkpoint.load(weights).metadata.preprocess)
    assert best.build_model("best.pth").state_dict().keys() == Checkpoint.load(weights).state_dict.keys()
