"""Time breakdown of a training iteration, and the peak memory of a run.

python benchmarks/step_overhead.py DATA
"""

import json
import sys
import tempfile
from pathlib import Path

from support.measuring import measure_mmtiny, print_table_row

# The model, the recipe and the number of iterations.
RUNS = (
    ("speck", "fast", 300),
    ("yolov8_n", "fast", 150),
    ("as_yolo", "fast", 100),
    ("aid_yolo", "fast", 50),
    ("yolov8_n", "paper", 3),
)


def main(data_root: str) -> None:
    print_table_row("Model", "Recipe", "Step", "Data loading", "Runner overhead", "Peak memory")
    for model, recipe, step_count in RUNS:
        with tempfile.TemporaryDirectory() as work_directory:
            options = [
                "--cfg-options",
                f"train_cfg.max_iters={step_count}",
                f"train_cfg.val_interval={step_count}",
            ]
            usage = measure_mmtiny(
                "train",
                model,
                "--data",
                data_root,
                "--recipe",
                recipe,
                "--work-dir",
                work_directory,
                *options,
            )
            seconds = json.loads((Path(work_directory) / "history.json").read_text())["seconds"]
        total_seconds = seconds["steps"]
        runner_seconds = total_seconds - seconds["data"] - seconds["network"]
        print_table_row(
            model,
            recipe,
            f"{1000 * total_seconds / step_count:.0f} ms",
            f"{seconds['data'] / total_seconds:.1%}",
            f"{runner_seconds / total_seconds:.1%}",
            f"{usage.peak_gb:.1f} GB",
        )


if __name__ == "__main__":
    main(sys.argv[1])
