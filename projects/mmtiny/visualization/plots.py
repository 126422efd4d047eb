"""Matplotlib figures: SVG plots for reports, and training curves."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmtiny.utils.files import open_atomic
from mmtiny.utils.logging import replace_unprintable
from mmtiny.visualization.html import encode_data_uri

# The browser renders the text with its own fonts, and a dollar sign in a name is not parsed as math.
SVG_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "mmtiny",
    "font.size": 10,
}
MAX_LEGEND_ENTRIES = 24
MAX_LEGEND_LABEL_LENGTH = 40


@contextmanager
def create_svg_plot(
    plots: list[dict[str, str]], title: str, labels: Sequence[str], **axes_properties: Any
) -> Iterator[Axes]:
    """Yield axes on which the caller plots one line per entry of `labels`.

    On exit, `axes_properties` are passed to `Axes.set`, and a dict with `title` and `uri` is appended to `plots`.
    """
    with matplotlib.rc_context(SVG_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(6, 4.2), layout="constrained")
        axes = figure.subplots()
        line_styles = cycler(linestyle=["-", "--", ":"])
        colors = cycler(color=matplotlib.color_sequences["tab10"])
        axes.set_prop_cycle(line_styles * colors)
        yield axes
        axes.set(**axes_properties)
        axes.grid(alpha=0.3)
        if 1 < len(labels) <= MAX_LEGEND_ENTRIES:
            # The leading space prevents Matplotlib from omitting a label that starts with an underscore.
            legend_labels = [f" {replace_unprintable(label)}"[:MAX_LEGEND_LABEL_LENGTH] for label in labels]
            figure.legend(axes.lines, legend_labels, loc="outside right upper", fontsize=8, frameon=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    plots.append({"title": title, "uri": encode_data_uri("svg+xml", buffer.getvalue())})


def plot_training_curves(history: dict[str, list[dict[str, float]]], path: Path) -> None:
    """Write the losses and validation metrics of `history`, the content of history.json, as a PNG file."""
    figure = Figure(figsize=(10, 4))
    loss_axes, metric_axes = figure.subplots(1, 2)
    first_row = history["train"][0] if history["train"] else {}
    loss_names = [name for name in first_row if name.startswith("loss")]
    _plot_history(loss_axes, history["train"], loss_names, "Training loss", "-")
    _plot_history(metric_axes, history["val"], ["mAP50", "mAP"], "Validation", "o-")
    figure.subplots_adjust(0.06, 0.13, 0.98, 0.92)
    with open_atomic(path) as file:
        figure.savefig(file, format="png")


def _plot_history(
    axes: Axes, rows: Sequence[dict[str, float]], names: Sequence[str], title: str, line_format: str
) -> None:
    steps = [row["step"] for row in rows]
    for name in names:
        axes.plot(steps, [row[name] for row in rows], line_format, label=name)
    axes.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    if names:
        axes.legend()
