"""The anchor points of a feature pyramid, indexed by level and then in row-major order."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from mmtiny.ops.indexing import enumerate_groups
from mmtiny.utils.cuda import copy_to_device


class PriorGrid:
    """Anchor points for feature maps of the given sizes and strides.

    Attributes:
        centers: (anchors, 2) xy, input pixels, on `device`.
        cpu_centers: `centers` as a NumPy array.
        strides: (anchors, 1), input pixels, on `device`.
    """

    def __init__(
        self, sizes_hw: Sequence[Sequence[int]], strides: Sequence[int], device: torch.device
    ) -> None:
        self._level_sizes_wh = np.array([(width, height) for height, width in sizes_hw])
        self._level_strides = np.array(strides, np.float32)[:, None]
        anchor_counts = self._level_sizes_wh.prod(1)
        self._level_starts = anchor_counts.cumsum() - anchor_counts
        levels, indices_in_level = enumerate_groups(anchor_counts)
        rows, columns = np.divmod(indices_in_level, self._level_sizes_wh[levels, 0])
        centers = (np.stack([columns, rows], 1) + 0.5) * self._level_strides[levels]
        self.strides = copy_to_device(self._level_strides[levels], device)
        self.cpu_centers = centers.astype(np.float32)
        self.centers = copy_to_device(self.cpu_centers, device)

    def __len__(self) -> int:
        return len(self.centers)

    def find_anchors_in_boxes(self, boxes: NDArray) -> tuple[NDArray, NDArray]:
        """Find all pairs of a box and an anchor point strictly inside it, without a (boxes, anchors) matrix.

        Args:
            boxes: (N, 4) xyxy, input pixels.

        Returns:
            Box indices in ascending order and anchor point indices, each (pairs,).
        """
        # Each (box, level) has a rectangular window of anchor points.
        grid_boxes = boxes[:, None] / self._level_strides - 0.5
        starts_xy = np.maximum(np.floor(grid_boxes[..., :2]).astype(np.int64) + 1, 0)
        ends_xy = np.minimum(np.ceil(grid_boxes[..., 2:]).astype(np.int64), self._level_sizes_wh)
        window_sizes_wh = np.maximum(ends_xy - starts_xy, 0).reshape(-1, 2)
        window_indices, indices_in_window = enumerate_groups(window_sizes_wh[:, 0] * window_sizes_wh[:, 1])
        box_indices, levels = np.divmod(window_indices, len(self._level_sizes_wh))
        rows, columns = np.divmod(indices_in_window, window_sizes_wh[window_indices, 0])
        start_columns, start_rows = starts_xy.reshape(-1, 2)[window_indices].T
        indices_in_level = (start_rows + rows) * self._level_sizes_wh[levels, 0] + start_columns + columns
        return box_indices, self._level_starts[levels] + indices_in_level
