"""Files written by the released version open, resume and give the metrics that they gave then."""

import json
import shutil

import pytest

import mmtiny
from helpers import REPOSITORY_ROOT
from mmtiny.checkpoints.checkpoint import Checkpoint

FIXTURES = REPOSITORY_ROOT / "tests/fixtures/release_0f71d22"
EXPECTED_METRICS = json.loads((FIXTURES / "expected_metrics.json").read_text())


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # run.json stores the dataset's absolute path.
    for path in tmp_path.rglob("run.json"):
        path.write_text(path.read_text().replace("/tmp/fixture", tmp_path.as_posix()))
    return tmp_path


def assert_metrics(actual, name):
    assert {key: actual[key] for key in EXPECTED_METRICS[name]} == pytest.approx(
        EXPECTED_METRICS[name], abs=1e-3
    )


@pytest.mark.parametrize("weights", ["run/best.pth", "run/last.pth", "model.onnx"])
def test_weights_give_released_metrics(released, weights):
    assert_metrics(mmtiny.test(weights, data="scenes"), weights)


@pytest.mark.parametrize("model", ["tiny_speck.py", "run/config.py"])
def test_run_resumes_with_larger_budget(released, model):
    mmtiny.train(model, work_dir="run", resume=True, cfg_options={"train_cfg.max_iters": 162})
    assert Checkpoint.load(released / "run/last.pth").step == 162
    history = json.loads((released / "run/history.json").read_text())
    assert [row["step"] for row in history["val"]] == [80, 160, 162]


def test_split_file_gives_its_folds(released):
    expected = json.loads((released / "folds.json").read_text())["folds"][1]["test"]
    metrics = mmtiny.test("model.onnx", data="scenes", splits="folds.json", fold=2)
    assert (metrics["split"], metrics["images"]) == ("test", len(expected))


def test_study_finishes_its_interrupted_run(released):
    runs = released / "study/runs/scenes/tiny_speck"
    finished_record = (runs / "seed_0/record.json").read_bytes()
    (result,) = mmtiny.compare("study.py", "study")["results"]
    assert result["missing"] == 0
    assert (runs / "seed_0/record.json").read_bytes() == finished_record
    # The remaining 39 steps round differently on other processors.
    metrics = json.loads((runs / "seed_1/record.json").read_text())["scores"]
    assert metrics["mAP"] == pytest.approx(EXPECTED_METRICS["study seed 1"]["mAP"], abs=0.03)
    assert json.loads((runs / "seed_1/history.json").read_text())["val"][0]["step"] == 40
