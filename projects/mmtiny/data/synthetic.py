"""A seeded synthetic dataset of small shapes on a cluttered background, for the demo and the tests."""

from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmtiny.data.formats.coco import write_coco
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.outputs import wrap_write_errors

CLASSES = ("disc", "square", "cross")
OBJECT_SIZE_RANGE = (10, 28)
GRID_MARGIN = 12


def generate_image(
    rng: np.random.Generator, size_wh: tuple[int, int], sides: tuple[int, int] = OBJECT_SIZE_RANGE
) -> tuple[Image.Image, Instances]:
    """Draw shapes in distinct grid cells, so that none is occluded. Color is independent of the class."""
    background = rng.integers(30, 120, (6, 6, 3), dtype=np.uint8)
    image = Image.fromarray(background).resize(size_wh, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(4):
        endpoints = (rng.random(4) * (*size_wh, *size_wh)).tolist()
        draw.line(endpoints, tuple(rng.integers(60, 170, 3).tolist()), width=2)

    cell_size = sides[1] + GRID_MARGIN
    column_count = size_wh[0] // cell_size
    cell_count = column_count * (size_wh[1] // cell_size)
    shuffled_cells = rng.permutation(cell_count)
    object_count = rng.integers(2, cell_count // 4 + 4)
    cells = shuffled_cells[:object_count]
    labels = rng.integers(len(CLASSES), size=len(cells))
    boxes = []
    for cell, label in zip(cells, labels, strict=True):
        size = int(rng.integers(*sides))
        row, column = divmod(cell, column_count)
        left, top = (np.array([column, row]) * cell_size + rng.integers(1, cell_size - size, 2)).tolist()
        color = tuple(rng.integers(150, 256, 3).tolist())
        _draw_shape(draw, CLASSES[label], left, top, size, color)
        boxes.append((left, top, left + size, top + size))

    noise = rng.normal(0, 5, (*size_wh[::-1], 3))
    pixels = (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels), Instances(np.array(boxes, float), labels, np.zeros(len(labels), np.int8))


def _draw_shape(
    draw: ImageDraw.ImageDraw, class_name: str, left: int, top: int, size: int, color: tuple[int, ...]
) -> None:
    # Pillow's right and bottom coordinates are inclusive.
    right = left + size - 1
    bottom = top + size - 1
    match class_name:
        case "disc":
            draw.ellipse((left, top, right, bottom), color)
        case "square":
            draw.rectangle((left, top, right, bottom), color)
        case "cross":
            inset = size // 3
            draw.rectangle((left + inset, top, right - inset, bottom), color)
            draw.rectangle((left, top + inset, right, bottom - inset), color)


def write_scenes(
    root: Path,
    counts: dict[str, int],
    size_wh: tuple[int, int] = (320, 256),
    seed: int = 0,
    sides: tuple[int, int] = OBJECT_SIZE_RANGE,
) -> None:
    """Write a COCO dataset with `counts[split]` images in each split.

    Args:
        sides: The minimum (inclusive) and maximum (exclusive) object size in pixels.
    """
    rng = np.random.default_rng(seed)
    for split, image_count in counts.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        records = []
        for index in range(image_count):
            image, instances = generate_image(rng, size_wh, sides)
            path = root / split / f"{split}_{index:04d}.jpg"
            records.append(ImageRecord(path.name, instances, size_wh=size_wh))
            encoded = BytesIO()  # Pillow does not report a short write.
            image.save(encoded, "JPEG", quality=92)
            with wrap_write_errors(path):
                path.write_bytes(encoded.getvalue())
        annotation_path = root / "annotations" / f"{split}.json"
        write_coco(annotation_path, records, CLASSES, {"description": "synthetic scenes"})
