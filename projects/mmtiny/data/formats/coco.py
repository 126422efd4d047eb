"""COCO JSON, including polygons, oriented boxes and the key variants of published datasets."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from mmtiny.data.formats.base import (
    AnnotationFormat,
    FormatPriority,
    InstancesBuilder,
    is_polygon,
    polygon_to_xyxy,
    sanitize_class_name,
)
from mmtiny.data.formats.base_writer import DECIMALS, IGNORE_CLASS_NAME, AnnotationWriter, iterate_instances
from mmtiny.data.formats.text_rows import read_head
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.io.input_paths import split_frame_suffix
from mmtiny.ops.boxes import rbox_to_corners
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import ANY_CLASS, IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.files import read_json, write_json

if TYPE_CHECKING:
    from mmtiny.io.pixel_size import PixelSize

Id = int | float | str
Flag = bool | int | None
# The values and names of Detectron2's BoxMode.
XYXY_BOX_MODES = ("0", "xyxy", "xyxy_abs")
XYWH_BOX_MODES = ("1", "4", "xywh", "xywh_abs", "xywha_abs")
MAX_SAMPLED_ANNOTATIONS = 200
MAX_RADIANS = 2 * math.pi + 0.01


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    filename: str | None = None
    width: float | None = None
    height: float | None = None
    frame: int | None = None


class Attributes(msgspec.Struct, gc=False):
    """CVAT's attributes. `rotation` is in degrees, about the box center."""

    difficult: Flag = None
    rotation: float | None = None
    occluded: Any = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    id: Id | None = None
    bbox: tuple[float, ...] | None = None
    bbox_mode: int | str | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    iscrowd: Flag = None
    ignore: Flag = None
    difficult: Flag = None
    attributes: Attributes | list[Any] | None = None
    score: float | None = None
    area: Any = None
    file_name: Any = None


class Category(msgspec.Struct):
    id: Id
    name: str | int


class CocoFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] | None = None
    annotation: list[Annotation] | None = None
    info: Any = None


class CocoWriter(AnnotationWriter):
    def write_split(
        self, split: str, images: Sequence[ImageRecord], pixel_sizes: Mapping[str, PixelSize]
    ) -> None:
        write_coco(self.root / "annotations" / f"{split}.json", images, self.classes)

    def write_metadata(self, splits: Sequence[str]) -> None:
        """Write nothing, as each split's file lists the classes."""


class Coco(AnnotationFormat):
    title = "COCO"
    suffix = "json"
    writer = CocoWriter
    per_image = False
    has_size_fields = True

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        keys = b"images|annotations?"
        # Categories alone, as in Label Studio's notes.json, are evidence only if the file continues after `head`.
        if path.stat().st_size > len(head):
            keys += b"|categories"
        return re.search(rb'"(%s)"\s*:\s*\[\s*[{\]]' % keys, head) is not None

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        head_and_tail = read_head(path, with_tail=True)
        if re.search(rb'"(caption|keypoints)"\s*:', head_and_tail):
            return FormatPriority.OTHER_TASK
        has_angle = re.search(rb'"bbox"\s*:\s*\[([^,\]]+,){4}', head_and_tail)
        return FormatPriority.ORIENTED if has_angle else FormatPriority.DEFAULT

    def read(self, path: Path) -> list[ImageRecord]:
        content = read_json(path, CocoFile)
        annotations = content.annotations if content.annotations is not None else content.annotation
        if annotations is None:
            self.diagnostics.add(DiagnosticCode.COCO_NO_ANNOTATIONS_KEY, path.name)
            return []
        labels = self._declare_categories(content.categories, path)
        entries = index_by_id(content.images, "image", path)
        builders = {image_id: InstancesBuilder(path, self.load_polygons) for image_id in entries}
        self._add_annotations(annotations, labels, builders, path)
        annotation_ids = [annotation.id for annotation in annotations if annotation.id is not None]
        duplicate_count = len(annotation_ids) - len(set(annotation_ids))
        self.diagnostics.add(DiagnosticCode.COCO_DUPLICATE_ID, path.name, duplicate_count)
        return [_build_record(entry, builders.pop(image_id), path) for image_id, entry in entries.items()]

    def _declare_categories(self, entries: list[Category], path: Path) -> dict[str, int]:
        """Add the categories to `classes` in id order, and return the label of each id."""
        names = {key: str(category.name) for key, category in index_by_id(entries, "category", path).items()}
        if unnamed_ids := [key for key, name in names.items() if not sanitize_class_name(name)]:
            raise UserError(f"{path}: category {format_truncated_list(unnamed_ids)} has no name. Add one.")
        category_ids = sorted(names, key=lambda key: (len(key), key) if key.isdecimal() else (math.inf, ""))
        labels = dict(
            zip(category_ids, self.classes.declare(names[key] for key in category_ids), strict=True)
        )
        split = self.directory.infer_split((*self.directory.get_relative_parts(path.parent), path.stem))
        self.category_ids[split] = {key: self.classes.names[label] for key, label in labels.items()}
        return labels

    def _add_annotations(
        self,
        annotations: list[Annotation],
        labels: dict[str, int],
        builders: dict[str, InstancesBuilder],
        path: Path,
    ) -> None:
        """Add each annotation to the builder of its image id."""
        angle_scale = self._infer_angle_scale(annotations, path)
        _convert_box_modes(annotations, path)
        _validate_box_layout(annotations, path)
        self._resolve_crowd_masks(annotations, path)
        unlisted_ids = []
        for index, annotation in enumerate(annotations):
            label = labels.get(normalize_id(annotation.category_id))
            if label is None:
                raise UserError(
                    f"{path}, annotation {index}: category_id {annotation.category_id} is not among the "
                    f"categories ({format_truncated_list(list(labels), 20)}). Declare it or correct it."
                )
            builder = builders.get(normalize_id(annotation.image_id))
            if builder is None:
                unlisted_ids.append(annotation.image_id)
                example = f"{path.name}: image_id {annotation.image_id}"
                self.diagnostics.add(DiagnosticCode.COCO_UNLISTED_IMAGE, example)
                continue
            geometry = self._parse_geometry(annotation, angle_scale)
            if geometry is None:
                raise UserError(
                    f"{path}, annotation {index}: bbox is {annotation.bbox}. Expected [x, y, width, height], "
                    "[cx, cy, width, height, angle] or a polygon in segmentation."
                )
            box, polygon = geometry
            builder.add_box(box, label, _get_ignore_type(annotation), polygon)
            if self.load_polygons:
                builder.areas.append(_get_area(annotation, box))
        empty_count = sum(not builder.boxes for builder in builders.values()) if unlisted_ids else 0
        if 2 * empty_count > len(builders):
            raise UserError(
                f"{path}: image_id {format_truncated_list(dict.fromkeys(unlisted_ids))} is not among the images, and "
                f"{empty_count} of {len(builders)} images have no annotation. Set each image_id to its image's id."
            )

    def _resolve_crowd_masks(self, annotations: list[Annotation], path: Path) -> None:
        """Clear `iscrowd` where it only marks a run-length encoded mask, as in CVAT's exports."""
        crowds = [annotation for annotation in annotations if annotation.iscrowd]
        masks = [crowd for crowd in crowds if bytes(crowd.segmentation).startswith(b"{")]
        if len(masks) < len(annotations):
            masks = [
                mask
                for mask in masks
                if isinstance(mask.attributes, Attributes) and mask.attributes.occluded is not None
            ]
        for mask in masks:
            mask.iscrowd = 0
        self.diagnostics.add(DiagnosticCode.COCO_CROWD_MASK, path.name, len(masks))

    def _infer_angle_scale(self, annotations: list[Annotation], path: Path) -> float:
        """The factor to clockwise radians. HIT-UAV uses those, and Detectron2 counterclockwise degrees."""
        boxes = (annotation.bbox for annotation in annotations)
        angles = [abs(bbox[4]) for bbox in boxes if bbox and len(bbox) == 5]
        is_in_degrees = max(angles, default=0) > MAX_RADIANS
        unit = "counterclockwise degrees" if is_in_degrees else "clockwise radians"
        self.diagnostics.add(DiagnosticCode.COCO_ANGLE_UNIT, path.name, len(angles), unit=unit)
        return -math.pi / 180 if is_in_degrees else 1.0

    def _parse_geometry(
        self, annotation: Annotation, angle_scale: float
    ) -> tuple[tuple[float, ...], list[float]] | None:
        """The xyxy box and the flat polygon, which may be empty. None if the geometry is invalid."""
        bbox = annotation.bbox or ()
        if not math.isfinite(sum(bbox)):
            return None
        if len(bbox) == 4:
            left, top, width, height = bbox
            attributes = annotation.attributes
            rotation = attributes.rotation if isinstance(attributes, Attributes) else None
            if not rotation:
                polygon = self._parse_single_polygon(annotation) if self.load_polygons else []
                return (left, top, left + width, top + height), polygon
            bbox = (left + width / 2, top + height / 2, width, height, rotation)
            angle_scale = math.pi / 180
        if len(bbox) == 5:
            polygons = [rbox_to_corners(np.array([[*bbox[:4], bbox[4] * angle_scale]])).ravel().tolist()]
        elif len(bbox) == 8:
            polygons = [list(bbox)]
        else:
            polygons = [] if bbox else parse_polygons(annotation)
        if not polygons:
            return None
        points = [value for polygon in polygons for value in polygon]
        return polygon_to_xyxy(points), points if len(polygons) == 1 else []

    def _parse_single_polygon(self, annotation: Annotation) -> list[float]:
        """The segmentation if it is one polygon, and otherwise an empty list."""
        polygons = parse_polygons(annotation)
        if len(polygons) == 1:
            return polygons[0]
        has_segmentation = bool(bytes(annotation.segmentation).strip(b"[] \nnul"))
        self.diagnostics.add(DiagnosticCode.COCO_MASK_AS_BOX, count=has_segmentation)
        return []


def normalize_id(value: Id | None) -> str:
    """1, 1.0 and "1" are the same id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_image_name(entry: Image, path: Path) -> tuple[str, int | None]:
    """The file name and the frame index of an image entry of the file at `path`."""
    name = entry.file_name or entry.filename
    if not name:
        raise UserError(f"{path}: image {entry.id} has no file_name. Add it.")
    name = name.strip().replace("\\", "/")
    return split_frame_suffix(name) if entry.frame is None else (name, entry.frame)


def index_by_id[T: (Image, Category)](entries: list[T], entry_type: str, path: Path) -> dict[str, T]:
    """Map normalized ids to entries. Raises UserError if two different entries have the same id."""
    entries_by_id: dict[str, T] = {}
    for entry in entries:
        first_entry = entries_by_id.setdefault(normalize_id(entry.id), entry)
        if first_entry != entry:
            raise UserError(
                f"{path}: {entry_type} id {entry.id} could mean '{_get_entry_name(first_entry)}' or "
                f"'{_get_entry_name(entry)}'. Make the ids unique."
            )
    return entries_by_id


def parse_polygons(annotation: Annotation) -> list[list[float]]:
    """The flat polygons of `segmentation`. A run-length mask or an empty value has none."""
    segmentation = msgspec.json.decode(annotation.segmentation)
    if not isinstance(segmentation, list):
        return []
    parts = segmentation if all(isinstance(part, list) for part in segmentation) else [segmentation]
    return [
        part for part in parts if is_polygon(part) and all(isinstance(value, int | float) for value in part)
    ]


def write_coco(
    path: Path, images: Sequence[ImageRecord], classes: Sequence[str], info: dict[str, Any] | None = None
) -> None:
    """Ids start at 1. An ignore region for all classes is a crowd of an extra category, `IGNORE_CLASS_NAME`."""
    entries = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        width, height = image.size_wh
        entry = {"id": image_id, "file_name": image.file_name, "width": width, "height": height}
        if image.frame is not None:
            entry["frame"] = image.frame
        entries.append(entry)
        for (left, top, right, bottom), label, ignore_type, score, polygon in iterate_instances(image):
            box_width = round(right - left, DECIMALS)
            box_height = round(bottom - top, DECIMALS)
            annotation: dict[str, Any] = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": (len(classes) if label == ANY_CLASS else label) + 1,
                "bbox": [left, top, box_width, box_height],
                "area": round(box_width * box_height, DECIMALS),
                "iscrowd": int(ignore_type == IgnoreType.REGION),
            }
            if ignore_type == IgnoreType.DIFFICULT:
                annotation["difficult"] = 1
            if score is not None:
                annotation["score"] = score
            if polygon is not None:
                annotation["segmentation"] = [polygon.round(DECIMALS).ravel().tolist()]
            annotations.append(annotation)
    has_regions = any(annotation["category_id"] > len(classes) for annotation in annotations)
    names = [*classes, IGNORE_CLASS_NAME] if has_regions else classes
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(names, 1)]
    write_json(
        path, {"info": info or {}, "images": entries, "annotations": annotations, "categories": categories}
    )


def _get_entry_name(entry: Image | Category) -> str | int | None:
    return entry.name if isinstance(entry, Category) else entry.file_name or entry.filename


def _build_record(entry: Image, builder: InstancesBuilder, path: Path) -> ImageRecord:
    name, frame = parse_image_name(entry, path)
    size_wh = (round(entry.width or 0), round(entry.height or 0))
    return ImageRecord(name, builder.build(), frame=frame, size_wh=size_wh, source_id=normalize_id(entry.id))


def _get_area(annotation: Annotation, box: tuple[float, ...]) -> float:
    """The declared area, or else that of the xyxy `box`."""
    if isinstance(annotation.area, int | float):
        return annotation.area
    left, top, right, bottom = box
    return abs((right - left) * (bottom - top))


def _get_ignore_type(annotation: Annotation) -> IgnoreType:
    if annotation.iscrowd:
        return IgnoreType.REGION
    has_difficult_attribute = (
        isinstance(annotation.attributes, Attributes) and annotation.attributes.difficult
    )
    if has_difficult_attribute or annotation.difficult or annotation.ignore:
        return IgnoreType.DIFFICULT
    return IgnoreType.NONE


def _convert_box_modes(annotations: list[Annotation], path: Path) -> None:
    """Rewrite each bbox whose `bbox_mode` is xyxy as xywh."""
    for index, annotation in enumerate(annotations):
        if annotation.bbox_mode is None:
            continue
        mode = str(annotation.bbox_mode).lower().removeprefix("boxmode.")
        if mode not in (*XYXY_BOX_MODES, *XYWH_BOX_MODES):
            raise UserError(
                f"{path}, annotation {index}: bbox_mode is {annotation.bbox_mode}. "
                "Use pixels, with bbox_mode 0 (xyxy) or 1 (xywh)."
            )
        if mode in XYXY_BOX_MODES and annotation.bbox and len(annotation.bbox) == 4:
            left, top, right, bottom = annotation.bbox
            annotation.bbox = (left, top, right - left, bottom - top)


def _validate_box_layout(annotations: list[Annotation], path: Path) -> None:
    """Reject a file if `area` or `segmentation` shows for most of a sample that bbox is not xywh."""
    sample = annotations[:: len(annotations) // MAX_SAMPLED_ANNOTATIONS + 1]
    for layout, count in Counter(map(_infer_box_layout, sample)).items():
        if layout and 2 * count > len(sample):
            raise UserError(
                f"{path}: area or segmentation shows that bbox is [{layout}]. Convert it to [x, y, width, height]."
            )


def _infer_box_layout(annotation: Annotation) -> str | None:
    """The order of the bbox fields, if other fields contradict xywh and agree with another order."""
    if not annotation.bbox or len(annotation.bbox) != 4:
        return None
    x, y, width, height = annotation.bbox
    if polygons := parse_polygons(annotation):
        expected = polygon_to_xyxy([value for polygon in polygons for value in polygon])
        candidates = {
            None: (x, y, x + width, y + height),
            "x1, y1, x2, y2": (x, y, width, height),
            "cx, cy, width, height": (x - width / 2, y - height / 2, x + width / 2, y + height / 2),
        }
        return next((name for name, box in candidates.items() if math.dist(box, expected) <= 2), None)
    area = annotation.area
    if isinstance(area, int | float) and width > x and height > y and abs(area - width * height) > 1:
        return "x1, y1, x2, y2" if abs(area - (width - x) * (height - y)) < 0.5 else None
    return None
