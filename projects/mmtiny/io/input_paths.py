"""Discovery and naming of inference inputs, and the stems of their output files."""

import os
from collections.abc import Container, Iterable, Sequence
from pathlib import Path, PurePosixPath

from mmtiny.errors import UserError
from mmtiny.io.codecs.video import VIDEO_SUFFIXES, is_camera, is_video
from mmtiny.io.image_reader import CODEC_BY_SUFFIX, is_image, is_non_image_dicom, read_header
from mmtiny.structures.image import ImageMetadata, ImageRecord
from mmtiny.utils.files import make_absolute_path, walk_directory
from mmtiny.utils.manifest import ManifestCache


def make_unique_stems(names: Iterable[str]) -> list[str]:
    """A case-insensitively unique file stem for each image name. The frame suffix `#7` becomes `_7`."""
    used_stems: set[str] = set()
    duplicate_counts: dict[str, int] = {}
    stems = []
    for name in names:
        file_name, frame_index = split_frame_suffix(name)
        base_stem = PurePosixPath(file_name).stem + ("" if frame_index is None else f"_{frame_index}")
        stem = base_stem
        while stem.casefold() in used_stems:
            duplicate_counts[base_stem] = duplicate_counts.get(base_stem, 1) + 1
            stem = f"{base_stem}~{duplicate_counts[base_stem]}"
        used_stems.add(stem.casefold())
        stems.append(stem)
    return stems


def split_frame_suffix(name: str) -> tuple[str, int | None]:
    """Split `a.dcm#7` into ("a.dcm", 7). The index is None for a name without a frame suffix."""
    file_name, _, frame_index = name.rpartition("#")
    return (file_name, int(frame_index)) if file_name and frame_index.isdecimal() else (name, None)


def escape_undecodable(name: str) -> str:
    """Backslash-escape the bytes of a file name that are not UTF-8, which no output format accepts."""
    return os.fsencode(name).decode(errors="backslashreplace")


def find_images(inputs: Sequence[Path], excluded_paths: Container[Path] = ()) -> dict[str, Path]:
    """Expand `inputs` recursively to images, videos and cameras, keyed by path relative to their common parent.

    Cameras come last, as their streams do not end. DICOM objects without pixel data are skipped, and so are
    `excluded_paths` and the visualizations of earlier jobs in subdirectories.
    """
    paths: list[Path] = []
    manifests = ManifestCache()
    for input_path in (make_absolute_path(path) for path in inputs if not is_camera(path)):
        if input_path.is_dir():
            paths += _list_directory_inputs(input_path, excluded_paths, manifests)
        elif not input_path.is_file():
            raise UserError(f"{input_path}: no such file or directory. Check the path.")
        elif is_video(input_path) or not is_non_image_dicom(input_path):
            paths.append(input_path)
    cameras = {str(path).replace(":", "_"): path for path in inputs if is_camera(path)}
    if not paths and not cameras:
        raise UserError(
            f"No images in {', '.join(map(str, inputs))}. "
            f"The supported suffixes are {', '.join([*CODEC_BY_SUFFIX, *VIDEO_SUFFIXES])}."
        )
    base_directory = os.path.commonpath({path.parent for path in paths} or ["/"])
    return {escape_undecodable(path.relative_to(base_directory).as_posix()): path for path in paths} | cameras


def _list_directory_inputs(
    root: Path, excluded_paths: Container[Path], manifests: ManifestCache
) -> list[Path]:
    paths: list[Path] = []
    # A directory that cannot be opened is listed as an input, so that it is reported as unreadable.
    for directory, names in walk_directory(root, lambda error: paths.append(Path(error.filename))):
        prediction_names = () if directory == root else manifests.find_predictions(directory, names)
        for name in names:
            path = directory / name
            if name in prediction_names or path in excluded_paths:
                continue
            if is_video(path) or is_image(directory, name):
                paths.append(path)
    return paths


def build_frame_records(name: str, path: Path, metadata: ImageMetadata | None = None) -> list[ImageRecord]:
    """An unannotated record for the file, or one named `name#index` for each frame of a multi-frame file."""
    metadata = metadata or read_header(path)
    frame_indices = range(metadata.frame_count) if metadata.frame_count > 1 else [None]
    return [
        ImageRecord(
            name if frame_index is None else f"{name}#{frame_index}",
            path=path,
            frame=frame_index,
            size_wh=metadata.size_wh,
            band_count=metadata.band_count,
            dicom_id_hashes=metadata.dicom_id_hashes,
        )
        for frame_index in frame_indices
    ]
