"""YOLO text files: boxes, polygons and oriented boxes, normalized by the image size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmtiny.data.dataset import UNSPLIT
from mmtiny.data.formats.base import AnnotationFormat, FormatPriority, InstancesBuilder, is_polygon
from mmtiny.data.formats.base_writer import (
    PerImageWriter,
    format_number,
    iterate_instances,
    join_lines,
    write_text_file,
)
from mmtiny.data.formats.text_rows import (
    CLASS_FILES,
    NUMBER,
    build_row_error,
    parse_first_row,
    parse_numbers,
    read_class_names,
    read_rows,
)
from mmtiny.data.formats.yolo_yaml import DataYaml
from mmtiny.data.layout.directory_index import DirectoryIndex
from mmtiny.data.loading.plausibility import MAX_NORMALIZED_COORDINATE
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics

MAX_UNNAMED_CLASSES = 10_000
NORMALIZED_DECIMALS = 8


class YoloWriter(PerImageWriter):
    """Rows are the class id and the normalized cxcywh box, then the score of a prediction.

    An oriented prediction has its four corners instead of the box.
    """

    annotation_path = "labels/{split}/{stem}.txt"
    requires_val_split = True

    def format_image(self, image: ImageRecord) -> str:
        lines = []
        for (left, top, right, bottom), label, ignore_type, score, polygon in iterate_instances(image):
            if ignore_type == IgnoreType.REGION:
                self.diagnostics.add(DiagnosticCode.REGION_NOT_WRITTEN, image.name)
                continue
            if ignore_type == IgnoreType.DIFFICULT:
                self.diagnostics.add(DiagnosticCode.DIFFICULT_FLAG_NOT_WRITTEN, image.name)
            if polygon is not None and score is not None:
                points = polygon
            else:
                self.diagnostics.add(DiagnosticCode.POLYGON_AS_BOX, image.name, polygon is not None)
                points = np.array([[(left + right) / 2, (top + bottom) / 2], [right - left, bottom - top]])
            values = (points / image.size_wh).ravel().tolist()
            if score is not None:
                values.append(score)
            lines.append(
                " ".join([str(label), *(format_number(value, NORMALIZED_DECIMALS) for value in values)])
            )
        return join_lines(lines)

    def write_metadata(self, splits: Sequence[str]) -> None:
        directories = {
            "train" if split == UNSPLIT else split: self.image_directory.format(split=split)
            for split in splits
        }
        import yaml  # Deferred, because `predict` imports the formats at start-up.

        content = directories | {"names": dict(enumerate(self.classes))}
        write_text_file(self.root / "data.yaml", yaml.safe_dump(content, allow_unicode=True, sort_keys=False))


class Yolo(AnnotationFormat):
    title = "YOLO"
    suffix = "txt"
    writer = YoloWriter
    has_size_fields = True
    is_normalized = True
    omits_empty_files = True

    def __init__(self, directory: DirectoryIndex, diagnostics: Diagnostics, load_polygons: bool) -> None:
        super().__init__(directory, diagnostics, load_polygons)
        self.data_yaml = DataYaml.find_in_directory(directory)
        self.names_file: Path | None = None
        if self.data_yaml and self.data_yaml.names:
            self.names_file = self.data_yaml.path
            labels = self.classes.declare(self.data_yaml.names.values())
            self.labels_by_class_id = dict(zip(self.data_yaml.names, labels, strict=True))
        self._current_directory_parts: tuple[str, ...] = ()
        self._class_files = {path.parent: path for path in reversed(directory.find_files(*CLASS_FILES))}

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        row = parse_first_row(head)
        return len(row) >= 5 and all(NUMBER.fullmatch(field) for field in row[:5])

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        return FormatPriority.DEFAULT if len(parse_first_row(head)) == 5 else FormatPriority.ORIENTED

    def read(self, path: Path) -> list[ImageRecord]:
        self._load_nearest_class_list(path)
        builder = InstancesBuilder(path, self.load_polygons)
        for line_number, fields in read_rows(path, self.diagnostics):
            class_id, *coordinates = parse_numbers(fields, path, line_number)
            if len(coordinates) != 4:
                coordinates = self._extract_coordinates(coordinates, path, line_number)
            if max(coordinates) > MAX_NORMALIZED_COORDINATE:
                problem = f"{max(coordinates):g} is over 1"
                raise build_row_error(
                    path, line_number, problem, "Divide pixel coordinates by the image size"
                )
            label = self.labels_by_class_id.get(class_id)
            if label is None:
                label = self._add_unnamed_class(class_id, path, line_number)
            if len(coordinates) == 4:
                x, y, width, height = coordinates
                builder.add_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), label)
            else:
                builder.add_polygon(coordinates, label)
        return [ImageRecord(self.get_image_name(path), builder.build())]

    def assign_splits(self, images: Sequence[ImageRecord], seed: int, fold: int | None) -> bool:
        if self.data_yaml is None:
            return False
        return self.data_yaml.assign_splits(images, self.directory.root, self.diagnostics)

    def _extract_coordinates(self, values: list[float], path: Path, line_number: int) -> list[float]:
        """The box or polygon in the `values` that follow the class id, without a score or keypoints."""
        field_count = len(values) + 1
        if self.allows_scores and len(values) % 2:
            values = values[:-1]
        if self.data_yaml and self.data_yaml.has_keypoints:
            values = values[:4]
        elif len(values) > 4 and _has_keypoint_flags(values):
            raise build_row_error(path, line_number, "the row has keypoints", "Add kpt_shape to data.yaml")
        if len(values) != 4 and not is_polygon(values):
            problem = f"{field_count} values; YOLO has class cx cy w h, or x y pairs"
            remedy = (
                "If the last is a score or a track id, remove it" if field_count == 6 else "Correct that line"
            )
            raise build_row_error(path, line_number, problem, remedy)
        return values

    def _load_nearest_class_list(self, path: Path) -> None:
        """Update the class ids for the directory of `path`: LabelImg writes a classes.txt in each one."""
        directory_parts = path.parts[:-1]
        if directory_parts == self._current_directory_parts:
            return
        self._current_directory_parts = directory_parts
        class_files = self._class_files
        # Predictions have the model's class ids, which may differ from the dataset's.
        if self.allows_scores and (model_class_file := path.with_name("classes.txt")).is_file():
            class_files = {path.parent: model_class_file}
        elif not class_files or (self.data_yaml and self.data_yaml.has_names):
            return
        outermost_file = list(class_files.values())[-1]
        nearest_file = next(
            (class_files[parent] for parent in path.parents if parent in class_files), outermost_file
        )
        if nearest_file != self.names_file:
            self.names_file = nearest_file
            self.labels_by_class_id = dict(enumerate(self.classes.declare(read_class_names(nearest_file))))

    def _add_unnamed_class(self, class_id: float, path: Path, line_number: int) -> int:
        """Name a class by its id and return its label. Raises UserError if there is a class list."""
        if not class_id.is_integer() or not 0 <= class_id < MAX_UNNAMED_CLASSES:
            raise build_row_error(path, line_number, f"the class is {class_id:g}; expected an index from 0")
        if self.names_file:
            name_count = len(self.labels_by_class_id)
            problem = f"class {class_id:g} is beyond the {name_count} names in {self.names_file.name}"
            remedy = "Class ids start at 0: add the name or correct the line"
            raise build_row_error(path, line_number, problem, remedy)
        self.diagnostics.add(DiagnosticCode.YOLO_UNNAMED_CLASS, f"{class_id:g}")
        self.labels_by_class_id[class_id] = self.classes.get_label(str(int(class_id)))
        return self.labels_by_class_id[class_id]


def _has_keypoint_flags(values: Sequence[float]) -> bool:
    """Whether a box is followed by (x, y, visibility) triples, which could be mistaken for a polygon."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}
