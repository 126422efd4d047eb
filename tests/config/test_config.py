"""Loading built-in configs, and deriving their dataset-dependent values."""

from copy import deepcopy

import pytest
from mmengine.config import Config

import mmtiny
from helpers import REPOSITORY_ROOT, build_coco_dict, write_file, write_image, write_vedai
from mmtiny.config.dataset import load_config_dataset
from mmtiny.config.derive import derive_config
from mmtiny.config.loader import load_config
from mmtiny.config.validation import parse_duration
from mmtiny.errors import UserError

VEDAI_CONFIG = "mmtiny::aid_yolo/vedai1024.py"


def load_derived_config(model, root, recipe=None, **overrides):
    cfg = load_config(model, recipe, {"dataset.root": str(root)} | overrides)
    dataset = load_config_dataset(cfg)
    return cfg, dataset, derive_config(cfg, dataset)


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "configs").rglob("*.py")), ids=lambda path: path.stem
)
def test_builtin_configs_load_with_mmengine(path):
    keys = Config.fromfile(path).keys()
    expected_keys = {"models", "budget"} if "studies" in path.parts else {"model", "dataset", "recipe", "amp"}
    assert expected_keys <= keys if "_base_" not in path.parts else keys


@pytest.mark.parametrize(
    ("name", "classes", "head"),
    [(VEDAI_CONFIG, 8, None), ("mmtiny::as_yolo/dsa.py", 2, "paper")],
)
def test_paper_configs_have_published_settings(name, classes, head):
    cfg = load_config(name)
    assert (cfg.input_size, cfg.batch_size, cfg.train_cfg.max_epochs, cfg.input_channels) == (640, 64, 300, 3)
    assert cfg.optim_wrapper.optimizer == {
        "type": "SGD",
        "lr": 0.01,
        "momentum": 0.937,
        "nesterov": True,
        "weight_decay": 5e-4,
    }
    assert (len(cfg.dataset.classes), cfg.model.bbox_head.head_module.get("variant")) == (classes, head)


def test_child_config_overrides_propagate_to_derived_values(tmp_path, synthetic_dataset):
    child = write_file(
        tmp_path / "child.py",
        f"_base_ = ['{VEDAI_CONFIG}']\ninput_size = 96\nbatch_size = 12\ntrain_cfg = dict(max_epochs=50)\n"
        "model = dict(neck=dict(type='PAFPN'))",
    )
    cfg, dataset, preprocess = load_derived_config(child, synthetic_dataset)
    assert cfg.dataset.classes == ("disc", "square", "cross")
    assert (cfg.model.bbox_head.head_module.num_classes, cfg.model.neck.type) == (3, "PAFPN")
    assert (cfg.train_pipeline[0].size, preprocess.input_size, cfg.budget.steps) == (96, 96, 200)
    assert (cfg.lr_schedule.warmup, cfg.train_pipeline[0].disable_at_progress) == pytest.approx(
        (3 / 50, 40 / 50)
    )
    expected = deepcopy(cfg.to_dict())
    derive_config(cfg, dataset)
    assert cfg.to_dict() == expected


def test_input_channels_are_derived_unless_set(tmp_path):
    root = write_vedai(tmp_path)
    assert load_derived_config("aid_yolo", root)[0].model.backbone.input_channels == 1
    assert load_derived_config(VEDAI_CONFIG, root)[0].model.backbone.input_channels == 3
    assert load_derived_config("aid_yolo", root, **{"dataset.modality": "fused"})[2].channels == 2


def test_recipe_replaces_entire_schedule(tmp_path):
    cfg, _, preprocess = load_derived_config(VEDAI_CONFIG, write_vedai(tmp_path), "fast")
    assert (cfg.optim_wrapper.optimizer.type, preprocess.input_size) == ("MuonAdamW", None)
    assert "loss_scale" not in cfg.optim_wrapper
    assert (cfg.train_pipeline[0].size, cfg.train_pipeline[0].overhead) == (128, True)


def test_unknown_class_error_lists_dataset_classes(synthetic_dataset):
    with pytest.raises(UserError, match=r"'sqare'.*disc, square, cross"):
        load_derived_config("aid_yolo", synthetic_dataset, **{"dataset.classes": ["disc", "sqare"]})


def test_class_subset_is_remapped_and_skipped_classes_are_reported(synthetic_dataset):
    _, full_dataset, _ = load_derived_config("aid_yolo", synthetic_dataset)
    cfg, subset, _ = load_derived_config(
        "aid_yolo", synthetic_dataset, **{"dataset.classes": ["Cross", "disc"]}
    )
    assert cfg.dataset.skip_classes == ("square",)
    for original, remapped in zip(full_dataset, subset, strict=True):
        assert remapped.objects.labels.tolist() == [
            {2: 0, 0: 1}[label] for label in original.objects.labels if label != 1
        ]
    assert "square" in subset.diagnostics.format_lines()[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batchsize": 8}, "Set batch_size instead"),
        ({"val_dataloader.batch_size": 8}, "Set dataset instead"),
        ({"train_cfg.epochs": 8}, "train_cfg has no 'epochs'"),
        ({"dataset.clases": ["a"]}, "clases"),
        ({"crop_size": 100}, "multiple of 32"),
        ({"train_pipeline.0.size": 64}, "Set crop_size instead"),
        ({"levels": [8, 16]}, "this model's are fixed"),
        ({"levels": [8, 32]}, "consecutive strides"),
        ({"image_scale": 0}, "above 0"),
        ({"image_scale": 0.5, "input_size": 320}, "Set one"),
        ({"train_cfg.time": "soon"}, "not a duration"),
    ],
)
def test_invalid_or_ineffective_setting_is_rejected(synthetic_dataset, overrides, message):
    with pytest.raises(UserError, match=message):
        load_derived_config("aid_yolo", synthetic_dataset, **overrides)


@pytest.mark.parametrize(
    ("text", "seconds"), [("15m", 900), ("1h30m", 5400), ("90", 90), (2.5, 2.5), ("10 MIN", 600)]
)
def test_parse_duration_returns_seconds(text, seconds):
    assert parse_duration(text) == seconds


def test_every_listed_config_builds():
    catalog = mmtiny.list_models()
    assert not catalog["models"].keys() & catalog["ablations"].keys()
    assert all(summary for entries in catalog.values() for summary in entries.values())
    parameter_counts = {
        name: mmtiny.info(name, cfg_options={"input_size": 64})["params"] for name in catalog["configs"]
    }
    assert parameter_counts["mmtiny::aid_yolo/soda_a.py"] == 7_594_035 - 16
    assert parameter_counts["mmtiny::aid_yolo/vedai1024_fused.py"] == parameter_counts[VEDAI_CONFIG] + 16 * 9


@pytest.mark.parametrize(
    ("image_size", "box_sizes", "scale", "crop_size", "levels"),
    [
        pytest.param(640, [16, 27, 60], 1, 128, [8, 16], id="small"),
        pytest.param(640, [5, 7, 20], 1, 128, [4, 8, 16], id="tiny"),
        pytest.param(512, [40, 72, 148], 0.5, 128, [8, 16], id="lesions"),
        pytest.param(512, [300, 400, 400], 0.5, 352, [8, 16, 32], id="large"),
        pytest.param(4000, [1200], 0.0625, 128, [8, 16], id="large in a large image"),
        pytest.param(1024, [12, 100, 500], 1, 640, [8, 16, 32], id="mixed"),
    ],
)
def test_geometry_is_derived_from_box_sizes(tmp_path, image_size, box_sizes, scale, crop_size, levels):
    write_image(tmp_path / "train/a.png", (image_size, 8))
    boxes = [(1, shift, 0, box_size, 4) for box_size in box_sizes for shift in range(10)]
    write_file(tmp_path / "train.json", build_coco_dict({"a.png": boxes}, size_wh=(image_size, 8)))
    cfg, dataset, preprocess = load_derived_config("speck", tmp_path)
    assert (preprocess.scale, cfg.train_pipeline[0].size, cfg.model.neck.levels) == (scale, crop_size, levels)
    assert derive_config(cfg, dataset) == preprocess
    assert load_derived_config("yolov8_n", tmp_path)[2] == preprocess


def test_configured_geometry_is_kept(synthetic_dataset):
    cfg, _, preprocess = load_derived_config(
        "speck", synthetic_dataset, image_scale=2, levels=[4, 8], crop_size=96
    )
    assert (preprocess.scale, cfg.train_pipeline[0].size, cfg.model.backbone.levels) == (2, 96, [4, 8])
    with pytest.raises(UserError, match="top-level key levels"):
        load_derived_config("speck", synthetic_dataset, **{"model.neck.levels": [4, 8]})
