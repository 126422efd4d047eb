"""Time every command and the Python API, with start-up, on two synthetic datasets and against references.

python benchmarks/commands.py --work-dir bench
python benchmarks/commands.py --work-dir bench --only predict --no-peers
"""

import argparse
import shutil
from pathlib import Path
from typing import NamedTuple

from support.command_inputs import SIZE_WH, BenchmarkModels, make_dataset, make_derived_inputs, make_models
from support.measuring import RUN_WORKLOAD, measure_process, print_table_row

IMAGE_COUNTS = (60, 600)


class Job(NamedTuple):
    """A table row. The arguments are the Python interpreter's. A job that reads no dataset runs once."""

    title: str
    arguments: list[object]
    reference_arguments: list[object] | None = None
    reads_dataset: bool = True


def build_jobs(base_directory: Path, models: BenchmarkModels, output_directory: Path) -> list[Job]:
    data_root = base_directory / "data"
    image_directory = base_directory / "data/val"
    yaml_path = base_directory / "yolo/data.yaml"
    checkpoint = models.checkpoint
    export = models.export
    study_arguments = [
        base_directory / "study.py",
        "--data",
        data_root,
        "--work-dir",
        output_directory / "study",
    ]

    def build_command(name: str, *arguments: object, variant: str = "") -> tuple[str, list[object]]:
        title = f"`{name}`, {variant}" if variant else f"`{name}`"
        return title, ["-m", "mmtiny", *name.split(), *arguments]

    def build_predict_command(
        variant: str, weights: Path, input_path: Path, *flags: str
    ) -> tuple[str, list[object]]:
        return build_command(
            "predict",
            weights,
            input_path,
            "--out",
            output_directory / "predictions" / f"{variant} {input_path.name}",
            *flags,
            variant=variant,
        )

    def build_workload(name: str, weights: Path, input_path: Path) -> list[object]:
        return [
            *RUN_WORKLOAD,
            name,
            weights,
            input_path,
            output_directory / "workload.json",
            "--size",
            *SIZE_WH[::-1],
        ]

    int8_arguments = [
        "--format",
        "openvino",
        "--int8",
        "--data",
        data_root,
        "--out",
        output_directory / "model",
    ]
    return [
        Job(*build_command("--help"), reads_dataset=False),
        Job(*build_command("list"), reads_dataset=False),
        Job(*build_command("demo", "--work-dir", output_directory / "demo"), reads_dataset=False),
        Job(*build_command("info", "speck", "--data", data_root)),
        Job(*build_command("data check", data_root)),
        Job(*build_command("data split", data_root, "--out", output_directory / "splits.json")),
        Job(*build_command("data convert", data_root, output_directory / "yolo", "--to", "yolo")),
        Job(*build_command("data browse", data_root, "--out", output_directory / "browse")),
        Job(
            *build_command(
                "train",
                *("speck", "--data", data_root, "--work-dir", output_directory / "run"),
                *("--cfg-options", "train_cfg.max_epochs=2"),
                variant="2 epochs",
            )
        ),
        Job(*build_command("compare", *study_arguments, variant="one 2-epoch run")),
        Job(*build_command("compare", *study_arguments, variant="report only")),
        Job(
            *build_command("test", checkpoint, "--data", data_root),
            build_workload("ultralytics_val", models.reference_checkpoint, yaml_path),
        ),
        Job(
            *build_command("test", export, "--data", data_root, variant="export"),
            build_workload("ultralytics_val", models.reference_export, yaml_path),
        ),
        Job(
            *build_command("score", data_root, base_directory / "results.json"),
            build_workload(
                "pycocotools", data_root / "annotations/val.json", base_directory / "results.json"
            ),
        ),
        Job(
            *build_predict_command("", checkpoint, image_directory, "--no-pictures"),
            build_workload("ultralytics_predict", models.reference_checkpoint, image_directory),
        ),
        Job(
            *build_predict_command("export", export, image_directory, "--no-pictures"),
            build_workload("ultralytics_predict", models.reference_export, image_directory),
        ),
        Job(*build_predict_command("export, with visualizations", export, image_directory)),
        Job(*build_predict_command("export, GeoTIFF", export, base_directory / "scene.tif")),
        Job(*build_predict_command("export, multi-frame DICOM", export, base_directory / "run.dcm")),
        Job(*build_predict_command("export, video", export, base_directory / "video.mp4")),
        Job("`Detector.predict` in a loop", build_workload("mmtiny_loop", checkpoint, image_directory)),
        Job("`Detector.predict` in a loop, export", build_workload("mmtiny_loop", export, image_directory)),
        Job("`Detector.predict_all`, export", build_workload("mmtiny_predict_all", export, image_directory)),
        Job(*build_command("explain", checkpoint, image_directory, "--out", output_directory / "heatmaps")),
        Job(
            *build_command(
                "export",
                checkpoint,
                "--format",
                "onnx",
                "--out",
                output_directory / "model.onnx",
                variant="ONNX",
            ),
            build_workload("ultralytics_onnx", models.reference_checkpoint, yaml_path),
            reads_dataset=False,
        ),
        Job(*build_command("export", checkpoint, *int8_arguments, variant="OpenVINO INT8")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the rows whose titles contain any of these"
    )
    parser.add_argument(
        "--counts", nargs="+", type=int, default=IMAGE_COUNTS, help="image counts, in ascending order"
    )
    parser.add_argument("--no-peers", dest="run_references", action="store_false", help="skip the references")
    parser.add_argument("--prepare", action="store_true", help="only create the inputs")
    args = parser.parse_args()
    work_directory = args.work_dir.absolute()
    datasets = [make_dataset(work_directory, image_count) for image_count in args.counts]
    models = make_models(datasets[0], work_directory)
    jobs_by_size = []
    for dataset in datasets:
        make_derived_inputs(dataset, models)
        base_directory = dataset.root.parent
        shutil.rmtree(base_directory / "out", ignore_errors=True)
        (base_directory / "out").mkdir()
        jobs_by_size.append(build_jobs(base_directory, models, base_directory / "out"))
    if args.prepare:
        return
    print_table_row(
        "Command",
        *(f"{image_count} images" for image_count in args.counts),
        "Growth",
        "Speedup over reference",
    )
    for row in zip(*jobs_by_size, strict=True):
        if any(keyword in row[0].title for keyword in args.only):
            timed_jobs = row if row[0].reads_dataset else row[:1]
            usages = [measure_process(*job.arguments) for job in timed_jobs]
            speedups = [
                f"{measure_process(*job.reference_arguments).seconds / usage.seconds:.1f}×"
                for job, usage in zip(timed_jobs, usages, strict=True)
                if job.reference_arguments and args.run_references
            ]
            growth = f"{usages[-1].seconds / usages[0].seconds:.1f}×" if len(usages) > 1 else ""
            print_table_row(
                row[0].title, *usages, *[""] * (len(row) - len(usages)), growth, ", ".join(speedups)
            )


if __name__ == "__main__":
    main()
