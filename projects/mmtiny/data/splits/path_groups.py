"""Inferring patient, video and sequence groups from image paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from mmtiny.data.layout.naming import IMAGE_WORDS, LABEL_WORDS, SPLIT_WORDS, tokenize_name
from mmtiny.structures.image import ImageRecord

type Keys = Sequence[str | None]
"""A group key for each image; None relates an image to no other."""

PATIENT_FIELD = re.compile(
    r"(?<![a-z])(?:(?:patient|subject)[ _-]?(?:id[ _-]?)?([a-z]{1,3})?|(?:subj?|pat|pt|pid|mrn)[ _-]?)0*(\d+)"
)
# The first pattern that matches gives the key. It includes the preceding path, as each site may have a `video1`.
VIDEO_PREFIXES = (
    re.compile(r".+?[._-](?:mp4|avi|mov|mkv|mpe?g|wmv|webm|m4v|mts)(?![a-z])"),
    re.compile(r".*?(?<![a-z])(?:video|vid|clip|movie|flight|sequence|seq|case)[ _-]?\d+"),
    re.compile(r".*[^\W_](?=[ ._-]*frame[ _-]?\d[^/]*$)"),
)
# Directories that are named only by these words and numbers divide the files arbitrarily.
SHARD_WORDS = frozenset(("part", "batch", "shard", "chunk", "fold", "split", "set"))
LAYOUT_WORDS = IMAGE_WORDS | LABEL_WORDS | SPLIT_WORDS.keys()
# Fewer values than this suggest a camera or a condition. Frame numbering or a padded ID lowers the minimum.
MIN_GROUPS = 5
MIN_NUMBERED_GROUPS = 3


class ImagePath(NamedTuple):
    """A normalized path. `directories` omits those of the layout, such as `train` and `images`."""

    directories: tuple[str, ...]
    stem: str
    layout_directories: tuple[str, ...]

    @classmethod
    def from_parts(cls, directory: str, stem: str) -> ImagePath:
        directories, layout_directories = _classify_directories(directory)
        return cls(directories, stem, layout_directories)

    def to_text(self) -> str:
        return "/".join((*self.directories, self.stem))


@lru_cache(maxsize=4096)
def _classify_directories(directory: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    directories: list[str] = []
    layout_directories: list[str] = []
    for name in filter(None, directory.casefold().split("/")):
        alphabetic_tokens = {token for token in tokenize_name(name) if not token.isdecimal()}
        if alphabetic_tokens and alphabetic_tokens <= LAYOUT_WORDS | SHARD_WORDS:
            layout_directories.append(name)
        else:
            directories.append(name)
    return tuple(directories), tuple(layout_directories)


def find_patient_keys(paths: Sequence[ImagePath]) -> Keys:
    """Group by a field such as `patient07` or `sub-07`, in a directory or the file name."""
    matches = (PATIENT_FIELD.search(path.to_text()) for path in paths)
    return [match and "patient " + "".join(match.groups("")) for match in matches]


def find_video_keys(paths: Sequence[ImagePath]) -> Keys:
    """Group by a video's file name, a field such as `video3`, or the text before a frame number."""

    def find_prefix(text: str) -> str | None:
        return next((match[0] for pattern in VIDEO_PREFIXES if (match := pattern.match(text))), None)

    return _separate_restarted_keys([find_prefix(path.to_text()) for path in paths], paths)


def infer_directory_keys(paths: Sequence[ImagePath], images: Sequence[ImageRecord]) -> Keys | None:
    """Group by the outermost directory level that divides the images into plausible groups."""
    stems = [path.stem for path in paths]
    is_numbered = 2 * len(set(stems)) <= len(stems) or all("frame" in stem for stem in stems)
    for depth in range(1, max((len(path.directories) for path in paths), default=0) + 1):
        keys = ["/".join(path.directories[:depth]) or None for path in paths]
        if _is_plausible_grouping(keys, images, MIN_NUMBERED_GROUPS if is_numbered else MIN_GROUPS):
            return _separate_restarted_keys(keys, paths)
    return None


def infer_prefix_keys(paths: Sequence[ImagePath], images: Sequence[ImageRecord]) -> Keys | None:
    """Group by the shortest prefix of fields that gives plausible groups: `14_002` of `14_002_5_0016`."""
    for keys, min_groups in _list_prefix_groupings(paths):
        if _is_plausible_grouping(keys, images, min_groups):
            return _separate_restarted_keys(keys, paths)
    return None


def _list_prefix_groupings(paths: Sequence[ImagePath]) -> Iterator[tuple[Keys, int]]:
    """Yield the keys and the minimum group count for each prefix length. The last number is the frame index."""
    prefixes = (re.fullmatch(r"(|.*\D)\d+\D*", path.stem) for path in paths)
    path_fields = [re.findall(r"[^\W_]+", match[1]) if match else [] for match in prefixes]
    max_length = max(map(len, path_fields), default=0)
    for length in range(1, max_length + 1):
        values = {fields[length - 1] for fields in path_fields if len(fields) >= length}
        # Round numbers are settings, such as an altitude or an angle, and not IDs.
        if length < max_length and all(value.isdecimal() and value.endswith("0") for value in values):
            continue
        is_padded_id = all(re.fullmatch(r"\D*0\d+", value) for value in values)
        keys = [
            "/".join((*path.directories, "_".join(fields[:length]))) if fields else None
            for path, fields in zip(paths, path_fields, strict=True)
        ]
        yield keys, MIN_NUMBERED_GROUPS if is_padded_id else MIN_GROUPS


def _is_plausible_grouping(keys: Keys, images: Sequence[ImageRecord], min_groups: int) -> bool:
    group_sizes = Counter(filter(None, keys))
    multi_image_group_count = sum(size > 1 for size in group_sizes.values())
    has_mean_size_below_two = 2 * len(group_sizes) > group_sizes.total()
    if multi_image_group_count < min_groups or has_mean_size_below_two:
        return False
    has_majority_group = 2 * max(group_sizes.values()) > len(keys)
    return not has_majority_group and not is_grouped_by_class(keys, images)


def is_grouped_by_class(keys: Keys, images: Sequence[ImageRecord]) -> bool:
    """Whether most classes occur in one group only, so that splitting by group would separate the classes."""
    keys_by_label = defaultdict(set)
    for key, image in zip(keys, images, strict=True):
        for label in set(image.objects.labels.tolist()):
            keys_by_label[label].add(key)
    single_group_class_count = sum(len(label_keys) == 1 for label_keys in keys_by_label.values())
    return 2 * single_group_class_count > len(keys_by_label)


def _separate_restarted_keys(keys: Keys, paths: Sequence[ImagePath]) -> Keys:
    """Qualify keys whose numbering restarts in each split, as in `train/seq1/001` and `val/seq1/001`."""
    layouts = defaultdict(set)
    for path in paths:
        layouts[path.directories, path.stem].add(path.layout_directories)
    repeat_counts = Counter(
        key for key, path in zip(keys, paths, strict=True) if len(layouts[path.directories, path.stem]) > 1
    )
    # A few repeated names in a long sequence are copied files.
    restarted_keys = {key for key, size in Counter(keys).items() if 4 * repeat_counts[key] > size}
    return [
        "/".join((*path.layout_directories, key)) if key and key in restarted_keys else key
        for key, path in zip(keys, paths, strict=True)
    ]
