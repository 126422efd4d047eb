"""Postprocessing of raw predictions into a detection array: score threshold, NMS and detection limit."""

from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.ops.boxes import clip_boxes, points_to_xyxy, xyxy_to_xywh
from mmtiny.ops.rotated_boxes import quad_iou
from mmtiny.structures.detection_array import (
    BOX_COLUMNS,
    LABEL_COLUMN,
    SCORE_COLUMN,
    build_detection_array,
    get_quads,
    is_oriented,
)

REFERENCE_AREA = 640 * 640
# For NMS-free models, which still produce duplicates across tiles and flipped views.
DUPLICATE_IOU_THRESHOLD = 0.7
ROTATED_NMS_BLOCK_SIZE = 256


@dataclass(frozen=True)
class PostprocessConfig:
    """A model's `test_cfg`. The field names are stored in exports.

    Attributes:
        score_thr: The minimum score.
        nms_pre: The maximum number of candidates before NMS; see `scale_limit_by_area`.
        iou_threshold: The NMS threshold.
        max_per_img: The maximum number of detections; see `scale_limit_by_area`.
        suppress: Whether to apply NMS.
    """

    score_thr: float
    nms_pre: int
    iou_threshold: float
    max_per_img: int
    suppress: bool = True

    @classmethod
    def from_test_cfg(cls, test_cfg: dict[str, Any]) -> Self:
        """A two-stage detector's settings are those under `rcnn`. Without the key `nms`, NMS is disabled."""
        test_cfg = test_cfg.get("rcnn", test_cfg)
        nms = test_cfg.get("nms")
        return cls(
            score_thr=test_cfg.get("score_thr", 0.0),
            nms_pre=test_cfg.get("nms_pre", 10_000),
            iou_threshold=nms["iou_threshold"] if nms else DUPLICATE_IOU_THRESHOLD,
            max_per_img=test_cfg.get("max_per_img", 1000),
            suppress=bool(nms),
        )

    def postprocess_predictions(
        self, boxes: NDArray, scores: NDArray, size_wh: tuple[int, int], score_threshold: float = 0
    ) -> NDArray:
        """Convert one image's raw predictions to a detection array, sorted by descending score.

        Args:
            boxes: (anchors, 4) xyxy in input pixels, or (anchors, 8) encoded rotated boxes.
            scores: (anchors, classes).
            size_wh: The image size without padding.
            score_threshold: Applies if it is higher than `score_thr`.
        """
        flat_scores = scores.reshape(-1)
        # The negated comparison keeps NaN, which `apply_nms` reports.
        indices = np.flatnonzero(~(flat_scores < max(score_threshold, self.score_thr)))
        max_candidates = scale_limit_by_area(self.nms_pre, size_wh)
        if len(indices) > max_candidates:
            top_indices = np.argpartition(flat_scores[indices], -max_candidates)[-max_candidates:]
            indices = np.sort(indices[top_indices])
        anchor_indices, labels = np.divmod(indices, scores.shape[1])
        detections = build_detection_array(boxes[anchor_indices], flat_scores[indices], labels)
        return self.apply_nms(detections, size_wh)

    def apply_nms(self, detections: NDArray, size_wh: tuple[int, int]) -> NDArray:
        """Clip `detections` in place, then return those within NMS and `max_per_img`, by descending score."""
        detections[:, BOX_COLUMNS] = clip_boxes(detections[:, BOX_COLUMNS], size_wh)
        if not np.isfinite(detections).all():
            raise UserError("The model's output is not finite. Its weights are corrupt; use another copy.")
        left, top, right, bottom = detections[:, BOX_COLUMNS].T
        detections = detections[(right > left) & (bottom > top)]
        detections = detections[_argsort_by_score(detections)]
        max_detections = scale_limit_by_area(self.max_per_img, size_wh)
        if not self.suppress:
            return detections[:max_detections]
        # NMS is quadratic. Once a prefix yields `max_detections`, lower scores cannot change the result.
        prefix_length = 2 * max_detections + 1
        while True:
            keep_indices = batched_nms(detections[:prefix_length], self.iou_threshold)
            if len(keep_indices) >= max_detections or prefix_length >= len(detections):
                return detections[keep_indices[:max_detections]]
            prefix_length *= 3


def scale_limit_by_area(limit: int, size_wh: tuple[int, int]) -> int:
    """Scale `limit` in proportion to the image area, for images larger than `REFERENCE_AREA`."""
    return int(limit * max(size_wh[0] * size_wh[1] / REFERENCE_AREA, 1))


def batched_nms(detections: NDArray, iou_threshold: float) -> NDArray:
    """Per-class NMS on a detection array. Returns the indices to keep, by descending score."""
    nms = _rotated_nms if is_oriented(detections) else _horizontal_nms
    labels = detections[:, LABEL_COLUMN]
    indices_per_class = [np.zeros(0, np.int64)]
    for label in set(labels.tolist()):
        class_indices = np.flatnonzero(labels == label)
        indices_per_class.append(class_indices[nms(detections[class_indices], iou_threshold)])
    indices = np.concatenate(indices_per_class)
    return indices[np.argsort(-detections[indices, SCORE_COLUMN], kind="stable")]


def _argsort_by_score(detections: NDArray) -> NDArray:
    return np.argsort(-detections[:, SCORE_COLUMN], kind="stable")


def _horizontal_nms(detections: NDArray, iou_threshold: float) -> NDArray:
    # OpenCV converts lists several times faster than arrays.
    boxes = xyxy_to_xywh(detections[:, BOX_COLUMNS]).tolist()
    scores = detections[:, SCORE_COLUMN].tolist()
    return np.array(cv2.dnn.NMSBoxes(boxes, scores, 0, iou_threshold), np.int64)


def _rotated_nms(detections: NDArray, iou_threshold: float) -> NDArray:
    """Replaces `cv2.dnn.NMSBoxesRotated`, which gives nested boxes an IoU of 1 and intersects every pair."""
    quads = get_quads(detections)
    left, top, right, bottom = points_to_xyxy(quads).T

    def compute_overlap_mask(first: NDArray, second: NDArray) -> NDArray:
        """(N, M) whether the IoU exceeds the threshold; upper triangular if the index arrays are identical."""
        first_column = first[:, None]
        mask = (left[first_column] < right[second]) & (left[second] < right[first_column])
        mask &= (top[first_column] < bottom[second]) & (top[second] < bottom[first_column])
        rows, columns = np.nonzero(np.triu(mask, 1) if first is second else mask)
        mask[:] = False
        mask[rows, columns] = quad_iou(quads[first[rows]], quads[second[columns]]) > iou_threshold
        return mask

    order = _argsort_by_score(detections)
    keep_indices = np.zeros(0, np.int64)
    for start in range(0, len(order), ROTATED_NMS_BLOCK_SIZE):
        block = order[start : start + ROTATED_NMS_BLOCK_SIZE]
        block = block[~compute_overlap_mask(block, keep_indices).any(1)]
        overlap_mask = compute_overlap_mask(block, block)
        keep_mask = np.ones(len(block), bool)
        for index in np.flatnonzero(overlap_mask.any(1)):
            if keep_mask[index]:
                keep_mask &= ~overlap_mask[index]
        keep_indices = np.concatenate([keep_indices, block[keep_mask]])
    return keep_indices
