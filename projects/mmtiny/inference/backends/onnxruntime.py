"""The ONNX Runtime backend, on the CPU."""

import threading
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mmtiny.checkpoints.metadata import METADATA_KEY, ModelMetadata
from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.errors import UserError
from mmtiny.inference.backends.base import INPUT_NAME, MAX_STREAMS, OUTPUT_NAMES, ExportBackend
from mmtiny.utils.concurrency import get_thread_count
from mmtiny.utils.process import has_cpu_feature

# An ONNX file starts with the protobuf tag of its first field, `ir_version`.
ONNX_SIGNATURE = b"\x08"


class OnnxBackend(ExportBackend):
    name = "ONNX Runtime"

    def __init__(self, path: Path) -> None:
        self.stream_count = min(get_thread_count(), MAX_STREAMS)
        self._runtime = import_without_telemetry("onnxruntime")
        self._serialized_model = path.read_bytes()
        self._sessions: dict[bool, Any] = {}
        self._lock = threading.Lock()
        try:
            properties = self._get_session(low_latency=False).get_modelmeta().custom_metadata_map
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise UserError(f"{path} is corrupt, or is not an ONNX file: {error}. Export again.") from error
        self.metadata = ModelMetadata.from_json(properties.get(METADATA_KEY), path)

    @staticmethod
    def matches_path(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(1) == ONNX_SIGNATURE or path.suffix.lower() == ".onnx"

    def run_network(self, images: NDArray, low_latency: bool) -> tuple[NDArray, NDArray]:
        boxes, scores = self._get_session(low_latency).run(OUTPUT_NAMES, {INPUT_NAME: images})
        return boxes, scores

    def _get_session(self, low_latency: bool) -> Any:
        with self._lock:
            if low_latency not in self._sessions:
                self._sessions[low_latency] = self._create_session(low_latency)
            return self._sessions[low_latency]

    def _create_session(self, low_latency: bool) -> Any:
        options = self._runtime.SessionOptions()
        # The streams share the session's thread pool, and each calling thread also computes.
        options.intra_op_num_threads = get_thread_count() - (0 if low_latency else self.stream_count - 1)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not has_cpu_feature("vnni"):  # The faster INT8 kernels would overflow.
            options.add_session_config_entry("session.x64quantprecision", "1")
        return self._runtime.InferenceSession(self._serialized_model, options, ["CPUExecutionProvider"])
