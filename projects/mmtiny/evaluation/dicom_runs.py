"""Lesion-level FROC for multi-frame DICOM runs, whose detections are linked into lesion tracks as in `predict`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mmtiny.io.image_reader import read_header
from mmtiny.metrics.froc import FrocSamples
from mmtiny.metrics.matching import IGNORED, MatchResult
from mmtiny.metrics.protocols import IOU_50_INDEX
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.tracking.lesion_linker import LesionTrack, link_detections
from mmtiny.utils.logging import Progress

if TYPE_CHECKING:
    from mmtiny.inference.predictor import Predictor


def group_run_frames(images: Sequence[ImageRecord]) -> dict[str, list[int]]:
    """Return the indices of each DICOM run's frames in `images`, in frame order, by file name."""
    runs = defaultdict(list)
    for index, image in enumerate(images):
        # A missing file has no header, so only its suffix identifies it.
        is_dicom = image.dicom_id_hashes is not None or image.file_name.lower().endswith(".dcm")
        if is_dicom and image.frame is not None:
            runs[image.file_name].append(index)
    return {
        name: sorted(indices, key=lambda index: images[index].frame or 0) for name, indices in runs.items()
    }


def predict_unlabeled_frames(predictor: Predictor, images: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the unlabeled frames of the DICOM runs in `images`, with their detections as `objects`."""
    frames = []
    for file_name, indices in group_run_frames(images).items():
        template = images[indices[0]]
        labeled_frames = {images[index].frame for index in indices}
        frames += [
            replace(template, name=f"{file_name}#{frame}", frame=frame)
            for frame in range(read_header(template.file).frame_count)
            if frame not in labeled_frames
        ]
    if frames:
        with (
            Progress("Unlabeled frames") as progress,
            closing(predictor.predict_records(frames)) as predictions,
        ):
            for count, (image, prediction) in enumerate(zip(frames, predictions, strict=True), 1):
                image.objects = prediction.objects
                progress.update(count / len(frames))
    return frames


def build_run_samples(
    matches: MatchResult,
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    unlabeled_frames: Sequence[ImageRecord],
    predict_threshold: float | None,
) -> FrocSamples:
    """Return FROC samples in which a DICOM run is one case. Other images keep the assignments of `matches`.

    Args:
        detections: One entry for each of `images`.
        unlabeled_frames: The other frames of the runs, with their detections as `objects`.
        predict_threshold: The model's default score threshold, which can lower the minimum score of a track.
    """
    samples = FrocSamples.from_matches(matches)
    runs = group_run_frames(images)
    if not runs:
        return samples
    # Deferred, because it imports the predictor, which evaluating other data does not need.
    from mmtiny.inference.jobs.prediction_job import MIN_DRAWN_SCORE

    min_score = MIN_DRAWN_SCORE if predict_threshold is None else min(MIN_DRAWN_SCORE, predict_threshold)
    frame_detections: dict[str, dict[int, Instances]] = defaultdict(dict)
    for image in unlabeled_frames:
        frame_detections[image.file_name][image.frame or 0] = image.objects

    parts = [samples.drop_images([index for indices in runs.values() for index in indices])]
    for file_name, indices in runs.items():
        ground_truth = {images[index].frame or 0: images[index].objects for index in indices}
        instances_by_frame = frame_detections[file_name] | {
            images[index].frame or 0: detections[index] for index in indices
        }
        tracks = _link_frames(
            {frame: instances.filter_by_score(min_score) for frame, instances in instances_by_frame.items()}
        )
        scores, is_true_positive, lesion_count = _match_tracks(tracks, ground_truth, matches)
        case_index = indices[0]
        parts.append(
            FrocSamples(
                scores,
                is_true_positive,
                image_indices=np.full(len(scores), case_index),
                lesion_image_indices=np.full(lesion_count, case_index),
                case_image_indices=np.array([case_index]),
                run_count=1,
            )
        )
    return FrocSamples.concatenate(parts)


def _link_frames(instances_by_frame: dict[int, Instances]) -> list[LesionTrack]:
    """Apply `link_detections` to a sparse set of frames, whose detections may be unsorted."""
    frames = sorted(instances_by_frame)
    tracks = link_detections([_sort_by_score(instances_by_frame[frame]) for frame in frames])
    return [replace(track, frames=[frames[index] for index in track.frames]) for track in tracks]


def _sort_by_score(instances: Instances) -> Instances:
    return instances if instances.scores is None else instances[np.argsort(-instances.scores, kind="stable")]


def _identify_lesions(ground_truth: dict[int, Instances], is_required: NDArray) -> NDArray:
    """Return a lesion id for each box of the labeled frames, in order. One lesion's boxes share an id."""
    lesion_ids = np.arange(len(is_required))
    indexed_boxes = {}
    start = 0
    for frame, instances in ground_truth.items():
        box_indices = start + np.arange(len(instances))
        # The score carries the box index through the linking.
        indexed_boxes[frame] = replace(instances, scores=-box_indices.astype(float))[is_required[box_indices]]
        start += len(instances)
    for lesion in _link_frames(indexed_boxes):
        box_indices = -np.array(lesion.scores, np.int64)
        lesion_ids[box_indices] = box_indices[0]
    return lesion_ids


def _match_tracks(
    tracks: Sequence[LesionTrack], ground_truth: dict[int, Instances], dataset_matches: MatchResult
) -> tuple[NDArray, NDArray, int]:
    """Return scores and true-positive flags, one per matched lesion or false-positive track, and the lesion count.

    A track is compared with each labeled frame through its box in the nearest frame. `tracks` are sorted by
    descending score, and a duplicate track of a matched lesion is a false positive.
    """
    scores = np.array([max(track.scores) for track in tracks])
    labels = np.array([track.label for track in tracks], np.int64)
    projected_detections = [
        Instances.from_detections(_get_nearest_boxes(tracks, frame), labels, scores) for frame in ground_truth
    ]
    protocol = replace(dataset_matches.protocol, max_detections_per_class=None, max_detections_per_image=None)
    matches = MatchResult(
        list(ground_truth.values()),
        projected_detections,
        dataset_matches.class_count,
        protocol,
        oriented=False,
    )
    is_required = matches.get_required_mask()
    lesion_ids = _identify_lesions(ground_truth, is_required)

    lesions_by_track = defaultdict(set)
    is_ignored = np.zeros(len(tracks), bool)
    for track_index, gt_index in zip(
        matches.detections.instance_indices.tolist(), matches.assignments[IOU_50_INDEX].tolist(), strict=True
    ):
        if gt_index >= 0:
            lesions_by_track[track_index].add(int(lesion_ids[gt_index]))
        is_ignored[track_index] |= gt_index == IGNORED
    matched_lesions: set[int] = set()
    match_counts = np.zeros(len(tracks), np.int64)
    for track_index, lesions in sorted(lesions_by_track.items()):
        match_counts[track_index] = len(lesions - matched_lesions)
        matched_lesions |= lesions
    sample_counts = np.maximum(match_counts, ~is_ignored)
    lesion_count = len(np.unique(lesion_ids[is_required]))
    return scores.repeat(sample_counts), (match_counts > 0).repeat(sample_counts), lesion_count


def _get_nearest_boxes(tracks: Sequence[LesionTrack], frame: int) -> NDArray:
    """Return (N, 4) xyxy: each track's box in `frame`, or else in its nearest frame."""
    boxes = [track.boxes[np.abs(np.subtract(track.frames, frame)).argmin()] for track in tracks]
    return np.reshape(boxes, (-1, 4))
