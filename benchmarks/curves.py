"""Stored time-to-accuracy curves. The script plots them and prints Speck's speedup.

python benchmarks/curves.py
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from support.measuring import print_table_row

CURVE_DIRECTORY = Path(__file__).parent / "curves"
PLOT_PATH = Path(__file__).parents[1] / "docs" / "pictures" / "time_to_accuracy.png"
DATASET_TITLES = {"hit_uav": "HIT-UAV", "arcade": "ARCADE"}
RUN_TITLES = {
    "speck_1m": "Speck, --time 1m",
    "speck_2m": "Speck, --time 2m",
    "speck_6m": "Speck, --time 6m",
    "yolov8n": "YOLOv8n",
    "yolo26n": "YOLO26n",
    "yolov8n_tiles": "YOLOv8n on pre-sliced tiles",
}


def save_curve(
    dataset: str, name: str, points: Sequence[tuple[float, dict[str, Any]]], software: str, **metadata: object
) -> None:
    """`points` are pairs of elapsed minutes and validation metrics."""
    rows = [
        {"minutes": round(minutes, 2), "mAP50": round(metrics["mAP50"], 4), "mAP": round(metrics["mAP"], 4)}
        for minutes, metrics in points
    ]
    CURVE_DIRECTORY.mkdir(exist_ok=True)
    content = {"software": software, **metadata, "points": rows}
    (CURVE_DIRECTORY / f"{dataset}-{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    print(dataset, name, content)


def load_curves(dataset: str) -> dict[str, list[dict[str, float]]]:
    paths = {name: CURVE_DIRECTORY / f"{dataset}-{name}.json" for name in RUN_TITLES}
    return {name: json.loads(path.read_text())["points"] for name, path in paths.items() if path.exists()}


def print_speedups() -> None:
    """Speck's time is that of its first validation to match the reference's best, so the speedup is a lower bound."""
    print_table_row("Dataset", "Reference", "Best mAP50", "Minutes", "Speck's minutes", "Speedup")
    for dataset, title in DATASET_TITLES.items():
        curves = load_curves(dataset)
        speck_points = [point for name in curves if name.startswith("speck") for point in curves[name]]
        for name, points in curves.items():
            best_point = max(points, key=lambda point: point["mAP50"])
            if name.startswith("speck") or not best_point["mAP50"]:
                continue
            minutes = min(
                (point["minutes"] for point in speck_points if point["mAP50"] >= best_point["mAP50"]),
                default=None,
            )
            speck_cells = (
                (f"{minutes:.1f}", f"{best_point['minutes'] / minutes:.1f}×") if minutes else ("never", "")
            )
            print_table_row(
                title,
                RUN_TITLES[name],
                f"{best_point['mAP50']:.3f}",
                f"{best_point['minutes']:.1f}",
                *speck_cells,
            )


def plot_curves() -> None:
    figure = Figure((10, 4), layout="constrained")
    for axes, (dataset, title) in zip(
        figure.subplots(1, len(DATASET_TITLES)), DATASET_TITLES.items(), strict=True
    ):
        for name, points in load_curves(dataset).items():
            minutes = [point["minutes"] for point in points]
            map50_values = [point["mAP50"] for point in points]
            axes.plot(
                minutes, map50_values, "o-", color=f"C{list(RUN_TITLES).index(name)}", label=RUN_TITLES[name]
            )
        axes.set(title=title, xlabel="minutes on two cores", ylabel="val mAP50", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(PLOT_PATH, dpi=90)


if __name__ == "__main__":
    print_speedups()
    plot_curves()
