"""Overfit each model family to four real images, as a check of its losses, box decoding and preset.

python benchmarks/overfitting.py HIT_UAV [MODEL ...] [--recipe paper]

The images are not square, are downscaled for the network, and are evaluated at their original size, so every box
transform is exercised. Training stops at mAP50 0.9, and the exit status is 1 if any model does not reach it.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from support.measuring import print_table_row

import mmtiny
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.data.formats.coco import write_coco
from mmtiny.data.loading.loader import read_dataset
from mmtiny.data.options import DataOptions
from mmtiny.ops.boxes import compute_box_intersections, compute_box_sizes
from mmtiny.registry import HOOKS
from mmtiny.structures.instances import IgnoreType, Instances
from mmtiny.utils.process import configure_malloc

TARGET_MAP50 = 0.9
IMAGE_COUNT = 4
INPUT_SIZE = 192
MAX_STEPS = 400
VAL_INTERVAL = 50
# These sample fewer RoIs, as hundreds per image would take most of an hour on a CPU.
REDUCED_ROI_MODELS = ("mask_rcnn", "faster_rcnn_vgg16")
MODEL_FAMILIES = (
    "speck",
    "speck_oriented",
    "aid_yolo",
    "aid_yolo_oriented",
    "as_yolo",
    "yolov3",
    "yolov5_n",
    "yolov5_su",
    "yolov6_n",
    "yolox_s",
    "yolov8_n",
    "yolov8_s_p2",
    "yolov8_s_ghost",
    "yolov9_s",
    "yolov10_s",
    "retinanet",
    "retinanet_oriented",
    "mobilenetv2",
    "shufflenet",
    "gfl",
    "fcos",
    "efficientdet_d0",
    "ssd",
    "faster_rcnn",
    "faster_rcnn_vgg16",
    "mask_rcnn",
    "rtdetr_r50",
    "unet",
    "transunet",
)


@HOOKS.register_module()
class StopAtTargetHook(Hook):
    def after_val_epoch(self, runner: Any, metrics: dict[str, Any]) -> None:
        if metrics["mAP50"] >= TARGET_MAP50:
            runner.train_loop.stop_training = True


def has_large_separate_objects(instances: Instances) -> bool:
    """Whether there are a few large objects, far enough apart for segmentation masks to separate them."""
    boxes = instances.boxes
    if not 2 <= len(boxes) <= 8 or (instances.ignore_types != IgnoreType.NONE).any():
        return False
    overlap_mask = compute_box_intersections(boxes[:, None], boxes + np.array([-8, -8, 8, 8])) > 0
    return bool(overlap_mask.sum() == len(boxes) and compute_box_sizes(boxes).min() >= 40)


def write_subset(source_root: str, root: Path, oriented: bool) -> None:
    """Write a dataset with the same few images in train and val. One of them has a second class."""
    options = {"root": source_root, "shapes": "oriented" if oriented else "boxes"}
    dataset = read_dataset(DataOptions.from_layers(options))
    selected_images = [
        image for image in dataset.get_split("train") if has_large_separate_objects(image.objects)
    ]
    last_label = max(image.objects.labels.max() for image in selected_images)
    selected_images.sort(key=lambda image: last_label not in image.objects.labels)
    selected_images = [
        selected_images[0],
        *selected_images[:: len(selected_images) // IMAGE_COUNT][1:IMAGE_COUNT],
    ]
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
        for image in selected_images:
            image.name = Path(shutil.copy(image.file, root / split)).name
        write_coco(root / f"{split}.json", selected_images, dataset.classes)


def overfit_model(
    model: str, source_root: str, recipe: str, step_count: int, options: dict[str, object]
) -> float:
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_root = Path(temporary_directory, "data")
        write_subset(source_root, data_root, model.endswith("oriented"))
        options = {"input_size": INPUT_SIZE, "batch_size": IMAGE_COUNT, **options}
        options |= {"train_cfg.max_iters": step_count, "train_cfg.val_interval": VAL_INTERVAL}
        options |= {"custom_hooks": [{"type": "StopAtTargetHook"}]}
        options |= {"model.train_cfg.rcnn.sampler.num": 64} if model in REDUCED_ROI_MODELS else {}
        options |= {"crop_size": INPUT_SIZE} if recipe == "fast" else {}
        mmtiny.train(model, data_root, Path(temporary_directory, "run"), recipe=recipe, cfg_options=options)
        checkpoint_path = Path(temporary_directory, "run/last.pth")
        metrics = mmtiny.test(checkpoint_path)
        step_count = Checkpoint.load(checkpoint_path).step
    print_table_row(f"`{model}`", step_count, f"{metrics['mAP50']:.3f}", f"{metrics['mAP']:.3f}")
    return metrics["mAP50"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="*", default=MODEL_FAMILIES)
    parser.add_argument("--recipe", default="fast")
    parser.add_argument("--steps", type=int, default=MAX_STEPS)
    parser.add_argument("--options", type=json.loads, default={}, help="config overrides, as JSON")
    args = parser.parse_args()
    configure_malloc()
    print_table_row("Model", "Steps", "mAP50", "mAP50-95")
    map50_values = [
        overfit_model(model, args.data, args.recipe, args.steps, args.options) for model in args.models
    ]
    raise SystemExit(min(map50_values) < TARGET_MAP50)


if __name__ == "__main__":
    main()
