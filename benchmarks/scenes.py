"""End-to-end tiled inference on large images: against SAHI, and on GeoTIFFs of increasing size.

python benchmarks/scenes.py --data hit_uav --work-dir bench

The images are mosaics of the dataset's images, and the model is speck_hit_uav in OpenVINO INT8.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image
from support.exports import create_ultralytics_weights, export_mmtiny_model, export_ultralytics_model
from support.measuring import RUN_WORKLOAD, ResourceUsage, measure_mmtiny, measure_process, print_table_row
from support.mosaics import iter_mosaic_strips, write_mosaic_geotiff

from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions

JPEG_SIZE = 8000
# The size in pixels, and whether the file is tiled.
GEOTIFF_LAYOUTS = ((5000, True), (10_000, True), (20_000, True), (20_000, False))


def measure_prediction(
    weights: Path, image_path: Path, work_directory: Path, *flags: str
) -> tuple[ResourceUsage, int]:
    """Return the resource usage of `mmtiny predict`, and its detection count."""
    output_directory = work_directory / "predictions"
    usage = measure_mmtiny("predict", weights, image_path, "--out", output_directory, "--overwrite", *flags)
    return usage, len(json.loads((output_directory / "predictions.json").read_text())["annotations"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--prepare", action="store_true", help="only create the images and exports")
    args = parser.parse_args()
    dataset = read_usable_dataset(DataOptions(root=args.data))
    work_directory = args.work_dir.absolute()
    work_directory.mkdir(parents=True, exist_ok=True)
    speck_export = export_mmtiny_model("speck_hit_uav", "openvino", True, dataset, work_directory)
    jpeg_path = work_directory / "scene.jpg"
    Image.fromarray(np.vstack([*iter_mosaic_strips(dataset, JPEG_SIZE)])).save(jpeg_path, quality=90)
    geotiff_paths = [write_mosaic_geotiff(dataset, *layout, work_directory) for layout in GEOTIFF_LAYOUTS]
    yolo_weights = create_ultralytics_weights("yolo26n", dataset, work_directory)
    yolo_export = export_ultralytics_model("yolo26n", "OpenVINO INT8", (640, 640), dataset, work_directory)
    references = {
        "SAHI, YOLO26n in PyTorch": ("sahi", yolo_weights),
        "SAHI, YOLO26n in OpenVINO INT8": ("sahi", yolo_export),
        "SAHI, Speck in OpenVINO INT8": ("sahi_mmtiny", speck_export),
    }
    if args.prepare:
        return

    mmtiny_usage, detection_count = measure_prediction(
        speck_export, jpeg_path, work_directory, "--no-pictures"
    )
    print_table_row("Pipeline", "Time and memory", "Detections", "Speedup of mmtiny")
    print_table_row("mmtiny, Speck in OpenVINO INT8", mmtiny_usage, detection_count, "")
    result_path = work_directory / "reference.json"
    for title, (workload, weights) in references.items():
        usage = measure_process(*RUN_WORKLOAD, workload, weights, jpeg_path, result_path)
        detection_count = len(json.loads(result_path.read_text()))
        print_table_row(title, usage, detection_count, f"{usage.seconds / mmtiny_usage.seconds:.1f}×")

    print_table_row(
        "Size", "Blocks", "Detections", "Boxes and GeoJSON", "Seconds per 100 megapixels", "With overview"
    )
    for (size, is_tiled), path in zip(GEOTIFF_LAYOUTS, geotiff_paths, strict=True):
        usage, detection_count = measure_prediction(speck_export, path, work_directory, "--no-pictures")
        overview_usage, _ = measure_prediction(speck_export, path, work_directory)
        print_table_row(
            f"{size:,}",
            "tiles" if is_tiled else "strips",
            f"{detection_count:,}",
            usage,
            f"{usage.seconds * 1e8 / size**2:.1f}",
            overview_usage,
        )


if __name__ == "__main__":
    main()
