"""The OpenVINO backend, on the CPU. An export is an .xml file and a .bin file."""

import threading
import time
from collections import OrderedDict, defaultdict
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from numpy.typing import NDArray

from mmtiny.checkpoints.metadata import METADATA_KEY, ModelMetadata
from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.errors import UserError
from mmtiny.inference.backends.base import MAX_STREAMS, OUTPUT_NAMES, ExportBackend
from mmtiny.utils.concurrency import get_thread_count
from mmtiny.utils.hashing import hash_file
from mmtiny.utils.process import has_cpu_feature

MAX_COMPILED_MODELS = 6
Shape = tuple[int, ...]


def get_xml_path(path: Path) -> Path:
    """The .xml file of an export, whose `path` is either that file or a directory."""
    return path if path.suffix.lower() == ".xml" else path / "model.xml"


class OpenVinoBackend(ExportBackend):
    """Compiles the model on demand, for static or dynamic input shapes.

    Attributes:
        compiled_models: An LRU cache of each compiled model and its idle inference requests, by
            (shape or None for dynamic shapes, low_latency).
    """

    name = "OpenVINO"

    def __init__(self, path: Path) -> None:
        self._core = import_without_telemetry("openvino").Core()
        # Two callers per OpenVINO stream: one has a request queued while the other runs NMS.
        self.stream_count = 2 * min(get_thread_count(), MAX_STREAMS)
        xml_path = get_xml_path(path)
        weights_path = xml_path.with_suffix(".bin")
        try:
            self.model = self._core.read_model(xml_path.read_bytes(), weights_path.read_bytes())
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"{path} is not a complete OpenVINO export. It needs {xml_path} and {weights_path.name}, "
                "as `mmtiny export` wrote them."
            ) from error
        has_metadata = self.model.has_rt_info(METADATA_KEY)
        metadata_json = self.model.get_rt_info(METADATA_KEY).astype(str) if has_metadata else None
        self.metadata = ModelMetadata.from_json(metadata_json, path)
        if hash_file(weights_path) != self.metadata.weights_hash:
            raise UserError(
                f"{weights_path} is corrupt, or belongs to another export than {xml_path}. Copy both again."
            )
        # OpenVINO has been reported to crash when AMX runs INT8 with dynamic shapes.
        self.requires_static_shapes = self.metadata.precision == "int8" and has_cpu_feature("amx_int8")
        self.compiled_models: OrderedDict[tuple[Shape | None, bool], tuple[Any, SimpleQueue]] = OrderedDict()
        self._inference_seconds: defaultdict[Shape, float] = defaultdict(float)
        self._compile_seconds = 0.0
        self._lock = threading.Lock()

    @staticmethod
    def matches_path(path: Path) -> bool:
        return get_xml_path(path).is_file()

    @staticmethod
    def get_main_file(path: Path) -> Path:
        return get_xml_path(path)

    def run_network(self, images: NDArray, low_latency: bool) -> tuple[NDArray, NDArray]:
        compiled_model, idle_requests = self._get_compiled_model(images.shape, low_latency)
        start_time = time.perf_counter()
        try:
            request = idle_requests.get_nowait()
        except Empty:
            request = compiled_model.create_infer_request()
        outputs = request.infer([images], share_inputs=True)
        idle_requests.put(request)
        self._inference_seconds[images.shape] += time.perf_counter() - start_time
        return outputs[OUTPUT_NAMES[0]], outputs[OUTPUT_NAMES[1]]

    def _get_compiled_model(self, shape: Shape, low_latency: bool) -> tuple[Any, SimpleQueue]:
        """A model compiled for a static shape runs up to twice as fast as the dynamic one.

        The first shape is compiled immediately, as most jobs have only one. Another shape is compiled once its
        inference time would have amortized the compilation.
        """
        with self._lock:
            is_static = (
                self.requires_static_shapes
                or (shape, low_latency) in self.compiled_models
                or self._inference_seconds[shape] >= 2 * self._compile_seconds
            )
            key = (shape if is_static else None, low_latency)
            if key not in self.compiled_models:
                start_time = time.perf_counter()
                self.compiled_models[key] = (self._compile_model(*key), SimpleQueue())
                self._compile_seconds = time.perf_counter() - start_time
            self.compiled_models.move_to_end(key)
            if len(self.compiled_models) > MAX_COMPILED_MODELS:
                (evicted_shape, _), _ = self.compiled_models.popitem(last=False)
                self._inference_seconds.pop(evicted_shape or (), None)
            return self.compiled_models[key]

    def _compile_model(self, shape: Shape | None, low_latency: bool) -> Any:
        model = self.model.clone()
        if shape:
            model.reshape(list(shape))
        properties = {
            "NUM_STREAMS": str(1 if low_latency else self.stream_count // 2),
            "INFERENCE_NUM_THREADS": get_thread_count(),
            "ENABLE_CPU_PINNING": False,  # Concurrent processes would pin themselves to the same cores.
            # The default is 16-bit on some CPUs, which is not the precision that the export was verified in.
            "INFERENCE_PRECISION_HINT": "f32",
        }
        return self._core.compile_model(model, "CPU", properties)
