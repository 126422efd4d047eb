"""Pixel sizes declared outside an image file: in the table that `data convert` writes, or in DOTA annotations."""

import csv
import io
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path, PurePosixPath

from mmtiny.errors import UserError
from mmtiny.io.codecs.video import is_video
from mmtiny.io.pixel_size import PixelSize, read_pixel_size
from mmtiny.structures.image import ImageRecord, get_file_version
from mmtiny.utils.files import read_text

PIXEL_SIZES_FILE = "pixel_sizes.tsv"
DOTA_GSD_LINE = re.compile(r"(?im)^\W*gsd\W*?(\d*[.,]?\d+(e-?\d+)?)")


class PixelSizeReader:
    """Reads each directory's table once, and a multi-frame file once for all its consecutive frames."""

    def __init__(self) -> None:
        self._tables: dict[Path, dict[str, PixelSize]] = {}
        self._last_file: tuple[Path | None, PixelSize | None] = (None, None)

    def read(self, image: ImageRecord) -> PixelSize | None:
        """The pixel size from the image's header, or else from the table in its directory."""
        if image.path is None:
            return None
        last_path, pixel_size = self._last_file
        if not image.frame or last_path != image.path:
            pixel_size = None if is_video(image.path) else read_pixel_size(image.path)
            self._last_file = (image.path, pixel_size)
        directory = image.path.parent
        if directory not in self._tables:
            self._tables[directory] = _read_table(directory / PIXEL_SIZES_FILE)
        return pixel_size or self._tables[directory].get(image.path.name)

    def read_with_annotations(self, image: ImageRecord) -> PixelSize | None:
        """As `read`, with the `gsd:` line of the image's DOTA annotation file as the fallback."""
        if pixel_size := self.read(image):
            return pixel_size
        depth = len(PurePosixPath(image.file_name).parts)
        if not image.origin.lower().endswith(".txt") or not 0 < depth <= len(image.file.parents):
            return None
        path = image.file.parents[depth - 1] / image.origin
        match = path.is_file() and DOTA_GSD_LINE.search(read_text(path))
        gsd = float(match[1].replace(",", ".")) if match else 0
        return PixelSize(gsd, gsd, "ground") if 0 < gsd < math.inf else None


def write_pixel_sizes(directory: Path, pixel_sizes: Mapping[str, PixelSize]) -> None:
    """Write the table for `directory`. The "./" prefix keeps a spreadsheet from evaluating a file name."""
    if pixel_sizes:
        rows = [(f"./{name}", *pixel_size) for name, pixel_size in pixel_sizes.items()]
        with (directory / PIXEL_SIZES_FILE).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, "excel-tab").writerows([("image", "metres_x", "metres_y", "plane"), *rows])


def _read_table(path: Path) -> dict[str, PixelSize]:
    return _parse_table(path, get_file_version(path)) if path.is_file() else {}


@lru_cache(maxsize=16)
def _parse_table(path: Path, _version: object) -> dict[str, PixelSize]:
    """Cached across readers: do not modify the result."""
    try:
        rows = [row for row in csv.reader(io.StringIO(read_text(path)), "excel-tab") if row][1:]
        table = {name.removeprefix("./"): PixelSize(float(x), float(y), plane) for name, x, y, plane in rows}
        if not all(0 < meters < math.inf for size in table.values() for meters in size[:2]):
            raise ValueError("a pixel size is not a positive number")
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is invalid: {error}. Each row needs image, metres_x, metres_y and plane; fix or delete it."
        ) from None
    return table
