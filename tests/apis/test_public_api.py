import inspect

import pytest
from mmengine.evaluator import BaseMetric

import mmtiny
from helpers import write_file
from mmtiny.registry import METRICS


@METRICS.register_module()
class ImageCount(BaseMetric):
    default_prefix = "count"

    def process(self, data_batch, data_samples):
        self.results += [1] * len(data_samples)

    def compute_metrics(self, results):
        return {"images": sum(results)}


@pytest.mark.parametrize("name", mmtiny.__all__)
def test_signature_annotations_can_be_evaluated(name):
    """Notebooks and autospecced mocks call `inspect.signature`, which evaluates annotations."""
    assert inspect.signature(getattr(mmtiny, name))


def test_evaluation_includes_custom_metrics_of_config(oracle_backend, synthetic_dataset, tmp_path):
    oracle_backend(["disc", "square", "cross"])
    config = write_file(
        tmp_path / "config.py",
        "_base_ = ['mmtiny::as_yolo/dsa.py']\ncustom_metrics = [dict(type='ImageCount')]",
    )
    metrics = mmtiny.test("weights", synthetic_dataset, "val", config=config)
    assert metrics["count/images"] == metrics["images"] == 7


def test_demo_converges_and_writes_visualizations(tmp_path, capsys):
    assert mmtiny.demo(tmp_path)["mAP50"] > 0.7
    assert "synthetic" in capsys.readouterr().err
    assert len(list((tmp_path / "predictions/pictures").iterdir())) == 40
