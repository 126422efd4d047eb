"""VEDAI: one combined file or one file per image, and ten official cross-validation folds."""

import re
from collections.abc import Sequence
from pathlib import Path

from mmtiny.data.formats.base import AnnotationFormat, FormatPriority, InstancesBuilder
from mmtiny.data.formats.text_rows import build_row_error, parse_first_row, parse_numbers, read_rows
from mmtiny.data.layout.naming import get_image_key
from mmtiny.data.splits.partition import partition_groups
from mmtiny.errors import UserError
from mmtiny.io.image_reader import get_suffix
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.files import MAX_DATASET_FILE_BYTES, read_text

CLASSES: dict[float, str] = {
    1: "car",
    11: "pickup",
    5: "camping",
    2: "truck",
    10: "other",
    4: "tractor",
    23: "boat",
    9: "van",
}
# Planes, motorcycles and buses are too rare to learn, and the paper counts them as "other".
RARE_CLASS_IDS = (31, 7, 8)
PAPER_SPLIT_SIZES = {"train": 996, "val": 250}


class Vedai(AnnotationFormat):
    suffix = "txt"
    pair = ("_co", "_ir")
    overhead = True
    has_official_folds = True

    @staticmethod
    def get_image_key(name: str) -> str:
        """Mirrors of the color images omit the `_co` suffix."""
        return get_image_key(name).removesuffix("_co")

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        return FormatPriority.LOW_RESOLUTION if _infer_image_size(path) == 512 else FormatPriority.DEFAULT

    def assign_splits(self, images: Sequence[ImageRecord], seed: int, fold: int | None) -> bool:
        """Split all annotated images, so that the result does not depend on which image files exist."""
        image_ids = [str(image.source_id) for image in images]
        if fold is None:
            splits = partition_groups(dict.fromkeys(image_ids, 1), PAPER_SPLIT_SIZES, seed)
        else:
            splits = self._read_official_fold(fold)
        for image, image_id in zip(images, image_ids, strict=True):
            image.split = splits.get(image_id)
        return True

    def _read_official_fold(self, fold: int) -> dict[str, str]:
        """The split of each image id."""
        splits = {}
        for split, name in (("train", f"fold{fold:02d}.txt"), ("test", f"fold{fold:02d}test.txt")):
            paths = self.directory.find_files(name)
            if not paths:
                raise UserError(
                    f"{self.directory.root} has no {name}. VEDAI's folds are 1 to 10; add their files."
                )
            image_ids = re.findall(r"^\W*(\d+)\W*$", read_text(paths[0]), re.MULTILINE)
            if not image_ids:
                raise UserError(f"{paths[0]} lists no image number. Restore VEDAI's file.")
            splits.update({str(int(image_id)): split for image_id in image_ids})
        return splits

    def _add_object(
        self, builder: InstancesBuilder, class_id: float, corners: Sequence[float], line_number: int
    ) -> None:
        """`corners` is four x values, then four y values."""
        name = "other" if class_id in RARE_CLASS_IDS else CLASSES.get(class_id)
        if name is None:
            problem = f"class {class_id:g} is none of {sorted([*CLASSES, *RARE_CLASS_IDS])}"
            raise build_row_error(builder.path, line_number, problem)
        if not self.classes.declared_count:
            self.classes.declare(CLASSES.values())
        polygon = [value for point in zip(corners[:4], corners[4:], strict=True) for value in point]
        builder.add_polygon(polygon, self.classes.get_label(name))


class VedaiCombined(Vedai):
    title = "VEDAI"
    per_image = False

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        return re.fullmatch(r"annotations?_?(512|1024)", path.stem.lower()) is not None

    @classmethod
    def filter_matching_files(cls, directory: Path, names: Sequence[str]) -> list[str]:
        """The name identifies the format, so no file is opened."""
        candidates = (name for name in names if name[0] in "aA" and get_suffix(name) == cls.suffix)
        return [name for name in candidates if cls.matches_file(Path(name), b"")]

    def read(self, path: Path) -> list[ImageRecord]:
        builders: dict[int, InstancesBuilder] = {}
        for line_number, fields in read_rows(path, self.diagnostics, MAX_DATASET_FILE_BYTES):
            if len(fields) != 15:
                raise build_row_error(
                    path, line_number, f"{len(fields)} values; VEDAI's combined file has 15"
                )
            values = parse_numbers(fields, path, line_number)
            builder = builders.setdefault(int(values[0]), InstancesBuilder(path, self.load_polygons))
            self._add_object(builder, values[12], values[4:12], line_number)
        return [_build_record(image_id, builder) for image_id, builder in builders.items()]


class VedaiPerImage(Vedai):
    title = "VEDAI per-image"

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        if not path.stem.isdecimal():
            return False
        row = parse_first_row(head)
        if len(row) == 5:  # Objects without corners, which only the directory name distinguishes from YOLO.
            return "." in row[0] and path.parent.name.lower() in ("annotations512", "annotations1024")
        return len(row) == 14 and row[4] in ("0", "1")

    def get_image_name(self, path: Path) -> str:
        return f"{path.stem}_co"

    def read(self, path: Path) -> list[ImageRecord]:
        if not path.stem.isdecimal():
            raise UserError(
                f"{path}: VEDAI's annotation files are named by number. Move it out of the annotations."
            )
        builder = InstancesBuilder(path, self.load_polygons)
        for line_number, fields in read_rows(path, self.diagnostics):
            if len(fields) == 5:
                self.diagnostics.add(DiagnosticCode.VEDAI_NO_CORNERS, path.name)
                return []
            if len(fields) != 14:
                raise build_row_error(
                    path, line_number, f"{len(fields)} values; VEDAI's per-image files have 14"
                )
            values = parse_numbers(fields, path, line_number)
            self._add_object(builder, values[3], values[6:], line_number)
        return [_build_record(int(path.stem), builder)]


def _build_record(image_id: int, builder: InstancesBuilder) -> ImageRecord:
    size = _infer_image_size(builder.path)
    return ImageRecord(f"{image_id:08d}_co", builder.build(), size_wh=(size, size), source_id=str(image_id))


def _infer_image_size(path: Path) -> int:
    """The side length in pixels that the name of an annotation file or its directory declares, or 0."""
    match = re.search(r"annotations?_?(512|1024)(\.txt|/[^/]*)$", path.as_posix().lower())
    return int(match[1]) if match else 0
