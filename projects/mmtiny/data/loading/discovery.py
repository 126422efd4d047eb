"""Discovering the annotation sets in a dataset directory, and ranking them."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from mmtiny.data.formats.base import MAX_PROBED_FILES, AnnotationFormat, FormatPriority
from mmtiny.data.formats.coco import Coco
from mmtiny.data.formats.dota import Dota
from mmtiny.data.formats.scores import has_json_scores, has_scores
from mmtiny.data.formats.table import list_writable_formats, load_formats
from mmtiny.data.formats.text_rows import CLASS_FILES, read_head
from mmtiny.data.formats.voc import Voc
from mmtiny.data.formats.yolo import Yolo
from mmtiny.data.formats.yolo_yaml import DataYaml
from mmtiny.data.layout.directory_index import DirectoryIndex, PathParts, is_yaml_file
from mmtiny.data.layout.naming import (
    SPLIT_ORDER,
    get_annotation_set_name,
    get_image_key,
    get_qualifiers,
    normalize_name,
    tokenize_name,
)
from mmtiny.data.layout.split_lists import SPLIT_LIST_FILES
from mmtiny.errors import UserError
from mmtiny.io.image_reader import get_suffix
from mmtiny.utils.files import make_absolute_path

# Annotation files that match no format are parsed as these, so that the error names the invalid line.
FALLBACK_FORMATS: dict[str, type[AnnotationFormat]] = {"txt": Yolo, "xml": Voc}
# Ultralytics writes predictions here without scores, unless save_conf is set.
ULTRALYTICS_OUTPUT = re.compile(r"(^|/)runs/\w+/(predict|val|track|exp)[-\d]*/labels$")
ANNOTATION_FILE_WORDS = frozenset(("annotation", "annotations", "instances", "labels", "gt", "coco"))
METADATA_FILES = frozenset((*CLASS_FILES, *SPLIT_LIST_FILES, "groups.csv", "sources.csv"))
AnnotationFile = tuple[PathParts, str]
"""A file's directory and name."""


@dataclass
class AnnotationSet:
    """Files of one format that together annotate a dataset once."""

    name: str
    format: type[AnnotationFormat]
    files: list[AnnotationFile]
    priority: FormatPriority
    is_predictions: bool = False

    def __str__(self) -> str:
        return f"'{self.name}' ({self.format.title})"

    @property
    def is_readable(self) -> bool:
        return self.priority < FormatPriority.UNSUPPORTED

    def get_location(self, parts: PathParts, name: str) -> PathParts:
        """The parts of a file's path that can name a split or an image directory."""
        return parts if self.format.per_image else (*parts, _get_stem(name))


def index_dataset_directory(input_path: Path) -> DirectoryIndex:
    """List the files at `input_path` or, for a data.yaml, in the directories that it refers to."""
    data_yaml = DataYaml.from_file(make_absolute_path(input_path)) if is_yaml_file(input_path) else None
    return DirectoryIndex(input_path, data_yaml.list_dataset_directories() if data_yaml else ())


class AnnotationSetFinder:
    """Groups the files of `directory` into annotation sets. Construction marks its scored files as predictions."""

    def __init__(self, directory: DirectoryIndex) -> None:
        self.directory = directory
        self.formats = load_formats()
        self.suffixes = {format_class.suffix for format_class in self.formats}
        self._input_parts = (
            () if directory.is_yaml_input else directory.get_relative_parts(directory.input_path)
        )
        self._mark_scored_files()

    def rank_sets(self, labels: str | None, prefer_oriented: bool = False) -> list[AnnotationSet]:
        """The annotation sets, starting with the one to read.

        Args:
            labels: Selects a set by words of its name or format, or by a path relative to the root.
            prefer_oriented: Rank oriented boxes before horizontal ones by default.
        """
        root = self.directory.root
        is_path = labels is not None and (root / labels).exists()
        scope = self.directory.get_relative_parts(root / str(labels)) if is_path else self._input_parts
        candidates = self._find_sets(self.directory.other_files, scope)
        if is_path and not any(candidate.is_readable for candidate in candidates):
            predictions = self._find_sets(self.directory.predictions, scope)
            candidates = [replace(candidate, is_predictions=True) for candidate in predictions] or candidates
        if not candidates:
            return []
        candidates.sort(key=lambda candidate: self._get_sort_key(candidate, prefer_oriented))
        if is_path:  # A directory can contain other sets than the one that has its name.
            candidates.sort(key=lambda candidate: candidate.name != labels or not candidate.is_readable)
        elif labels is not None:
            requested_set = self._select_by_name(candidates, labels)
            candidates.sort(key=lambda candidate: candidate is not requested_set)
        # The train split is read first, so that it sets the class order.
        selected_set = candidates[0]
        selected_set.files.sort(
            key=lambda file: SPLIT_ORDER.index(self.directory.infer_split(selected_set.get_location(*file)))
        )
        return candidates

    def list_prediction_paths(self) -> dict[str, PathParts]:
        """Map each value of `dataset.labels` that selects predictions to its directory."""
        paths = {}
        for annotation_set in self._find_sets(self.directory.predictions, self._input_parts):
            parts, name = annotation_set.files[0]
            if annotation_set.format.is_supported:
                path_parts = parts if annotation_set.format.per_image else (*parts, name)
                paths["/".join(path_parts) or "."] = parts
        return paths

    def _get_sort_key(self, annotation_set: AnnotationSet, prefer_oriented: bool) -> tuple[object, ...]:
        locations = {annotation_set.get_location(*file) for file in annotation_set.files}
        splits = set(map(self.directory.infer_split, locations))
        # Ultralytics' converter keeps DOTA's files, which have the difficult flags, in `<split>_original`.
        is_original_dota = annotation_set.format is Dota and "original" in tokenize_name(annotation_set.name)
        return (
            self.directory.is_yaml_input and annotation_set.format is not Yolo,
            not annotation_set.is_readable,
            not is_original_dota,
            prefer_oriented and annotation_set.priority is not FormatPriority.ORIENTED,
            annotation_set.priority,
            -len(splits),
            "train" not in splits,
            self.formats.index(annotation_set.format),
            annotation_set.name,
        )

    def _select_by_name(self, candidates: list[AnnotationSet], labels: str) -> AnnotationSet:
        """The first set whose name or format title equals `labels`, or else contains all of its tokens."""
        requested_tokens = tokenize_name(labels)
        partial_matches = []
        for candidate in candidates:
            name_tokens = tokenize_name(candidate.name)
            title_tokens = tokenize_name(candidate.format.title)
            if requested_tokens in (name_tokens, title_tokens):
                return candidate
            if set(requested_tokens) <= {*name_tokens, *title_tokens}:
                partial_matches.append(candidate)
        if not partial_matches:
            choices = ", ".join(map(str, candidates))
            raise UserError(f"{self.directory.root} has no annotation set '{labels}'. Choose from {choices}.")
        return partial_matches[0]

    def _mark_scored_files(self) -> None:
        """Move the files with scores to `directory.predictions`. Per-image files are classified by directory."""
        for parts, names in list(self.directory.other_files.items()):
            path = self.directory.root.joinpath(*parts)
            candidates = self._filter_candidates(parts, names)
            dataset_files = self._find_dataset_files(path, candidates)
            scored_names = [name for name in dataset_files if has_json_scores(path / name)]
            for suffix in ("txt", "xml", "json"):
                group = [
                    name for name in candidates if get_suffix(name) == suffix and name not in dataset_files
                ]
                is_scored = has_scores((path / name for name in group), suffix)
                if is_scored is None:  # All files are empty, so only their location is evidence.
                    is_format_directory = bool(parts) and parts[-1] in list_writable_formats()
                    is_scored = is_format_directory and self.directory.is_output_directory(parts)
                if group and (is_scored or ULTRALYTICS_OUTPUT.search("/".join(parts))):
                    scored_names += [*group, "classes.txt"]
            if scored_names:
                self.directory.mark_predictions(parts, scored_names)

    def _find_sets(
        self, names_by_directory: dict[PathParts, list[str]], scope: PathParts
    ) -> list[AnnotationSet]:
        """The annotation sets among the files whose path starts with `scope`."""
        groups: dict[tuple[str, str, bool], list[AnnotationFile]] = defaultdict(list)
        for parts, names in names_by_directory.items():
            names_in_scope = [name for name in names if (*parts, name)[: len(scope)] == scope]
            candidates = self._filter_candidates(parts, names_in_scope)
            dataset_files = self._find_dataset_files(self.directory.root.joinpath(*parts), candidates)
            directory_set_name = get_annotation_set_name(parts, ends_in_stem=False)
            for name in candidates:
                per_image = name not in dataset_files
                if per_image:
                    set_name = directory_set_name
                else:
                    set_name = get_annotation_set_name((*parts, _get_stem(name)), ends_in_stem=True)
                groups[set_name, get_suffix(name), per_image].append((parts, name))
        annotation_sets = []
        for (set_name, suffix, per_image), files in groups.items():
            versions = _separate_versions(self.directory, files) if per_image else {"": files}
            for version, version_files in versions.items():
                full_name = "/".join(filter(None, (set_name, version)))
                if annotation_set := self._build_set(full_name, suffix, per_image, version_files):
                    annotation_sets.append(annotation_set)
        return annotation_sets

    def _filter_candidates(self, parts: PathParts, names: list[str]) -> list[str]:
        """The `names` in the directory `parts` that could be annotation files."""
        if any(normalize_name(part) == "imagesets" for part in parts):
            return []
        return [name for name in names if get_suffix(name) in self.suffixes and not _is_metadata_file(name)]

    def _find_dataset_files(self, path: Path, names: list[str]) -> set[str]:
        """The `names` in the directory `path` that may each annotate many images.

        These include all JSON files, unless the first recognized one is in a per-image format.
        """
        json_names = [name for name in names if get_suffix(name) == "json"]
        matches = (self._detect_format(path / name, "json") for name in json_names[:MAX_PROBED_FILES])
        is_json_per_image = next((match[0].per_image for match in matches if match), False)
        dataset_files = set() if is_json_per_image else set(json_names)
        for format_class in self.formats:
            if not format_class.per_image and format_class.suffix != "json":
                dataset_files.update(format_class.filter_matching_files(path, names))
        return dataset_files

    def _detect_format(self, path: Path, suffix: str) -> tuple[type[AnnotationFormat], FormatPriority] | None:
        if not path.is_file():
            return None
        head = read_head(path)
        for format_class in self.formats:
            if format_class.suffix == suffix and format_class.matches_file(path, head):
                return format_class, format_class.get_priority(path, head)
        return None

    def _build_set(
        self, set_name: str, suffix: str, per_image: bool, files: list[AnnotationFile]
    ) -> AnnotationSet | None:
        """A set in the format of the first recognized file. None if `files` do not appear to be annotations."""
        for parts, name in files:
            if match := self._detect_format(self.directory.root.joinpath(*parts, name), suffix):
                format_class, priority = match
                if format_class.per_image == per_image:
                    return AnnotationSet(
                        set_name or format_class.__name__.lower(), format_class, files, priority
                    )
        fallback_format = FALLBACK_FORMATS.get(suffix) or (None if per_image else Coco)
        if fallback_format and any(self._has_annotation_name(*file, per_image) for file in files):
            return AnnotationSet(set_name or suffix, fallback_format, files, FormatPriority.UNRECOGNIZED)
        return None

    def _has_annotation_name(self, parts: PathParts, name: str, per_image: bool) -> bool:
        """Whether the path of a file in no known format shows that it was meant as an annotation file."""
        stems = (_get_stem(name), re.sub(r"[#_]\d+\.\w+$", "", name))
        if any(get_image_key(stem) in self.directory.image_keys for stem in stems):
            return True
        if self.directory.root.joinpath(*parts, name) == self.directory.input_path:
            return True
        if per_image:
            return False
        has_keyword = not ANNOTATION_FILE_WORDS.isdisjoint(tokenize_name(name))
        return has_keyword or self.directory.infer_split((*parts, name)) is not None


def _separate_versions(
    directory: DirectoryIndex, files: list[AnnotationFile]
) -> dict[str, list[AnnotationFile]]:
    """Separate directories that annotate the same images, such as `version1.0` and `version1.5`.

    A version is named by the parts of its path that no image directory has.
    """
    directories = dict.fromkeys(parts for parts, _ in files)
    if len(directories) == 1:
        return {"": files}
    image_qualifiers = {qualifier for parts in directory.images for qualifier in get_qualifiers(parts)}
    version_names = {
        parts: "/".join(qualifier for qualifier in get_qualifiers(parts) if qualifier not in image_qualifiers)
        for parts in directories
    }
    if len(set(version_names.values())) == 1:
        return {"": files}
    splits = {parts: directory.infer_split(parts) for parts in directories}
    versions: dict[str, list[AnnotationFile]] = defaultdict(list)
    keys_by_version = defaultdict(set)
    for parts, name in files:
        versions[version_names[parts]].append((parts, name))
        keys_by_version[version_names[parts]].add((splits[parts], name))
    largest_key_set = max(keys_by_version.values(), key=len)
    is_overlapping = all(
        2 * len(keys & largest_key_set) > len(largest_key_set) for keys in keys_by_version.values()
    )
    # Sequences may reuse their frame names, but then each annotation file has its own image.
    stems = {get_image_key(_get_stem(name)) for _, name in files}
    image_count = sum(get_image_key(name) in stems for names in directory.images.values() for name in names)
    return versions if is_overlapping and len(files) > image_count else {"": files}


def _is_metadata_file(name: str) -> bool:
    name = name.lower()
    return name in METADATA_FILES or name.startswith(("readme", "license")) or name.endswith(".aux.xml")


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]
