"""`mmtiny data check`: dataset statistics and diagnostics, for which every image is decoded."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.dataset import Dataset, compute_input_box_sizes, count_boxes
from mmtiny.data.splits.leakage import report_duplicates, report_split_leaks
from mmtiny.errors import UserError
from mmtiny.io.image_reader import compute_decoder_thread_count, read_pixels
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.concurrency import map_in_threads
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.logging import Progress

STRIDES = (8, 16, 32)
MIN_BOXES_PER_CLASS = 50


def check_dataset(
    dataset: Dataset,
    fused: bool = False,
    strides: Sequence[int] = STRIDES,
    preprocess: PreprocessConfig | None = None,
) -> dict[str, Any]:
    """Add to `dataset.diagnostics`, and return the result of `mmtiny.check_data`.

    Args:
        fused: Also decode and validate the infrared image of each pair.
        strides: The model's ascending strides, which are the bin edges of the box size histogram.
        preprocess: Measure boxes after this resizing. By default, they are measured in original pixels.
    """
    diagnostics = dataset.diagnostics
    images = list(dataset)
    pixel_hashes = _compute_pixel_hashes(dataset, fused)
    report_duplicates(dataset, pixel_hashes)
    report_split_leaks(dataset, pixel_hashes)
    for split in dataset.splits:
        dataset.report_missing_classes(split)
    box_counts = count_boxes(images, len(dataset.classes))
    for label, name in enumerate(dataset.classes):
        if box_counts[label] < MIN_BOXES_PER_CLASS:
            diagnostics.add(DiagnosticCode.RARE_CLASS, name, min_count=MIN_BOXES_PER_CLASS)
    if not images:
        diagnostics.add(DiagnosticCode.NO_USABLE_IMAGE, dataset.root)
    if dataset.find_band_conflicts():
        diagnostics.add(DiagnosticCode.BAND_COUNT_CONFLICT, dataset.root)
    short_sides = compute_input_box_sizes(images, preprocess or PreprocessConfig(1)).min(axis=1)
    diagnostics.add(
        DiagnosticCode.BOX_BELOW_STRIDE, count=(short_sides < strides[0]).sum(), stride=strides[0]
    )
    return {
        "root": str(dataset.root),
        "format": dataset.format.title if dataset.format else "none",
        "source": dataset.source,
        "images": len(images),
        "boxes": int(box_counts.sum()),
        "classes": dataset.classes,
        "listed_images": dataset.listed_image_count,
        "listed_boxes": dataset.listed_box_count,
        "images_without_objects": sum(not len(image.objects) for image in images),
        "difficult_boxes": _count_ignore_type(images, IgnoreType.DIFFICULT),
        "ignore_regions": _count_ignore_type(images, IgnoreType.REGION),
        "splits": {split: _summarize_split(dataset, split) for split in dataset.splits},
        "short_sides": _build_size_histogram(short_sides, strides),
        "warnings": [str(diagnostic) for diagnostic in diagnostics.values() if not diagnostic.is_error],
        "errors": [str(diagnostic) for diagnostic in diagnostics.values() if diagnostic.is_error],
    }


def _count_ignore_type(images: Sequence[ImageRecord], ignore_type: IgnoreType) -> int:
    return sum(int((image.objects.ignore_types == ignore_type).sum()) for image in images)


def _summarize_split(dataset: Dataset, split: str) -> dict[str, Any]:
    images = dataset.splits[split]
    box_counts = count_boxes(images, len(dataset.classes))
    return {
        "images": len(images),
        "boxes": int(box_counts.sum()),
        "classes": dict(zip(dataset.classes, box_counts.tolist(), strict=True)),
    }


def _build_size_histogram(sizes: NDArray, strides: Sequence[int]) -> dict[str, int]:
    histogram = {}
    for low, high in pairwise([0, *strides, np.inf]):
        bin_name = f"{low} to {high} px" if high < np.inf else f"{low} px and up"
        histogram[bin_name] = int(((sizes >= low) & (sizes < high)).sum())
    return histogram


def _compute_pixel_hashes(dataset: Dataset, fused: bool) -> list[str]:
    """Hash the decoded pixels, so that a copy in another file format matches, and report undecodable images."""

    def hash_image(image: ImageRecord) -> str | UserError:
        try:
            pixels = np.ascontiguousarray(read_pixels(image.file, image.frame))
            if fused and dataset.pair:
                PreprocessConfig(image.band_count + 1, pair=dataset.pair).read_image(image.file, image.frame)
        except UserError as error:
            return error
        return f"{pixels.shape}{hashlib.sha256(pixels.data).hexdigest()}"

    images = list(dataset)
    hashes = []
    with Progress("Checking") as progress:
        results = map_in_threads(hash_image, images, compute_decoder_thread_count(images))
        for index, result in enumerate(results):
            if isinstance(result, UserError):
                dataset.diagnostics.add(DiagnosticCode.INVALID_IMAGE, result)
                hashes.append(str(index))  # A placeholder that matches no other image.
            else:
                hashes.append(result)
            progress.update((index + 1) / len(images))
    return hashes
