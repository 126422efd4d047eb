"""Deciding which images without an annotation file are negatives."""

import re
from collections import Counter
from collections.abc import Sequence

from mmtiny.data.layout.naming import IMAGE_WORDS, LABEL_WORDS, get_image_key, tokenize_name
from mmtiny.errors import UserError
from mmtiny.structures.image import ImageRecord

GENERIC_WORDS = LABEL_WORDS | IMAGE_WORDS | {"jpg", "png", "tif", "copy"}


def validate_annotation_names(
    unmatched: Sequence[ImageRecord], unlabeled_names: Sequence[str], matched_count: int
) -> None:
    """Reject per-image annotation files that belong to unlabeled images, but are named differently.

    Args:
        unmatched: The records with objects whose image was not found.
        unlabeled_names: The paths of the images without an annotation file.
        matched_count: The number of annotation files whose image was found.
    """
    if not unmatched or not unlabeled_names:
        return
    names_by_tokens = {_tokenize_stem(name): name for name in unlabeled_names}
    for image in unmatched:
        if similar_name := names_by_tokens.get(_tokenize_stem(image.file_name)):
            raise UserError(
                f"{image.origin} matches no image, and {similar_name} has no annotation file. Give the "
                "annotation file the image's name, or remove it."
            )
    if min(len(unmatched), len(unlabeled_names)) > matched_count:
        raise UserError(
            f"{len(unmatched)} annotation files match no image, such as {unmatched[0].origin}, and "
            f"{len(unlabeled_names)} images have no annotation file, such as {unlabeled_names[0]}. Give each "
            "annotation file its image's name, or remove it."
        )


def _tokenize_stem(path: str) -> tuple[str | int, ...]:
    """Equal for `gt_Scene-07` and `scene7.png`."""
    tokens = tokenize_name(get_image_key(path.rpartition("/")[2]))
    return tuple(int(token) if token.isdecimal() else token for token in tokens if token not in GENERIC_WORDS)


def find_sparse_sequence_frames(unlabeled_names: Sequence[str], labeled_names: set[str]) -> set[str]:
    """The unlabeled images of the sequences `<stem>_<index>` in which only a minority of the frames is labeled."""
    unlabeled_counts = Counter(map(_get_sequence_name, unlabeled_names))
    labeled_counts = Counter(map(_get_sequence_name, labeled_names)) if unlabeled_names else Counter()
    return {
        name
        for name in unlabeled_names
        if (sequence := _get_sequence_name(name))
        and 0 < labeled_counts[sequence] < unlabeled_counts[sequence]
    }


def _get_sequence_name(path: str) -> str | None:
    match = re.fullmatch(r"(.*)_\d+\.\w+", path)
    return match[1] if match else None
