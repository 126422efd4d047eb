import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import mmtiny
from helpers import REPOSITORY_ROOT, build_named_model, write_file
from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.data.synthetic import generate_image
from mmtiny.deploy import exporter, tracing, verification
from mmtiny.deploy.formats.table import EXPORT_FORMATS
from mmtiny.errors import UserError
from mmtiny.inference.backends import openvino
from mmtiny.inference.backends.table import EXPORT_BACKENDS
from mmtiny.inference.loader import load_predictor
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.utils.manifest import MANIFEST_NAME


@pytest.fixture(scope="module", autouse=True)
def cached_tracing():
    """Tracing takes seconds, and these tests export the same weights many times."""
    traced_models = {}

    def trace_with_cache(network, channels):
        key = sum(parameter.sum().item() for parameter in network.parameters())
        if key not in traced_models:
            traced_models[key] = tracing.trace_network(network, channels)
        return traced_models[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporter, "trace_network", trace_with_cache)
        yield


@pytest.fixture(scope="module")
def checkpoint_path(trained_work_dir):
    return trained_work_dir / "best.pth"


@pytest.fixture(scope="module")
def export_directory(checkpoint_path, tmp_path_factory):
    """Contains an export in each format, named after the format."""
    directory = tmp_path_factory.mktemp("exports")
    for format_name in EXPORT_FORMATS:
        mmtiny.export(checkpoint_path, format_name, directory / format_name)
    return directory


def test_every_export_format_has_a_backend():
    assert EXPORT_FORMATS.keys() == EXPORT_BACKENDS.keys()


@pytest.mark.parametrize("format_name", EXPORT_FORMATS)
def test_export_matches_checkpoint(checkpoint_path, export_directory, synthetic_dataset, format_name):
    original = mmtiny.Detector(checkpoint_path)
    exported = mmtiny.Detector(export_directory / format_name)
    assert exported.classes == original.classes
    assert exported.score_threshold == original.score_threshold
    assert vars(exported.predictor.preprocess) == vars(original.predictor.preprocess)

    images = [generate_image(np.random.default_rng(1), size_wh)[0] for size_wh in ((1023, 517), (1700, 130))]
    for image, streamed in zip(images, exported.predict_all(images), strict=True):
        expected = original.predict(image)
        assert len(expected)
        for actual in (streamed, exported.predict(image)):
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
            np.testing.assert_array_equal(actual.labels, expected.labels)

    expected_metrics = mmtiny.test(checkpoint_path, synthetic_dataset, "train")
    actual_metrics = mmtiny.test(export_directory / format_name, synthetic_dataset, "train")
    assert actual_metrics["mAP"] == pytest.approx(expected_metrics["mAP"], abs=1e-3)
    assert actual_metrics["params"] == expected_metrics["params"]
    assert len(actual_metrics["trained_on"]) == 48


@pytest.mark.parametrize("model_name", ["aid_yolo", "as_yolo", "speck"])
def test_model_family_exports_to_every_format(model_name, tmp_path):
    model = build_named_model(model_name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.7
    with torch.no_grad():
        model(torch.rand(4, 3, 128, 128), mode="tensor")
    predictor = build_predictor(model, ["a", "<b> & 'c' 汽车"], PreprocessConfig(3))
    for format_name in EXPORT_FORMATS:
        report = exporter.export_model(predictor, format_name, tmp_path / format_name, None, False)
        assert report["box_difference_px"] < 0.1
        assert load_predictor(tmp_path / format_name).classes == predictor.classes


def test_export_has_standard_operators_and_no_local_paths(export_directory):
    onnx = import_without_telemetry("onnx")
    onnx_bytes = (export_directory / "onnx").read_bytes()
    model = onnx.load_from_string(onnx_bytes)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert not list(model.functions)
    for content in (onnx_bytes, (export_directory / "openvino/model.xml").read_bytes()):
        for path in (REPOSITORY_ROOT, sys.prefix, export_directory.parent):
            assert str(path).encode() not in content


@pytest.mark.parametrize(
    ("format_name", "output_name", "int8_weights_name", "fp32_weights_name"),
    [
        ("onnx", "small.onnx", "small.onnx", "onnx"),
        ("openvino", "nested/small.xml", "nested/small.bin", "openvino/model.bin"),
    ],
)
def test_int8_export_is_accurate_and_smaller(
    checkpoint_path,
    export_directory,
    synthetic_dataset,
    tmp_path,
    monkeypatch,
    format_name,
    output_name,
    int8_weights_name,
    fp32_weights_name,
):
    # Seven val images are too few for the real limit to hold on every CPU.
    monkeypatch.setattr(verification, "MAX_INT8_MAP_DROP", 0.05)
    report = mmtiny.export(
        checkpoint_path, format_name, tmp_path / output_name, int8=True, data=synthetic_dataset
    )
    assert report["mAP50"] >= report["source_mAP50"] - 0.05 > 0.5
    int8_size = (tmp_path / int8_weights_name).stat().st_size
    assert int8_size < 0.6 * (export_directory / fp32_weights_name).stat().st_size
    assert mmtiny.test(tmp_path / output_name, synthetic_dataset)["mAP50"] > 0.5


def test_int8_accuracy_drop_raises_and_keeps_earlier_export(
    checkpoint_path, export_directory, synthetic_dataset, tmp_path, monkeypatch
):
    unrepresentative_sample = np.eye(64, dtype=np.uint8)[None, ..., None].repeat(3, 3)
    monkeypatch.setattr(exporter, "sample_calibration_inputs", lambda *_: [unrepresentative_sample])
    earlier_export = shutil.copy(export_directory / "onnx", tmp_path / "a.onnx")
    for format_name, output_path in (("onnx", earlier_export), ("openvino", tmp_path / "new/b")):
        with pytest.raises(UserError, match=r"INT8 loses \d+\.\d points of mAP50"):
            mmtiny.export(
                checkpoint_path, format_name, output_path, int8=True, data=synthetic_dataset, overwrite=True
            )
    assert set(tmp_path.iterdir()) == {earlier_export, tmp_path / MANIFEST_NAME}
    assert earlier_export.read_bytes() == (export_directory / "onnx").read_bytes()


def test_output_mismatch_raises_and_writes_no_file(checkpoint_path, tmp_path, monkeypatch):
    def trace_with_offset(network, channels):
        network.detector.bbox_head.bins += 0.1
        return tracing.trace_network(network, channels)

    monkeypatch.setattr(exporter, "trace_network", trace_with_offset)
    with pytest.raises(UserError, match=r"differ from the model's by up to 3\.2 px"):
        mmtiny.export(checkpoint_path, "onnx", tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_export_of_other_weights_needs_overwrite(checkpoint_path, export_directory, tmp_path):
    directory = shutil.copytree(export_directory, tmp_path / "copy")
    other_checkpoint = checkpoint_path.with_name("last.pth")
    for format_name in EXPORT_FORMATS:
        output_path = directory / format_name
        exporter.create_export_job(checkpoint_path, format_name, output_path, overwrite=False)
        exporter.create_export_job(other_checkpoint, format_name, output_path, overwrite=True)
        with pytest.raises(UserError, match="overwrite=True"):
            exporter.create_export_job(other_checkpoint, format_name, output_path, overwrite=False)
    with (directory / "onnx").open("ab") as file:
        file.write(b"edited")
    with pytest.raises(UserError, match="was modified"):
        exporter.create_export_job(checkpoint_path, "onnx", directory / "onnx", overwrite=True)


def test_export_does_not_replace_unrelated_files(checkpoint_path, tmp_path):
    write_file(tmp_path / "b.bin", "user data")
    for format_name, output_path in (
        ("onnx", checkpoint_path),
        ("onnx", write_file(tmp_path / "notes", "user data")),
        ("openvino", tmp_path / "notes"),
        ("onnx", write_file(tmp_path / "third_party.onnx", "\x08user data")),
        ("openvino", write_file(tmp_path / "labels.xml", "<annotation/>")),
        ("openvino", tmp_path / "b.xml"),
        ("onnx", tmp_path),
    ):
        with pytest.raises(UserError, match="Choose another `out`"):
            mmtiny.export(checkpoint_path, format_name, output_path)


def test_export_of_an_export_is_rejected(export_directory, tmp_path):
    with pytest.raises(UserError, match="an export already"):
        mmtiny.export(export_directory / "onnx", "openvino", tmp_path / "second")


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("onnx", lambda content: content[:5000], "is corrupt"),
        ("onnx", lambda content: content.replace(b'"version":1', b'"version":9'), "format version 9"),
        ("onnx", lambda content: content.replace(b'"selection"', b'"xelection"'), "missing required field"),
        ("onnx", lambda content: content.replace(b"\x06mmtiny", b"\x06others"), "not written by"),
        ("openvino/model.bin", lambda content: content[:-2] + b"ab", "belongs to another export"),
        ("openvino/model.xml", lambda content: content[:5000], "not a complete OpenVINO export"),
    ],
)
def test_corrupt_export_is_rejected(export_directory, tmp_path, file_name, corrupt, message):
    directory = shutil.copytree(export_directory, tmp_path / "copy")
    path = directory / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        mmtiny.Detector(directory / file_name.partition("/")[0])


@pytest.mark.parametrize("format_name", EXPORT_FORMATS)
def test_export_predicts_without_torch_or_telemetry(
    export_directory, synthetic_dataset, tmp_path, format_name
):
    program = (
        "import json, sys; from mmtiny.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "print(json.dumps([name for name, module in sys.modules.items() if module]))"
    )
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = {
        key: value for key, value in os.environ.items() if key not in ("CI", "ORT_DISABLE_TELEMETRY")
    }
    environment["HOME"] = str(home_directory)
    arguments = [
        "predict",
        export_directory / format_name,
        synthetic_dataset / "val",
        "--out",
        tmp_path / "out",
    ]
    imported_modules = json.loads(
        subprocess.check_output([sys.executable, "-c", program, *arguments], env=environment)
    )
    forbidden_modules = {"torch", "mmengine", "mmcv", "mmdet", "mmyolo", "matplotlib", "openvino_telemetry"}
    assert forbidden_modules.isdisjoint(imported_modules)
    assert not list(home_directory.iterdir())  # Both runtimes would store a telemetry id there.
    assert len(list((tmp_path / "out/pictures").iterdir())) == 7


def test_export_is_evaluated_without_torch(export_directory, synthetic_dataset):
    program = (
        "import sys; from mmtiny.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'torch', 'mmengine', 'filelock'} & sys.modules.keys()"
    )
    arguments = ["test", export_directory / "onnx", "--data", synthetic_dataset, "--json"]
    metrics = json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments]))
    assert metrics["mAP"] == pytest.approx(mmtiny.test(export_directory / "onnx", synthetic_dataset)["mAP"])


@pytest.mark.parametrize("requires_static_shapes", [False, True])
def test_openvino_compiled_model_cache_is_bounded(export_directory, requires_static_shapes, monkeypatch):
    monkeypatch.setattr(openvino, "MAX_COMPILED_MODELS", 2)
    backend = load_predictor(export_directory / "openvino").backend
    backend.requires_static_shapes = requires_static_shapes
    reference_backend = load_predictor(export_directory / "onnx").backend
    for width in (32, 64, 96, 32):
        images = np.random.default_rng(width).integers(256, size=(1, 32, width, 3), dtype=np.uint8)
        actual_boxes, _ = backend.run_network(images, low_latency=True)
        expected_boxes, _ = reference_backend.run_network(images, low_latency=True)
        np.testing.assert_allclose(actual_boxes, expected_boxes, atol=0.01)
    assert len(backend.compiled_models) == 2
    has_dynamic_model = (None, True) in backend.compiled_models
    assert has_dynamic_model != requires_static_shapes
