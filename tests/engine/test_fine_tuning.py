"""Fine-tuning from a checkpoint with other classes, channels or levels."""

import shutil

import pytest
import torch

import mmtiny
from helpers import TINY_MODEL_OPTIONS, TINY_RUN_OPTIONS, write_vedai
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.config.derive import derive_model_config
from mmtiny.config.loader import load_config
from mmtiny.engine.fine_tuning import _match_class_indices, load_finetuning_weights
from mmtiny.errors import UserError
from mmtiny.models.builder import build_model

SHORT_RUN_OPTIONS = {"crop_size": 64, "batch_size": 4, "train_cfg.max_iters": 2}
ZERO_LR_OPTIONS = {"optim_wrapper.optimizer.lr": 0.0}


def test_class_weights_are_matched_by_name(trained_work_dir, synthetic_dataset, tmp_path):
    """The class count is unchanged, so only the names show that the rows must be permuted."""
    classes = ["cross", "Disc", "square"]
    options = TINY_RUN_OPTIONS | ZERO_LR_OPTIONS | {"dataset.classes": classes}
    metrics = mmtiny.train(
        "yolov8_n", synthetic_dataset, tmp_path, weights=trained_work_dir / "best.pth", cfg_options=options
    )
    initial = Checkpoint.load(trained_work_dir / "best.pth").state_dict
    tuned = Checkpoint.load(tmp_path / "best.pth").state_dict
    name = "bbox_head.head_module.cls_preds.0.2.weight"
    assert tuned[name].equal(initial[name][[2, 0, 1]])
    assert metrics["mAP50"] > 0.5


def test_weights_adapt_to_other_classes_channels_and_levels(synthetic_dataset, tmp_path, capsys):
    mmtiny.train("speck", synthetic_dataset, tmp_path / "first", cfg_options=SHORT_RUN_OPTIONS)
    weights = tmp_path / "first/best.pth"
    options = SHORT_RUN_OPTIONS | ZERO_LR_OPTIONS | {"levels": [4, 8]}
    mmtiny.train(
        "speck", write_vedai(tmp_path / "gray"), tmp_path / "second", weights=weights, cfg_options=options
    )
    initial, tuned = (
        Checkpoint.load(tmp_path / name / "best.pth").state_dict for name in ("first", "second")
    )
    stem_key = "backbone.stages.stride2.0.conv.weight"
    box_key = "bbox_head.head_module.boxes.stride8.weight"
    torch.testing.assert_close(tuned[stem_key], initial[stem_key].sum(1, keepdim=True))
    assert tuned[box_key].equal(initial[box_key])
    assert "New classes: car" in capsys.readouterr().err


def test_class_matching_prefers_exact_letter_case():
    assert _match_class_indices(["A", "a", "Car"], ["car", "A", "new", "a"]) == {0: 2, 1: 0, 3: 1}


def test_checkpoint_of_other_architecture_is_rejected(trained_work_dir, synthetic_dataset, tmp_path):
    for model in ("yolov8_n", "speck"):
        with pytest.raises(UserError, match="does not fit this network"):
            mmtiny.train(
                model,
                synthetic_dataset,
                tmp_path / model,
                weights=trained_work_dir / "best.pth",
                cfg_options=SHORT_RUN_OPTIONS,
            )


def test_initial_weights_training_images_count_as_leakage(
    trained_work_dir, synthetic_dataset, tmp_path, capsys
):
    data = tmp_path / "swapped"
    weights = shutil.copy(trained_work_dir / "best.pth", tmp_path)
    for source, target in (("train", "val"), ("val", "train")):
        shutil.copytree(synthetic_dataset / source, data / target)
        (data / "annotations").mkdir(exist_ok=True)
        shutil.copy(synthetic_dataset / f"annotations/{source}.json", data / f"annotations/{target}.json")
    mmtiny.train(
        "yolov8_n",
        data,
        tmp_path / "run",
        weights=weights,
        cfg_options=TINY_MODEL_OPTIONS | SHORT_RUN_OPTIONS,
    )
    assert "the training data of the starting weights" in capsys.readouterr().err
    # Resuming does not need the initial weights, and keeps their image hashes.
    (tmp_path / "best.pth").unlink()
    mmtiny.train("yolov8_n", work_dir=tmp_path / "run", resume=True, cfg_options={"train_cfg.max_iters": 3})
    assert len(mmtiny.test(tmp_path / "run/last.pth")["trained_on"]) == 48


def test_rgb_filters_and_hidden_layers_are_preserved(synthetic_dataset, tmp_path):
    """Each layer of the paper's class branch has num_classes channels, but only the last may be permuted."""
    paper_head_options = {"model.bbox_head.head_module.variant": "paper"}
    mmtiny.train("as_yolo", synthetic_dataset, tmp_path, cfg_options=SHORT_RUN_OPTIONS | paper_head_options)
    checkpoint = Checkpoint.load(tmp_path / "best.pth")
    cfg = load_config("as_yolo", overrides=paper_head_options)
    cfg.dataset.classes = checkpoint.metadata.classes[::-1]
    derive_model_config(cfg, num_classes=3, channels=4)
    tuned = build_model(cfg.model).eval()
    load_finetuning_weights(checkpoint, tuned, cfg, checkpoint.metadata.preprocess)
    images = torch.rand(1, 4, 64, 64)
    expected = [
        level.flip(1) for level in checkpoint.build_model("best.pth")(images[:, :3], mode="tensor")[0]
    ]
    torch.testing.assert_close(tuned(images, mode="tensor")[0], expected)
