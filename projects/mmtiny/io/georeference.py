"""The mapping from a raster's pixels to geographic coordinates."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rasterio import warp
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mmtiny.errors import UserError
from mmtiny.io.codecs.local_rasters import configure_gdal, open_raster
from mmtiny.io.codecs.sidecars import find_projection_file
from mmtiny.ops.boxes import transform_points

WGS84 = "OGC:CRS84"
GEOCENTRIC_CRS = "EPSG:4978"
DEGREE_DECIMALS = 8  # About a millimeter.


@dataclass(frozen=True)
class Georeference:
    """`affine` is the (2, 3) transform from pixel xy, with the origin at the top left, to `crs` coordinates."""

    affine: NDArray
    crs: CRS
    size_wh: tuple[int, int]

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read the file's tags, or its world file with an .aux.xml or .prj file. None without a usable CRS."""
        with configure_gdal(), open_raster(path) as raster:
            transform = raster.transform
            size_wh = raster.width, raster.height
            if transform.is_identity or transform.is_degenerate:
                return None
            crs = raster.crs or _read_projection_file(path)
        if not crs or not (crs.is_projected or crs.is_geographic):
            return None
        return cls(np.reshape(transform[:6], (2, 3)), crs, size_wh)

    def transform_pixels(self, affine: NDArray, size_wh: tuple[int, int]) -> Self:
        """The georeference of the image of size `size_wh` to which the (2, 3) `affine` maps these pixels."""
        inverse = np.linalg.inv(np.vstack([affine, (0, 0, 1)]))
        return replace(self, affine=self.affine @ inverse, size_wh=size_wh)

    def to_degrees(self, points: NDArray) -> NDArray:
        """Convert (..., 2) pixel xy to WGS 84 longitude and latitude."""
        east, north = transform_points(points.reshape(-1, 2), self.affine).T
        degrees = np.column_stack(warp.transform(self.crs, WGS84, east, north))
        if not np.isfinite(degrees).all() or (np.abs(degrees[:, 1]) > 90).any():
            raise ValueError(f"its coordinates are outside the valid range of {self.crs.to_string()[:40]}")
        degrees[:, 0] = (degrees[:, 0] + 180) % 360 - 180
        return degrees.reshape(points.shape)

    def compute_gsd(self) -> float:
        """The GSD at the image center in true meters per pixel, without the distortion of the map projection."""
        return float(np.sqrt(np.linalg.norm(np.cross(*self._compute_pixel_vectors()))))

    def compute_gsd_xy(self) -> tuple[float, float]:
        """True meters per pixel along the image's x and y axes, at its center."""
        gsd_x, gsd_y = np.linalg.norm(self._compute_pixel_vectors(), axis=1).tolist()
        return gsd_x, gsd_y

    def _compute_pixel_vectors(self) -> NDArray:
        """(2, 3) geocentric displacements, in meters, of a one-pixel step along x and along y."""
        degrees = self.to_degrees(np.divide(self.size_wh, 2) + np.array([(0, 0), (1, 0), (0, 1)]))
        points = np.column_stack(warp.transform(WGS84, GEOCENTRIC_CRS, *degrees.T, [0, 0, 0]))
        return points[1:] - points[0]

    def build_geojson_geometries(self, quads: NDArray) -> list[dict[str, Any]]:
        """Convert (N, 4, 2) pixel corners to RFC 7946 geometries: counterclockwise, split at the antimeridian."""
        if not len(quads):
            return []
        rings = self.to_degrees(quads[:, [0, 1, 2, 3, 0]])
        crossing_mask = np.ptp(rings[..., 0], axis=1) > 180
        rings[crossing_mask, :, 0] %= 360
        # A ring that only touches the antimeridian is not split.
        longitudes = rings[..., 0].round(DEGREE_DECIMALS)
        rings[crossing_mask & (longitudes.min(axis=1) >= 180), :, 0] -= 360
        crossing_mask &= (longitudes.min(axis=1) < 180) & (longitudes.max(axis=1) > 180)
        first_edges = rings[:, 1] - rings[:, 0]
        last_edges = rings[:, 3] - rings[:, 0]
        clockwise_mask = first_edges[:, 0] * last_edges[:, 1] < first_edges[:, 1] * last_edges[:, 0]
        rings[clockwise_mask] = rings[clockwise_mask, ::-1]
        return [
            {"type": "MultiPolygon", "coordinates": [[_clip_ring(ring, True)], [_clip_ring(ring, False)]]}
            if is_crossing
            else {"type": "Polygon", "coordinates": [ring]}
            for ring, is_crossing in zip(rings.round(DEGREE_DECIMALS).tolist(), crossing_mask, strict=True)
        ]


def _read_projection_file(path: Path) -> CRS | None:
    """GDAL reads a .prj file for only a few raster formats."""
    projection_path = find_projection_file(path)
    if projection_path is None:
        return None
    try:
        return CRS.from_wkt(projection_path.read_text("utf-8-sig", errors="replace"))
    except CRSError as error:
        raise UserError(
            f"{projection_path} is not a CRS in WKT format. Correct the file or remove it."
        ) from error


def _clip_ring(ring: list[list[float]], keep_west: bool) -> list[list[float]]:
    """Clip a closed ring, with longitudes from 0 to 360, to one side of the antimeridian."""
    points = []
    for (x, y), (next_x, next_y) in pairwise(ring):
        if (x <= 180) == keep_west:
            points.append([x, y])
        if (x <= 180) != (next_x <= 180):
            points.append([180, y + (next_y - y) * (180 - x) / (next_x - x)])
    return [[x if keep_west else x - 360, y] for x, y in [*points, *points[:1]]]
