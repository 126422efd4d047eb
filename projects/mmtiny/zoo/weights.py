"""The pretrained weights in the package. Each file has a model card of the same name."""

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).parent / "pretrained"


def list_pretrained_weights() -> dict[str, Path]:
    return {path.stem: path for path in sorted(WEIGHTS_DIRECTORY.glob("*.pth"))}


def locate_weights(name_or_path: str | Path) -> Path:
    """An existing file has priority over pretrained weights of the same name."""
    path = Path(name_or_path)
    if path.is_file():
        return path
    return list_pretrained_weights().get(str(name_or_path).lower(), path)
