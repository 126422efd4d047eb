"""Cropping the annotations of a large image to its tiles."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmtiny.data.loading.sanitization import transform_instances
from mmtiny.ops import boxes as box_ops
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType, Instances
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics

MIN_VISIBLE_FRACTION = 0.7


def crop_annotations_to_tiles(
    image: ImageRecord, tile_size: int, overlap: int, diagnostics: Diagnostics
) -> Iterator[tuple[tuple[int, int, int, int], Instances]]:
    """Yield each tile's xyxy window in image pixels, and its instances in tile pixels.

    A box with less than `MIN_VISIBLE_FRACTION` of its area inside a tile becomes an ignore region there.
    """
    width, height = image.size_wh
    tile_wh = (min(tile_size, width), min(tile_size, height))
    is_in_no_tile = image.objects.ignore_types == IgnoreType.NONE
    for top in box_ops.compute_tile_starts(height, tile_size, overlap):
        for left in box_ops.compute_tile_starts(width, tile_size, overlap):
            boxes, visible_fractions = box_ops.crop_boxes(
                image.objects.boxes - (left, top, left, top), tile_wh
            )
            visible_mask = visible_fractions > 0
            target_mask = visible_fractions >= MIN_VISIBLE_FRACTION
            is_in_no_tile &= ~target_mask
            clipped_count = (target_mask & (visible_fractions < 0.999)).sum()
            fragment_count = (visible_mask & ~target_mask).sum()
            diagnostics.add(DiagnosticCode.BOX_CLIPPED_TO_TILE, image.name, clipped_count)
            diagnostics.add(DiagnosticCode.TILE_FRAGMENT_IGNORED, image.name, fragment_count)

            translation = np.array([[1, 0, -left], [0, 1, -top]])
            instances = transform_instances(image.objects[visible_mask], translation)
            ignore_types = np.where(
                target_mask[visible_mask], instances.ignore_types, np.int8(IgnoreType.REGION)
            )
            window = (left, top, left + tile_wh[0], top + tile_wh[1])
            yield window, replace(instances, boxes=boxes[visible_mask], ignore_types=ignore_types)
    diagnostics.add(DiagnosticCode.OBJECT_IN_NO_TILE, image.name, is_in_no_tile.sum())
