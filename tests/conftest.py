"""Fixtures shared by all test packages."""

import pytest
from hypothesis import settings

import mmtiny
from helpers import TINY_MODEL_OPTIONS, OracleBackend
from mmtiny.data.synthetic import write_scenes
from mmtiny.inference import detector, loader
from mmtiny.inference.predictor import Predictor
from mmtiny.io.preprocessing import PreprocessConfig

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, {"train": 48, "val": 7}, size_wh=(200, 120))
    return root


@pytest.fixture(scope="session")
def trained_work_dir(synthetic_dataset, tmp_path_factory):
    """The work directory of a short training run that detects the synthetic shapes."""
    work_directory = tmp_path_factory.mktemp("trained")
    options = TINY_MODEL_OPTIONS | {
        "crop_size": 64,
        "train_cfg.max_iters": 400,
        "train_cfg.val_interval": 200,
    }
    mmtiny.train("yolov8_n", synthetic_dataset, work_directory, cfg_options=options)
    return work_directory


@pytest.fixture
def oracle_backend(monkeypatch):
    """A factory that takes `PreprocessConfig` fields, and makes every weights path load an `OracleBackend`."""

    def install_backend(classes=("thing",), **preprocess):
        backend = OracleBackend(
            classes, PreprocessConfig(**{"channels": 1, "max_object_size": 64} | preprocess)
        )
        for module in (detector, loader):
            monkeypatch.setattr(module, "load_predictor", lambda *_, **__: Predictor(backend))
        return backend

    return install_backend
