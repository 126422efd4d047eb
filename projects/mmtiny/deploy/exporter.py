"""Exporting a model. The files are written to a temporary directory, and moved only after verification."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from mmtiny.checkpoints.metadata import EXPORT_FORMAT_NAME
from mmtiny.data.dataset import Dataset
from mmtiny.deploy.formats.table import EXPORT_FORMATS, get_export_format
from mmtiny.deploy.quantization import sample_calibration_inputs
from mmtiny.deploy.tracing import trace_network
from mmtiny.deploy.verification import AccuracyCheck, generate_probe_inputs, validate_outputs_match
from mmtiny.errors import UserError
from mmtiny.inference.backends.pytorch import MMDetBackend, TorchBackend
from mmtiny.inference.backends.table import EXPORT_BACKENDS
from mmtiny.inference.loader import detect_export_format
from mmtiny.inference.predictor import Predictor
from mmtiny.utils.logging import logger
from mmtiny.utils.manifest import ManifestCache
from mmtiny.utils.outputs import OutputJob, adopt_outputs, stage_output, wrap_write_errors
from mmtiny.zoo.weights import locate_weights

# The number of calibration samples on which the FP32 export is also compared with the model.
VERIFIED_SAMPLE_COUNT = 4


def create_export_job(weights: Path, format_name: str, output_path: Path, overwrite: bool) -> OutputJob:
    """Validate `output_path`. It may hold an export of the same `weights`, or any export with `overwrite`."""
    files = get_export_format(format_name).list_files(output_path)
    other_suffixes = [get_export_format(name).suffix for name in EXPORT_FORMATS if name != format_name]
    if output_path.suffix.lower() in (".pth", *other_suffixes):
        raise UserError(
            f"{output_path} has the suffix of another format than {format_name}. Choose another `out`."
        )
    main_file = files[-1]
    is_occupied = any(file.exists() for file in files) and detect_export_format(output_path) != format_name
    if is_occupied or main_file.parent.is_file():
        raise UserError(
            f"{output_path} exists and is not an export in format {format_name}. Choose another `out`."
        )
    if main_file.is_file() and not ManifestCache().get_versions(main_file):
        if EXPORT_FORMAT_NAME.encode() not in main_file.read_bytes():
            raise UserError(
                f"{output_path} contains a model that mmtiny did not export. Choose another `out`."
            )
        if not overwrite:
            raise UserError(
                f"{output_path} contains an earlier export. Choose another `out`, or pass `overwrite=True`."
            )
        adopt_outputs(files)
    return OutputJob.for_files("export", *files, inputs=[locate_weights(weights)], overwrite=overwrite)


def export_model(
    predictor: Predictor, format_name: str, output_path: Path, dataset: Dataset | None, int8: bool
) -> dict[str, Any]:
    """Write the export, and return the results of its verification. `int8` needs a `dataset`."""
    backend = _get_exportable_backend(predictor)
    metadata = replace(predictor.metadata, complexity=backend.compute_complexity())
    samples = sample_calibration_inputs(predictor, dataset.get_training_images()) if dataset else []
    inputs = [*generate_probe_inputs(predictor), *samples[:VERIFIED_SAMPLE_COUNT]]
    network = deepcopy(backend.network).cpu()  # The reference is float32 on the CPU, on any machine.
    expected_outputs = _compute_outputs(network, inputs)
    logger.info("Tracing the network.")
    export = get_export_format(format_name)(trace_network(network, metadata.preprocess.channels))
    backend_class = EXPORT_BACKENDS[format_name]
    existing_parent = next(parent for parent in output_path.absolute().parents if parent.is_dir())
    with (
        wrap_write_errors(output_path),
        tempfile.TemporaryDirectory(prefix=".export", dir=existing_parent) as temporary_directory,
    ):
        temporary_path = Path(temporary_directory, f"model{export.suffix}")
        export.save(temporary_path, metadata)
        fp32_backend = backend_class(temporary_path)
        report: dict[str, Any] = validate_outputs_match(expected_outputs, fp32_backend, inputs)
        if int8 and dataset:
            # The verified FP32 export is the baseline, because it is faster than the model.
            accuracy_check = AccuracyCheck(Predictor(fp32_backend, predictor.options), dataset)
            logger.info(f"Calibrating on {len(samples)} samples.")
            export.quantize(samples)
            metadata = replace(metadata, precision="int8")
            export.save(temporary_path, metadata)
            report |= accuracy_check.validate_accuracy(
                Predictor(backend_class(temporary_path), predictor.options)
            )
        with ExitStack() as stack:
            for source, target in zip(
                export.list_files(temporary_path), export.list_files(output_path), strict=True
            ):
                shutil.move(source, stack.enter_context(stage_output(target)))
    return {"path": str(output_path), "format": format_name, "precision": metadata.precision, **report}


def _get_exportable_backend(predictor: Predictor) -> TorchBackend:
    backend = predictor.backend
    if not isinstance(backend, TorchBackend):
        raise UserError("These weights are an export already. Pass the checkpoint that it was exported from.")
    if isinstance(backend, MMDetBackend):
        raise UserError(
            f"{predictor.metadata.model_name or type(backend.model).__name__} has no export. Speck, AID-YOLO, "
            "AS-YOLO and the YOLO models can be exported; for other models, run inference from the checkpoint."
        )
    return backend


@torch.inference_mode()
def _compute_outputs(network: nn.Module, inputs: Sequence[NDArray]) -> list[tuple[NDArray, NDArray]]:
    outputs = [network(torch.from_numpy(images)) for images in inputs]
    return [(boxes.numpy(), scores.numpy()) for boxes, scores in outputs]
