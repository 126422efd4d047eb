"""Readers for predictions in COCO JSON and YOLO text."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.dataset import Dataset
from mmtiny.data.formats.coco import (
    MAX_RADIANS,
    Annotation,
    CocoFile,
    index_by_id,
    normalize_id,
    parse_image_name,
    parse_polygons,
)
from mmtiny.data.formats.text_rows import build_row_error, parse_numbers, read_class_names, read_rows
from mmtiny.data.formats.yolo import Yolo
from mmtiny.data.loading.plausibility import MAX_NORMALIZED_COORDINATE
from mmtiny.data.loading.prediction_classes import ClassMapping, ClassNumberings, list_index_mappings
from mmtiny.data.loading.prediction_images import ImageLookup
from mmtiny.data.loading.predictions import ImageMapping, Predictions
from mmtiny.errors import UserError
from mmtiny.ops.boxes import points_to_xyxy, xywh_to_xyxy
from mmtiny.structures.detection_array import build_detection_array
from mmtiny.utils.diagnostics import Diagnostics
from mmtiny.utils.files import read_json

YOLO_HBB_FIELD_COUNT = 6
YOLO_OBB_FIELD_COUNT = 10


def read_predictions(path: Path) -> Predictions:
    return YoloPredictions(path) if path.is_dir() else CocoPredictions(path)


class CocoPredictions(Predictions):
    """A COCO dataset with scores, matched by file and class names, or a results list, matched by ids.

    An oriented box is (cx, cy, width, height, clockwise radians), or a polygon in a file from `mmtiny predict`.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        content = read_json(path, list[Annotation] | CocoFile)  # type: ignore[arg-type]
        self.coco_file: CocoFile | None = None if isinstance(content, list) else content
        entries: list[Annotation] = (
            content if isinstance(content, list) else content.annotations or content.annotation or []
        )
        if self.coco_file and isinstance(self.coco_file.info, dict):
            self.info = self.coco_file.info
        self.uses_coco_ids = False
        # Ultralytics adds file_name to a results list, and its image_id is only the stem of that name.
        has_file_names = bool(entries) and all(isinstance(entry.file_name, str) for entry in entries)
        self.uses_file_names = self.coco_file is None and has_file_names
        image_ids = [entry.file_name if self.uses_file_names else entry.image_id for entry in entries]
        self.image_keys, self.image_indices = _factorize_ids(image_ids)
        self.class_keys, labels = _factorize_ids([entry.category_id for entry in entries])
        self.detections = self._build_detections(entries, labels)

    def _build_detections(self, entries: list[Annotation], labels: NDArray) -> NDArray:
        has_angles = bool(entries) and len(entries[0].bbox or ()) == 5
        field_count = 5 if has_angles else 4
        invalid_box = (np.nan,) * field_count
        rows = (
            entry.bbox if entry.bbox and len(entry.bbox) == field_count else invalid_box for entry in entries
        )
        boxes = np.fromiter(chain.from_iterable(rows), np.float64).reshape(-1, field_count)
        scores = np.array([entry.score for entry in entries], np.float64)
        is_invalid = ~np.isfinite(boxes.sum(1) + scores) | (boxes[:, 2:4] < 0).any(1)
        if is_invalid.any():
            index = int(is_invalid.argmax())
            raise UserError(
                f"{self.path}, detection {index}: score is {entries[index].score} and bbox is {entries[index].bbox}. "
                "Each needs a score and [x, y, width, height]; or all [cx, cy, width, height, radians]."
            )
        if has_angles:
            max_angle = np.abs(boxes[:, 4]).max()
            if max_angle > MAX_RADIANS:
                raise UserError(f"{self.path} has angles of up to {max_angle:g}. Use clockwise radians.")
            return build_detection_array(boxes, scores, labels)
        detections = build_detection_array(xywh_to_xyxy(boxes), scores, labels)
        if not self.info.get("oriented"):
            return detections
        quads = [list(chain.from_iterable(parse_polygons(entry))) for entry in entries]
        if any(len(quad) != 8 for quad in quads):
            raise UserError(
                f"{self.path} has info.oriented, but a segmentation without four corners. Correct it."
            )
        return np.column_stack([detections, np.reshape(quads, (-1, 8))])

    def list_image_mappings(self, lookup: ImageLookup) -> list[ImageMapping]:
        if self.uses_file_names:
            return [{name: (name, lookup.find_images(name.replace("\\", "/"))) for name in self.image_keys}]
        if self.coco_file is None:
            images_by_id = defaultdict(list)
            images_by_stem = defaultdict(list)
            for image in lookup.images:
                images_by_id[str(image.source_id)].append(image)
                images_by_stem[_normalize_stem(PurePosixPath(image.file_name).stem)].append(image)
            self.uses_coco_ids = images_by_id.keys() >= set(self.image_keys)
            return [
                {key: (f"image_id {key}", images_by_id[key]) for key in self.image_keys},
                {key: (f"image_id {key}", images_by_stem[_normalize_stem(key)]) for key in self.image_keys},
            ]
        mapping: ImageMapping = {key: (f"unlisted image_id {key}", []) for key in self.image_keys}
        for key, entry in index_by_id(self.coco_file.images, "image", self.path).items():
            file_name, frame = parse_image_name(entry, self.path)
            name = file_name if frame is None else f"{file_name}#{frame}"
            mapping[key] = (name, lookup.find_images(name))
        return [mapping]

    def list_class_numberings(self, dataset: Dataset, split: str) -> ClassNumberings:
        if self.coco_file is not None:
            entries = index_by_id(self.coco_file.categories, "category", self.path)
            return ClassNumberings(
                [{key: str(entry.name) for key, entry in entries.items()}], is_declared=True
            )
        categories = _get_categories(dataset, split)
        mappings = [categories] if categories else []
        # Ultralytics writes the class index plus 1; its older releases and other tools write the index.
        for offset in (1, 0):
            mappings += list_index_mappings(dataset, categories, offset)
        return ClassNumberings(mappings, is_declared=self.uses_coco_ids and bool(categories))


class YoloPredictions(Predictions):
    """A directory with one text file per image. A row is a class id, a normalized box or four corners, and a score."""

    is_normalized = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Ultralytics writes to the subdirectory `labels`, and `mmtiny predict` to `yolo`.
        text_files = [
            file
            for directory in (path, path / "labels", path / "yolo")
            for file in _list_text_files(directory)
        ]
        self.names_file = next((file for file in text_files if file.name.lower() == "classes.txt"), None)
        files = [file for file in text_files if file.name.lower() != "classes.txt"]
        if not files and not (path / "labels").is_dir() and path.name != "labels":
            raise UserError(f"{path} holds no YOLO text files. Pass their directory, or a COCO .json file.")
        self.image_keys = [file.stem for file in files]
        self.diagnostics = Diagnostics()
        self._field_count = 0
        rows_by_file = [
            [
                self._parse_row(fields, file, line_number)
                for line_number, fields in read_rows(file, self.diagnostics)
            ]
            for file in files
        ]
        self.image_indices = np.repeat(np.arange(len(files)), list(map(len, rows_by_file)))
        table = np.array(list(chain.from_iterable(rows_by_file))).reshape(
            -1, self._field_count or YOLO_HBB_FIELD_COUNT
        )
        self.class_keys, labels = _factorize_ids(table[:, 0].tolist())
        coordinates = table[:, 1:-1]
        scores = table[:, -1]
        if self._field_count == YOLO_OBB_FIELD_COUNT:
            boxes = points_to_xyxy(coordinates.reshape(-1, 4, 2))
            self.detections = np.column_stack([boxes, scores, labels, coordinates])
        else:
            centers = coordinates[:, :2]
            half_sizes = coordinates[:, 2:] / 2
            self.detections = np.column_stack([centers - half_sizes, centers + half_sizes, scores, labels])

    def _parse_row(self, fields: Sequence[str], path: Path, line_number: int) -> list[float]:
        """The first row sets the number of fields for all files."""
        values = parse_numbers(fields, path, line_number)
        self._field_count = self._field_count or len(values)
        if (
            len(values) not in (YOLO_HBB_FIELD_COUNT, YOLO_OBB_FIELD_COUNT)
            or len(values) != self._field_count
        ):
            problem = f"{len(values)} values; predictions have class cx cy w h score, or all class, four corners, score"
            raise build_row_error(
                path, line_number, problem, "With Ultralytics, use save_txt=True save_conf=True"
            )
        if not 0 <= values[-1] <= 1:
            raise build_row_error(
                path, line_number, f"the score is {values[-1]:g}", "Put a score from 0 to 1 last"
            )
        has_negative_size = len(values) == YOLO_HBB_FIELD_COUNT and min(values[3:5]) < 0
        if has_negative_size or max(values[1:-1]) > MAX_NORMALIZED_COORDINATE:
            remedy = "Divide pixel coordinates by the image size"
            raise build_row_error(path, line_number, "the box is not normalized", remedy)
        return values

    def list_image_mappings(self, lookup: ImageLookup) -> list[ImageMapping]:
        mapping: ImageMapping = {}
        for stem in self.image_keys:
            # `mmtiny predict` writes frame 7 of a multi-frame file as name_7.
            matches = lookup.find_images(stem) or lookup.find_images("#".join(stem.rsplit("_", 1)))
            # A repeated stem gets its own key, so that it is reported as a duplicate.
            key = f"{stem}/{len(mapping)}" if stem in mapping else stem
            mapping[key] = (stem, matches)
        return [mapping]

    def list_class_numberings(self, dataset: Dataset, split: str) -> ClassNumberings:
        dataset.diagnostics.update(self.diagnostics)
        if self.names_file:
            names = {str(class_id): name for class_id, name in enumerate(read_class_names(self.names_file))}
            return ClassNumberings([names], is_declared=True)
        categories = _get_categories(dataset, split)
        mappings = [*list_index_mappings(dataset, categories, offset=0), categories]
        return ClassNumberings(mappings, is_declared=dataset.format is Yolo)


def _list_text_files(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return [path for path in paths if path.suffix.lower() == ".txt" and not path.name.startswith(".")]


def _factorize_ids(ids: Sequence[Any]) -> tuple[list[str], NDArray]:
    """The distinct normalized ids, and for each of `ids` its index among them."""
    keys_by_id = {value: normalize_id(value) for value in dict.fromkeys(ids)}
    indices_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys_by_id.values()))}
    indices_by_id = {value: indices_by_key[key] for value, key in keys_by_id.items()}
    return list(indices_by_key), np.fromiter(map(indices_by_id.get, ids), np.int64)


def _get_categories(dataset: Dataset, split: str) -> ClassMapping:
    """The categories of the split's COCO file; empty for other formats."""
    return dataset.category_ids.get(split) or next(iter(dataset.category_ids.values()), {})


def _normalize_stem(stem: str) -> str:
    """Ultralytics writes a numeric file stem as an integer, without its leading zeros."""
    return stem.lstrip("0") if stem.isdecimal() else stem
