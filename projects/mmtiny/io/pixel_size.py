"""The georeference and the physical pixel size of an image file. GDAL and pydicom are imported only if needed."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mmtiny.io.codecs.sidecars import has_crs_sidecar
from mmtiny.io.image_reader import select_codec, wrap_decoder_errors

if TYPE_CHECKING:
    from mmtiny.io.georeference import Georeference

MILLIMETERS_PER_METER = 1000


class PixelSize(NamedTuple):
    """Meters per pixel along the x and y axes of the EXIF-oriented image.

    Attributes:
        plane: "ground" for a georeferenced raster. For DICOM, the plane in which the spacing is valid: "patient",
            "isocentre", "detector" or "unknown".
    """

    x: float
    y: float
    plane: str


def read_georeference(path: Path) -> Georeference | None:
    """The georeference in the file or in its sidecar files, or None if it has none."""
    codec_name = select_codec(path)
    if codec_name == "dicom" or (codec_name == "pillow" and not has_crs_sidecar(path)):
        return None
    from mmtiny.io.georeference import Georeference

    with wrap_decoder_errors(path):
        georeference = Georeference.read(path)
        if georeference is None or codec_name != "pillow":
            return georeference
        from mmtiny.io.codecs.pillow import build_orientation_affine, read_header

        # A world file refers to the stored pixels, before EXIF rotation.
        metadata = read_header(path)
        affine = build_orientation_affine(metadata.orientation, metadata.size_wh)
        return georeference.transform_pixels(affine, metadata.size_wh)


def read_pixel_size(path: Path) -> PixelSize | None:
    """The ground sample distance of a raster or the pixel spacing of a DICOM image; None if absent or invalid."""
    if select_codec(path) == "dicom":
        from mmtiny.io.codecs.dicom import MultiFrameDicom

        with wrap_decoder_errors(path):
            spacing = MultiFrameDicom(path).spacing
        if spacing is None:
            return None
        (spacing_x, spacing_y), plane = spacing
        return PixelSize(spacing_x / MILLIMETERS_PER_METER, spacing_y / MILLIMETERS_PER_METER, plane)
    georeference = read_georeference(path)
    if georeference is None:
        return None
    try:
        gsd_xy = georeference.compute_gsd_xy()
    except Exception:  # GDAL's errors for coordinates outside the CRS domain have no public type.
        return None
    return PixelSize(*gsd_xy, "ground") if all(0 < gsd < math.inf for gsd in gsd_xy) else None
