import pickle
import sys
from pathlib import Path

import pytest
import torch

import mmtiny
from helpers import REPOSITORY_ROOT, TINY_RUN_OPTIONS, run_cli, write_file
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.errors import UserError
from mmtiny.utils.manifest import MANIFEST_NAME

RELEASED_CHECKPOINT = REPOSITORY_ROOT / "tests/fixtures/release_0f71d22/run/best.pth"


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def write_modified_checkpoint(work_directory, path, modify):
    content = torch.load(work_directory / "best.pth", weights_only=True)
    modify(content)
    torch.save(content, path)
    return path


def test_checkpoint_contains_metadata_and_no_paths(trained_work_dir, synthetic_dataset):
    metadata = Checkpoint.load(trained_work_dir / "last.pth").metadata
    assert metadata.classes == ["disc", "square", "cross"]
    assert metadata.preprocess.channels == 3
    assert len(metadata.train_hashes) == 48
    for name in ("best.pth", "last.pth"):
        content = (trained_work_dir / name).read_bytes()
        assert not any(text.encode() in content for text in ("train_0001", str(synthetic_dataset.parent)))


def test_save_keeps_released_keys_and_values(tmp_path):
    Checkpoint.load(RELEASED_CHECKPOINT).save(tmp_path / "best.pth")
    expected = torch.load(RELEASED_CHECKPOINT, weights_only=True)
    actual = torch.load(tmp_path / "best.pth", weights_only=True)
    assert actual.keys() >= expected.keys()
    assert actual["preprocess"].items() >= expected["preprocess"].items()
    for key in expected.keys() - {"version", "config", "state_dict", "preprocess"}:
        assert actual[key] == expected[key]


def test_load_does_not_execute_pickled_code(tmp_path):
    marker_path = tmp_path / "executed"
    torch.save({"format": TouchOnUnpickle(marker_path)}, tmp_path / "archive.pth")
    (tmp_path / "pickle.pth").write_bytes(pickle.dumps(TouchOnUnpickle(marker_path)))
    for name in ("archive.pth", "pickle.pth"):
        with pytest.raises(UserError, match="more than tensors"):
            Checkpoint.load(tmp_path / name)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    "neck_config",
    [
        {"type": "untrusted.Neck"},
        {"type": "PAFPN", "_scope_": "untrusted"},
        {"type": "mmdet.KnowledgeDistillationSingleStageDetector", "teacher_config": "untrusted.py"},
    ],
)
def test_stored_config_imports_no_module(trained_work_dir, tmp_path, monkeypatch, neck_config):
    write_file(tmp_path / "untrusted.py", "class Neck: pass")
    monkeypatch.syspath_prepend(tmp_path)

    def add_untrusted_imports(content):
        content["config"]["model"]["neck"] = neck_config
        content["config"]["custom_imports"] = {"imports": ["untrusted"]}

    path = write_modified_checkpoint(trained_work_dir, tmp_path / "modified.pth", add_untrusted_imports)
    with pytest.raises(UserError, match="not in the allowlist"):
        mmtiny.test(path)
    assert "untrusted" not in sys.modules


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[: len(data) // 2], lambda data: data[:200_000] + b"\1\2\3\4" + data[200_004:]],
    ids=["truncated", "overwritten"],
)
def test_corrupt_archive_is_rejected(trained_work_dir, tmp_path, corrupt):
    (tmp_path / "bad.pth").write_bytes(corrupt((trained_work_dir / "best.pth").read_bytes()))
    with pytest.raises(UserError, match=r"bad\.pth is corrupt"):
        Checkpoint.load(tmp_path / "bad.pth")


@pytest.mark.parametrize(("version", "message"), [(5, "version 5"), (2, "unreleased format version 2")])
def test_unsupported_version_is_rejected(trained_work_dir, tmp_path, version, message):
    path = write_modified_checkpoint(
        trained_work_dir, tmp_path / "modified.pth", lambda content: content.update(version=version)
    )
    with pytest.raises(UserError, match=message):
        Checkpoint.load(path)


def test_failed_save_keeps_existing_file(tmp_path, monkeypatch):
    checkpoint = Checkpoint.load(RELEASED_CHECKPOINT)
    checkpoint.save(tmp_path / "best.pth")
    expected_content = (tmp_path / "best.pth").read_bytes()

    def save_to_full_disk(content, file):
        file.write(b"partial")
        raise OSError("no space")

    monkeypatch.setattr(torch, "save", save_to_full_disk)
    with pytest.raises(UserError, match="no space"):
        checkpoint.save(tmp_path / "best.pth")
    assert {path.name for path in tmp_path.iterdir()} == {"best.pth", MANIFEST_NAME}
    assert (tmp_path / "best.pth").read_bytes() == expected_content


def test_weights_of_another_network_are_rejected(trained_work_dir, synthetic_dataset):
    with pytest.raises(UserError, match="does not fit"):
        mmtiny.test(trained_work_dir / "best.pth", synthetic_dataset, config="aid_yolo")


def test_custom_module_loads_only_with_its_config(synthetic_dataset, tmp_path, monkeypatch):
    write_file(
        tmp_path / "custom_modules.py",
        "from mmtiny.models import PAFPN\nfrom mmtiny.registry import MODELS\n"
        "@MODELS.register_module()\nclass MyNeck(PAFPN): pass",
    )
    config = write_file(
        tmp_path / "custom_config.py",
        "_base_ = ['mmtiny::_base_/models/yolov8_n.py']\ncustom_imports = dict(imports=['custom_modules'])\n"
        "model = dict(neck=dict(type='MyNeck'))",
    )
    monkeypatch.syspath_prepend(tmp_path)
    mmtiny.train(config, synthetic_dataset, tmp_path / "run", cfg_options=TINY_RUN_OPTIONS)
    without_config = run_cli("test", "run/best.pth", cwd=tmp_path)
    assert without_config.returncode == 2
    assert "'MyNeck'" in without_config.stderr
    assert run_cli("test", "run/config.py", "run/best.pth", cwd=tmp_path).returncode == 0
