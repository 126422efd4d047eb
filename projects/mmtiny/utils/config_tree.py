"""Traversal of nested config values."""

from collections.abc import Iterator
from typing import Any


def iter_nested_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in a tree of dicts, lists and tuples, in pre-order. The caller may modify each one."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list | tuple):
        children = list(node.values() if isinstance(node, dict) else node)
        for child in children:
            yield from iter_nested_dicts(child)
