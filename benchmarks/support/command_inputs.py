"""The generated inputs of commands.py, cached in the work directory."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

import mmtiny
from mmtiny.data.dataset import Dataset
from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions
from mmtiny.data.synthetic import write_scenes
from mmtiny.io.codecs.video import VideoWriter
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.utils.files import read_json, write_json
from support.exports import create_ultralytics_weights, export_mmtiny_model, export_ultralytics_model
from support.mosaics import write_mosaic_geotiff
from support.peers import write_yolo_dataset

# Square, as Ultralytics validates exports only on square inputs.
SIZE_WH = (576, 576)
REFERENCE_MODEL = "yolo26n"


@dataclass
class BenchmarkModels:
    checkpoint: Path
    export: Path
    reference_checkpoint: Path
    reference_export: Path


def make_dataset(work_directory: Path, image_count: int) -> Dataset:
    """A synthetic dataset with `image_count` images in each of train and val."""
    root = work_directory / str(image_count) / "data"
    if not root.exists():
        write_scenes(root, {"train": image_count, "val": image_count}, SIZE_WH, seed=image_count)
    return read_usable_dataset(DataOptions(root=str(root)))


def make_models(dataset: Dataset, work_directory: Path) -> BenchmarkModels:
    checkpoint = work_directory / "speck" / "best.pth"
    if not checkpoint.exists():
        schedule = {"train_cfg.max_iters": 300, "train_cfg.val_interval": 300}
        mmtiny.train("speck", dataset.root, checkpoint.parent, cfg_options=schedule)
    return BenchmarkModels(
        checkpoint,
        export_mmtiny_model(str(checkpoint), "openvino", True, dataset, work_directory),
        create_ultralytics_weights(REFERENCE_MODEL, dataset, work_directory),
        export_ultralytics_model(REFERENCE_MODEL, "OpenVINO INT8", SIZE_WH[::-1], dataset, work_directory),
    )


def make_derived_inputs(dataset: Dataset, models: BenchmarkModels) -> None:
    """Next to the dataset, write a GeoTIFF, a DICOM file, a video, YOLO annotations, predictions and a study."""
    base_directory = dataset.root.parent
    images = dataset.get_split("val")
    if (base_directory / "study.py").exists():
        return
    mosaic_size = round(math.sqrt(len(images) * math.prod(SIZE_WH)))
    write_mosaic_geotiff(dataset, mosaic_size, True, base_directory).rename(base_directory / "scene.tif")
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.XRayAngiographicImageStorage
    dicom.Modality = "XA"
    dicom.set_pixel_data(
        np.stack([PreprocessConfig(1).read_image(image.file)[..., 0] for image in images]), "MONOCHROME2", 8
    )
    dicom.save_as(base_directory / "run.dcm", enforce_file_format=True)
    video = VideoWriter(base_directory / "video.mp4", 25)
    for image in images:
        video.write(PreprocessConfig(3).read_image(image.file))
    video.close()
    write_yolo_dataset(dataset, base_directory / "yolo")
    mmtiny.test(models.export, dataset.root, out=base_directory / "predictions.json", overwrite=True)
    write_json(
        base_directory / "results.json", read_json(base_directory / "predictions.json", dict)["annotations"]
    )
    (base_directory / "study.py").write_text('models = ["speck"]\nseeds = [0]\nbudget = dict(epochs=2)\n')
