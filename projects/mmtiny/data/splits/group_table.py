"""Reading a CSV or TSV table of image names and groups, such as groups.csv."""

import csv
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from mmtiny.data.layout.image_index import ImagePathIndex
from mmtiny.data.layout.naming import normalize_name, tokenize_name
from mmtiny.errors import UserError
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.files import read_text

GROUP_HEADER_WORDS = frozenset(("group", "patient", "patientid", "subject", "sequence", "scene"))


def read_group_table(path: Path, images: Sequence[ImageRecord]) -> list[str | None]:
    """Return each image's group, or None if the table does not list it.

    The name column is the one that matches the most images. The group column is the only other non-empty column,
    or else the only one with a header word in `GROUP_HEADER_WORDS`.
    """
    columns = _read_columns(path)
    image_index = ImagePathIndex(images)

    def find_images(cell: str) -> list[ImageRecord]:
        return image_index.find_images(cell.replace("\\", "/"))

    def count_matches(column: Sequence[str]) -> int:
        try:
            return sum(bool(find_images(cell)) for cell in set(column))
        except UserError:
            return 0

    name_column = max(columns, key=count_matches, default=())
    row_indices = [index for index, cell in enumerate(name_column) if find_images(cell)]
    candidates = [
        column
        for column in columns
        if column is not name_column and any(column[index] for index in row_indices)
    ]
    if len(candidates) > 1:
        candidates = [column for column in candidates if _has_group_header(column[: row_indices[0]])]
    if len(candidates) != 1:
        raise UserError(
            f"{path} needs a column of image names and a column of groups. If there are more columns, exactly one "
            "must have the header 'group' or 'patient'."
        )
    (group_column,) = candidates

    groups_by_image_id: dict[int, str] = {}
    for index in row_indices:
        group = _normalize_group_name(group_column[index])
        for image in find_images(name_column[index]):
            first_group = groups_by_image_id.setdefault(id(image), group)
            if first_group != group:
                raise UserError(
                    f"{path}, line {index + 1}: {image.name} is in '{first_group}' and '{group_column[index]}'. "
                    "Assign each image to one group."
                )
    return [groups_by_image_id.get(id(image)) for image in images]


def _read_columns(path: Path) -> list[tuple[str, ...]]:
    """Return the stripped cells by column. The delimiter is the one that occurs in the most lines."""
    lines = read_text(path).split("\n")
    delimiter = max("\t;|,", key=lambda character: sum(character in line for line in lines))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    return list(zip_longest(*rows, fillvalue=""))


def _has_group_header(header_cells: Sequence[str]) -> bool:
    return any(GROUP_HEADER_WORDS.intersection(tokenize_name(cell)) for cell in header_cells)


def _normalize_group_name(name: str) -> str:
    """Normalize the no-break spaces, zero-width characters and full-width digits that spreadsheets introduce."""
    characters = unicodedata.normalize("NFKC", name)
    visible_text = "".join(character for character in characters if unicodedata.category(character) != "Cf")
    return normalize_name(" ".join(visible_text.split()))
