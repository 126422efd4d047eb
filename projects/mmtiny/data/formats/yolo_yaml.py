"""YOLO's data.yaml: the class names and the paths of the splits."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, Self

from mmtiny.data.layout.directory_index import DirectoryIndex
from mmtiny.data.layout.naming import SPLIT_WORDS, normalize_name
from mmtiny.data.layout.split_lists import assign_listed_splits, read_split_list
from mmtiny.errors import UserError
from mmtiny.io.image_reader import is_image
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.files import read_text

MAX_YAML_BYTES = 2**20


class DataYaml:
    """A parsed data.yaml. Its `download` script is never run.

    Attributes:
        names: Class names by id. If the file has only `nc`, the ids are the names, and `has_names` is False.
    """

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self.path = path
        self.content = content
        self.has_keypoints = "kpt_shape" in content
        self.has_names = bool(content.get("names"))
        count_text = str(content.get("nc", ""))
        declared_count = int(count_text) if re.fullmatch(r"\d{1,4}", count_text) else None
        names = content.get("names", [str(index) for index in range(declared_count or 0)])
        entries = list(names.items() if isinstance(names, dict) else enumerate(names))
        are_entries_valid = all(str(key).isdecimal() and isinstance(name, str) for key, name in entries)
        if isinstance(names, str) or not are_entries_valid:
            raise UserError(
                f"{path}: names is neither a list of names nor a map from index to name. Correct it."
            )
        if isinstance(names, list) and declared_count not in (None, len(names)):
            raise UserError(
                f"{path}: nc is {declared_count}, but names has {len(names)} entries. Correct one."
            )
        self.names: dict[float, str] = dict(sorted((int(key), name) for key, name in entries))

    @classmethod
    def from_file(cls, path: Path) -> Self | None:
        """None if the YAML file does not describe a dataset."""
        content = _load_yaml(path)
        if content is None and path.stem.lower() == "data":
            raise UserError(f"{path} has no keys. Add names, train and val, or remove the file.")
        if content is None:
            return None
        data_yaml = cls(path, content)
        # Model and training configs also have `nc`, `train` or `val`.
        return data_yaml if "names" in content or "train" in data_yaml.locate_splits() else None

    @classmethod
    def find_in_directory(cls, directory: DirectoryIndex) -> Self | None:
        """The input path if it is a YAML file. Otherwise prefer class names, then least depth, then data.yaml."""
        paths = [directory.input_path] if directory.is_yaml_input else directory.find_files("*.yaml", "*.yml")
        files = [file for file in map(cls.from_file, paths) if file]
        files = [file for file in files if file.has_names] or files
        files = [file for file in files if len(file.path.parts) == len(files[0].path.parts)]
        files = [file for file in files if file.path.stem.lower() == "data"] or files
        if len(files) > 1 and files[0].content != files[1].content:
            raise UserError(
                f"The dataset could be {files[0].path} or {files[1].path}. Pass one of them as `data`."
            )
        return files[0] if files else None

    def locate_splits(self) -> dict[str, list[Path]]:
        """For each split, those of its directories, list files and images that exist."""
        paths_by_split = {}
        for key, value in self.content.items():
            if key in SPLIT_WORDS and value:
                entries = value if isinstance(value, list) else [value]
                paths = (self._resolve_path(str(entry)) for entry in entries)
                paths_by_split[SPLIT_WORDS[key]] = [path for path in paths if path]
        return {split: paths for split, paths in paths_by_split.items() if paths}

    def list_dataset_directories(self) -> list[Path]:
        """The directories that contain the splits' images and annotations."""
        paths = (path for split_paths in self.locate_splits().values() for path in split_paths)
        return list(dict.fromkeys(map(_find_dataset_directory, paths)))

    def assign_splits(self, images: Sequence[ImageRecord], root: Path, diagnostics: Diagnostics) -> bool:
        """Set the `split` of `images`, whose names are relative to `root`. Returns False if no split path exists."""
        paths_by_split = self.locate_splits()
        missing_keys = [
            key
            for key, value in self.content.items()
            if value and SPLIT_WORDS.get(key) in {"train", "val"} - paths_by_split.keys()
        ]
        self._remove_duplicate_splits(paths_by_split, diagnostics)
        for key in missing_keys:
            example = f"{key}: {self.content[key]}"
            diagnostics.add(DiagnosticCode.YAML_MISSING_SPLIT, example, file_name=self.path.name)
        if not paths_by_split:
            return False
        splits_by_directory = {
            normalize_name(str(path)): split
            for split, paths in paths_by_split.items()
            for path in paths
            if path.is_dir()
        }

        @cache
        def find_directory_split(name: str) -> str | None:
            directory = Path(os.path.normpath(root / name))
            keys = (normalize_name(str(ancestor)) for ancestor in (directory, *directory.parents))
            return next((splits_by_directory[key] for key in keys if key in splits_by_directory), None)

        names_by_split = {
            split: [name for path in paths if path.is_file() for name in _list_image_names(path, root)]
            for split, paths in paths_by_split.items()
        }
        assign_listed_splits(images, names_by_split, diagnostics)
        for image in images:
            if image.path is None:
                continue
            image.split = find_directory_split(image.name.rpartition("/")[0]) or image.split
            if missing_keys and image.split is None:
                raise UserError(
                    f"{self.path}: the path of {missing_keys[0]}, {self.content[missing_keys[0]]}, does not exist, "
                    f"and {image.name} is in no other split. Correct the path."
                )
        return True

    def _remove_duplicate_splits(
        self, paths_by_split: dict[str, list[Path]], diagnostics: Diagnostics
    ) -> None:
        for split, earlier_split in (("test", "train"), ("test", "val"), ("val", "train")):
            if split in paths_by_split and paths_by_split[split] == paths_by_split.get(earlier_split):
                example = f"{split} = {earlier_split}"
                diagnostics.add(DiagnosticCode.YAML_DUPLICATE_SPLIT, example, file_name=self.path.name)
                del paths_by_split[split]

    def _resolve_path(self, entry: str) -> Path | None:
        """Paths often come from another machine, so fall back to the longest path suffix that exists here."""
        base_directory = self.path.parent
        declared_root = str(self.content.get("path") or ".").replace("\\", "/")
        declared_path = PurePosixPath(declared_root, entry.replace("\\", "/"))
        parts = [part for part in declared_path.parts if part not in ("/", "..")]
        candidates = [base_directory.joinpath(*parts[start:]) for start in range(len(parts))]
        # Roboflow writes `../train/images` without a `path`, and means `train/images`.
        candidates.insert(1 if declared_root == "." else 0, base_directory / declared_path)
        return next((Path(os.path.normpath(path)) for path in candidates if path.exists()), None)


def _find_dataset_directory(path: Path) -> Path:
    """The ancestor of a split's `path` that has both `images` and `labels`, or else the directory of `path`."""
    for ancestor in (path, *path.parents):
        if ancestor.name == "images" and (ancestor.parent / "labels").is_dir():
            return ancestor.parent
    return path if path.is_dir() else path.parent


def _list_image_names(path: Path, root: Path) -> list[str]:
    """The image names of a split entry, which is an image or a list file."""
    if is_image(path.parent, path.name):
        return [Path(os.path.relpath(path, root)).as_posix()]
    return read_split_list(path)


def _load_yaml(path: Path) -> dict[str, Any] | None:
    """Load all scalars as strings, so that a class named "no" or "007" keeps its name."""
    import yaml  # Deferred, because `predict` imports the formats at start-up.

    try:
        content = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(content, dict):
        return None
    values = {normalize_name(key): value for key, value in content.items() if value not in ("", "null", "~")}
    # Nested aliases can expand a small file into a huge value, so only flat values are kept.
    return {key: value if _is_flat(value) else "nested" for key, value in values.items()}


def _is_flat(value: str | list[Any] | dict[str, Any]) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return all(isinstance(item, str) for item in items)
