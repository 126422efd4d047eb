"""The file listing of a dataset directory."""

import os
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from mmtiny.data.layout.naming import (
    LABEL_WORDS,
    PREDICTIONS_FILE,
    SPLIT_WORDS,
    VISUALIZATION_DIRECTORY,
    get_image_key,
    infer_split_from_path,
    normalize_name,
    tokenize_name,
)
from mmtiny.errors import UserError
from mmtiny.io.image_reader import get_suffix, is_image
from mmtiny.utils.files import make_absolute_path, walk_directory
from mmtiny.utils.manifest import ManifestCache

PathParts = tuple[str, ...]
"""A path relative to the dataset root."""
YAML_SUFFIXES = ("yaml", "yml")


class DirectoryIndex:
    """The files below a dataset's root, listed once.

    Attributes:
        root: The input directory, or the directory around an annotation file or annotation directory.
        input_path: The path that the user passed. Only annotation files at or below it are read, unless it is YAML.
        images: Image file names by directory.
        other_files: The names of all other files by directory, except predictions.
        predictions: The names of prediction files by directory. They are read only if `dataset.labels` names them.
        output_directories: The directories that contain outputs of `predict` or `test`.
    """

    def __init__(self, input_path: Path, top_directories: Sequence[Path] = ()) -> None:
        """`top_directories` are listed instead of `input_path` if a data.yaml names them."""
        if not input_path.exists():
            raise UserError(
                f"{input_path}: no such file or directory. Set `data` to a dataset directory or an annotation file."
            )
        self.input_path = make_absolute_path(input_path)
        self.is_yaml_input = is_yaml_file(input_path)
        input_directory = self.input_path if input_path.is_dir() else self.input_path.parent
        self._list_files(top_directories or [input_directory])
        # An annotation directory is usually a sibling of the images, and may have one subdirectory per split.
        depth = 2 if normalize_name(self.root.name) in SPLIT_WORDS else 1
        if (
            not self.images
            and len(self.root.parts) > depth
            and _is_annotation_directory(self.root.parts[-depth])
        ):
            self._list_files([self.root.parents[depth - 1]])

    @cached_property
    def image_keys(self) -> set[str]:
        return {get_image_key(name) for names in self.images.values() for name in names}

    def list_image_names(self) -> list[str]:
        """The POSIX path of each image, relative to `root`."""
        return ["/".join((*parts, name)) for parts, names in self.images.items() for name in names]

    def mark_predictions(self, parts: PathParts, names: Collection[str]) -> None:
        """Move `names` in the directory `parts` from `other_files` to `predictions`."""
        marked_names = set(names)
        all_names = self.other_files[parts]
        self.predictions.setdefault(parts, []).extend(name for name in all_names if name in marked_names)
        self.other_files[parts] = [name for name in all_names if name not in marked_names]

    def is_output_directory(self, parts: PathParts) -> bool:
        return parts in self.output_directories or parts[:-1] in self.output_directories

    def get_relative_parts(self, path: Path) -> PathParts:
        return Path(os.path.relpath(path, self.root)).parts

    def find_files(self, *patterns: str) -> list[Path]:
        """The `other_files` that match a lowercase name or `*.suffix`, outermost first."""
        return [
            self.root.joinpath(*parts, name)
            for parts in sorted(self.other_files, key=len)
            for name in self.other_files[parts]
            if name.lower() in patterns or f"*.{get_suffix(name)}" in patterns
        ]

    def infer_split(self, parts: PathParts) -> str | None:
        """The split that `parts` names, or else the one that the root directory names."""
        return infer_split_from_path(parts) or SPLIT_WORDS.get(normalize_name(self.root.name))

    def _list_files(self, top_directories: Sequence[Path]) -> None:
        self.root = Path(os.path.commonpath(top_directories))
        self.images: dict[PathParts, list[str]] = {}
        self.other_files: dict[PathParts, list[str]] = {}
        self.predictions: dict[PathParts, list[str]] = {}
        self.output_directories: set[PathParts] = set()
        manifests = ManifestCache()
        for top_directory in sorted(set(top_directories)):
            if any(parent in top_directories for parent in top_directory.parents):
                continue
            for directory, names in walk_directory(top_directory):
                self._add_directory(directory, names, manifests.find_predictions(directory, names))

    def _add_directory(self, directory: Path, names: Sequence[str], output_names: set[str]) -> None:
        """Classify the files `names`. `output_names` are those that the manifest records as predictions."""
        parts = self.get_relative_parts(directory)
        if PREDICTIONS_FILE in names:  # Outputs without a manifest are recognized by name.
            output_names |= {PREDICTIONS_FILE, "predictions.csv", "predictions.geojson"}
        if output_names:
            self.output_directories.add(parts)
        if parts[-1:] == (VISUALIZATION_DIRECTORY,) and PREDICTIONS_FILE in self.predictions.get(
            parts[:-1], ()
        ):
            return
        for name in names:
            if not is_image(directory, name):
                listing = self.predictions if name in output_names else self.other_files
                listing.setdefault(parts, []).append(name)
            elif name not in output_names:
                self.images.setdefault(parts, []).append(name)


def is_yaml_file(path: Path) -> bool:
    return path.is_file() and get_suffix(path.name) in YAML_SUFFIXES


def _is_annotation_directory(name: str) -> bool:
    """True for `labels`, `val_xml` and `Annotations1024`, but not for `my_coco_experiments`."""
    tokens = {token for token in tokenize_name(name) if not token.isdecimal()} - {"v", *SPLIT_WORDS}
    return bool(tokens) and tokens <= LABEL_WORDS
