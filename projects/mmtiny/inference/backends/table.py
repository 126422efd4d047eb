"""The backends that run exports, by format name."""

from mmtiny.inference.backends.base import ExportBackend
from mmtiny.inference.backends.onnxruntime import OnnxBackend
from mmtiny.inference.backends.openvino import OpenVinoBackend

# The first backend that matches a path is used.
EXPORT_BACKENDS: dict[str, type[ExportBackend]] = {
    "openvino": OpenVinoBackend,
    "onnx": OnnxBackend,
}
