"""Setup of Ultralytics, the reference implementation. Slow imports are deferred, as its start-up is timed."""

import functools
import importlib
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from mmtiny.compat.telemetry import disable_telemetry

if TYPE_CHECKING:
    from mmtiny.data.dataset import Dataset

CORE_COUNT = len(os.sched_getaffinity(0))
_SETTINGS_DIRECTORY = tempfile.TemporaryDirectory()


@functools.cache
def import_ultralytics() -> ModuleType:
    """Import Ultralytics offline, with default settings."""
    disable_telemetry()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="False", OMP_NUM_THREADS=str(CORE_COUNT))
    os.environ.setdefault("YOLO_CONFIG_DIR", _SETTINGS_DIRECTORY.name)
    return importlib.import_module("ultralytics")


def enable_all_cores(_: object = None) -> None:
    """Ultralytics leaves one core idle, which is half of a small machine."""
    import torch

    torch.set_num_threads(CORE_COUNT)


def load_named_dataset(name: str, root: str) -> Dataset:
    from mmengine import Config

    from mmtiny.data.loading.loader import read_dataset
    from mmtiny.data.options import DataOptions
    from mmtiny.zoo.configs import list_base_configs

    declared_options = Config.fromfile(list_base_configs("datasets")[name]).dataset
    return read_dataset(DataOptions.from_layers(declared_options, {"root": root}))


def write_yolo_dataset(dataset: Dataset, directory: Path, tile_size: int | None = None) -> Path:
    """Convert to YOLO format and return the path of data.yaml.

    Only classes with boxes are written, so that label indices match mmtiny's; ARCADE declares 25 more.
    Empty tiles are dropped, as is usual when tiling for speed.
    """
    from mmtiny.apis.data import DEFAULT_OVERLAP_RATIO
    from mmtiny.data.convert import ConversionOptions, convert_dataset

    convert_dataset(
        dataset,
        directory,
        ConversionOptions("yolo", tile_size, round((tile_size or 0) * DEFAULT_OVERLAP_RATIO), False),
    )
    for label_path in directory.glob("labels/*/*.txt") if tile_size else ():
        if not label_path.stat().st_size:
            (directory / "images" / label_path.parent.name / f"{label_path.stem}.png").unlink()
    return directory / "data.yaml"
