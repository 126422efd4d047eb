"""The example detections that the HTML report shows side by side."""

from functools import cache
from pathlib import Path

import numpy as np

from mmtiny.evaluation.evaluator import Evaluator
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.privacy import has_burned_in_text
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.files import write_json
from mmtiny.visualization.drawing import compute_window_around_box, draw_window, open_display_source
from mmtiny.visualization.html import encode_image_uri

EXAMPLES_FILE = "examples.json"
EXAMPLE_COUNT = 4
MIN_CROP_SIZE = 256
THUMBNAIL_SIZE = 288


def write_examples(
    directory: Path, evaluator: Evaluator, score_threshold: float | None, preprocess: PreprocessConfig | None
) -> None:
    """Write crops as data URIs. The images are spaced evenly over those with ground truth, whatever the model."""
    is_flagged = cache(has_burned_in_text)
    candidates = [
        (image, detections)
        for image, detections in zip(evaluator.images, evaluator.detections, strict=True)
        if image.path and (image.objects.ignore_types == IgnoreType.NONE).any() and not is_flagged(image.file)
    ]
    candidates.sort(key=lambda candidate: candidate[0].name)
    uris = []
    for index in np.linspace(0, len(candidates) - 1, min(EXAMPLE_COUNT, len(candidates))).astype(int):
        image, detections = candidates[index]
        first_box = image.objects.filter_by_ignore_type(IgnoreType.NONE).boxes[0]
        thumbnail = draw_window(
            open_display_source(image, preprocess),
            compute_window_around_box(first_box, image.size_wh, MIN_CROP_SIZE),
            image.objects,
            detections.filter_by_score(1 if score_threshold is None else score_threshold),
            evaluator.dataset.classes,
            THUMBNAIL_SIZE,
        )
        uris.append(encode_image_uri(thumbnail))
    write_json(directory / EXAMPLES_FILE, uris)
