"""Time and memory to load annotations and image headers, with ten boxes per image, at two dataset sizes.

python benchmarks/label_loading.py [FORMAT ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from support.measuring import measure_process, print_table_row

from mmtiny.data.formats import get_per_image_writers
from mmtiny.data.formats.coco import write_coco
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.diagnostics import Diagnostics

IMAGE_COUNTS = (10_000, 100_000)
CLASSES = ["car", "van", "ship", "plane"]
LOAD_SCRIPT = """
import sys
from mmtiny.data.options import DataOptions
from mmtiny.data.loading.loader import read_dataset
dataset = read_dataset(DataOptions(root=sys.argv[1]))
sys.exit(sum(len(image.objects) for image in dataset) != 10 * int(sys.argv[2]))
"""
PYCOCOTOOLS_SCRIPT = "import sys, pycocotools.coco; pycocotools.coco.COCO(sys.argv[1])"
WRITE_SCRIPT = "import sys, label_loading; label_loading.write_dataset(*sys.argv[1:])"


def write_dataset(directory: str, format_name: str, image_count: str) -> None:
    root = Path(directory)
    rng = np.random.default_rng(0)
    images = []
    (root / "images").mkdir()
    (root / "labels").mkdir()
    Image.new("L", (128, 96)).save(root / "images/0.jpg")
    jpeg_bytes = (root / "images/0.jpg").read_bytes()
    (root / "classes.txt").write_text("\n".join(CLASSES))
    for index in range(int(image_count)):
        corners = rng.uniform(0, 60, (10, 2))
        instances = Instances(np.c_[corners, corners + 20], rng.integers(4, size=10), np.zeros(10, np.int8))
        images.append(ImageRecord(f"{index}.jpg", instances, size_wh=(128, 96)))
        (root / "images" / images[-1].name).write_bytes(jpeg_bytes)
        if format_name != "coco":
            text = get_per_image_writers()[format_name](root, CLASSES, Diagnostics()).format_image(images[-1])
            (root / "labels" / f"{index}.{'xml' if format_name == 'voc' else 'txt'}").write_text(text)
    if format_name == "coco":
        write_coco(root / "labels/all.json", images, CLASSES)


def evict_page_cache(directory: str) -> None:
    """Evict the files under `directory` from the page cache."""
    os.sync()
    for parent, _, file_names in os.walk(directory):
        for file_name in file_names:
            with Path(parent, file_name).open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(format_names: list[str]) -> None:
    print_table_row(
        "Format",
        *(f"{image_count:,} images" for image_count in IMAGE_COUNTS),
        "The same, with a cold page cache",
    )
    for format_name in format_names:
        usages = []
        reference_usages = []
        for image_count in IMAGE_COUNTS:
            with tempfile.TemporaryDirectory() as directory:
                # In another process, since a child's peak memory starts from its parent's.
                measure_process("-c", WRITE_SCRIPT, directory, format_name, image_count)
                evict_page_cache(directory)
                cold_usage = measure_process("-c", LOAD_SCRIPT, directory, image_count)
                usages.append(measure_process("-c", LOAD_SCRIPT, directory, image_count))
                if format_name == "coco":
                    reference_usages.append(
                        measure_process("-c", PYCOCOTOOLS_SCRIPT, Path(directory) / "labels/all.json")
                    )
        print_table_row(format_name, *usages, cold_usage)
        if reference_usages:
            print_table_row("coco by pycocotools, which opens no image", *reference_usages)


if __name__ == "__main__":
    main(sys.argv[1:] or ["coco", *get_per_image_writers()])
