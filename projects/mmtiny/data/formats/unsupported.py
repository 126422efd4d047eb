"""Annotation formats that are recognized only to be rejected by name, so that no reader misreads them."""

import re
from pathlib import Path
from typing import ClassVar, NoReturn

from mmtiny.data.formats.base import AnnotationFormat, FormatPriority
from mmtiny.data.formats.table import format_supported_titles
from mmtiny.data.formats.text_rows import parse_first_row
from mmtiny.errors import UserError


class UnsupportedFormat(AnnotationFormat):
    """`signature` is a regular expression that matches in the first bytes of a file."""

    signature: ClassVar[bytes]
    is_supported = False

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        return re.search(cls.signature, head) is not None

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        return FormatPriority.UNSUPPORTED

    def read(self, path: Path) -> NoReturn:
        raise UserError(
            f"{path} is in {self.title} format, which is not supported. Export the annotations as one of "
            f"{format_supported_titles()}. To use the images without annotations, move the file out of "
            "the dataset."
        )


class UnsupportedJson(UnsupportedFormat):
    suffix = "json"
    # Each file is classified separately, because a COCO export is often in the same directory.
    per_image = False


class LabelMe(UnsupportedJson):
    title = "LabelMe"
    signature = rb'"shape_type"\s*:|"shapes"\s*:\s*\[\s*(\{\s*"label"|\]\s*,\s*"image(Path|Data)")'


class LabelStudio(UnsupportedJson):
    title = "Label Studio"
    signature = rb'"(rectangle|polygon|brush)labels"\s*:|"result"\s*:\s*\[\s*(\]|\{[^{}]*"value")'


class CreateMl(UnsupportedJson):
    title = "Create ML"
    signature = rb'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"'


class Via(UnsupportedJson):
    title = "VGG Image Annotator"
    signature = rb'"shape_attributes"\s*:'


class GeoJson(UnsupportedJson):
    title = "GeoJSON"
    signature = rb'"type"\s*:\s*"Feature(Collection)?"'


class GeoJsonFile(GeoJson):
    suffix = "geojson"
    per_image = True


class Shapefile(UnsupportedFormat):
    title = "Shapefile"
    suffix = "shp"
    signature = rb"\A\x00\x00\x27\x0a"


class Cvat(UnsupportedFormat):
    title = "CVAT XML"
    suffix = "xml"
    signature = rb"<annotations>\s*<(version|meta|image|track)\b"


class Fair1m(UnsupportedFormat):
    title = "FAIR1M"
    suffix = "xml"
    signature = rb"<possibleresult\b"


class Csv(UnsupportedFormat):
    """Has a header with box columns, or rows with an image name and four numbers."""

    title = "CSV"
    suffix = "csv"
    signature = (
        rb"(?im)\b(x_?min|xtl|x_?cent(er|re)|bbox\w{0,9}|region_shape_attributes)\b|\bx1\W+y1\b|\bx\W+y\W+w(idth)?\b"
        rb'|\.(jpe?g|png|tiff?|bmp|dcm)"?([,;]\s?[\d.]+){4}'
    )


class VisDrone(UnsupportedFormat):
    """Rows are 8 integers: x, y, width, height, score flag, category, truncation and occlusion."""

    title = "VisDrone"
    suffix = "txt"

    @classmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        row = parse_first_row(head)
        return len(row) == 8 and row[4] in ("0", "1") and all(field.lstrip("-").isdecimal() for field in row)


UNSUPPORTED_FORMATS = (
    LabelMe,
    LabelStudio,
    CreateMl,
    Via,
    GeoJson,
    GeoJsonFile,
    Shapefile,
    Cvat,
    Fair1m,
    Csv,
    VisDrone,
)
