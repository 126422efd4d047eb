"""`mmtiny data convert`: writing a dataset in another annotation format, optionally as tiles."""

import csv
import io
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtiny.data.dataset import UNSPLIT, Dataset, validate_output_outside_dataset
from mmtiny.data.formats import get_writer
from mmtiny.data.formats.base_writer import AnnotationWriter
from mmtiny.data.splits.grouping import GROUPS_FILE, find_metadata_groups
from mmtiny.data.splits.splitter import split_by_group
from mmtiny.data.tile_labels import crop_annotations_to_tiles
from mmtiny.errors import UserError
from mmtiny.io.codecs.sidecars import list_sidecar_files
from mmtiny.io.declared_pixel_sizes import PixelSizeReader, write_pixel_sizes
from mmtiny.io.image_reader import read_pixels, select_codec
from mmtiny.io.input_paths import make_unique_stems
from mmtiny.io.intensity import to_uint8
from mmtiny.io.pixel_size import PixelSize, read_georeference
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.privacy import SOURCES_FILE, has_burned_in_text, pseudonymize_images, write_sources
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.logging import Progress
from mmtiny.utils.outputs import OutputJob, stage_directory, write_output

if TYPE_CHECKING:
    from mmtiny.io.georeference import Georeference

TRAIN_VAL_FRACTIONS = {"train": 0.85, "val": 0.15}
MIN_TILE_SIZE = 32
# The (dtype, band count) pairs that are written as PNG. Others are written as TIFF.
PNG_PIXEL_FORMATS = (("uint8", 1), ("uint8", 3), ("uint16", 1))


@dataclass(frozen=True)
class ConversionOptions:
    """The output format and image layout of a conversion.

    Attributes:
        tile_size: The side length of the tiles in pixels, or None to write whole images.
        overlap: The overlap of adjacent tiles in pixels.
        fused: Stack each RGB-infrared pair into one TIFF.
    """

    output_format: str
    tile_size: int | None = None
    overlap: int = 0
    fused: bool = False
    allow_burned_in_text: bool = False


def convert_dataset(
    dataset: Dataset, output_directory: Path, options: ConversionOptions, overwrite: bool = False
) -> int:
    """Write the images and annotations to `output_directory` atomically, and return the written image count."""
    writer_class = get_writer(options.output_format)
    if options.tile_size is not None:
        _validate_tiling(options.tile_size, options.overlap)
    validate_output_outside_dataset(output_directory, dataset.root)
    input_files = list(dict.fromkeys(image.file for image in dataset))
    if not options.allow_burned_in_text:
        _validate_no_burned_in_text(input_files)
    names_by_split = {split: [image.name for image in images] for split, images in dataset.splits.items()}
    parameters = [options, dataset.classes, dataset.source, names_by_split]
    job = OutputJob(
        "data convert", output_directory, inputs=input_files, parameters=parameters, overwrite=overwrite
    )
    job.validate_no_other_files()
    if writer_class.requires_val_split and dataset.classes:
        dataset = _ensure_val_split(dataset)
    with stage_directory(job) as root:
        return _write_dataset(dataset, writer_class(root, dataset.classes, dataset.diagnostics), options)


def _validate_tiling(tile_size: int, overlap: int) -> None:
    if tile_size < MIN_TILE_SIZE:
        raise UserError(f"`tile` is {tile_size}. Use {MIN_TILE_SIZE} or more.")
    if not 0 <= overlap <= tile_size // 2:
        raise UserError(f"`overlap` is {overlap}. Use 0 to {tile_size // 2}, which is half of `tile`.")


def _validate_no_burned_in_text(paths: Sequence[Path]) -> None:
    for path in paths:
        if has_burned_in_text(path):
            raise UserError(
                f"{path} is flagged with burned-in text, which may identify a patient. "
                "Remove the file, or pass `allow_burned_in_text=True`."
            )


def _ensure_val_split(dataset: Dataset) -> Dataset:
    """Split a missing val split from train, or from an unsplit dataset, if there are at least two groups."""
    if "val" in dataset.splits:
        return dataset
    if "train" in dataset.splits:
        source_split = "train"
    elif list(dataset.splits) == [UNSPLIT]:
        source_split = UNSPLIT
    else:
        return dataset
    try:
        new_splits = split_by_group(dataset, source_split, TRAIN_VAL_FRACTIONS, seed=0, min_groups=2)
    except UserError:
        dataset.diagnostics.add(DiagnosticCode.VAL_SPLIT_NOT_CREATED, dataset.root.name)
        return dataset
    dataset.diagnostics.add(DiagnosticCode.VAL_SPLIT_CREATED, count=len(new_splits["val"]))
    other_splits = {split: images for split, images in dataset.splits.items() if split != source_split}
    return replace(dataset, splits=new_splits | other_splits)


def _write_dataset(dataset: Dataset, writer: AnnotationWriter, options: ConversionOptions) -> int:
    source_images = list(dataset)
    group_keys = find_metadata_groups(source_images, dataset.group_by, dataset.root)
    renamed_images, source_paths = pseudonymize_images(source_images)
    stems = _assign_output_stems(dataset, renamed_images, writer.has_shared_image_directory)
    pixel_size_reader = PixelSizeReader()
    pixel_sizes: dict[Path, dict[str, PixelSize]] = defaultdict(dict)
    names_by_group: dict[str, list[str]] = defaultdict(list)
    source_index = 0
    with Progress("Converting") as progress:
        for split, split_images in dataset.splits.items():
            directory = writer.get_image_directory(split)
            directory.mkdir(parents=True, exist_ok=True)
            output_images = []
            for source in split_images:
                pixel_size = pixel_size_reader.read_with_annotations(source)
                for image in _write_images(source, stems[source_index], directory, dataset, options):
                    output_images.append(image)
                    relative_name = image.file.relative_to(writer.root).as_posix()
                    names_by_group[group_keys[source_index]].append(relative_name)
                    if pixel_size:
                        pixel_sizes[directory][image.name] = pixel_size
                source_index += 1
                progress.update(source_index / len(source_images))
            if dataset.format:
                writer.write_split(split, output_images, pixel_sizes[directory])
    for directory, directory_pixel_sizes in pixel_sizes.items():
        write_pixel_sizes(directory, directory_pixel_sizes)
    if dataset.format:
        writer.write_metadata(list(dataset.splits))
    if source_paths:
        write_sources(writer.root / SOURCES_FILE, source_paths)
    _write_group_table(writer.root / GROUPS_FILE, names_by_group.values())
    return sum(map(len, names_by_group.values()))


def _assign_output_stems(
    dataset: Dataset, renamed_images: Sequence[ImageRecord], has_shared_directory: bool
) -> list[str]:
    """Return a file stem for each image, in the dataset's iteration order, that is unique in its directory."""
    names = (image.name for image in renamed_images)
    if has_shared_directory:
        return list(make_unique_stems(names))
    return [
        stem for images in dataset.splits.values() for stem in make_unique_stems(islice(names, len(images)))
    ]


def _write_images(
    source: ImageRecord, stem: str, directory: Path, dataset: Dataset, options: ConversionOptions
) -> Iterator[ImageRecord]:
    """Write one source image or its tiles, and yield their records.

    An unmodified single-frame image file is copied with its sidecar files. Anything else is encoded as PNG or TIFF.
    """
    is_copyable = select_codec(source.file) == "pillow" or source.file.suffix.lower() in (".tif", ".tiff")
    is_unmodified = source.frame is None and not options.tile_size and not options.fused
    if is_copyable and is_unmodified:
        for sidecar in list_sidecar_files(source.file):
            shutil.copyfile(sidecar, directory / (stem + sidecar.name.removeprefix(source.file.stem)))
        path = shutil.copyfile(source.file, directory / f"{stem}{source.file.suffix}")
        yield replace(source, name=path.name, path=path)
        return

    georeference = read_georeference(source.file)
    if options.fused:
        preprocess = PreprocessConfig(source.band_count + 1, pair=dataset.pair, window=True)
        pixels = preprocess.read_image(source.file, source.frame)
    else:
        pixels = read_pixels(source.file, source.frame, window=True)
    record = replace(source, frame=None, band_count=pixels.shape[2])
    if not options.tile_size:
        path = _write_pixels(pixels, directory, stem, georeference)
        yield replace(record, name=path.name, path=path)
        return

    # Normalize the whole image, as per-tile normalization would give each tile a different intensity range.
    if pixels.dtype != np.uint8:
        dataset.diagnostics.add(DiagnosticCode.SCALED_BEFORE_TILING, source.name)
    pixels = to_uint8(pixels, None)
    tiles = crop_annotations_to_tiles(source, options.tile_size, options.overlap, dataset.diagnostics)
    for (left, top, right, bottom), instances in tiles:
        size_wh = (right - left, bottom - top)
        translation = np.array([[1, 0, -left], [0, 1, -top]])
        tile_georeference = georeference.transform_pixels(translation, size_wh) if georeference else None
        # DOTA_devkit reads the number after the stem as the resize rate.
        tile_stem = f"{stem}__1__{left}___{top}"
        path = _write_pixels(pixels[top:bottom, left:right], directory, tile_stem, tile_georeference)
        yield replace(record, name=path.name, path=path, objects=instances, size_wh=size_wh)


def _write_pixels(pixels: NDArray, directory: Path, stem: str, georeference: Georeference | None) -> Path:
    """Write (H, W, bands) pixels as PNG if that loses nothing, and otherwise as TIFF. Returns the path."""
    band_count = pixels.shape[2]
    is_png_compatible = (pixels.dtype.name, band_count) in PNG_PIXEL_FORMATS
    if is_png_compatible and georeference is None and not np.ma.is_masked(pixels):
        path = directory / f"{stem}.png"
        encoded = io.BytesIO()  # Pillow ignores short writes to a file.
        image = Image.fromarray(np.asarray(pixels[..., 0] if band_count == 1 else pixels))
        image.save(encoded, "PNG", compress_level=1)
        write_output(path, encoded.getvalue())
        return path
    from mmtiny.io.codecs.tiff import write_tiff  # GDAL is slow to import.

    path = directory / f"{stem}.tif"
    write_tiff(path, pixels, georeference)
    return path


def _write_group_table(path: Path, groups: Collection[Sequence[str]]) -> None:
    """Preserve the groups for later splits, as the written files have no DICOM tags.

    Each name starts with the format's image directory, so a spreadsheet cannot evaluate it as a formula.
    """
    if any(len(names) > 1 for names in groups):
        rows = [(name, group_id) for group_id, names in enumerate(groups, 1) for name in names]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", "group"), *rows])
