"""Shared builders of test files, models and data samples."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import rasterio
import torch
from PIL import Image
from scipy import ndimage

from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.config.derive import derive_model_config
from mmtiny.config.loader import load_config
from mmtiny.data.loading.loader import read_dataset
from mmtiny.data.options import DataOptions
from mmtiny.data.pipeline.collate import collate_samples
from mmtiny.inference.backends.base import Backend
from mmtiny.models.builder import build_model
from mmtiny.ops.nms import PostprocessConfig
from mmtiny.structures.instances import Instances

# isort: split
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

REPOSITORY_ROOT = Path(__file__).parents[1]
REAL_DATA_ROOT = REPOSITORY_ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA_ROOT.is_dir(), reason=f"the public datasets are not in {REAL_DATA_ROOT}"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

TINY_MODEL_OPTIONS = {
    "model.backbone.widen_factor": 0.125,
    "model.neck.in_channels": [32, 64, 128],
    "model.neck.out_channels": [32, 32, 32],
    "model.bbox_head.head_module.in_channels": [32, 32, 32],
}
TINY_RUN_OPTIONS = TINY_MODEL_OPTIONS | {"crop_size": 64, "batch_size": 4, "train_cfg.max_iters": 4}


def to_cfg_arguments(options):
    return ["--cfg-options", *(f"{key}={value}".replace(" ", "") for key, value in options.items())]


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "mmtiny", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def build_named_model(name, class_count=2, overrides=None):
    cfg = load_config(name, overrides=overrides)
    derive_model_config(cfg, class_count, 3)
    torch.manual_seed(0)
    return build_model(cfg.model)


def _build_instance_data(boxes, labels=None):
    bboxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    return InstanceData(bboxes=bboxes, labels=torch.tensor(labels or [0] * len(bboxes), dtype=torch.long))


def build_data_sample(boxes, labels=None, ignored_boxes=()):
    return DetDataSample(
        gt_instances=_build_instance_data(boxes, labels),
        ignored_instances=_build_instance_data(ignored_boxes),
    )


def build_batch(boxes, channels=3, image_size=64):
    """Model inputs for noise images. `boxes` has a list of xyxy boxes per image, labeled 0, 1 and so on."""
    rng = np.random.default_rng(0)
    samples = [
        {
            "img": rng.integers(256, size=(image_size, image_size, channels), dtype=np.uint8),
            "gt_bboxes": np.reshape(image_boxes, (-1, 4)),
            "gt_bboxes_labels": np.arange(len(image_boxes)),
            "gt_ignore_flags": np.zeros(len(image_boxes), bool),
        }
        for image_boxes in boxes
    ]
    return collate_samples(samples).to_model_inputs()


def build_instances(boxes, labels=None, ignore_types=None, scores=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    labels = np.zeros(len(boxes), int) if labels is None else np.array(labels, int)
    ignore_types = np.zeros(len(boxes), np.int8) if ignore_types is None else np.array(ignore_types, np.int8)
    return Instances(boxes, labels, ignore_types, None if scores is None else np.array(scores, float))


def load_dataset(root, load_polygons=False, **options):
    return read_dataset(DataOptions.from_layers(options, {"root": root}), load_polygons)


def get_boxes_by_image(dataset):
    """Map each image name to its (class name, left, top, right, bottom) tuples."""
    names = [*dataset.classes, "*"]
    return {
        image.name: [
            (names[label], *box)
            for label, box in zip(image.objects.labels, image.objects.boxes.round(4).tolist(), strict=True)
        ]
        for image in dataset
    }


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_image(path, size_wh=(100, 80), **options):
    """Write a grayscale noise image, seeded by `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path).encode()))
    Image.fromarray(rng.integers(256, size=size_wh[::-1], dtype=np.uint8)).save(path, **options)
    return path


def write_geotiff(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, band_count = pixels.shape
    georeference = {"transform": rasterio.Affine(2, 0, 100, 0, -2, 100), "crs": "EPSG:3395"}
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, dtype=pixels.dtype, **georeference | options
    ) as raster:
        raster.write(pixels.transpose(2, 0, 1))
    return path


def write_dicom(path, pixels, photometric="MONOCHROME2", bits_stored=None, patient_id="P1", **extra_tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = pydicom.Dataset()
    tags.SOPClassUID = pydicom.uid.XRayAngiographicImageStorage
    tags.PatientID = patient_id
    tags.PatientName = "Secret^Name"
    tags.set_pixel_data(pixels, photometric, bits_stored or 8 * pixels.itemsize)
    tags.update(extra_tags)
    tags.save_as(path, enforce_file_format=True)
    return path


def build_coco_dict(images, categories=None, size_wh=(100, 80)):
    """`images` maps file names to rows of (category id, x, y, width, height)."""
    rows = [(index, row) for index, boxes in enumerate(images.values()) for row in boxes]
    return {
        "images": [
            {"id": index, "file_name": name, "width": size_wh[0], "height": size_wh[1]}
            for index, name in enumerate(images)
        ],
        "annotations": [
            {"id": annotation_id, "image_id": image_id, "category_id": row[0], "bbox": list(row[1:])}
            for annotation_id, (image_id, row) in enumerate(rows)
        ],
        "categories": [
            {"id": category_id, "name": name} for category_id, name in (categories or {1: "car"}).items()
        ],
    }


def build_voc_xml(*objects, size_wh=(100, 80), filename="stale.jpg"):
    """Each object is (name, left, top, right, bottom, difficult)."""
    boxes = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult>\n<bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom, difficult in objects
    )
    size = f"<size><width>{size_wh[0]}</width><height>{size_wh[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size}\n{boxes}</annotation>"


def write_vedai(root, image_count=10):
    """Write a VEDAI dataset of 512 px RGB-IR pairs, each with one car and one plane."""
    rows = []
    for image_id in range(image_count):
        for modality in ("co", "ir"):
            write_image(root / f"Vehicules512/{image_id:08d}_{modality}.jpg", (512, 512))
        rows.append(f"{image_id:08d} 150 150 0.1 100 200 200 100 110 110 190 190 001 1 0")
        rows.append(f"{image_id:08d}\t350  350 0.1 300 400 400 300 310 310 390 390 31 1 0")
    return write_file(root / "annotation512.txt", "\n".join(rows)).parent


class OracleBackend(Backend):
    """Detects each connected region of one intensity above 200, with intensity / 255 as its score.

    Attributes:
        input_sizes: The (height, width) of every input so far.
    """

    name = "oracle"
    stream_count = 2
    batch_size = 3

    def __init__(self, classes, preprocess):
        self.metadata = ModelMetadata(
            list(classes), preprocess, PostprocessConfig(0.001, 10_000, 0.7, 10_000)
        )
        self.input_sizes = []

    def run_network(self, images, low_latency):
        self.input_sizes += [image.shape[:2] for image in images]
        batch_detections = [
            [
                (columns.start, rows.start, columns.stop, rows.stop, intensity / 255)
                for intensity in np.unique(image[image > 200])
                for rows, columns in ndimage.find_objects(ndimage.label(image == intensity)[0])
            ]
            for image in images[..., 0]
        ]
        predictions = np.zeros((len(images), max(map(len, batch_detections)) + 1, 5), np.float32)
        for padded, detections in zip(predictions, batch_detections, strict=True):
            padded[: len(detections)] = np.reshape(detections, (-1, 5))
        return predictions[..., :4], predictions[..., 4:]


def draw_boxes_image(size_wh, boxes, intensities=None):
    """An (H, W, 1) uint8 image with filled xyxy `boxes`, which `OracleBackend` detects."""
    pixels = np.full((*size_wh[::-1], 1), 30, np.uint8)
    for index, (left, top, right, bottom) in enumerate(boxes):
        pixels[top:bottom, left:right] = 255 if intensities is None else intensities[index]
    return pixels
