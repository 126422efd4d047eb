"""SODA-A: one JSON file of polygons per image."""

import math
import re
from pathlib import Path

import msgspec

from mmtiny.data.formats.base import AnnotationFormat, FormatPriority, InstancesBuilder, is_polygon
from mmtiny.errors import UserError
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.files import MAX_IMAGE_ANNOTATION_BYTES, read_json

CLASSES = (
    "airplane",
    "helicopter",
    "small-vehicle",
    "large-vehicle",
    "ship",
    "container",
    "storage-tank",
    "swimming-pool",
    "windmill",
    "ignore",
)


class Annotation(msgspec.Struct):
    poly: list[float]
    category_id: int


class SodaFile(msgspec.Struct):
    annotations: list[Annotation]


class SodaA(AnnotationFormat):
    title = "SODA-A"
    suffix = "json"
    overhead = True

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        if re.search(rb'"images"\s*:\s*\[', head):  # COCO has a list of images.
            return False
        return re.search(rb'"poly"\s*:|"images"\s*:\s*\{\s*"(file_name|id|height)', head) is not None

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        return FormatPriority.ORIENTED

    def read(self, path: Path) -> list[ImageRecord]:
        labels = self.classes.declare(CLASSES)
        builder = InstancesBuilder(path, self.load_polygons)
        for index, annotation in enumerate(read_json(path, SodaFile, MAX_IMAGE_ANNOTATION_BYTES).annotations):
            if not 0 <= annotation.category_id < len(CLASSES):
                raise UserError(
                    f"{path}, annotation {index}: category_id is {annotation.category_id}. Use 0 to 9."
                )
            if not is_polygon(annotation.poly) or not math.isfinite(sum(annotation.poly)):
                raise UserError(
                    f"{path}, annotation {index}: poly is {annotation.poly}. Expected three or more x, y pairs."
                )
            builder.add_polygon(annotation.poly, labels[annotation.category_id])
        return [ImageRecord(self.get_image_name(path), builder.build())]
