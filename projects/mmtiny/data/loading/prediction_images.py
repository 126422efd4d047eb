"""Resolving the image names in a predictions file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from mmtiny.data.dataset import Dataset
from mmtiny.data.layout.image_index import ImagePathIndex
from mmtiny.io.image_reader import read_header, validate_frame_index
from mmtiny.io.privacy import PseudonymResolver
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances


class ImageLookup:
    """Finds a split's images by name or pseudonym, including the unlabeled frames of its multi-frame files."""

    def __init__(self, images: Sequence[ImageRecord], dataset: Dataset, predictions_path: Path) -> None:
        self.images = images
        self._pseudonyms = PseudonymResolver([*images, *dataset], predictions_path)
        self._other_file_names = {image.file_name for image in dataset} - {
            image.file_name for image in images
        }
        self._unlabeled_frames: dict[str, ImageRecord] = {}
        self._read_header = cache(read_header)

    @cached_property
    def _index(self) -> ImagePathIndex:
        return ImagePathIndex(self.images)

    def find_images(self, name: str) -> list[ImageRecord]:
        """The images that `name` can denote. A frame is `scan.dcm#7`."""
        resolved_name = self._pseudonyms.resolve_name(name)
        file_name, _, frame = resolved_name.rpartition("#")
        if resolved_name != name and {resolved_name, file_name} & self._other_file_names:
            return []  # The index would match a file of the same base name in this split.
        if matches := self._index.find_images(resolved_name):
            return matches
        labeled_frames = self._index.find_images(file_name) if file_name and frame.isdecimal() else []
        if not labeled_frames or labeled_frames[0].frame is None:
            return []
        return [self._get_unlabeled_frame(labeled_frames[0], int(frame))]

    def _get_unlabeled_frame(self, labeled_frame: ImageRecord, frame: int) -> ImageRecord:
        if labeled_frame.path:
            validate_frame_index(labeled_frame.path, frame, self._read_header(labeled_frame.path))
        name = f"{labeled_frame.file_name}#{frame}"
        image = replace(labeled_frame, name=name, frame=frame, objects=Instances())
        return self._unlabeled_frames.setdefault(name, image)
