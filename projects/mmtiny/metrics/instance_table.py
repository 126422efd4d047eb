"""The ground truth or the detections of a whole dataset, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mmtiny.metrics.protocols import EvaluationProtocol
from mmtiny.ops.boxes import compute_areas, points_to_xyxy, rbox_to_corners
from mmtiny.ops.indexing import enumerate_groups
from mmtiny.ops.rotated_boxes import compute_polygon_areas, polygons_to_rboxes
from mmtiny.structures.instances import IgnoreType, Instances


@dataclass
class InstanceTable:
    """N instances, one per row.

    Attributes:
        instance_indices: (N,) the index of each within its image.
        boxes: (N, 4) xyxy, in image pixels. They enclose `quads`.
        quads: (N, 4, 2) corners, or (N, 0, 2) for horizontal boxes.
        iou_areas: (N,) the areas that IoU uses.
        range_areas: (N,) the areas that assign an instance to an area range, such as "small".
    """

    image_indices: NDArray
    instance_indices: NDArray
    labels: NDArray
    ignore_types: NDArray
    scores: NDArray
    boxes: NDArray
    quads: NDArray
    iou_areas: NDArray
    range_areas: NDArray

    @classmethod
    def from_instances(
        cls,
        instances_by_image: Sequence[Instances],
        oriented: bool,
        protocol: EvaluationProtocol,
        is_ground_truth: bool,
    ) -> Self:
        def concatenate_field(name: str) -> NDArray:
            return np.concatenate([getattr(instances, name) for instances in instances_by_image])

        instance_counts = np.array([len(instances) for instances in instances_by_image])
        image_indices, instance_indices = enumerate_groups(instance_counts)
        boxes = concatenate_field("boxes").astype(np.float64)
        ignore_types = concatenate_field("ignore_types")
        keep_mask = np.ones(len(boxes), bool)
        if oriented:
            polygons = [polygon for instances in instances_by_image for polygon in instances.get_polygons()]
            rboxes = polygons_to_rboxes(polygons)
            vertex_counts = np.array([len(polygon) for polygon in polygons])
            quads = rbox_to_corners(rboxes)
            iou_areas = rboxes[:, 2] * rboxes[:, 3]
            if protocol.exact_quads:
                for index in np.flatnonzero(vertex_counts == 4):
                    quads[index] = polygons[index]
                iou_areas = compute_polygon_areas(quads)
            if is_ground_truth and protocol.min_quad_side:
                is_valid = (vertex_counts <= 4) & (rboxes[:, 3] >= protocol.min_quad_side)
                keep_mask = is_valid | (ignore_types == IgnoreType.REGION)
            boxes = points_to_xyxy(quads)
            range_areas = iou_areas
        else:
            quads = np.zeros((len(boxes), 0, 2))
            if is_ground_truth and protocol.keep_raw_annotations:
                range_areas = np.concatenate([_get_raw_areas(instances) for instances in instances_by_image])
            else:
                range_areas = compute_areas(boxes)
            if protocol.inclusive_pixels:
                boxes = (np.trunc(boxes) if is_ground_truth else boxes) + np.array([0, 0, 1, 1])
            iou_areas = compute_areas(boxes)
        has_scores = instances_by_image[0].scores is not None
        table = cls(
            image_indices=image_indices,
            instance_indices=instance_indices,
            labels=concatenate_field("labels"),
            ignore_types=ignore_types,
            scores=concatenate_field("scores") if has_scores else np.zeros(len(boxes)),
            boxes=boxes,
            quads=quads,
            iou_areas=iou_areas,
            range_areas=range_areas,
        )
        return table if keep_mask.all() else table[keep_mask]

    @property
    def is_oriented(self) -> bool:
        return bool(self.quads.shape[1])

    def is_in_area_range(self, area_range: tuple[float, float]) -> NDArray:
        min_area, max_area = area_range
        return (min_area <= self.range_areas) & (self.range_areas <= max_area)

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, rows: NDArray) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))


def _get_raw_areas(instances: Instances) -> NDArray:
    return compute_areas(instances.boxes) if instances.areas is None else instances.areas
