"""DOTA's labelTxt: each line has four corners, a class name and a difficult flag."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.formats.base import FormatPriority, InstancesBuilder, NamedClassesFormat
from mmtiny.data.formats.base_writer import (
    SCORE_DECIMALS,
    PerImageWriter,
    format_number,
    iterate_instances,
    join_lines,
    write_class_names,
)
from mmtiny.data.formats.text_rows import NUMBER, build_row_error, parse_first_row, parse_numbers, read_rows
from mmtiny.io.input_paths import make_unique_stems
from mmtiny.ops.boxes import clip_boxes, points_to_xyxy, xyxy_to_corners
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.files import open_atomic

if TYPE_CHECKING:
    from mmtiny.io.pixel_size import PixelSize

DIFFICULT_FLAGS = frozenset(("0", "1", "2"))


class DotaWriter(PerImageWriter):
    """A prediction has its score instead of the difficult flag."""

    image_directory = "{split}/images"
    annotation_path = "{split}/labelTxt/{stem}.txt"

    @cached_property
    def class_names(self) -> list[str]:
        return build_dota_class_names(self.classes)

    def format_header(self, pixel_size: PixelSize | None) -> str:
        if pixel_size is None or pixel_size.plane != "ground":
            return ""
        return f"imagesource:unknown\ngsd:{math.sqrt(pixel_size.x * pixel_size.y):.6g}\n"

    def format_image(self, image: ImageRecord) -> str:
        lines = []
        for box, label, ignore_type, score, polygon in iterate_instances(image):
            if polygon is None or not _is_matching_quadrilateral(polygon, box, image.size_wh):
                self.diagnostics.add(DiagnosticCode.NON_QUADRILATERAL_AS_BOX, image.name, polygon is not None)
                polygon = xyxy_to_corners(np.array([box]))
            name, flag = self.encode_name_and_flag(image, label, ignore_type, self.class_names)
            last_field = flag if score is None else format_number(score, SCORE_DECIMALS)
            lines.append(" ".join([*map(format_number, polygon.ravel()), name, last_field]))
        return join_lines(lines)

    def write_metadata(self, splits: Sequence[str]) -> None:
        write_class_names(self.root, self.class_names)


class Dota(NamedClassesFormat):
    title = "DOTA"
    suffix = "txt"
    writer = DotaWriter
    overhead = True

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        row = parse_first_row(head)
        has_class_name = len(row) >= 9 and not NUMBER.fullmatch(row[8])
        has_flag = len(row) == 10 and row[9] in DIFFICULT_FLAGS
        return has_class_name or has_flag or head.lower().startswith(b"imagesource")

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        return FormatPriority.DEFAULT if "hbb" in path.parent.name.lower() else FormatPriority.ORIENTED

    def read(self, path: Path) -> list[ImageRecord]:
        builder = InstancesBuilder(path, self.load_polygons)
        for line_number, fields in read_rows(path, self.diagnostics):
            ends_in_number = NUMBER.fullmatch(fields[-1]) is not None
            if len(fields) < 9 + ends_in_number:
                problem = f"{len(fields)} values; DOTA has x1 y1 ... x4 y4, a name and a flag"
                raise build_row_error(path, line_number, problem)
            if len(fields) > 10 and not ends_in_number and not DIFFICULT_FLAGS.isdisjoint(fields[9:]):
                raise build_row_error(
                    path, line_number, f"'{fields[-1]}' follows the difficult flag", "Remove it"
                )
            class_name = " ".join(fields[8:-1] if ends_in_number else fields[8:])
            flag = float(fields[-1]) if ends_in_number and not self.allows_scores else 0
            if flag not in (0, 1, 2):
                raise build_row_error(
                    path, line_number, f"the difficult flag is {fields[-1]}; expected 0, 1 or 2"
                )
            ignore_type = IgnoreType.DIFFICULT if flag else IgnoreType.NONE
            corners = parse_numbers(fields[:8], path, line_number)
            builder.add_polygon(corners, self.classes.get_label(class_name), ignore_type)
        return [ImageRecord(self.get_image_name(path), builder.build())]


def build_dota_class_names(classes: Sequence[str]) -> list[str]:
    """Unique names that are one field of a DOTA row: no whitespace, separator or comment character."""
    names: list[str] = []
    for index, name in enumerate(classes):
        field = "-".join(re.findall(r'[^\s,;|"#]+', name)) or "class"
        while field in names:
            field += f"-{index}"
        names.append(field)
    return names


def _is_matching_quadrilateral(polygon: NDArray, box: list[float], size_wh: tuple[int, int]) -> bool:
    """Whether `polygon` has four points, and `box` is its bounding box clipped to the image."""
    return len(polygon) == 4 and np.abs(clip_boxes(points_to_xyxy(polygon), size_wh) - box).max() < 0.005


def write_dota_submission(
    directory: Path, images: Iterable[tuple[str, ImageRecord]], classes: Sequence[str], oriented: bool
) -> None:
    """Write one file per class for DOTA's evaluation server: Task 1 has four corners, and Task 2 xyxy boxes.

    Args:
        images: Pairs of the image name to write and the image with its detections.
    """
    lines_by_label: list[list[str]] = [[] for _ in classes]
    for name, image in images:
        name_field = "_".join(name.split())
        for box, label, _, score, polygon in iterate_instances(image):
            coordinates = map(format_number, box if polygon is None else polygon.ravel())
            score_field = format_number(score or 0, SCORE_DECIMALS)
            lines_by_label[label].append(" ".join([name_field, score_field, *coordinates]))
    stems = make_unique_stems(re.sub(r"[^\w-]+", "-", name) for name in classes)
    for stem, lines in zip(stems, lines_by_label, strict=True):
        with open_atomic(directory / f"Task{1 if oriented else 2}_{stem}.txt") as file:
            file.write(join_lines(lines).encode())
