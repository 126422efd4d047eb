"""Ablation of Speck and the fast recipe, with equal iterations, several seeds and one core per run.

python benchmarks/ablation.py DATA [--steps 1000] [--seeds 2]
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any

import numpy as np
from support.measuring import print_table_row

import mmtiny
from mmtiny.utils.process import configure_malloc

# The AP of a class with fewer boxes is too noisy.
MIN_COMMON_CLASS_BOXES = 50
ABLATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "AdamW instead of Muon": {"optim_wrapper.optimizer.type": "AdamW"},
    "YOLOv8's integer bins": {"model.bbox_head.head_module.bins": list(range(16))},
    "YOLOv8's assignment (top 10, IoU exponent 6)": {
        "model.train_cfg.assigner.topk": 10,
        "model.train_cfg.assigner.beta": 6.0,
    },
    "no guaranteed positive sample": {"model.train_cfg.min_box_cells": 0, "model.train_cfg.min_iou": 0},
    "Random crops anywhere": {"train_pipeline.0.object_fraction": 0.0},
}


def train_ablation(data: str, step_count: int, ablation: str, seed: int) -> tuple[float, float, float]:
    """Return mAP50, the mAP50 of the common classes, and mAP."""
    configure_malloc()
    schedule = {"train_cfg.max_iters": step_count, "train_cfg.val_interval": step_count}
    with tempfile.TemporaryDirectory() as work_directory:
        metrics = mmtiny.train(
            "speck", data, work_directory, seed=seed, cfg_options=ABLATIONS[ablation] | schedule
        )
    common_class_aps = [
        row["AP50"] for row in metrics["classes"].values() if row["boxes"] >= MIN_COMMON_CLASS_BOXES
    ]
    return metrics["mAP50"], float(np.mean(common_class_aps)), metrics["mAP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the ablations whose names contain any of these"
    )
    args = parser.parse_args()
    ablations = [ablation for ablation in ABLATIONS if any(keyword in ablation for keyword in args.only)]
    os.environ["OMP_NUM_THREADS"] = "1"
    print_table_row("Change", "mAP50", "mAP50 of common classes", "mAP50-95")
    with ProcessPoolExecutor() as pool:
        futures = {
            key: pool.submit(train_ablation, args.data, args.steps, *key)
            for key in product(ablations, range(args.seeds))
        }
        for ablation in ablations:
            columns = np.transpose([futures[ablation, seed].result() for seed in range(args.seeds)])
            print_table_row(ablation, *(", ".join(f"{value:.3f}" for value in column) for column in columns))


if __name__ == "__main__":
    main()
