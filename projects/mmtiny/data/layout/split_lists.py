"""Text files that list the images of a split, such as VOC's ImageSets/Main and Darknet's train.txt."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmtiny.data.layout.directory_index import DirectoryIndex
from mmtiny.data.layout.image_index import ImagePathIndex
from mmtiny.data.layout.naming import SPLIT_ORDER, SPLIT_WORDS, normalize_name
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.files import read_text

SPLIT_LIST_FILES = tuple(f"{word}.txt" for word in SPLIT_WORDS)
OTHER_VOC_TASKS = ("segmentation", "layout", "action")


def read_split_list(path: Path) -> list[str]:
    """The image names in a list file, with forward slashes and without comments and empty lines."""
    lines = (line.strip().strip('"').replace("\\", "/") for line in read_text(path).split("\n"))
    return [line for line in lines if line.strip(",;") and not line.startswith("#")]


def find_split_lists(directory: DirectoryIndex) -> dict[str, list[str]]:
    """The listed image names by split. Skips lists inside a split's directory and those of `OTHER_VOC_TASKS`."""
    names_by_split: dict[str, list[str]] = {}
    for path in directory.find_files(*SPLIT_LIST_FILES):
        is_inside_split = any(
            normalize_name(part) in SPLIT_WORDS for part in directory.get_relative_parts(path.parent)
        )
        if not is_inside_split and normalize_name(path.parent.name) not in OTHER_VOC_TASKS:
            names_by_split.setdefault(SPLIT_WORDS[path.stem.lower()], []).extend(read_split_list(path))
    if "train" in names_by_split and "val" in names_by_split:
        names_by_split.pop("trainval", None)
    return names_by_split


def validate_training_list(
    images: Sequence[ImageRecord], names_by_split: Mapping[str, Sequence[str]]
) -> None:
    """Reject a train list that selects no image while some are in no split."""
    splits = {image.split for image in images}
    if "train" in names_by_split and "train" not in splits and None in splits:
        listed_names = format_truncated_list(names_by_split["train"]) or "nothing"
        raise UserError(
            f"train.txt names none of the annotated images, such as {images[0].name}: it lists {listed_names}. "
            "List one image name per line, or remove the file."
        )


def assign_listed_splits(
    images: Sequence[ImageRecord], names_by_split: Mapping[str, Sequence[str]], diagnostics: Diagnostics
) -> None:
    """Assign each image to the split that lists it. If two do, the held-out split takes precedence.

    An unlisted image keeps the split of its directory only if that split has no list.
    """
    index = ImagePathIndex(images)
    splits_by_image_id: dict[int, str] = {}
    for split in sorted(names_by_split, key=SPLIT_ORDER.index):
        for name in names_by_split[split]:
            matches = index.find_images(name)
            if not matches:
                diagnostics.add(DiagnosticCode.UNMATCHED_LIST_ENTRY, name)
            for image in matches:
                previous_split = splits_by_image_id.get(id(image), split)
                if previous_split not in (split, "trainval"):
                    diagnostics.add(
                        DiagnosticCode.IMAGE_IN_TWO_SPLITS,
                        image.name,
                        previous_split=previous_split,
                        split=split,
                    )
                splits_by_image_id[id(image)] = split
    for image in images:
        fallback_split = None if image.split in names_by_split else image.split
        image.split = splits_by_image_id.get(id(image), fallback_split)
