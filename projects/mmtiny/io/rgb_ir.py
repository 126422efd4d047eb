"""Pairing of RGB and infrared files. A `pair` is the two path tokens that differ, such as ("_co", "_ir")."""

import re
from pathlib import Path

from mmtiny.errors import UserError

NOT_AFTER_LETTER = r"(?<![^\W\d_])"
NOT_BEFORE_LETTER = r"(?![^\W\d_])"


def _find_last_token(name: str, token: str) -> int:
    """The index of the last whole-word match of `token`, or -1. "ir" does not match in "airport"."""
    prefix = NOT_AFTER_LETTER if token[:1].isalpha() else ""
    suffix = NOT_BEFORE_LETTER if token[-1:].isalpha() else ""
    return max((match.start() for match in re.finditer(prefix + re.escape(token) + suffix, name)), default=-1)


def to_infrared_name(name: str, pair: tuple[str, str]) -> str:
    """`name` with its last RGB token replaced by the infrared token; unchanged if it has none."""
    rgb_token, infrared_token = pair
    index = _find_last_token(name, rgb_token)
    return name if index < 0 else name[:index] + infrared_token + name[index + len(rgb_token) :]


def is_infrared(name: str, pair: tuple[str, str]) -> bool:
    """Whether the last token of `pair` in `name` is the infrared one."""
    rgb_token, infrared_token = pair
    rgb_index = _find_last_token(name, rgb_token)
    infrared_index = _find_last_token(name, infrared_token)
    # At the same index the longer token takes precedence, as "images_ir" does over "images".
    return infrared_index >= 0 and (infrared_index, len(infrared_token)) > (rgb_index, len(rgb_token))


def find_infrared_file(path: Path, pair: tuple[str, str]) -> Path:
    """The existing infrared file that is paired with the RGB file `path`."""
    infrared_path = Path(to_infrared_name(str(path.absolute()), pair))
    if infrared_path == path.absolute() or not infrared_path.is_file():
        raise UserError(
            f"{path} has no matching infrared file. The model takes RGB-IR pairs: add a file whose path has "
            f"'{pair[1]}' instead of '{pair[0]}'."
        )
    return infrared_path
