import numpy as np

from helpers import build_instances
from mmtiny.tracking.lesion_linker import link_detections


def test_linker_separates_adjacent_lesions_and_drops_nested_duplicates():
    def build_frame(shift):
        boxes = np.array([[10, 10, 30, 30], [31, 10, 51, 30], [12, 12, 26, 26], [10, 10, 30, 30]]) + shift
        return build_instances(boxes, [0, 0, 0, 1], scores=[0.9, 0.8, 0.7, 0.6])

    tracks = link_detections([build_frame(shift) for shift in (0, 6, 12, 6)])
    assert [(track.label, track.frames, set(track.scores)) for track in tracks] == [
        (label, [0, 1, 2, 3], {score}) for label, score in ((0, 0.9), (0, 0.8), (1, 0.6))
    ]
