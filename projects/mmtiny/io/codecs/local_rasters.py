"""Opening any raster that GDAL reads from local files, with network access disabled.

A raster can reference other datasets: a VRT its sources, and any file its overviews and mask. GDAL opens those
with any driver, so each reference is validated first. `configure_gdal` also disables GDAL's HTTP client.
"""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from mmtiny.io.codecs.signatures import read_prefix

# Web services, and catalogs or pipelines whose references are not validated.
# fmt: off
BLOCKED_DRIVERS = frozenset({
    "DAAS", "EEDA", "EEDAI", "HTTP", "NGW", "OGCAPI", "PLMOSAIC", "PostGISRaster", "WCS", "WMS", "WMTS",
    "DERIVED", "GDALG", "GTI", "KMLSUPEROVERLAY", "MEM", "MRF", "STACIT", "STACTA", "VRT",
})
# fmt: on
OFFLINE_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    # libcurl rejects an unknown proxy scheme before it resolves a name or opens a socket.
    "GDAL_HTTP_PROXY": "offline://none",
    "GDAL_HTTPS_PROXY": "offline://none",
    # These disable the lookup of cloud credentials.
    **dict.fromkeys(("AWS_NO_SIGN_REQUEST", "GS_NO_SIGN_REQUEST", "AZURE_NO_SIGN_REQUEST"), "YES"),
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    # Worker threads would not inherit these thread-local options.
    "VRT_NUM_THREADS": "1",
}
MAX_REFERENCE_DEPTH = 8
_REFERENCE_NAMES = ("sourcefilename", "sourcedataset", "dempath", "x_dataset", "y_dataset", "overview_file")
_SIDECAR_DATASET_SUFFIXES = (".ovr", ".OVR", ".msk", ".MSK")
# A URL, a driver's connection string, a virtual file system, a UNC path or an inline dataset.
_NON_FILE_REFERENCE = re.compile(r"^\w{2,}:|^[/\\]vsi|^[/\\]{2}|://|[<{]")
_SERVICE_DESCRIPTION = re.compile(
    rb"<(GDAL_?[WT]|WC?M?T?S_|WMT_|MRF_META|TileMap|Services|(\w+:)?Capabilities)", re.IGNORECASE
)
# Python's warning filters are shared by all threads.
_OPEN_LOCK = threading.Lock()


def configure_gdal(**options: object) -> rasterio.Env:
    """The context for every GDAL call that can open a file; a VRT opens its sources while it is read."""
    return rasterio.Env(**OFFLINE_OPTIONS, **options)


def open_raster(path: Path, page: int = 0) -> rasterio.DatasetReader:
    """Open `path`, or its TIFF page or subdataset with index `page`."""
    path = path.absolute()
    with configure_gdal():
        raster = open_container(path)
        if raster.count and not page:
            return raster
        with raster:
            if raster.driver == "GTiff":
                return _open_dataset(f"GTIFF_DIR:{page + 1}:{path}", ["GTiff"])
            if not raster.subdatasets:
                raise ValueError("it has no raster bands")
            return _open_dataset(
                raster.tags(ns="SUBDATASETS")[f"SUBDATASET_{page + 1}_NAME"], [raster.driver]
            )


def open_container(path: Path) -> rasterio.DatasetReader:
    """Open the top-level dataset, which has only subdatasets in some formats. Call within `configure_gdal`."""
    return _open_validated(path.absolute(), set(), 0)


def is_raster(path: Path) -> bool:
    """Whether GDAL opens `path` as a raster; for suffixes that other file types share."""
    try:
        open_raster(path).close()
    except RasterioError, ValueError:
        return False
    return True


@cache
def _list_local_drivers() -> list[str]:
    with rasterio.Env() as environment:
        return [driver for driver in environment.drivers() if driver not in BLOCKED_DRIVERS]


def _open_dataset(name: str, drivers: list[str]) -> rasterio.DatasetReader:
    # `rasterio.open` accepts only one driver.
    with _OPEN_LOCK, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        return rasterio.DatasetReader(name, driver=drivers)


def _open_validated(path: Path, validated: set[Path], depth: int) -> rasterio.DatasetReader:
    """Open `path` after validating the datasets that it references. Those are added to `validated`."""
    prefix = read_prefix(path).partition(b"\0")[0]
    is_vrt = b"<VRTDataset" in prefix
    if _SERVICE_DESCRIPTION.search(prefix):
        raise ValueError(f"{path.name} describes a web service or a catalog, and only local rasters are read")
    if is_vrt and path.suffix.lower() != ".vrt":
        raise ValueError(f"{path.name} is a VRT without the suffix .vrt")
    sidecars = [Path(f"{path}{suffix}") for suffix in _SIDECAR_DATASET_SUFFIXES]
    for reference in (*filter(Path.exists, sidecars), *(_list_vrt_sources(path) if is_vrt else ())):
        _validate_reference(reference, validated, depth + 1)
    raster = _open_dataset(str(path), ["VRT"] if is_vrt else _list_local_drivers())
    try:
        for key, name in raster.tags(ns="OVERVIEWS").items():
            if key.lower() in _REFERENCE_NAMES:
                base_directory = path.parent if name.startswith(":::BASE:::") else Path.cwd()
                overview_path = _resolve_reference(name.removeprefix(":::BASE:::"), base_directory)
                if overview_path.exists():
                    _validate_reference(overview_path, validated, depth + 1)
    except BaseException:
        raster.close()
        raise
    return raster


def _validate_reference(path: Path, validated: set[Path], depth: int) -> None:
    if depth > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its sources are circular or nested more than {MAX_REFERENCE_DEPTH} levels deep")
    if path not in validated:
        if not path.is_file():
            raise ValueError(f"its source {path} is not an existing file")
        _open_validated(path, validated, depth).close()
        validated.add(path)


def _resolve_reference(name: str, base_directory: Path) -> Path:
    if _NON_FILE_REFERENCE.search(name.strip()):
        # A query string can contain an access token.
        raise ValueError(f"its source {name.partition('?')[0][:80]!r} is not a local file")
    return base_directory / name


def _list_vrt_sources(path: Path) -> Iterator[Path]:
    """GDAL ignores the case of names, and accepts an attribute in place of a child element."""
    vrt_directory = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    for parent in ElementTree.parse(path).iter():
        parent_attributes = _normalize_attributes(parent)
        for key in parent_attributes.keys() & _REFERENCE_NAMES:
            yield _resolve_reference(parent_attributes[key], Path.cwd())
        for element in parent:
            attributes = _normalize_attributes(element)
            names = {element.tag.rpartition("}")[2].lower(), attributes.get("key", "").lower()}
            if "root_path" in names:
                raise ValueError("it sets the open option ROOT_PATH, which is not supported")
            if names.isdisjoint(_REFERENCE_NAMES):
                continue
            is_relative = attributes.get("relativetovrt", "0") != "0"
            source = _resolve_reference(
                (element.text or "").lstrip(), vrt_directory if is_relative else Path.cwd()
            )
            is_raw_file = parent_attributes.get("subclass") == "VRTRawRasterBand"
            if not (is_raw_file and parent.tag == "VRTRasterBand"):
                yield source


def _normalize_attributes(element: ElementTree.Element) -> dict[str, str]:
    return {key.lower(): value for key, value in element.attrib.items()}
