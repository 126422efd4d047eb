"""The geometry of a training sample: the warp of each source image, and the transformed annotations."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtiny.ops import boxes as box_ops
from mmtiny.structures.instances import IgnoreType, Instances

type Point = tuple[float, float]


class ScaleFlip(NamedTuple):
    """Scale factors along the output's x and y axes; a negative factor flips. `transpose` is applied first."""

    x: float
    y: float
    transpose: bool = False


class AxisMapping(NamedTuple):
    """The inverse mapping of one axis, in pixels.

    Output pixel i in [output_start, output_end) samples the source at
    `source_start + source_step * (i - output_start)`.
    """

    output_start: int
    output_end: int
    source_start: float
    source_step: float
    source_length: int

    @property
    def output_length(self) -> int:
        return self.output_end - self.output_start


class ImageWarp(NamedTuple):
    """The mappings of the output's x and y axes into one source image, which `transpose` transposes first."""

    image_index: int
    transpose: bool
    x: AxisMapping
    y: AxisMapping


class WarpPlan:
    """A square sample without pixels, which `warp_on_cpu` or `GpuWarper` computes from `warps`.

    Args:
        size: The side length in pixels.
        min_visible_fraction: A box with less of its area inside the sample becomes an ignore region.
        load_polygons: Also transform each instance's polygon, which must exist. Polygons are not clipped.
    """

    def __init__(self, size: int, min_visible_fraction: float, load_polygons: bool = False) -> None:
        self.size = size
        self.min_visible_fraction = min_visible_fraction
        self.warps: list[ImageWarp] = []
        self._boxes = [np.zeros((0, 4))]
        self._labels = [np.zeros(0, np.int64)]
        self._ignore_flags = [np.zeros(0, bool)]
        self._polygons: list[NDArray] | None = [] if load_polygons else None

    def add_image(
        self,
        image_index: int,
        size_wh: tuple[int, int],
        instances: Instances,
        scale_flip: ScaleFlip,
        source_xy: Point,
        target_xy: Point,
    ) -> None:
        """Add an image so that its point `source_xy` maps to the sample's point `target_xy`."""
        boxes = instances.boxes
        if scale_flip.transpose:
            size_wh = size_wh[::-1]
            source_xy = source_xy[::-1]
            boxes = boxes[:, [1, 0, 3, 2]]
        scale_xy = scale_flip[:2]
        shift_xy = (target_xy[0] - scale_flip.x * source_xy[0], target_xy[1] - scale_flip.y * source_xy[1])
        x_mapping = self._compute_axis_mapping(scale_flip.x, shift_xy[0], size_wh[0])
        y_mapping = self._compute_axis_mapping(scale_flip.y, shift_xy[1], size_wh[1])
        if x_mapping.output_length <= 0 or y_mapping.output_length <= 0:
            return
        self.warps.append(ImageWarp(image_index, scale_flip.transpose, x_mapping, y_mapping))

        corners = boxes.reshape(-1, 2, 2) * scale_xy + shift_xy
        corners.sort(axis=1)
        boxes, visible_fractions = box_ops.crop_boxes(corners.reshape(-1, 4), (self.size, self.size))
        visible_mask = visible_fractions > 0
        # A box larger than the sample cannot reach the fraction, so its coverage of the sample also counts.
        covers_sample = box_ops.compute_areas(boxes) >= self.min_visible_fraction * self.size**2
        is_target = (visible_fractions >= self.min_visible_fraction) | covers_sample
        ignore_flags = ~is_target | (instances.ignore_types != IgnoreType.NONE.value)
        self._boxes.append(boxes[visible_mask])
        self._labels.append(instances.labels[visible_mask])
        self._ignore_flags.append(ignore_flags[visible_mask])
        if self._polygons is not None:
            polygons: Any = instances.outlines
            column_step = -1 if scale_flip.transpose else 1
            scale, shift = np.array([scale_xy, shift_xy])
            visible_indices = visible_mask.nonzero()[0].tolist()
            self._polygons += [polygons[index][:, ::column_step] * scale + shift for index in visible_indices]

    def _compute_axis_mapping(self, scale: float, shift: float, source_length: int) -> AxisMapping:
        low, high = sorted((shift, shift + scale * source_length))
        output_start = max(math.floor(low + 0.5), 0)
        output_end = min(math.floor(high + 0.5), self.size)
        # Box coordinates refer to pixel corners, and interpolation coordinates to pixel centers.
        source_start = (output_start + 0.5 - shift) / scale - 0.5
        return AxisMapping(output_start, output_end, source_start, 1 / scale, source_length)

    def to_sample(self) -> dict[str, Any]:
        """Return the sample keys that `TrainingDataset` expects from the first transform."""
        sample = {
            "warps": self.warps,
            "img_shape": (self.size, self.size),
            "gt_bboxes": np.concatenate(self._boxes, dtype=np.float32),
            "gt_bboxes_labels": np.concatenate(self._labels),
            "gt_ignore_flags": np.concatenate(self._ignore_flags),
        }
        if self._polygons is not None:
            sample["gt_outlines"] = self._polygons
        return sample


def sample_scale_flip(rng: np.random.Generator, scale: float, overhead: bool) -> ScaleFlip:
    """Flip horizontally with probability 0.5. With `overhead`, sample any of the 8 symmetries of a square."""
    flip_x, flip_y, transpose = (value < 0.5 for value in rng.random(3).tolist())
    scale_x = -scale if flip_x else scale
    scale_y = -scale if flip_y and overhead else scale
    return ScaleFlip(scale_x, scale_y, transpose and overhead)
