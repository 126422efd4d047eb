import re

import pytest

import mmtiny
from helpers import REAL_DATA_ROOT, needs_real_data
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.errors import UserError
from mmtiny.zoo.weights import locate_weights

WEIGHTS_NAME = "speck_hit_uav"
# A table row with the class, two counts and AP50.
MODEL_CARD_ROW = re.compile(r"^\| (\w+) \| [\d,]+ \| [\d,]+ \| ([\d.]+) \|", re.MULTILINE)


def test_pretrained_weights_are_small_and_contain_no_paths():
    path = locate_weights(WEIGHTS_NAME)
    assert path.stat().st_size < 5e6
    assert mmtiny.info(WEIGHTS_NAME)["gflops"] < 3
    checkpoint = Checkpoint.load(path)
    assert checkpoint.training_state is None
    assert "/" not in repr(checkpoint.config)


@needs_real_data
def test_model_card_matches_measured_metrics():
    metrics = mmtiny.test(WEIGHTS_NAME, REAL_DATA_ROOT / "hit_uav")
    model_card = locate_weights(WEIGHTS_NAME).with_suffix(".md").read_text(encoding="utf-8")
    documented = {name: float(ap50) for name, ap50 in MODEL_CARD_ROW.findall(model_card)}
    measured = {"All": metrics["mAP50"]} | {name: row["AP50"] for name, row in metrics["classes"].items()}
    assert documented == pytest.approx(measured, abs=0.003)
    assert metrics["split"] == "val"
    assert metrics["trained_on"] == []


def test_pretrained_weights_predict_by_name(synthetic_dataset, tmp_path):
    assert len(mmtiny.predict(WEIGHTS_NAME, synthetic_dataset / "val", tmp_path / "predictions")) == 7


def test_pretrained_weights_fine_tune_by_name(synthetic_dataset, tmp_path):
    options = {"crop_size": 64, "train_cfg.max_iters": 150, "train_cfg.val_interval": 150}
    metrics = mmtiny.train(
        "speck", synthetic_dataset, tmp_path / "run", weights=WEIGHTS_NAME, cfg_options=options
    )
    assert metrics["mAP50"] > 0.8


def test_unknown_weights_error_lists_available_names():
    with pytest.raises(UserError, match=WEIGHTS_NAME):
        mmtiny.info("speck_hituav.pth")
