"""Linking the per-frame detections of a multi-frame DICOM file into one track for each lesion."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mmtiny.ops.boxes import box_iou, compute_areas, compute_centers
from mmtiny.structures.instances import Instances

# Limits between consecutive detections of a track: center distance in box sizes, and ratio of box sizes.
MAX_CENTER_DISTANCE = 1.0
MAX_SIZE_RATIO = 3.0
# The matching cost of each frame since a track's last detection, in units of center distance.
GAP_COST = 0.02
# A box whose intersection over the smaller area with a higher-scoring box exceeds this is a duplicate.
DUPLICATE_IOS_THRESHOLD = 0.5


@dataclass
class LesionTrack:
    """The detections of one lesion: increasing 0-based `frames`, with `boxes` (xyxy, pixels) and `scores`."""

    label: int
    frames: list[int] = field(default_factory=list)
    boxes: list[NDArray] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def best_index(self) -> int:
        """The list index of the highest-scoring detection."""
        return int(np.argmax(self.scores))


def link_detections(frame_detections: Sequence[Instances]) -> list[LesionTrack]:
    """Return the tracks by descending maximum score. Each frame's detections must be sorted by descending score.

    Tracks never expire, because a lesion is visible only while its vessel contains contrast agent.
    """
    tracks: list[LesionTrack] = []
    for frame, detections in enumerate(map(_remove_duplicates, frame_detections)):
        if detections.scores is None:
            continue
        matched_tracks = _match_tracks(detections, tracks, frame)
        for index, score in enumerate(detections.scores.tolist()):
            track = matched_tracks.get(index)
            if track is None:
                track = LesionTrack(int(detections.labels[index]))
                tracks.append(track)
            track.frames.append(frame)
            track.boxes.append(detections.boxes[index])
            track.scores.append(score)
    return sorted(tracks, key=lambda track: -max(track.scores))


def _remove_duplicates(detections: Instances) -> Instances:
    """Apply class-wise NMS by intersection over the smaller area."""
    keep_mask = np.ones(len(detections), bool)
    for index in range(1, len(detections)):
        has_same_label = detections.labels[:index] == detections.labels[index]
        kept_boxes = detections.boxes[:index][keep_mask[:index] & has_same_label]
        overlaps = box_iou(detections.boxes[index : index + 1], kept_boxes, mode="ios")
        keep_mask[index] = not (overlaps > DUPLICATE_IOS_THRESHOLD).any()
    return detections[keep_mask]


def _match_tracks(detections: Instances, tracks: Sequence[LesionTrack], frame: int) -> dict[int, LesionTrack]:
    """Map detection indices to the tracks that they continue, greedily by ascending cost."""
    if not tracks:
        return {}
    last_boxes = np.array([track.boxes[-1] for track in tracks])
    best_boxes = np.array([track.boxes[track.best_index] for track in tracks])
    # Cardiac motion is periodic, so a lesion can return to the position of its best detection.
    distances = np.minimum(
        _compute_center_distances(detections.boxes, last_boxes),
        _compute_center_distances(detections.boxes, best_boxes),
    )
    has_same_label = detections.labels[:, None] == [track.label for track in tracks]
    detection_indices, track_indices = np.nonzero((distances < MAX_CENTER_DISTANCE) & has_same_label)
    frame_gaps = frame - np.array([track.frames[-1] for track in tracks])
    costs = distances[detection_indices, track_indices] + GAP_COST * frame_gaps[track_indices]
    order = np.argsort(costs, kind="stable")
    candidates = zip(detection_indices[order].tolist(), track_indices[order].tolist(), strict=True)
    matched_tracks: dict[int, LesionTrack] = {}
    matched_track_indices = set()
    for detection_index, track_index in candidates:
        if detection_index not in matched_tracks and track_index not in matched_track_indices:
            matched_tracks[detection_index] = tracks[track_index]
            matched_track_indices.add(track_index)
    return matched_tracks


def _compute_center_distances(boxes: NDArray, track_boxes: NDArray) -> NDArray:
    """Return (N, M) center distances divided by the larger box size, or infinity beyond `MAX_SIZE_RATIO`."""
    sizes = np.sqrt(compute_areas(boxes))[:, None]
    track_sizes = np.sqrt(compute_areas(track_boxes))
    max_sizes = np.maximum(sizes, track_sizes)
    min_sizes = np.minimum(sizes, track_sizes)
    distances = np.linalg.norm(compute_centers(boxes)[:, None] - compute_centers(track_boxes), axis=2)
    return np.where(max_sizes < MAX_SIZE_RATIO * min_sizes, distances / max_sizes, np.inf)
