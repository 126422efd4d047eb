"""The interface of the runtimes that execute a network."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mmtiny.checkpoints.metadata import ModelMetadata

INPUT_NAME = "images"
OUTPUT_NAMES = ("boxes", "scores")
# Each stream has its own activations, which take hundreds of megabytes for a full tile.
MAX_STREAMS = 4
_FIRST_RUN_LOCK = threading.Lock()


class Backend(ABC):
    """Runs a network on batches. Its methods must be thread-safe.

    Attributes:
        name: Shown in reports.
        stream_count: The number of concurrent callers with the best throughput; 0 for the calling thread only.
        batch_size: The batch size with the best throughput.
    """

    name: str
    metadata: ModelMetadata
    device = "cpu"
    stream_count = 0
    batch_size = 1
    _has_run = False

    @abstractmethod
    def run_network(self, images: NDArray, low_latency: bool) -> tuple[NDArray, NDArray]:
        """Return the boxes (B, anchors, 4 or 8) and scores (B, anchors, classes) before NMS.

        Args:
            images: (B, H, W, C) uint8.
            low_latency: No other call is running, so this one may use all cores.
        """

    def compute_complexity(self) -> dict[str, Any]:
        """Return `params`, and `gflops` at `gflops_input_size`."""
        return self.metadata.complexity

    def predict_batch(
        self, images: NDArray, sizes_wh: Sequence[tuple[int, int]], score_threshold: float, low_latency: bool
    ) -> list[NDArray]:
        """Return a detection array for each padded image, clipped to its `sizes_wh` entry, by descending score."""
        # OpenVINO's bindings deadlock if two threads initialize them at once, so the first run is serialized.
        with nullcontext() if self._has_run else _FIRST_RUN_LOCK:
            batch_boxes, batch_scores = self.run_network(images, low_latency)
            self._has_run = True
        return [
            self.metadata.postprocess.postprocess_predictions(boxes, scores, size_wh, score_threshold)
            for boxes, scores, size_wh in zip(batch_boxes, batch_scores, sizes_wh, strict=True)
        ]


class ExportBackend(Backend):
    """A backend for one export format. To add one, subclass this and add a row to `table.EXPORT_BACKENDS`."""

    @abstractmethod
    def __init__(self, path: Path) -> None:
        """Load the export and its `metadata`. A corrupt file raises UserError."""

    @staticmethod
    @abstractmethod
    def matches_path(path: Path) -> bool:
        """Whether `path` is an export in this format. It must not import the runtime."""

    @staticmethod
    def get_main_file(path: Path) -> Path:
        """The file of the export that contains its metadata."""
        return path
