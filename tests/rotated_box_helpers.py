"""Helpers for the tests of oriented boxes."""

from dataclasses import replace

import numpy as np
import shapely

from helpers import build_instances
from mmtiny.ops.boxes import points_to_xyxy, rbox_to_corners


def compute_shapely_iou(first_quads, second_quads):
    """The reference IoU of (..., 4, 2) corners, with broadcasting."""
    first = shapely.polygons(first_quads)
    second = shapely.polygons(second_quads)
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def build_rotated_instances(rboxes, **kwargs):
    quads = rbox_to_corners(np.array(rboxes, float))
    return replace(build_instances(points_to_xyxy(quads), **kwargs), outlines=list(quads))
