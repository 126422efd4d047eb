"""Short SHA-256 hashes of files and values."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import msgspec

PerceptualHash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


def hash_file(path: Path) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def hash_json(content: Any) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the JSON-serializable `content`, with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:16]
