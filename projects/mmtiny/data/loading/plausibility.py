"""Rejecting annotations that parse, but whose coordinates contradict their format or their images."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.structures.image import ImageRecord

# Normalized boxes may extend beyond the image, but a larger value is in pixels or percent.
MAX_NORMALIZED_COORDINATE = 2
# With fewer boxes, a pattern in the coordinates can be a coincidence.
MIN_BOX_COUNT = 10
MIN_OVERFLOW_COUNT = 3


def validate_pixel_coordinates(image: ImageRecord) -> None:
    """Reject normalized coordinates in a format that has pixels."""
    boxes = image.objects.boxes
    if not len(boxes) or boxes[0, 2] > MAX_NORMALIZED_COORDINATE or boxes.max() > MAX_NORMALIZED_COORDINATE:
        return
    sizes = boxes[:, 2:] - boxes[:, :2]
    # A subpixel fragment from tiling in the corner starts at exactly (0, 0).
    if (((sizes > 0) & (sizes < 1)).all(1) & boxes[:, :2].any(1)).any():
        raise UserError(
            f"{image.origin}: the boxes of {image.name} are normalized (all coordinates are at most "
            f"{boxes.max():g}), but the format has pixels. Multiply them by the image's width and height."
        )


def validate_size_fields(images: Sequence[ImageRecord], is_centered: bool) -> None:
    """Reject annotations whose width and height fields hold the bottom-right corner.

    Args:
        images: With boxes in pixels that are not yet clipped.
        is_centered: The first two fields are the center, as in YOLO, and not the top-left corner.
    """
    box_count = 0
    overflow_images: list[ImageRecord] = []
    for image in images:
        boxes = image.objects.boxes
        sizes = boxes[:, 2:] - boxes[:, :2]
        origins = boxes[:, :2] + sizes / 2 * is_centered
        max_xy = np.array(image.size_wh) + 1
        if (sizes <= origins).any() or (sizes > max_xy).any():
            return
        box_count += len(boxes)
        overflow_images += [image] * int((boxes[:, 2:] > max_xy).any(1).sum())
    if len(overflow_images) >= max(MIN_OVERFLOW_COUNT, box_count / 10):
        raise UserError(
            f"{overflow_images[0].origin}: the boxes are x1, y1, x2, y2. Read with a width and height, "
            f"{len(overflow_images)} of {box_count} exceed their image. Convert them to "
            f"{'cx, cy' if is_centered else 'x, y'}, width, height."
        )


def validate_invalid_box_count(invalid_count: int, box_count: int, example: str) -> None:
    """Reject annotations in which most boxes have swapped corners or lie outside the image."""
    if box_count >= MIN_BOX_COUNT and 2 * invalid_count > box_count:
        raise UserError(
            f"{invalid_count} of {box_count} boxes have swapped corners or lie outside their image, as in "
            f"{example}. Check the order of the coordinates, and that these are the annotated images."
        )


class SizeMismatches:
    """Collects the images whose declared size is not the actual one, which is stale or shows a resize."""

    def __init__(self) -> None:
        self.images: dict[tuple[tuple[int, int], tuple[int, int]], list[ImageRecord]] = defaultdict(list)

    def add_image(self, image: ImageRecord, actual_wh: tuple[int, int]) -> None:
        """`image.size_wh` is still the declared size."""
        self.images[image.size_wh, actual_wh].append(image)

    def validate_boxes(self) -> None:
        """Reject boxes that fit the declared size, and either exceed the image or use only a small part of it."""
        for (declared_wh, actual_wh), images in self.images.items():
            corners = np.concatenate([image.objects.boxes[:, 2:] for image in images])
            if not _are_inside(corners, declared_wh):
                continue
            is_enlarged = len(corners) >= MIN_BOX_COUNT and 2 * np.prod(declared_wh) <= np.prod(actual_wh)
            if is_enlarged or not _are_inside(corners, actual_wh):
                raise UserError(
                    f"{images[0].name} is {actual_wh[0]}×{actual_wh[1]}, but {images[0].origin} declares "
                    f"{declared_wh[0]}×{declared_wh[1]} and the boxes fit that size. Use the images that were "
                    "annotated, or correct the declared size and the boxes."
                )


def _are_inside(points: NDArray, size_wh: tuple[int, int]) -> bool:
    """With a tolerance of 2%, as annotators overshoot the border."""
    return bool((points <= 1.02 * np.array(size_wh) + 1).all())
