"""Exceptions for invalid user input, and helpers for their messages."""

from collections.abc import Iterable


class UserError(Exception):
    """Invalid input. The message names the file, the value and the fix. Commands exit 2 without a traceback."""


class OutputError(UserError):
    """An output file cannot be written, or would replace a file that must be kept."""


def format_truncated_list(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, and append the number of omitted ones."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def validate_format_version(source: object, version: object, max_version: int) -> None:
    """Raise UserError unless the `version` of the file `source` is from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise UserError(
            f"{source} has format version {version}; this mmtiny reads up to {max_version}. Upgrade mmtiny."
        )


def build_missing_extra_error(feature: str, extra: str, packages: str) -> UserError:
    """Return the error for a `feature` whose optional dependencies, `packages`, are not installed."""
    return UserError(
        f"{feature} needs mmtiny's {extra} extra. Run: pip install '.[{extra}]', or pip install {packages}"
    )
