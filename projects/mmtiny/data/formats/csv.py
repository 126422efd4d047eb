"""The CSV writer for detections."""

from collections.abc import Sequence
from pathlib import Path

from mmtiny.data.formats.base_writer import DECIMALS, SCORE_DECIMALS, iterate_instances
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.files import write_csv


def write_detections_csv(
    path: Path, images: Sequence[ImageRecord], classes: Sequence[str], oriented: bool
) -> None:
    """Write one row per detection, in pixels. With `oriented`, the four corners follow the xyxy box."""
    header = ["file", "frame", "class", "score", "left", "top", "right", "bottom"]
    if oriented:
        header += [f"{axis}{corner}" for corner in "1234" for axis in "xy"]
    rows: list[Sequence[object]] = [header]
    for image in images:
        for box, label, _, score, polygon in iterate_instances(image):
            corners = [] if polygon is None else polygon.round(DECIMALS).ravel().tolist()
            rounded_score = round(score or 0, SCORE_DECIMALS)
            rows.append([image.file_name, image.frame, classes[label], rounded_score, *box, *corners])
    write_csv(path, rows)
