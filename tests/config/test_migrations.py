import gzip
import json

import pytest
import torch

from helpers import REPOSITORY_ROOT
from mmtiny.config.loader import load_config
from mmtiny.config.migrations import (
    migrate_config,
    migrate_overrides,
    migrate_state_dict,
    migrate_study_settings,
)
from mmtiny.errors import UserError
from mmtiny.models.builder import build_stored_model

RELEASED_MODELS = json.loads(
    gzip.decompress((REPOSITORY_ROOT / "tests/fixtures/release_0f71d22/named_models.json.gz").read_bytes())
)


@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_released_model_config_builds_and_matches_its_migrated_keys(name):
    released = RELEASED_MODELS[name]
    with torch.device("meta"):
        model = build_stored_model(migrate_config(released["model"]), name)
    actual = [(key, list(tensor.shape)) for key, tensor in model.state_dict().items()]
    # The optimizer state is stored by position, so the order matters too.
    assert actual == list(migrate_state_dict(released["state_dict"], released["model"]).items())


def test_custom_modules_keep_their_names():
    config = {"neck": {"type": "MyNeck", "balance": 1}, "pipeline": [{"type": "mmdet.Mosaic", "until": 1}]}
    assert migrate_config(config) == config
    assert migrate_state_dict({"neck.mix.weight": 0}, config) == {"neck.mix.weight": 0}


def test_dotted_overrides_are_migrated():
    overrides = {"train_pipeline.0.balance": 1, "model.train_cfg.min_cells": 2, "model.neck.balance": 3}
    assert migrate_overrides(overrides) == {
        "train_pipeline.0.class_balance_power": 1,
        "model.train_cfg.min_box_cells": 2,
        "model.neck.balance": 3,
    }


@pytest.mark.parametrize(
    ("key", "value", "new_name"),
    [
        ("train_pipeline.0.balance", 1, "class_balance_power"),
        ("model.train_cfg.min_cells", 2, "min_box_cells"),
        ("default_hooks.checkpoint.type", "SaveHook", "AtomicCheckpointHook"),
    ],
)
def test_former_name_in_user_config_raises_with_the_new_name(key, value, new_name):
    with pytest.raises(UserError, match=new_name):
        load_config("speck", overrides={key: value})


def test_study_settings_keep_the_hash_of_a_different_config():
    migrated = migrate_study_settings({"data or split": "a", "config": "b"}, {"batch_size": 8})
    assert migrated == {"version": 2, "data": "a", "config": "b"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("100 epochs", {"epochs": 100}), ("1200 steps", {"steps": 1200}), ("1e+06 s", {"seconds": 1e6})],
)
def test_study_settings_budget_is_parsed_into_numbers(text, expected):
    assert migrate_study_settings({"budget": text}, None)["budget"] == expected
