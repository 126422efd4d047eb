"""Visualization of a dataset's annotations and augmented training samples. Imports torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from mmengine.config import Config
from PIL import Image

from mmtiny.config.dataset import load_config_dataset
from mmtiny.config.derive import derive_config
from mmtiny.data.dataset import validate_output_outside_dataset
from mmtiny.data.options import DataOptions
from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.data.pipeline.training_dataset import TrainingDataset
from mmtiny.data.splits.splitter import apply_splits_file
from mmtiny.errors import UserError
from mmtiny.io.privacy import SOURCES_FILE, has_burned_in_text
from mmtiny.registry import register_models
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType, Instances
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.logging import logger
from mmtiny.utils.outputs import OutputJob
from mmtiny.visualization.drawing import draw_instances, save_image
from mmtiny.visualization.output_plan import VisualizationPlan

# Smaller samples are upscaled by an integer factor.
MIN_DISPLAY_HEIGHT = 320


def browse_dataset(
    cfg: Config,
    output_directory: Path,
    split: str | None,
    count: int,
    overwrite: bool,
    allow_burned_in_text: bool,
) -> None:
    """Write `count` random images to labels/ and `count` training samples to augmented/ in `output_directory`."""
    dataset = apply_splits_file(load_config_dataset(cfg), DataOptions.from_layers(cfg.dataset))
    validate_output_outside_dataset(output_directory, dataset.root)
    for line in dataset.format_summary():
        logger.info(line)
    split_images = dataset.get_split(split or next(iter(dataset.splits)))
    images = _sample_images(split_images, count, cfg.randomness.seed, allow_burned_in_text)

    plan = VisualizationPlan(images, output_directory / "labels", allow_burned_in_text)
    plan.sources_path = output_directory / SOURCES_FILE
    sample_paths = [output_directory / "augmented" / f"{index:03d}.jpg" for index in range(count)]
    job = OutputJob(
        "data browse",
        output_directory,
        [*plan.list_files(), *sample_paths],
        inputs={image.file for image in dataset},
        overwrite=overwrite,
    )
    preprocess = derive_config(cfg, replace(dataset, splits={"train": split_images}))
    register_models()
    with job:
        plan.write_sources_file()
        for index, path in plan.paths.items():
            image = images[index]
            pixels = preprocess.read_image(image.file, image.frame)
            save_image(draw_instances(pixels, image.objects, dataset.classes), path)

        image_cache = ImageCache(images, preprocess, cfg.cache_gb * 1e9, output_directory)
        has_polygons = cfg.dataset.shapes != "boxes"
        samples = TrainingDataset(image_cache, cfg.train_pipeline, cfg.randomness.seed, has_polygons)
        training_progress = 0.0
        for index, path in enumerate(sample_paths):
            save_image(_draw_sample(samples[index, training_progress], dataset.classes), path)
        job.remove_earlier_files()
    logger.info(f"Wrote visualizations to {output_directory}. Ignored boxes are gray.")


def _sample_images(
    images: Sequence[ImageRecord], count: int, seed: int, allow_burned_in_text: bool
) -> list[ImageRecord]:
    """Return up to `count` images in dataset order. Flagged ones are skipped here, as mosaics would include them."""
    diagnostics = Diagnostics()
    is_flagged = cache(has_burned_in_text)
    selected_indices: list[int] = []
    for index in np.random.default_rng(seed).permutation(len(images)):
        if len(selected_indices) == count:
            break
        if not allow_burned_in_text and is_flagged(images[index].file):
            diagnostics.add(DiagnosticCode.BURNED_IN_TEXT_OMITTED, images[index].file_name)
        else:
            selected_indices.append(index)
    if not selected_indices:
        raise UserError(
            "All images are flagged with burned-in text. Pass `allow_burned_in_text=True` to draw them."
        )
    for line in diagnostics.format_lines():
        logger.info(line)
    return [images[index] for index in sorted(selected_indices)]


def _draw_sample(sample: dict[str, np.ndarray], classes: list[str]) -> Image.Image:
    scale = math.ceil(MIN_DISPLAY_HEIGHT / len(sample["img"]))
    instances = Instances(
        np.asarray(sample["gt_bboxes"]) * scale,
        sample["gt_bboxes_labels"],
        np.where(sample["gt_ignore_flags"], IgnoreType.REGION, IgnoreType.NONE),
        outlines=[polygon * scale for polygon in sample.get("gt_outlines", ())],
    )
    return draw_instances(sample["img"].repeat(scale, 0).repeat(scale, 1), instances, classes)
