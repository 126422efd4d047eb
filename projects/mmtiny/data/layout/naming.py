"""Inferring splits and correspondences from the names of files and directories."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from mmtiny.io.image_reader import CODEC_BY_SUFFIX, get_suffix

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    "trainval": "trainval",
}
SPLIT_ORDER = ("train", "trainval", "val", "test", None)
LABEL_WORDS = frozenset(
    "label labels labeltxt ann anns annot annotation annotations instances gt xml txt json coco voc yolo "  # noqa: SIM905
    "dota obb hbb oriented rotated".split()
)
IMAGE_WORDS = frozenset(("image", "images", "img", "imgs", "jpegimages", "jpeg", "pngimages", "vehicules"))
# Outputs of `predict`, which the dataset loader must not read as data.
PREDICTIONS_FILE = "predictions.json"
VISUALIZATION_DIRECTORY = "pictures"


def normalize_name(name: str) -> str:
    """A comparison key that ignores case, surrounding whitespace and Unicode composition."""
    return unicodedata.normalize("NFC", name).strip().casefold()


@lru_cache(maxsize=4096)
def tokenize_name(part: str) -> tuple[str, ...]:
    """The normalized sequences of letters and of digits in one path part."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", normalize_name(part)))


def infer_split_from_path(parts: Iterable[str]) -> str | None:
    """The split of the innermost path part that names one. None if there is none or that part is ambiguous."""
    # CVAT exports every split to obj_train_data, so that part is checked last.
    for part in sorted(reversed(list(parts)), key=lambda part: part == "obj_train_data"):
        splits = {SPLIT_WORDS[token] for token in tokenize_name(part) if token in SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
        if splits:
            return "trainval" if splits == {"train", "val"} else None
    return None


def get_mirror_key(parts: Iterable[str]) -> frozenset[str]:
    """A key that is equal for corresponding annotation and image directories, as `labels/val` and `valid/images`."""
    generic_words = LABEL_WORDS | IMAGE_WORDS
    reduced_parts = (
        "_".join(SPLIT_WORDS.get(token, token) for token in tokenize_name(part) if token not in generic_words)
        for part in parts
    )
    return frozenset(filter(None, reduced_parts))


def get_qualifiers(parts: Iterable[str]) -> list[str]:
    """The path parts without generic and split words: `original` for `labels/val_original`."""
    generic_words = LABEL_WORDS | IMAGE_WORDS | SPLIT_WORDS.keys()
    qualifiers = (
        "_".join(token for token in tokenize_name(part) if token not in generic_words) for part in parts
    )
    return list(filter(None, qualifiers))


def get_annotation_set_name(parts: tuple[str, ...], ends_in_stem: bool) -> str:
    """A name that is equal for annotation directories or files that differ only by split or sequence.

    It keeps the parts before the first split name, the parts with one of `LABEL_WORDS`, and a file's stem.
    """
    split_index = next((index for index, part in enumerate(parts) if infer_split_from_path([part])), 0)
    name_parts = []
    for index, part in enumerate(parts):
        tokens = tokenize_name(part)
        is_stem = ends_in_stem and index == len(parts) - 1
        if index < split_index or is_stem or not LABEL_WORDS.isdisjoint(tokens):
            name_parts.append("_".join(token for token in tokens if token not in SPLIT_WORDS))
    return "/".join(filter(None, name_parts))


def get_image_key(name: str) -> str:
    """The key that matches an annotation to its image: the normalized name without an image suffix."""
    return normalize_name(name.rpartition(".")[0] if get_suffix(name) in CODEC_BY_SUFFIX else name)


def build_label_lookup(classes: Sequence[str]) -> Callable[[str, int], int]:
    """Return a function from (name, default) to an index in `classes`. Case matters only to break a tie."""
    labels = {normalize_name(name): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    return lambda name, default: labels.get(name, labels.get(normalize_name(name), default))
