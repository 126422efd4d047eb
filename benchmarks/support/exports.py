"""The models of the inference benchmarks, cached in the work directory."""

import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.jit import _freeze, _trace

import mmtiny
from mmtiny.data.dataset import Dataset
from mmtiny.io.preprocessing import PreprocessConfig, resize_image
from support.peers import import_ultralytics, write_yolo_dataset

ULTRALYTICS_EXPORTS: dict[str, tuple[str, dict[str, Any]]] = {
    "ONNX": (".onnx", {"format": "onnx"}),
    "OpenVINO": ("_openvino_model", {"format": "openvino"}),
    "OpenVINO INT8": ("_openvino_model", {"format": "openvino", "int8": True}),
    "OpenVINO INT8, batch 8": ("_openvino_model", {"format": "openvino", "int8": True, "batch": 8}),
}
CALIBRATION_FRACTION = 0.2


def export_mmtiny_model(
    weights: str, export_format: str, int8: bool, dataset: Dataset, work_directory: Path
) -> Path:
    name = "-".join(Path(weights).with_suffix("").parts[-2:])
    path = work_directory / f"{name}-{export_format}-{'int8' if int8 else 'fp32'}"
    if not path.exists():
        print(mmtiny.export(weights, export_format, path, int8=int8, data=dataset.root), flush=True)
    return path


def create_ultralytics_weights(name: str, dataset: Dataset, work_directory: Path) -> Path:
    """An untrained model for the dataset's classes. It detects few boxes, so it is faster than a trained one."""
    path = work_directory / f"{name}.pt"
    os.environ["YOLO_CONFIG_DIR"] = str(
        work_directory
    )  # Otherwise each timed process would write new settings.
    if not path.exists():
        import_ultralytics()
        network = import_module("ultralytics.nn.tasks").DetectionModel(
            f"{name}.yaml", nc=len(dataset.classes), verbose=False
        )
        pixels = np.stack(
            [
                resize_image(PreprocessConfig(1).read_image(image.file), (320, 320))
                for image in dataset.get_split("val")[:8]
            ]
        )
        # Without real BatchNorm statistics, activations would underflow to denormal numbers, which are slow.
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            network.train()(torch.from_numpy(pixels).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255)
        torch.save({"model": network.eval(), "train_args": {"task": "detect"}}, path)
    return path


def export_ultralytics_model(
    name: str, variant: str, size_hw: tuple[int, int], dataset: Dataset, work_directory: Path
) -> Path:
    """Export the `variant` of `ULTRALYTICS_EXPORTS` with a static input size, which is fastest for Ultralytics."""
    suffix, settings = ULTRALYTICS_EXPORTS[variant]
    weights = create_ultralytics_weights(name, dataset, work_directory)
    path = (
        work_directory
        / f"{name}-{size_hw[0]}x{size_hw[1]}-{'-'.join(variant.replace(',', '').split())}{suffix}"
    )
    if not path.exists():
        if settings.get("int8"):
            yolo_directory = work_directory / f"{dataset.root.name}-yolo"
            if not yolo_directory.exists():
                write_yolo_dataset(dataset, yolo_directory)
            settings = settings | {"data": yolo_directory / "data.yaml", "fraction": CALIBRATION_FRACTION}
        model = import_ultralytics().YOLO(weights)
        # Its OpenVINO export calls functions that torch has made private.
        with patch.multiple(torch.jit, create=True, trace=_trace.trace, freeze=_freeze.freeze):
            shutil.move(model.export(imgsz=size_hw, device="cpu", **settings), path)
    return path
