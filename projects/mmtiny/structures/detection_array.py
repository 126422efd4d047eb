"""The detection array: one row per detection, as backends, NMS and tile merging exchange it.

Horizontal boxes (HBB) are (N, 6): xyxy in pixels, score and label. Oriented boxes (OBB) are (N, 14): the same
columns for the enclosing horizontal box, followed by four xy corners.
"""

import numpy as np
from numpy.typing import NDArray

from mmtiny.ops.boxes import points_to_xyxy, rbox_to_corners
from mmtiny.ops.rotated_boxes import ENCODED_RBOX_SIZE, decode_rboxes

BOX_COLUMNS = slice(0, 4)
SCORE_COLUMN = 4
LABEL_COLUMN = 5
QUAD_COLUMNS = slice(6, None)
HBB_COLUMN_COUNT = 6
OBB_COLUMN_COUNT = 14


def build_detection_array(boxes: NDArray, scores: NDArray, labels: NDArray) -> NDArray:
    """`boxes` are (N, 4) xyxy, (N, 5) rotated boxes, or the (N, 8) input of `decode_rboxes`."""
    if boxes.shape[1] == 4:
        return np.column_stack([boxes, scores, labels])
    rboxes = decode_rboxes(boxes) if boxes.shape[1] == ENCODED_RBOX_SIZE else boxes
    quads = rbox_to_corners(rboxes)
    return np.column_stack([points_to_xyxy(quads), scores, labels, quads.reshape(-1, 8)])


def is_oriented(detections: NDArray) -> bool:
    return bool(detections.shape[1] == OBB_COLUMN_COUNT)


def get_quads(detections: NDArray) -> NDArray:
    """(N, 4, 2) corners of oriented detections, or (N, 0, 2) for horizontal ones."""
    coordinates = detections[:, QUAD_COLUMNS]
    return coordinates.reshape(len(detections), coordinates.shape[1] // 2, 2)


def transform_detections(
    detections: NDArray, scale_xy: tuple[float, float], shift_xy: tuple[float, float]
) -> NDArray:
    """Return a scaled and then shifted copy. A negative scale flips that axis."""
    boxes = points_to_xyxy(detections[:, BOX_COLUMNS].reshape(-1, 2, 2) * scale_xy + shift_xy)
    quads = get_quads(detections) * scale_xy + shift_xy
    quad_coordinates = quads.reshape(len(detections), 2 * quads.shape[1])
    return np.column_stack([boxes, detections[:, SCORE_COLUMN : LABEL_COLUMN + 1], quad_coordinates])
