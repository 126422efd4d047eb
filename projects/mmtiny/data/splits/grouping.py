"""Groups of correlated images, each of which must be in a single split."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.layout.naming import get_image_key
from mmtiny.data.splits.group_table import read_group_table
from mmtiny.data.splits.path_groups import (
    MIN_NUMBERED_GROUPS,
    ImagePath,
    Keys,
    find_patient_keys,
    find_video_keys,
    infer_directory_keys,
    infer_prefix_keys,
    is_grouped_by_class,
)
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.io.image_reader import get_suffix
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.hashing import hash_file

GROUPS_FILE = "groups.csv"
MIN_SEQUENCE_COUNT = 7
DICOM_LEVELS = ("patient", "study", "series")
# These `group_by` values request groups finer than a patient, so they disable the other evidence.
OVERRIDING_GROUPINGS = ("study", "series", "image")
# The stems that tiling and augmentation tools generate. The capture group is the source image's stem.
DERIVED_STEM_PATTERNS = (
    re.compile(r"(.+)_(?:jpe?g|png|bmp|tiff?)\.rf\.\w+"),  # Roboflow
    re.compile(r"(.+?)__[\d.]+__\d+___\d+"),  # DOTA_devkit, MMRotate and `data convert --tile`
    re.compile(r"(.+?)[_-](?:tile|patch|crop|slice)[_-]?[xyrc]?\d+(?:(?:[_-][xyrc]?|[xyrc])\d+)*"),
    re.compile(r"(.+?)[_-](?:x\d+[_-]?y\d+|r\d+[_-]?c\d+|row\d+[_-]?col\d+)"),
)
# SAHI and others append the tile's corners.
TILE_CORNERS_PATTERN = re.compile(r"(.+?)_(\d+)_(\d+)_(\d+)_(\d+)")


def compute_file_hashes(images: Sequence[ImageRecord]) -> list[str]:
    """Return the hash of each image's file, followed by `#frame` for a frame."""
    cached_hash_file = lru_cache(maxsize=64)(hash_file)
    return [
        cached_hash_file(image.file) + ("" if image.frame is None else f"#{image.frame}") for image in images
    ]


@dataclass(frozen=True)
class Evidence:
    """One source of groups.

    Attributes:
        kind: Its name in messages and in the metrics.
        keys: The group key of each image.
        is_heuristic: Whether it is inferred only from the distribution of the paths.
    """

    kind: str
    keys: Keys
    is_heuristic: bool = False


def collect_evidence(
    images: Sequence[ImageRecord], group_by: str | None, root: Path | None = None
) -> list[Evidence]:
    """Return the groups from DICOM headers, group tables and paths. No image is decoded.

    Args:
        root: The dataset's directory, whose group table applies in addition to `group_by`.
    """
    groupings = [group_by] if group_by else []
    if root and group_by not in OVERRIDING_GROUPINGS and (root / GROUPS_FILE).is_file():
        groupings.append(str(root / GROUPS_FILE))
    evidence = []
    for grouping in dict.fromkeys(groupings):
        with suppress(UserError):  # `compute_group_keys` reports an invalid `group_by`.
            evidence.append(Evidence("group", _find_declared_keys(images, grouping)))
    if group_by in OVERRIDING_GROUPINGS:
        return evidence
    paths = [_parse_path(image) for image in images]
    dicom_patient_keys = _find_declared_keys(images, "patient")
    path_patient_keys = find_patient_keys(paths)
    evidence += [
        Evidence("patient", dicom_patient_keys),
        Evidence("patient", path_patient_keys),
        Evidence("source image", _find_source_keys(images)),
        Evidence("video", find_video_keys(paths)),
    ]
    if all(dicom_patient_keys) or all(path_patient_keys):  # Any coarser level is a site or a date.
        return evidence
    heuristic_keys = {
        "directory": infer_directory_keys(paths, images),
        "name prefix": infer_prefix_keys(paths, images),
    }
    return evidence + [
        Evidence(kind, keys, is_heuristic=True) for kind, keys in heuristic_keys.items() if keys
    ]


def merge_evidence(keys: list[str], evidence: Sequence[Evidence], min_groups: int = 0) -> list[str]:
    """Return the union of the groups in `keys` and in `evidence`.

    Evidence that would leave fewer than `min_groups` groups is skipped. So is heuristic evidence that would merge
    almost all other groups, such as a directory for each camera.
    """
    for source in sorted(evidence, key=lambda source: source.is_heuristic):
        merged_keys = merge_connected_groups(keys, source.keys)
        required_count = max(min_groups, MIN_NUMBERED_GROUPS) if source.is_heuristic else min_groups
        if len(set(merged_keys)) >= required_count:
            keys = merged_keys
    return keys


def find_metadata_groups(images: Sequence[ImageRecord], group_by: str | None, root: Path) -> list[str]:
    """Return a key for each image: the union of all evidence except the pixels."""
    evidence = collect_evidence(images, group_by, root)
    min_groups = MIN_NUMBERED_GROUPS if group_by else 0
    return merge_evidence(compute_group_keys(images, group_by), evidence, min_groups)


def compute_group_keys(images: Sequence[ImageRecord], group_by: str | None) -> list[str]:
    """Return each image's key by `DataOptions.group_by`. Raises UserError if that omits an image."""
    if group_by is None:
        return _compute_default_keys(images)
    keys = _find_declared_keys(images, group_by)
    if ungrouped_names := [image.name for image, key in zip(images, keys, strict=True) if not key]:
        raise UserError(
            f'`group_by="{group_by}"` finds no group for {format_truncated_list(ungrouped_names)}. '
            "It must assign a group to every image."
        )
    declared_keys = [str(key) for key in keys]
    if group_by in OVERRIDING_GROUPINGS:
        return declared_keys
    return merge_connected_groups(declared_keys, _find_declared_keys(images, "patient"))


def _find_declared_keys(images: Sequence[ImageRecord], group_by: str) -> Keys:
    if group_by in DICOM_LEVELS:
        return [(image.dicom_id_hashes or {}).get(group_by) for image in images]
    if group_by == "image":
        return [image.name for image in images]
    if group_by == "folder":
        return [image.name.rpartition("/")[0] or "." for image in images]
    if get_suffix(group_by) in ("csv", "tsv", "txt"):
        return read_group_table(Path(group_by), images)
    return _find_regex_keys(images, group_by)


def infer_group_keys(images: Sequence[ImageRecord], group_by: str | None) -> list[str]:
    """Return `compute_group_keys` or, if that relates no two images, the sequences inferred from their names."""
    keys = compute_group_keys(images, group_by)
    if group_by or has_patient_ids(images) or len(set(keys)) < len(images):
        return keys
    return infer_sequence_keys(images) or keys


def compute_group_indices(images: Sequence[ImageRecord], group_by: str | None) -> NDArray:
    """Return the (N,) 0-based group indices. Declared groups and DICOM patients are not merged further."""
    keys = infer_group_keys(images, group_by)
    if not group_by and not has_patient_ids(images):
        keys = merge_evidence(keys, collect_evidence(images, None), MIN_NUMBERED_GROUPS)
    return np.unique(keys, return_inverse=True)[1]


def has_patient_ids(images: Sequence[ImageRecord]) -> bool:
    return all((image.dicom_id_hashes or {}).get("patient") for image in images)


def _compute_default_keys(images: Sequence[ImageRecord]) -> list[str]:
    """Return the DICOM patient, or else the source image of a tile or copy, or else the file name."""
    return [
        (image.dicom_id_hashes or {}).get("patient") or key
        for image, key in zip(images, _find_source_keys(images), strict=True)
    ]


def _parse_path(image: ImageRecord) -> ImagePath:
    directory, _, name = image.file_name.rpartition("/")
    return ImagePath.from_parts(directory, _strip_derived_suffix(get_image_key(name), image.size_wh))


def _find_source_keys(images: Sequence[ImageRecord]) -> list[str]:
    """Return a shared key for an image and its tiles and copies, and the file name for any other image."""
    stems = [get_image_key(image.file_name.rpartition("/")[2]) for image in images]
    source_stems = [
        _strip_derived_suffix(stem, image.size_wh) for stem, image in zip(stems, images, strict=True)
    ]
    stems_with_derivatives = {
        source for source, stem in zip(source_stems, stems, strict=True) if source != stem
    }
    # The keys seed the partition, so a change to the prefix would change existing seeded splits.
    return [
        f"made from {source}" if source in stems_with_derivatives else image.file_name
        for image, source in zip(images, source_stems, strict=True)
    ]


def _strip_derived_suffix(stem: str, size_wh: tuple[int, int]) -> str:
    """Return the stem of the image that a tile or an augmented copy of size `size_wh` was derived from."""
    for pattern in DERIVED_STEM_PATTERNS:
        if match := pattern.fullmatch(stem):
            stem = match[1]
    if match := TILE_CORNERS_PATTERN.fullmatch(stem):
        left, top, right, bottom = map(int, match.groups()[1:])
        return match[1] if (right - left, bottom - top) == size_wh else stem
    return stem


def _find_regex_keys(images: Sequence[ImageRecord], expression: str) -> list[str | None]:
    """Return the capture groups, or the whole match, in each file name or else in its relative path."""
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise UserError(f'`group_by="{expression}"` is not a regular expression: {error}.') from None
    matches = (
        pattern.search(image.name.rpartition("/")[2]) or pattern.search(image.name) for image in images
    )
    return [match and ("/".join(match.groups("")) or match[0]) for match in matches]


def merge_connected_groups(keys: Sequence[str], *other_groupings: Keys) -> list[str]:
    """Merge groups that share a key in any of `other_groupings`, by union-find.

    Returns:
        For each image, the smallest of `keys` in its connected component.
    """
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            grandparent = parents.get(parent, parent)
            parents[key] = grandparent  # Path halving.
            key = grandparent
        return key

    for other_keys in other_groupings:
        representatives: dict[str, str] = {}
        for key, other_key in zip(keys, other_keys, strict=True):
            if other_key:
                representative = representatives.setdefault(other_key, key)
                min_root, max_root = sorted((find_root(key), find_root(representative)))
                parents[max_root] = min_root
    return [find_root(key) for key in keys]


def infer_sequence_keys(images: Sequence[ImageRecord]) -> list[str] | None:
    """Return each image's path without its last number, or None if those keys are implausible as sequences.

    There must be at least `MIN_SEQUENCE_COUNT`, none with over half the images, and distinct from the classes.
    """
    keys = [re.sub(r"\d+(?=\D*$)", "", get_image_key(image.file_name)) for image in images]
    group_sizes = Counter(keys)
    if len(group_sizes) < MIN_SEQUENCE_COUNT or 2 * max(group_sizes.values()) > len(images):
        return None
    return None if is_grouped_by_class(keys, images) else keys
