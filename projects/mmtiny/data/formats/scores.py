"""Distinguishing predictions from ground truth by their confidence scores.

A score of exactly 0 or 1 is no evidence: annotation tools write those for manually drawn boxes.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from mmtiny.data.formats.text_rows import NUMBER, parse_first_row, read_head

# Predictions that were filtered at a higher score threshold have a lower AP.
MAX_LOSSLESS_SCORE_THRESHOLD = 0.01
JSON_SCORE = re.compile(rb'"(?:score|confidence)"\s*:\s*"?\d*\.0*[1-9]')
XML_SCORE = re.compile(rb"<(?:score|confidence)>\s*\d*[.,]0*[1-9]")


def has_json_scores(path: Path) -> bool:
    """Whether most boxes at the start and the end of a JSON file have a score."""
    content = read_head(path, with_tail=True)
    return 2 * len(JSON_SCORE.findall(content)) > content.count(b'"bbox"')


def has_scores(paths: Iterable[Path], suffix: str) -> bool | None:
    """Whether the first of the per-image files that has an object gives it a score. None if none has one."""
    for path in paths:
        if suffix == "json":
            return has_json_scores(path)
        head = read_head(path)
        if suffix == "xml" and b"<object" in head.lower():
            return XML_SCORE.search(head) is not None
        if suffix == "txt" and (row := parse_first_row(head)):
            return _ends_in_score(row)
    return None


def _ends_in_score(row: list[str]) -> bool:
    """A YOLO row without a score has an odd length, and a DOTA row ends in an integer or a name."""
    has_dota_name = len(row) > 9 and not NUMBER.fullmatch(row[8])
    has_extra_field = has_dota_name or (len(row) >= 6 and len(row) % 2 == 0)
    return has_extra_field and NUMBER.fullmatch(row[-1]) is not None and 0 < float(row[-1]) < 1
