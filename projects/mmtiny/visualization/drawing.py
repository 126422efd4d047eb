"""Drawing boxes, polygons and captions on images."""

import colorsys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from mmtiny.io.preprocessing import PreprocessConfig, compute_scaled_size, limit_size, resize_image
from mmtiny.io.sources import ImageSource, build_file_source
from mmtiny.ops.boxes import compute_box_intersections, compute_square_window
from mmtiny.structures.image import ImageRecord, Window
from mmtiny.structures.instances import ANY_CLASS, IgnoreType, Instances
from mmtiny.utils.outputs import write_output
from mmtiny.visualization.fonts import paste_text_line, render_text

MAX_IMAGE_SIZE = 4096
MAX_CAPTIONS = 60
# Line width and font size grow by their base values for every this many pixels of the longer side.
STYLE_REFERENCE_SIZE = 800
BASE_FONT_SIZE = 11
# Above this magnification, lines are one pixel wider.
THICK_LINE_SCALE = 1.5
# The golden ratio spaces the hues of any number of classes evenly.
HUE_STEP = 0.618
GRAY = (170, 170, 170)


@cache
def _get_class_color(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(0.3 + label * HUE_STEP, 0.75, 1)
    return tuple(round(255 * channel) for channel in rgb)


def draw_instances(
    pixels: NDArray, instances: Instances, classes: Sequence[str], original_width: int | None = None
) -> Image.Image:
    """Draw `instances` on the (H, W, C) uint8 `pixels`, and return an RGB image. Ignored instances are gray.

    With more than `MAX_CAPTIONS` instances, each class gets one caption, so that captions do not hide objects.

    Args:
        original_width: The width of the image that the boxes refer to, if `pixels` is a resized copy.
    """
    image = to_pil_image(pixels)
    scale = image.width / (original_width or pixels.shape[1])
    _draw_in_place(image, instances, classes, scale)
    return image


def to_pil_image(pixels: NDArray) -> Image.Image:
    """Convert the first three bands of (H, W, C) uint8 `pixels`, or the first one, to RGB within `MAX_IMAGE_SIZE`."""
    height, width, band_count = pixels.shape
    is_color = band_count >= 3
    resized = resize_image(pixels[..., : 3 if is_color else 1], limit_size((width, height), MAX_IMAGE_SIZE))
    return Image.fromarray(np.ascontiguousarray(resized if is_color else resized[..., 0])).convert("RGB")


def _draw_in_place(
    image: Image.Image, instances: Instances, classes: Sequence[str] | None, scale: float
) -> None:
    """`scale` converts instance coordinates to `image` pixels. Without `classes`, no captions are drawn."""
    drawer = ImageDraw.Draw(image)
    style_scale = max(max(image.size) // STYLE_REFERENCE_SIZE, 1)
    # Thick lines would fill the boxes of a downscaled image.
    line_width = max(round(style_scale * min(scale, 1) ** 2), 1)
    if scale > THICK_LINE_SCALE:
        line_width += 1
    captioned_labels: set[int] = set()
    for index, box in enumerate((instances.boxes * scale).tolist()):
        label = int(instances.labels[index])
        color = _get_class_color(label) if instances.ignore_types[index] == IgnoreType.NONE else GRAY
        polygon = instances.outlines[index] if instances.outlines else None
        if polygon is None:
            drawer.rectangle(box, outline=color, width=line_width)
        else:
            closed_polygon = np.vstack([polygon, polygon[:1]]) * scale
            drawer.line(closed_polygon.ravel().tolist(), color, line_width)
        if classes and (len(instances) <= MAX_CAPTIONS or label not in captioned_labels):
            captioned_labels.add(label)
            segments = ["ignored" if label == ANY_CLASS else classes[label]]
            if instances.scores is not None:
                segments.append(f"{instances.scores[index]:.2f}")
            _draw_caption(image, segments, box, BASE_FONT_SIZE * style_scale, color)


def _draw_caption(
    image: Image.Image, segments: Sequence[str], box: Sequence[float], font_size: int, color: tuple[int, ...]
) -> None:
    """Draw above the xyxy `box`, or below it if the caption would cross the top of `image`."""
    sprites = [render_text(segment, font_size, color) for segment in segments]
    caption_width = sum(sprite.width for sprite in sprites)
    caption_height = sprites[0].height
    left = max(min(round(box[0]), image.width - caption_width), 0)
    top = box[1] - caption_height if box[1] >= caption_height else box[3]
    paste_text_line(image, sprites, left, round(top))


def draw_source(
    source: ImageSource, instances: Instances, classes: Sequence[str], max_size: int = MAX_IMAGE_SIZE
) -> Image.Image:
    """Draw `instances` on an overview of `source` whose longer side is at most `max_size` pixels."""
    return draw_instances(source.read_overview(max_size), instances, classes, source.image.size_wh[0])


def open_display_source(image: ImageRecord, preprocess: PreprocessConfig | None) -> ImageSource:
    """Open `image` with a model's `preprocess` config or, if that is None, with its own bands and window."""
    return build_file_source(image, preprocess or PreprocessConfig(image.band_count, window=True))


def compute_window_around_box(box: NDArray, size_wh: tuple[int, int], min_size: int) -> Window:
    """Return a square window of twice the longer side of the xyxy `box`, centered on it within the image."""
    window_size = max(round(2 * (box[2:] - box[:2]).max()), min_size)
    center = (box[:2] + box[2:]) / 2
    return compute_square_window(center, window_size, size_wh)


def draw_window(
    source: ImageSource,
    window: Window,
    context: Instances,
    instances: Instances,
    classes: Sequence[str] | None,
    output_size: int,
) -> Image.Image:
    """Crop the xyxy `window`, resize its longer side to `output_size`, and draw `instances` on it.

    `context` is drawn underneath in gray. If `classes` is None, `instances` have no captions.
    """
    size_wh = window[2] - window[0], window[3] - window[1]
    scale = output_size / max(size_wh)
    image = to_pil_image(source.read_window(window, compute_scaled_size(size_wh, scale)))
    _draw_in_place(image, _move_into_window(context, window, IgnoreType.REGION), None, scale)
    _draw_in_place(image, _move_into_window(instances, window, IgnoreType.NONE), classes, scale)
    return image


def _move_into_window(instances: Instances, window: Window, ignore_type: IgnoreType) -> Instances:
    """Return the instances that overlap `window`, in its coordinates, all with `ignore_type`."""
    visible = instances[compute_box_intersections(instances.boxes, np.array(window)) > 0]
    origin = np.array(window[:2])
    return replace(
        visible,
        boxes=visible.boxes - np.tile(origin, 2),
        ignore_types=np.full(len(visible), ignore_type),
        outlines=[polygon - origin for polygon in visible.get_polygons()],
    )


def save_image(image: Image.Image, path: Path) -> None:
    """Write `image` as PNG if `path` ends in .png, and otherwise as JPEG."""
    buffer = BytesIO()  # Pillow ignores a short write to a file.
    image.save(buffer, "PNG" if path.suffix == ".png" else "JPEG", quality=90, subsampling=0)
    write_output(path, buffer.getvalue())
