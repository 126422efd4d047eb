"""The HTML evaluation report: tables, curves, and crops of the top false negatives and false positives."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmtiny.errors import UserError
from mmtiny.evaluation import tables
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.privacy import has_burned_in_text
from mmtiny.metrics.average_precision import RECALL_THRESHOLDS
from mmtiny.metrics.error_analysis import DetectionError, find_top_false_negatives, find_top_false_positives
from mmtiny.metrics.froc import FALSE_POSITIVE_RATES
from mmtiny.metrics.matching import MatchResult
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.logging import logger
from mmtiny.visualization.drawing import compute_window_around_box, draw_window, open_display_source
from mmtiny.visualization.html import encode_image_uri, write_html_page
from mmtiny.visualization.plots import create_svg_plot

GALLERY_SIZE = 20
THUMBNAIL_SIZE = 224
MIN_CROP_SIZE = 96
MAX_CONFUSION_CLASSES = 100
UNIT_AXIS_LIMITS = (0, 1.02)


def write_report(
    path: Path,
    metrics: dict[str, Any],
    matches: MatchResult,
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    preprocess: PreprocessConfig | None,
    allow_burned_in_text: bool = False,
) -> None:
    """Write one self-contained page. `preprocess` is the model's, if known."""
    diagnostics = Diagnostics()
    classes = list(metrics["classes"])
    threshold = metrics["score_threshold"] or 0
    tables_by_title = {
        "Classes": tables.build_class_table(metrics),
        "Sizes": tables.build_size_table(metrics),
        "Sensitivity at fixed false-positive rates": tables.build_froc_table(metrics),
    }
    if len(classes) <= MAX_CONFUSION_CLASSES:
        confusion_title = f"Confusion matrix at score {threshold:.3f} and IoU 0.5"
        tables_by_title[confusion_title] = tables.build_confusion_table(metrics)

    def render_gallery(
        detection_errors: Sequence[DetectionError], instances_by_image: Sequence[Instances]
    ) -> list[dict[str, str]]:
        figures = []
        for detection_error in detection_errors:
            image = images[detection_error.image_index]
            if image.path is None:
                continue
            instance = instances_by_image[detection_error.image_index][
                np.array([detection_error.instance_index])
            ]
            try:
                if not allow_burned_in_text and has_burned_in_text(image.path):
                    diagnostics.add(DiagnosticCode.BURNED_IN_TEXT_OMITTED, image.name)
                    continue
                uri = _render_thumbnail_uri(image, instance, preprocess)
            except UserError as error:
                logger.warning(f"the report omits the crop of {image.name}: {error}")
                continue
            title = f"{classes[instance.labels[0]]}, score {detection_error.score:.2f}, in {image.name}"
            figures.append({"title": title, "uri": uri})
        return figures

    false_negatives = find_top_false_negatives(matches, threshold, GALLERY_SIZE)
    false_positives = find_top_false_positives(matches, threshold, GALLERY_SIZE)
    galleries = {
        "Top false negatives": render_gallery(false_negatives, [image.objects for image in images]),
        "Top false positives": render_gallery(false_positives, detections),
    }
    write_html_page(
        path,
        "evaluation.html",
        title=tables.format_heading(metrics),
        lines=[*tables.build_summary_lines(metrics), *metrics["notes"], *diagnostics.format_lines()],
        tables=tables_by_title,
        plots=_render_plots(metrics),
        galleries=galleries,
    )


def _render_thumbnail_uri(
    image: ImageRecord, instance: Instances, preprocess: PreprocessConfig | None
) -> str:
    window = compute_window_around_box(instance.boxes[0], image.size_wh, MIN_CROP_SIZE)
    source = open_display_source(image, preprocess)
    return encode_image_uri(draw_window(source, window, image.objects, instance, None, THUMBNAIL_SIZE))


def _render_plots(metrics: dict[str, Any]) -> list[dict[str, str]]:
    plots: list[dict[str, str]] = []
    pr_curves = metrics["pr_curves"]
    title = "Precision-recall curves at IoU 0.5"
    with create_svg_plot(
        plots, title, list(pr_curves), xlabel="recall", ylabel="precision", ylim=UNIT_AXIS_LIMITS
    ) as axes:
        for curve in pr_curves.values():
            axes.plot(RECALL_THRESHOLDS, curve)

    froc = metrics["froc"]
    max_rate = FALSE_POSITIVE_RATES[-1]
    for unit in tables.list_froc_units(metrics):
        unit_name = tables.format_froc_unit(metrics, unit)
        rates = np.divide([0, *froc["false_alarms"]], froc[unit]["cases"])
        sensitivities = [0, *froc["sensitivity"]]
        with create_svg_plot(
            plots,
            f"FROC per {unit_name}",
            [],
            xlabel=f"false positives per {unit_name}",
            ylabel="sensitivity",
            xlim=(0, max_rate),
            ylim=UNIT_AXIS_LIMITS,
        ) as axes:
            axes.step([*rates, max(rates[-1], max_rate)], [*sensitivities, sensitivities[-1]], where="post")
    return plots
