"""Train Speck with its defaults through the CLI, and save its time-to-accuracy curve.

python benchmarks/speck_training.py hit_uav --data DATA --minutes 6

The time includes start-up, data loading and all validations.
"""

import argparse
import json
import tempfile
from pathlib import Path

from curves import save_curve
from support.measuring import measure_mmtiny

import mmtiny


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the dataset name for the curve file, such as hit_uav")
    parser.add_argument("--data", required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--work-dir", type=Path, help="the work directory; temporary by default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = args.work_dir or Path(temporary_directory)
        arguments = ["--data", args.data, "--time", f"{args.minutes}m", "--work-dir", work_directory]
        usage = measure_mmtiny("train", "speck", *arguments)
        validations = json.loads((work_directory / "history.json").read_text())["val"]
    points = [(validation["seconds"] / 60, validation) for validation in validations]
    metadata = {"steps": validations[-1]["step"], "peak_gb": round(usage.peak_gb, 2)}
    save_curve(args.dataset, f"speck_{args.minutes:g}m", points, f"mmtiny {mmtiny.__version__}", **metadata)


if __name__ == "__main__":
    main()
