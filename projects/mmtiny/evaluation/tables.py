"""Formats metrics as text tables and summary lines, for the terminal and the HTML report."""

from typing import Any

from mmtiny.errors import format_truncated_list

Rows = list[list[str]]
MIN_RELIABLE_GROUP_COUNT = 20
FEW_GROUPS_WARNING = "With so few groups, they are too narrow."


def format_metric(value: float | None, bounds: list[float] | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f} [{bounds[0]:.3f}, {bounds[1]:.3f}]" if bounds else f"{value:.3f}"


def format_heading(metrics: dict[str, Any]) -> str:
    return f"{metrics['split']}: {metrics['images']} images ({metrics['convention']})"


def build_class_table(metrics: dict[str, Any]) -> Rows:
    intervals = metrics.get("intervals", {})
    mean_metrics = metrics | {"AP50": metrics["mAP50"], "AP": metrics["mAP"]}
    mean_intervals = {"AP50": intervals.get("mAP50"), "AP": intervals.get("mAP")}
    rows = [
        ["class", "boxes", "precision", "recall", "mAP50", "mAP50-95"],
        _build_class_row("all", mean_metrics, mean_intervals),
    ]
    for name, class_metrics in metrics["classes"].items():
        rows.append(_build_class_row(name, class_metrics, intervals.get("classes", {}).get(name, {})))
    return rows


def _build_class_row(name: str, metrics: dict[str, Any], intervals: dict[str, Any]) -> list[str]:
    cells = [format_metric(metrics[key], intervals.get(key)) for key in ("precision", "recall", "AP50", "AP")]
    return [name, str(metrics["boxes"]), *cells]


def build_size_table(metrics: dict[str, Any]) -> Rows:
    range_names = [key.removeprefix("mAP_") for key in metrics if key.startswith("mAP_")]
    rows = [["size", *(f"{name.replace('_', ' ')} px" if "_" in name else name for name in range_names)]]
    for title, key in (("mAP50", "mAP50"), ("mAP50-95", "mAP")):
        rows.append([title, *(format_metric(metrics.get(f"{key}_{name}")) for name in range_names)])
    return rows


def list_froc_units(metrics: dict[str, Any]) -> list[str]:
    return [unit for unit in ("per_image", "per_patient") if unit in metrics["froc"]]


def format_froc_unit(metrics: dict[str, Any], unit: str) -> str:
    """Return the display name of `unit`. Under "per_image", a DICOM run counts as one case."""
    run_count = metrics["froc"].get("runs")
    if unit != "per_image" or not run_count:
        return unit.removeprefix("per_")
    return "run" if run_count == metrics["froc"][unit]["cases"] else "run or image"


def build_froc_table(metrics: dict[str, Any]) -> Rows:
    froc = metrics["froc"]
    intervals = metrics.get("intervals", {}).get("froc", {})
    units = list_froc_units(metrics)
    header = ["false positives"]
    for unit in units:
        counts = f"{froc[unit]['cases']}, {froc[unit]['negatives']} negative"
        header.append(f"sensitivity per {format_froc_unit(metrics, unit)} ({counts})")
    rows = [header]
    for rate in froc["per_image"]["sensitivity"]:
        cells = [
            format_metric(froc[unit]["sensitivity"][rate], intervals.get(unit, {}).get(rate))
            for unit in units
        ]
        rows.append([rate, *cells])
    return rows


def build_confusion_table(metrics: dict[str, Any]) -> Rows:
    classes = metrics["confusion"]["classes"]
    rows = [["true ↓ predicted →", *classes]]
    for name, counts in zip(classes, metrics["confusion"]["counts"], strict=True):
        rows.append([name, *(str(count or "") for count in counts)])
    return rows


def build_summary_lines(metrics: dict[str, Any]) -> list[str]:
    """Describe the operating points, the intervals, the model's cost and any data leakage."""
    threshold_reason = "" if metrics.get("threshold_rule") == "stated" else ", which maximizes F1"
    lines = [
        f"Precision and recall are at score {format_metric(metrics['score_threshold'])}{threshold_reason}."
    ]
    if point := metrics.get("at_predict_threshold"):
        lines.append(
            f"At score {format_metric(point['score_threshold'])}, which predict uses, precision is "
            f"{format_metric(point['precision'])} and recall is {format_metric(point['recall'])}."
        )
    if intervals := metrics.get("intervals"):
        line = (
            f"Brackets are {intervals['level']:.0%} confidence intervals, from {intervals['draws']} bootstrap "
            f"samples of {intervals['groups']} {intervals['unit']}."
        )
        lines.append(
            f"{line} {FEW_GROUPS_WARNING}" if intervals["groups"] < MIN_RELIABLE_GROUP_COUNT else line
        )
    if "fps" in metrics:
        lines.append(
            f"{metrics['params']:,} parameters, {metrics['gflops']:.2f} GFLOPs at {metrics['gflops_input_size']} px, "
            f"{metrics['fps']:.1f} FPS on {metrics['device']} at batch size 1"
        )
    lines += describe_leakage(metrics)
    if image_names := metrics.get("trained_on"):
        lines.append(
            f"warning: the model was trained on {len(image_names)} of these images, or on copies or other frames of "
            f"their files: {format_truncated_list(image_names)}"
        )
    return lines


def describe_leakage(metrics: dict[str, Any]) -> list[str]:
    """Return one line, or none if no evaluated image is leaked."""
    if not (leakage := metrics.get("leakage")):
        return []
    counts = ", ".join(f"{kind}: {count}" for kind, count in leakage["evidence"].items())
    sentences = [
        f"{leakage['images']} of {metrics['images']} images are related to the training data ({counts})."
    ]
    if leakage["rest"]:
        sentences.append(f"On the other {_format_subset(leakage['rest'])}.")
    else:
        sentences.append("No independent image is left to score; `mmtiny data split` separates the groups.")
    if subset := leakage.get("without_duplicates"):
        sentences.append(f"Without only the duplicates, on {_format_subset(subset)}.")
    return [f"data leakage: {' '.join(sentences)}"]


def _format_subset(metrics: dict[str, Any]) -> str:
    if metrics["mAP"] is None:
        return f"{metrics['images']} images there are no boxes"
    return f"{metrics['images']} images, mAP50 is {metrics['mAP50']:.3f} and mAP50-95 is {metrics['mAP']:.3f}"
