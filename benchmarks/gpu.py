"""The GPU tests and benchmarks, in stages of under ten minutes for short GPU allocations.

python benchmarks/gpu.py subset DATA OUT --megabytes 40   # a subset of DATA to copy to the GPU machine
python benchmarks/gpu.py tests DATA OUT                   # the CUDA tests
python benchmarks/gpu.py speed DATA OUT                   # paper-recipe throughput against Ultralytics
python benchmarks/gpu.py predict DATA OUT                 # inference against Ultralytics, at batch 1 and 32
python benchmarks/gpu.py train DATA OUT --model speck     # a full schedule; rerun to resume
"""

import argparse
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmtiny.data.formats.coco import write_coco
from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions

BENCHMARK_DIRECTORY = Path(__file__).parent
STAGE_TIMEOUT_SECONDS = 540
SHUTDOWN_TIMEOUT_SECONDS = 30


def write_subset(data: str, output_directory: Path, megabytes: float) -> None:
    """Write the same seeded fraction of each split in COCO format."""
    dataset = read_usable_dataset(DataOptions(root=data))
    fraction = min(megabytes * 1e6 / sum(image.file.stat().st_size for image in dataset), 1)
    for split, images in dataset.splits.items():
        (output_directory / split).mkdir(parents=True)
        selected_indices = np.random.default_rng(0).permutation(len(images))[
            : max(int(fraction * len(images)), 1)
        ]
        selected_images = [
            replace(images[index], name=f"{index}{images[index].file.suffix}")
            for index in sorted(selected_indices)
        ]
        for image in selected_images:
            shutil.copyfile(image.file, output_directory / split / image.name)
        write_coco(output_directory / "annotations" / f"{split}.json", selected_images, dataset.classes)
    print(f"Wrote {fraction:.0%} of the images to {output_directory}.")


def run_stage(log_path: Path, *python_arguments: object) -> int:
    """On timeout the process receives SIGTERM, which makes a training run save a checkpoint."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, *map(str, python_arguments)]
    with (
        log_path.open("a") as file,
        subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        try:
            process.wait(STAGE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()
            try:
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                process.kill()
    print(*log_path.read_text().splitlines()[-30:], sep="\n")
    return process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("subset", "tests", "speed", "predict", "train"))
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--megabytes", type=float, default=40)
    parser.add_argument("--model", default="speck")
    args, train_arguments = parser.parse_known_args()
    if args.stage == "subset":
        write_subset(args.data, args.out, args.megabytes)
        return 0
    run_arguments = ["--data", args.data, "--work-dir", args.out / Path(args.model).stem, "--resume"]
    stages = {
        "tests": ["-m", "pytest", BENCHMARK_DIRECTORY.parent / "tests", "-k", "cuda or gpu"],
        "speed": [BENCHMARK_DIRECTORY / "paper_throughput.py", args.data],
        "predict": [
            BENCHMARK_DIRECTORY / "prediction.py",
            "speck_hit_uav",
            "yolo26n",
            "--data",
            args.data,
            "--work-dir",
            args.out / "bench",
        ],
        "train": ["-m", "mmtiny", "train", args.model, *run_arguments, *train_arguments],
    }
    return run_stage(args.out / f"{args.stage}.log", *stages[args.stage])


if __name__ == "__main__":
    sys.exit(main())
