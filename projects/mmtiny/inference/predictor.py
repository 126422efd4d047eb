"""The inference pipeline that validation, testing and prediction share."""

import math
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.errors import UserError
from mmtiny.inference.backends.base import Backend
from mmtiny.inference.options import InferenceOptions
from mmtiny.inference.scale_estimation import PROBE_SCORE_THRESHOLD, Probe
from mmtiny.inference.scale_selection import ScaleLog, ScaleSelector
from mmtiny.inference.tile_merging import filter_to_tile_core, merge_tile_detections
from mmtiny.inference.tiling import Tile, compute_tiles, round_up_to_stride
from mmtiny.io.image_reader import MAX_DECODER_THREADS
from mmtiny.io.preprocessing import PAD_VALUE, PreprocessConfig, compute_scaled_size
from mmtiny.io.sources import ImageSource, build_array_source, build_file_source
from mmtiny.ops.boxes import clip_boxes, points_to_xyxy
from mmtiny.ops.nms import batched_nms
from mmtiny.structures.detection_array import (
    BOX_COLUMNS,
    HBB_COLUMN_COUNT,
    LABEL_COLUMN,
    OBB_COLUMN_COUNT,
    SCORE_COLUMN,
    get_quads,
    transform_detections,
)
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.concurrency import get_thread_count, map_in_threads

# Counts the network inputs or the decoded windows, whichever are larger.
MAX_BATCH_PIXELS = 32 * 640 * 640


@dataclass
class ImagePrediction:
    """The result of inference on one image.

    Attributes:
        objects: In image pixels, by descending score. Empty if `source.error` is set.
        elapsed_seconds: The time from decoded pixels to final boxes.
    """

    source: ImageSource
    objects: Instances
    elapsed_seconds: float


@dataclass
class _TileTask:
    """One tile in the pipeline.

    Attributes:
        tiles: All tiles of the source; `index` selects this one.
        detections: A detection array in image pixels.
        inputs: The padded (H, W, C) uint8 network input. None for a skipped tile, and after inference.
    """

    source: ImageSource
    tiles: list[Tile]
    index: int
    detections: NDArray
    inputs: NDArray | None = None
    elapsed_seconds: float = 0

    @property
    def tile(self) -> Tile:
        return self.tiles[self.index]


@dataclass(frozen=True, eq=False)
class Predictor:
    """Tiled inference, with decoding, the network and merging running concurrently.

    A predictor is immutable and keeps no scale estimate between calls, so threads can share it.

    Attributes:
        scale_factors: The estimates of `with_estimated_scales`, by image group.
        preprocess: The model's preprocessing with `options` applied.
    """

    backend: Backend
    options: InferenceOptions = field(default_factory=InferenceOptions)
    scale_factors: Mapping[Hashable, float] = MappingProxyType({})
    preprocess: PreprocessConfig = field(init=False)
    _scale_log: ScaleLog = field(default_factory=ScaleLog, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "preprocess", self.options.apply_to(self.metadata.preprocess))

    @property
    def metadata(self) -> ModelMetadata:
        return self.backend.metadata

    @property
    def classes(self) -> list[str]:
        return self.metadata.classes

    def with_options(self, **changes: Any) -> Self:
        """Return a predictor on the same backend, with these fields of `InferenceOptions` changed."""
        return type(self)(self.backend, replace(self.options, **changes))

    def with_estimated_scales(self, images: Sequence[ImageRecord]) -> Self:
        """Return a predictor with fixed scale estimates for `images`, so that every shard uses the same ones."""
        if not self.options.estimate_scale:
            return self
        selector = self.create_scale_selector()
        selector.estimate_dataset(images)
        return replace(self, scale_factors=MappingProxyType(selector.factors))

    def compute_scale_xy(self, source: ImageSource) -> tuple[float, float]:
        """The (x, y) resize factors from image pixels to input pixels."""
        if source.scale_xy is None:
            next(self.create_scale_selector().assign_scales([source]))
        if source.scale_xy is None:
            raise source.error or UserError(f"{source.image.name} has no scale.")
        return source.scale_xy

    def compute_scale(self, source: ImageSource) -> float:
        """The geometric mean of the source's two resize factors."""
        return math.sqrt(math.prod(self.compute_scale_xy(source)))

    def count_input_pixels(self, source: ImageSource) -> int:
        """The total area of the source's padded tiles."""
        tiles = self._compute_tiles(source.image.size_wh, self.compute_scale_xy(source))
        return sum(math.prod(self._compute_padded_size(tile.size_wh)) for tile in tiles)

    def predict_image(self, image: ImageSource | NDArray, score_threshold: float = 0) -> Instances:
        """Run inference on one image with minimal latency. An unreadable image raises UserError."""
        source = image if isinstance(image, ImageSource) else build_array_source(image, self.preprocess)
        tasks = list(self._create_tasks([source]))
        if len(tasks) > 1:
            prediction = next(self.predict_sources([source], score_threshold))
        else:
            tasks = self._run_batch([self._read_tile(tasks[0])], score_threshold, low_latency=True)
            prediction = self._merge_tiles(tasks, score_threshold)
        return raise_on_source_error(prediction).objects

    def predict_records(
        self, images: Iterable[ImageRecord], low_latency: bool = False
    ) -> Generator[ImagePrediction]:
        """`predict_sources` for dataset images, with no score threshold. An unreadable file raises UserError."""
        sources = (build_file_source(image, self.preprocess) for image in images)
        with closing(self.predict_sources(sources, low_latency=low_latency)) as predictions:
            yield from map(raise_on_source_error, predictions)

    def predict_sources(
        self,
        sources: Iterable[ImageSource],
        score_threshold: float = 0,
        low_latency: bool = False,
        on_tile: Callable[[ImageSource, float], None] = lambda source, fraction: None,
    ) -> Generator[ImagePrediction]:
        """Yield a prediction for each source, in order. A read error is stored in `source.error`.

        Args:
            low_latency: Run one tile at a time on all cores. This lowers the throughput, and gives the latency
                at batch size 1.
            on_tile: Called after each tile with the completed fraction of its source.
        """
        batch_size = 1 if low_latency else self.backend.batch_size
        stream_count = 0 if low_latency else self.backend.stream_count
        decoder_count = min(max(get_thread_count() // 2, 1), MAX_DECODER_THREADS)
        run_batch = partial(self._run_batch, score_threshold=score_threshold, low_latency=low_latency)
        decoded_tasks = map_in_threads(self._read_tile, self._create_tasks(sources), decoder_count)
        batches = map_in_threads(run_batch, _group_into_batches(decoded_tasks, batch_size), stream_count)
        completed: list[_TileTask] = []
        with closing(decoded_tasks), closing(batches):
            for task in (task for batch in batches for task in batch):
                completed.append(task)
                on_tile(task.source, len(completed) / len(task.tiles))
                if len(completed) == len(task.tiles):
                    yield self._merge_tiles(completed, score_threshold)
                    completed = []

    def pad_image(self, pixels: NDArray, size_hw: tuple[int, int] | None = None) -> NDArray:
        """Pad (H, W, C) uint8 pixels at the right and bottom to `size_hw`, or to a valid input size."""
        height, width = pixels.shape[:2]
        shape = (*(size_hw or self._compute_padded_size((height, width))), self.preprocess.channels)
        if pixels.shape == shape:
            return pixels
        inputs = np.full(shape, PAD_VALUE, np.uint8)
        inputs[:height, :width] = pixels
        return inputs

    def _compute_padded_size(self, size: tuple[int, int]) -> tuple[int, ...]:
        min_length = self.preprocess.fixed_input_size or 0
        return tuple(max(round_up_to_stride(length), min_length) for length in size)

    def _compute_tiles(self, size_wh: tuple[int, int], scale_xy: tuple[float, float]) -> list[Tile]:
        preprocess = self.preprocess
        return compute_tiles(size_wh, scale_xy, preprocess.max_object_size, preprocess.fixed_input_size)

    def create_scale_selector(self) -> ScaleSelector:
        return ScaleSelector(
            self.preprocess, self.options, self._score_probe, self.scale_factors, self._scale_log
        )

    def _create_tasks(self, sources: Iterable[ImageSource]) -> Iterator[_TileTask]:
        no_detections = np.zeros((0, OBB_COLUMN_COUNT if self.metadata.oriented else HBB_COLUMN_COUNT))
        for source in self.create_scale_selector().assign_scales(sources):
            tiles = self._compute_tiles(source.image.size_wh, source.scale_xy or (1, 1))
            for index in range(len(tiles)):
                yield _TileTask(source, tiles, index, no_detections)

    def _score_probe(self, probe: Probe, factor: float) -> NDArray:
        """The (N,) detection scores in the probe's window at `factor` times its default scale."""
        source, window, (scale_x, scale_y) = probe
        window_wh = (window[2] - window[0], window[3] - window[1])
        size_wh = compute_scaled_size(window_wh, (scale_x * factor, scale_y * factor))
        try:
            pixels = source.read_window(window, size_wh)
        except UserError, MemoryError, cv2.error:  # It is reported when the source's tiles are read.
            return np.zeros(0)
        scores = [np.zeros(0)]
        for tile in self._compute_tiles(size_wh, (1, 1)):
            left, top, right, bottom = tile.window
            crop = pixels[top:bottom, left:right]
            if not _is_uniform(crop):
                images = np.stack([self.pad_image(crop)])
                (detections,) = self.backend.predict_batch(
                    images, [tile.size_wh], PROBE_SCORE_THRESHOLD, False
                )
                scores.append(filter_to_tile_core(tile, detections)[:, SCORE_COLUMN])
        return np.concatenate(scores)

    def _read_tile(self, task: _TileTask) -> _TileTask:
        source = task.source
        try:
            if source.error is None and not source.is_fully_masked(task.tile.window):
                pixels = source.read_window(task.tile.window, task.tile.size_wh)
                task.inputs = None if _is_uniform(pixels) else self.pad_image(pixels)
        except UserError as error:
            source.error = error
        except (MemoryError, cv2.error) as error:
            if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                raise
            source.error = UserError(
                f"{source.image.path or source.image.name} needs more memory than is available. "
                "Split the image, or free memory."
            )
        return task

    def _run_batch(
        self, batch: list[_TileTask], score_threshold: float, low_latency: bool
    ) -> list[_TileTask]:
        tasks = [task for task in batch if task.inputs is not None]
        if not tasks:
            return batch
        start_time = time.perf_counter()
        sizes_wh = [task.tile.size_wh for task in tasks]
        images = np.stack([np.asarray(task.inputs) for task in tasks])
        detections = self.backend.predict_batch(images, sizes_wh, score_threshold, low_latency)
        if self.options.flip_tta:
            for image, (width, _) in zip(images, sizes_wh, strict=True):
                image[:, :width] = image[:, :width][:, ::-1]
            flipped = self.backend.predict_batch(images, sizes_wh, score_threshold, low_latency)
            detections = list(map(self._merge_flipped, detections, flipped, sizes_wh, strict=True))
        for task, tile_detections in zip(tasks, detections, strict=True):
            task.detections = filter_to_tile_core(task.tile, tile_detections)
            task.inputs = None
            task.elapsed_seconds = (time.perf_counter() - start_time) / len(tasks)
        return batch

    def _merge_flipped(self, detections: NDArray, flipped: NDArray, size_wh: tuple[int, int]) -> NDArray:
        combined = np.concatenate([detections, transform_detections(flipped, (-1, 1), (size_wh[0], 0))])
        return combined[batched_nms(combined, self.metadata.postprocess.iou_threshold)]

    def _merge_tiles(self, tasks: list[_TileTask], score_threshold: float) -> ImagePrediction:
        start_time = time.perf_counter()
        source = tasks[0].source
        detections = merge_tile_detections(
            tasks[0].tiles, [task.detections for task in tasks], self.metadata.postprocess.iou_threshold
        )
        detections = detections[
            detections[:, SCORE_COLUMN] >= (math.inf if source.error else score_threshold)
        ]
        quads = get_quads(detections) if self.metadata.oriented else None
        boxes = (
            detections[:, BOX_COLUMNS]
            if quads is None
            else clip_boxes(points_to_xyxy(quads), source.image.size_wh)
        )
        objects = Instances.from_detections(
            boxes, detections[:, LABEL_COLUMN].astype(np.int64), detections[:, SCORE_COLUMN], quads
        )
        elapsed_seconds = time.perf_counter() - start_time + sum(task.elapsed_seconds for task in tasks)
        return ImagePrediction(source, objects, elapsed_seconds)


def raise_on_source_error(prediction: ImagePrediction) -> ImagePrediction:
    """Raise the error of the prediction's source, if it has one; otherwise return `prediction`."""
    if prediction.source.error:
        raise prediction.source.error
    return prediction


def _is_uniform(pixels: NDArray) -> bool:
    """Whether all pixels are equal, as in a no-data region. The subsampled test is a fast early exit."""
    first_pixel = pixels[0, 0]
    return bool(
        (pixels[::32, ::32] == first_pixel).all()
        and (pixels == pixels[0]).all()
        and (pixels[0] == first_pixel).all()
    )


def _group_into_batches(tasks: Iterable[_TileTask], max_batch_size: int) -> Iterator[list[_TileTask]]:
    """Batch consecutive tiles of equal padded size. The first batch has size 1, so the network starts early."""
    batch: list[_TileTask] = []
    batch_size = 1
    previous_size_wh = (0, 0)
    pixel_count = 0
    for task in tasks:
        size_wh = round_up_to_stride(task.tile.size_wh[0]), round_up_to_stride(task.tile.size_wh[1])
        if batch and size_wh != previous_size_wh:
            yield batch
            batch = []
            pixel_count = 0
        batch.append(task)
        previous_size_wh = size_wh
        left, top, right, bottom = task.tile.window
        pixel_count += max(math.prod(size_wh), (right - left) * (bottom - top))
        if len(batch) >= batch_size or pixel_count >= MAX_BATCH_PIXELS:
            yield batch
            batch = []
            batch_size = max_batch_size
            pixel_count = 0
    if batch:
        yield batch
