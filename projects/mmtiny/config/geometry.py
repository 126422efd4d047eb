"""Derives the image scale, crop size and feature pyramid levels from a dataset's box sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mmengine.config import Config
from numpy.typing import NDArray

from mmtiny.config.validation import validate_positive_int
from mmtiny.data.dataset import Dataset, compute_input_box_sizes
from mmtiny.errors import UserError
from mmtiny.io.declared_pixel_sizes import PixelSizeReader
from mmtiny.io.pixel_size import PixelSize
from mmtiny.io.preprocessing import MAX_SCALE, SIZE_DIVISOR, PreprocessConfig
from mmtiny.io.sources import read_gsd
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.config_tree import iter_nested_dicts

MAX_SAMPLED_IMAGES = 100
GSD_PERCENTILES = (10, 90)

# A box's size is its long side, in pixels.
CROP_TO_BOX_RATIO = 1.7
CROP_SIZE_RANGE = (128, 640)
# Images are downscaled until the median box has the target size, subject to the two minimums.
TARGET_BOX_SIZE = 36
MIN_SMALL_BOX_SIZE = 12
MIN_IMAGE_SIZE = 256
# Tiles overlap by the box size at this percentile. Larger boxes are merged from fragments.
MAX_OBJECT_SIZE_PERCENTILE = 99.5
SUPPORTED_LEVELS = (4, 8, 16, 32)
DEFAULT_LEVELS = (8, 16)
# Stride 4 is added if 25% of the boxes are below TINY_BOX_SIZE, and stride 32 if 5% exceed LARGE_BOX_SIZE.
TINY_BOX_SIZE = 10
LARGE_BOX_SIZE = 160


def record_training_scale(
    dataset: Dataset, preprocess: PreprocessConfig, declared_gsd: float | None
) -> PreprocessConfig:
    """`preprocess` with the training images' size range, and their pixel size range if most of them have one."""
    sizes = [max(image.size_wh) for image in dataset.get_split("train")]
    preprocess = replace(preprocess, max_train_image_size=max(sizes), min_train_image_size=min(sizes))
    sampled_images = _sample_training_images(dataset)
    fallback = PixelSize(declared_gsd, declared_gsd, "ground") if declared_gsd else None
    reader = PixelSizeReader()
    values_by_plane = defaultdict(list)
    for image in sampled_images:
        if size := reader.read_with_annotations(image) or fallback:
            values_by_plane[size.plane].append(
                math.sqrt(size.x * size.y) / preprocess.compute_scale(image.size_wh)
            )
    for plane, values in values_by_plane.items():
        if 2 * len(values) >= len(sampled_images):
            min_gsd, max_gsd = np.percentile(values, GSD_PERCENTILES).tolist()
            return replace(preprocess, gsd_range=(min_gsd, max_gsd), pixel_size_plane=plane)
    return preprocess


def is_overhead(dataset: Dataset) -> bool:
    """Whether the annotation format implies nadir images, or most training images are georeferenced."""
    if dataset.overhead:
        return True
    sampled_images = _sample_training_images(dataset)
    return 2 * sum(read_gsd(image.file) is not None for image in sampled_images) > len(sampled_images)


def _sample_training_images(dataset: Dataset) -> list[ImageRecord]:
    images = dataset.get_split("train")
    return images[:: len(images) // MAX_SAMPLED_IMAGES + 1]


@dataclass(frozen=True)
class Geometry:
    """Sizes are in input pixels. `crop_size` is None for a pipeline without crops."""

    input_size: int | None
    scale: float
    crop_size: int | None
    levels: tuple[int, ...]
    max_object_size: int


def fit_geometry(cfg: Config, images: Sequence[ImageRecord]) -> Geometry:
    """Use the values that `cfg` sets, and derive the others from the box sizes of `images`."""
    has_crops = any(transform["type"] == "ObjectCrop" for transform in cfg.train_pipeline)
    input_size = validate_positive_int("input_size", cfg.input_size, SIZE_DIVISOR)
    scale = _get_configured_scale(cfg)
    if scale is None:
        scale = _fit_scale(images) if has_crops and not input_size else 1.0
    box_sizes = _compute_long_sides(images, PreprocessConfig(1, input_size, scale=scale))
    min_crop_size = validate_positive_int("min_crop_size", cfg.get("min_crop_size"), SIZE_DIVISOR) or 0
    crop_size = validate_positive_int("crop_size", cfg.get("crop_size"), SIZE_DIVISOR)
    crop_size = crop_size or max(_fit_crop_size(box_sizes), min_crop_size)
    levels = get_configured_levels(cfg) or _fit_levels(box_sizes)
    max_object_size = math.ceil(np.percentile(box_sizes, MAX_OBJECT_SIZE_PERCENTILE, method="higher"))
    return Geometry(
        input_size, scale, crop_size if has_crops else None, levels, max(max_object_size, SIZE_DIVISOR)
    )


def get_model_levels(model: dict[str, Any]) -> tuple[int, ...] | None:
    """The strides of a derived model config, or None if the architecture's are fixed."""
    return next((tuple(node["levels"]) for node in iter_nested_dicts(model) if node.get("levels")), None)


def get_configured_levels(cfg: Config) -> tuple[int, ...] | None:
    """The validated top-level key `levels`."""
    levels = cfg.get("levels")
    if levels is None:
        return None
    levels = tuple(levels) if isinstance(levels, list | tuple) else (levels,)
    consecutive_levels = [SUPPORTED_LEVELS[start:][: len(levels)] for start in range(len(SUPPORTED_LEVELS))]
    if not levels or levels not in consecutive_levels:
        raise UserError(
            f"levels is {cfg.levels!r}. Use consecutive strides from {list(SUPPORTED_LEVELS)}, such as [8,16]."
        )
    if not any("levels" in node for node in iter_nested_dicts(cfg.model)):
        raise UserError("levels is set, but this model's are fixed. Omit it, or use speck.")
    return tuple(map(int, levels))


def _get_configured_scale(cfg: Config) -> float | None:
    scale = cfg.get("image_scale")
    if scale is None:
        return None
    if not isinstance(scale, int | float) or not 0 < scale <= MAX_SCALE:
        raise UserError(f"image_scale is {scale!r}. Use a number above 0 and up to {MAX_SCALE}.")
    if cfg.input_size:
        raise UserError("image_scale and input_size both resize the images. Set one of them.")
    return float(scale)


def _compute_long_sides(images: Sequence[ImageRecord], preprocess: PreprocessConfig) -> NDArray:
    long_sides = compute_input_box_sizes(images, preprocess).max(1)
    return long_sides if len(long_sides) else np.array([SIZE_DIVISOR])


def _fit_scale(images: Sequence[ImageRecord]) -> float:
    """A resize factor of at most 1, in half octaves. Unlike a fixed size, it also suits larger images."""
    box_sizes = _compute_long_sides(images, PreprocessConfig(1))
    small_size, median_size, large_size = np.percentile(box_sizes, (5, 50, 90))
    image_size = np.median([max(image.size_wh) for image in images])
    target_scale = max(TARGET_BOX_SIZE / median_size, MIN_IMAGE_SIZE / image_size)
    max_scale = CROP_SIZE_RANGE[1] / (CROP_TO_BOX_RATIO * large_size)
    # The lower bound has priority: a box that is too small is undetectable, but a large one is only truncated.
    scale = max(min(target_scale, max_scale), MIN_SMALL_BOX_SIZE / small_size)
    half_octaves = round(2 * math.log2(scale))
    return min(round(2 ** (half_octaves / 2), 4), 1.0)


def _fit_crop_size(box_sizes: NDArray) -> int:
    crop_size = np.clip(np.percentile(box_sizes, 90) * CROP_TO_BOX_RATIO, *CROP_SIZE_RANGE)
    return round(crop_size / SIZE_DIVISOR) * SIZE_DIVISOR


def _fit_levels(box_sizes: NDArray) -> tuple[int, ...]:
    small_size, large_size = np.percentile(box_sizes, (25, 95))
    levels: tuple[int, ...] = DEFAULT_LEVELS
    if small_size < TINY_BOX_SIZE:
        levels = (4, *levels)
    if large_size > LARGE_BOX_SIZE:
        levels = (*levels, 32)
    return levels
