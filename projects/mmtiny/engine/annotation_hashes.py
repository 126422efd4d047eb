"""Hashes with which a resumed run detects changed annotations."""

import hashlib
from collections.abc import Sequence

import numpy as np

from mmtiny.data.splits.grouping import compute_file_hashes
from mmtiny.structures.image import ImageRecord


def hash_splits(train_images: Sequence[ImageRecord], val_images: Sequence[ImageRecord]) -> dict[str, str]:
    """The training images' files are omitted, because a checkpoint's `train_hashes` cover them."""
    return {
        "train": _hash_annotations(train_images),
        "val": _hash_annotations(val_images, "".join(compute_file_hashes(val_images))),
    }


def _hash_annotations(images: Sequence[ImageRecord], prefix: str = "") -> str:
    hasher = hashlib.sha256(prefix.encode())
    for image in images:
        instances = image.objects
        polygons = [polygon for polygon in instances.outlines or () if polygon is not None]
        for values in (
            [len(instances)],
            instances.boxes,
            instances.labels,
            instances.ignore_types,
            *polygons,
        ):
            hasher.update(np.asarray(values, np.float32).tobytes())
    return hasher.hexdigest()
