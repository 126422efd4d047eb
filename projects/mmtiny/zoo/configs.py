"""Lists the built-in configs without importing MMEngine."""

import ast
from pathlib import Path

CONFIG_DIRECTORY = Path(__file__).parents[1] / ".mim" / "configs"
PACKAGE_PREFIX = "mmtiny::"


def list_base_configs(kind: str) -> dict[str, Path]:
    """Paths by name. `kind` is "models", "ablations", "presets", "datasets" or "schedules"."""
    return {path.stem: path for path in sorted((CONFIG_DIRECTORY / "_base_" / kind).glob("*.py"))}


def list_model_configs() -> dict[str, Path]:
    return list_base_configs("models") | list_base_configs("ablations")


def list_experiment_configs() -> dict[str, Path]:
    """Complete configs, keyed by their `mmtiny::` paths."""
    paths = sorted(
        path for path in CONFIG_DIRECTORY.glob("*/*.py") if path.parent.name not in ("_base_", "studies")
    )
    return {PACKAGE_PREFIX + path.relative_to(CONFIG_DIRECTORY).as_posix(): path for path in paths}


def list_study_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIG_DIRECTORY / "studies").glob("*.py"))}


def resolve_config_path(path: str) -> Path:
    """Convert a `mmtiny::` path to a file path. Other paths are unchanged."""
    return (
        CONFIG_DIRECTORY / path.removeprefix(PACKAGE_PREFIX)
        if path.startswith(PACKAGE_PREFIX)
        else Path(path)
    )


def read_config_summary(path: Path) -> str:
    """The first line of the config's docstring."""
    docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
    return docstring.partition("\n")[0]
