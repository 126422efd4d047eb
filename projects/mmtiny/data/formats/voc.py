"""Pascal VOC XML, including the variants of LabelImg, roLabelImg and CVAT."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from mmtiny.data.dataset import UNSPLIT
from mmtiny.data.formats.base import FormatPriority, InstancesBuilder, NamedClassesFormat
from mmtiny.data.formats.base_writer import (
    PerImageWriter,
    format_number,
    iterate_instances,
    join_lines,
    write_text_file,
)
from mmtiny.data.formats.scores import XML_SCORE
from mmtiny.errors import UserError
from mmtiny.ops.boxes import rbox_to_corners
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.files import MAX_IMAGE_ANNOTATION_BYTES, validate_file_size

if TYPE_CHECKING:
    from mmtiny.io.pixel_size import PixelSize

XYXY_TAGS = ("xmin", "ymin", "xmax", "ymax")
RBOX_TAGS = ("cx", "cy", "w", "h", "angle")
GEOMETRY_TAGS = frozenset(("bndbox", "robndbox", "box", "bbox", "polygon", "points", *XYXY_TAGS))
NONSTANDARD_TAG = re.compile(rb"</[a-z_]*+[^>]")  # Has uppercase letters or a namespace prefix.
IGNORE_TYPES_BY_FLAG = {
    **dict.fromkeys(("", "0", "false", "no", "unspecified"), IgnoreType.NONE),
    **dict.fromkeys(("1", "true", "yes"), IgnoreType.DIFFICULT),
}


class VocWriter(PerImageWriter):
    """Ground truth has integer coordinates. Predictions keep their decimals and have a <score>."""

    image_directory = "JPEGImages"
    annotation_path = "Annotations/{stem}.xml"

    def format_image(self, image: ImageRecord) -> str:
        width, height = image.size_wh
        root = ElementTree.Element("annotation")
        _add_children(root, filename=PurePosixPath(image.name).name)
        _add_children(
            ElementTree.SubElement(root, "size"), width=width, height=height, depth=image.band_count
        )
        for box, label, ignore_type, score, polygon in iterate_instances(image):
            self.diagnostics.add(DiagnosticCode.POLYGON_AS_BOX, image.name, polygon is not None)
            name, flag = self.encode_name_and_flag(image, label, ignore_type, self.classes)
            is_truncated = min(box[:2]) <= 0 or box[2] >= width or box[3] >= height
            element = ElementTree.SubElement(root, "object")
            _add_children(element, name=name, pose="Unspecified", truncated=int(is_truncated), difficult=flag)
            if score is not None:
                _add_children(element, score=score)
            coordinates = map(format_number, _round_box(box) if score is None else box)
            _add_children(
                ElementTree.SubElement(element, "bndbox"), **dict(zip(XYXY_TAGS, coordinates, strict=True))
            )
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"

    def write_split(
        self, split: str, images: Sequence[ImageRecord], pixel_sizes: Mapping[str, PixelSize]
    ) -> None:
        super().write_split(split, images, pixel_sizes)
        if split != UNSPLIT:
            write_text_file(
                self.root / f"ImageSets/Main/{split}.txt", join_lines(image.file.stem for image in images)
            )


class Voc(NamedClassesFormat):
    """The name of the XML file selects the image, because its <filename> is often stale."""

    title = "Pascal VOC"
    suffix = "xml"
    writer = VocWriter
    has_reliable_sizes = False

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        return re.search(rb"<annotation[\s>/]", head.replace(b"\0", b""), re.IGNORECASE) is not None

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        return FormatPriority.ORIENTED if b"<robndbox" in head else FormatPriority.DEFAULT

    def read(self, path: Path) -> list[ImageRecord]:
        root = _parse_xml(path, self.allows_scores)
        elements = root.findall("object") or root.findall(".//object")
        if not elements and any(element.tag in GEOMETRY_TAGS for element in root.iter()):
            raise UserError(f"{path} has coordinates, but no <object>. Put each box in an <object> element.")
        builder = InstancesBuilder(path, self.load_polygons)
        for index, element in enumerate(elements):
            name = (element.findtext("name") or "").strip()
            if not name:
                raise _build_object_error(path, index, "<name> is missing. Add it")
            flag = (element.findtext("difficult") or "").strip()
            ignore_type = IGNORE_TYPES_BY_FLAG.get(flag.lower())
            if ignore_type is None:
                raise _build_object_error(path, index, f"<difficult> is '{flag}'. Use 0 or 1")
            label = self.classes.get_label(name)
            if rbox := _parse_rotated_box(element, path, index):
                builder.add_polygon(rbox_to_corners(np.array([rbox])).ravel().tolist(), label, ignore_type)
                continue
            box_elements: Sequence[ElementTree.Element | None] = element.findall("bndbox")
            for box_element in box_elements or [None]:
                builder.add_box(_parse_coordinates(box_element, XYXY_TAGS, path, index), label, ignore_type)
        width = round(_parse_number(root.findtext("size/width")) or 0)
        height = round(_parse_number(root.findtext("size/height")) or 0)
        return [ImageRecord(self.get_image_name(path), builder.build(), size_wh=(width, height))]


def _add_children(parent: ElementTree.Element, **values_by_tag: object) -> None:
    for tag, value in values_by_tag.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def _round_box(box: list[float]) -> list[float]:
    """The VOC devkit parses annotations as integers from 1. The box keeps a positive width and height."""
    right, bottom = (max(round(value), 2) for value in box[2:])
    left = min(max(round(box[0]), 1), right - 1)
    top = min(max(round(box[1]), 1), bottom - 1)
    return [left, top, right, bottom]


def _parse_rotated_box(element: ElementTree.Element, path: Path, index: int) -> list[float] | None:
    """(cx, cy, width, height, radians) from roLabelImg's <robndbox> or CVAT's rotation attribute, or None."""
    box_element = element.find("bndbox")
    if box_element is None and (rbox_element := element.find("robndbox")) is not None:
        return _parse_coordinates(rbox_element, RBOX_TAGS, path, index)
    if element.find("attributes") is None:
        return None
    degrees = _parse_number(element.findtext("attributes/attribute[name='rotation']/value"))
    if not degrees:
        return None
    left, top, right, bottom = _parse_coordinates(box_element, XYXY_TAGS, path, index)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, math.radians(degrees)]


def _parse_xml(path: Path, allows_scores: bool) -> ElementTree.Element:
    """The <annotation> element, with all tags in lowercase and without namespaces."""
    validate_file_size(path, MAX_IMAGE_ANNOTATION_BYTES)
    content = path.read_bytes().lstrip()
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise UserError(
            f"{path} declares XML entities, which are never expanded. Remove its <!DOCTYPE> block."
        )
    if not allows_scores and XML_SCORE.search(content):
        raise UserError(f"{path} has scores, so it holds predictions. Move it out of the annotations.")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not valid XML: {error}. Fix it, or save it as UTF-8.") from None
    if NONSTANDARD_TAG.search(content) or b"xmlns" in content or b"\0" in content:
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise UserError(
            f"{path} starts with <{root.tag}>; expected <annotation>. Move it out of the annotations."
        )
    return root


def _parse_number(text: str | None) -> float | None:
    """None unless `text` is a finite number. A decimal comma is accepted."""
    try:
        value = float((text or "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _parse_coordinates(
    box_element: ElementTree.Element | None, tags: tuple[str, ...], path: Path, index: int
) -> list[float]:
    if box_element is None:
        raise _build_object_error(path, index, "<bndbox> is missing. Add it")
    values = []
    for tag in tags:
        text = box_element.findtext(tag)
        value = _parse_number(text)
        if value is None:
            raise _build_object_error(path, index, f"<{tag}> is {text!r}. Expected a number of pixels")
        values.append(value)
    return values


def _build_object_error(path: Path, index: int, problem: str) -> UserError:
    """ElementTree has no line numbers, so this searches the file for the object at `index`."""
    content = path.read_bytes()
    offsets = [match.start() for match in re.finditer(rb"<object[\s>/]", content, re.IGNORECASE)]
    location = str(path)
    if index < len(offsets):
        location += f", line {len(content[: offsets[index] + 1].splitlines())}"
    return UserError(f"{location}, object {index + 1}: {problem}.")
