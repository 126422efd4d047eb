"""Sidecar files: the georeference, mask or header of a raster, stored next to it."""

from pathlib import Path


def list_sidecar_files(path: Path) -> list[Path]:
    """The existing sidecar files of `path`. Each name starts with `path.stem`."""
    extension = path.suffix[1:]
    world_suffixes = [f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld"]
    candidates = _build_paths(path, path.stem, [*world_suffixes, ".prj", ".tab", ".hdr", ".aux"])
    candidates += _build_paths(path, path.name, [".aux.xml", ".msk", ".hdr"])
    # On a case-insensitive file system, two candidates can be one file.
    existing = {
        candidate.name.lower(): candidate for candidate in reversed(candidates) if candidate.is_file()
    }
    return sorted(existing.values())


def find_projection_file(path: Path) -> Path | None:
    return next(filter(Path.is_file, _build_paths(path, path.stem, [".prj"])), None)


def has_crs_sidecar(path: Path) -> bool:
    """Whether a sidecar file can give `path` a CRS. A world file alone has none."""
    return path.with_name(f"{path.name}.aux.xml").is_file() or find_projection_file(path) is not None


def has_raw_header(path: Path) -> bool:
    """Whether an ENVI or ESRI .hdr file can describe `path` as a raw raster."""
    return any(path.with_name(f"{prefix}.hdr").is_file() for prefix in {path.stem, path.name})


def _build_paths(path: Path, prefix: str, suffixes: list[str]) -> list[Path]:
    return [
        path.with_name(prefix + variant)
        for suffix in suffixes
        for variant in (suffix.lower(), suffix.upper())
    ]
