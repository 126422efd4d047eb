"""Accuracy of Speck's defaults on synthetic objects of very different sizes.

python benchmarks/object_sizes.py
"""

import tempfile
from pathlib import Path

from support.measuring import print_table_row

import mmtiny
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.config.geometry import get_model_levels
from mmtiny.data.synthetic import write_scenes

STEP_COUNT = 200
# The image size, and the minimum and maximum object size, in pixels.
SCENARIOS = {
    "tiny": ((160, 128), (5, 10)),
    "large": ((640, 480), (200, 420)),
    "mixed": ((640, 480), (10, 220)),
}


def main() -> None:
    print_table_row("Objects", "Sizes", "Scale", "Crop", "Strides", "mAP50", "mAP50-95")
    for scenario, (size_wh, size_range) in SCENARIOS.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_root = Path(temporary_directory) / "data"
            work_directory = Path(temporary_directory) / "run"
            write_scenes(data_root, {"train": 200, "val": 60}, size_wh, sides=size_range)
            schedule = {"train_cfg.max_iters": STEP_COUNT, "train_cfg.val_interval": STEP_COUNT}
            metrics = mmtiny.train("speck", data_root, work_directory, cfg_options=schedule)
            checkpoint = Checkpoint.load(work_directory / "best.pth")
        derived_settings = (
            checkpoint.metadata.preprocess.scale,
            checkpoint.config["train_pipeline"][0]["size"],
            get_model_levels(checkpoint.config["model"]),
        )
        print_table_row(
            scenario,
            "{} to {} px".format(*size_range),
            *derived_settings,
            f"{metrics['mAP50']:.3f}",
            f"{metrics['mAP']:.3f}",
        )


if __name__ == "__main__":
    main()
