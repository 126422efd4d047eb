"""Writes a study's report as Markdown, LaTeX, CSV and HTML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmtiny.metrics.average_precision import RECALL_THRESHOLDS
from mmtiny.studies import tables
from mmtiny.studies.aggregation import Comparison
from mmtiny.studies.examples import EXAMPLES_FILE
from mmtiny.studies.schema import Study
from mmtiny.utils.files import open_atomic, read_json, write_csv
from mmtiny.visualization.html import write_html_page
from mmtiny.visualization.markup import escape_markdown, format_latex_table, format_markdown_table
from mmtiny.visualization.plots import create_svg_plot

REPORT_FILES = ("report.md", "report.tex", "report.html", "results.csv", "runs.csv")


def write_report(study: Study, comparisons: Sequence[Comparison], output_directory: Path) -> dict[str, Any]:
    """Write `REPORT_FILES`. Return the `results` of results.csv, the text `sections` and the `report` path."""
    sections: list[dict[str, Any]] = [
        {
            "dataset": comparison.dataset.name,
            "terms": tables.describe_conditions(study, comparison),
            "problems": list(tables.iter_warnings(comparison)),
            "tables": tables.build_tables(comparison),
        }
        for comparison in comparisons
    ]
    _write_paragraphs(output_directory / "report.md", _build_markdown_paragraphs(study.title, sections))
    _write_paragraphs(output_directory / "report.tex", _build_latex_tables(sections))

    result_rows = [
        tables.build_result_row(comparison, model)
        for comparison in comparisons
        for model in comparison.models
    ]
    run_rows = [row for comparison in comparisons for row in tables.iter_run_rows(study, comparison)]
    _write_dict_rows(output_directory / "results.csv", result_rows)
    _write_dict_rows(output_directory / "runs.csv", run_rows)

    history_key = "seconds" if study.budget.time else "step"
    html_sections = [
        section | {"plots": _render_plots(comparison, history_key), "examples": _load_examples(comparison)}
        for section, comparison in zip(sections, comparisons, strict=True)
    ]
    html_path = output_directory / "report.html"
    write_html_page(html_path, "study.html", title=study.title, sections=html_sections)
    return {"results": result_rows, "sections": sections, "report": str(html_path)}


def _build_markdown_paragraphs(study_title: str, sections: list[dict[str, Any]]) -> list[str]:
    paragraphs = [f"# {escape_markdown(study_title)}"]
    for section in sections:
        paragraphs.append(f"## {escape_markdown(section['dataset'])}")
        paragraphs.append(escape_markdown(" ".join(section["terms"])))
        paragraphs += [f"**Note:** {escape_markdown(warning)}" for warning in section["problems"]]
        for title, rows in section["tables"].items():
            paragraphs += [f"### {title}", format_markdown_table(rows)]
    return paragraphs


def _build_latex_tables(sections: list[dict[str, Any]]) -> list[str]:
    latex_tables = []
    for section in sections:
        for title, rows in section["tables"].items():
            caption_sentences = [f"{title}, on {section['dataset']}."]
            if title == tables.ACCURACY_TITLE:
                caption_sentences += [*section["terms"], *section["problems"]]
            latex_tables.append(format_latex_table(rows, " ".join(caption_sentences)))
    return latex_tables


def _write_paragraphs(path: Path, paragraphs: list[str]) -> None:
    with open_atomic(path) as file:
        file.write(("\n\n".join(filter(None, paragraphs)) + "\n").encode())


def _write_dict_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    header_rows = [list(rows[0])] if rows else []
    write_csv(path, [*header_rows, *(list(row.values()) for row in rows)])


def _render_plots(comparison: Comparison, history_key: str) -> list[dict[str, str]]:
    """Plot the complete models. `history_key` is the x axis of the training curves."""
    plots: list[dict[str, str]] = []
    models = comparison.complete_models
    trained_models = [model for model in models if not model.is_external]
    if not trained_models:
        return plots
    trained_names = [model.name for model in trained_models]

    title = "Validation mAP50 during training, under the default protocol, averaged over the runs"
    with create_svg_plot(
        plots, title, trained_names, xlabel=history_key, ylabel="mAP50", ylim=(0, None)
    ) as axes:
        for model in trained_models:
            curves = [  # Each is (2, validations): x and mAP50.
                np.array([(entry[history_key], entry["mAP50"]) for entry in result.history], float).T
                for result in model.results
            ]
            x = min(curves, key=lambda curve: curve[0, -1])[0]  # The shortest run's, to avoid extrapolation.
            axes.plot(x, np.mean([np.interp(x, *curve) for curve in curves], axis=0), marker=".")

    title = "Precision-recall curves at IoU 0.5, averaged over classes and runs"
    names = [model.name for model in models]
    with create_svg_plot(plots, title, names, xlabel="recall", ylabel="precision", ylim=(0, 1.02)) as axes:
        for model in models:
            axes.plot(RECALL_THRESHOLDS, np.mean([result.pr_curve for result in model.results], axis=0))

    title = "Accuracy, with its confidence interval, against speed"
    with create_svg_plot(
        plots, title, trained_names, xlabel="FPS at batch size 1", ylabel="mAP50", xlim=(0, None)
    ) as axes:
        for model in trained_models:
            estimate = model.estimate_metric("mAP50")
            assert estimate is not None
            low, high = estimate.bounds or (estimate.mean, estimate.mean)
            fps = model.compute_mean("fps") or 0
            axes.plot([fps] * 3, [low, estimate.mean, high], marker="o", markevery=[1])
    return plots


def _load_examples(comparison: Comparison) -> list[list[dict[str, str]]]:
    """Return, for each example image, one figure from each model's first run."""
    figures_by_model = []
    for model in comparison.complete_models:
        path = model.directories[0][0] / EXAMPLES_FILE
        if path.exists():
            figures_by_model.append([{"title": model.name, "uri": uri} for uri in read_json(path, list[str])])
    return [list(figures) for figures in zip(*figures_by_model, strict=False)]
