"""Validity, polarity, formats and georeferences of rasters."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.crs import CRS
from rasterio.enums import ColorInterp
from rasterio.errors import RasterioIOError

from helpers import write_file, write_geotiff
from mmtiny.errors import UserError
from mmtiny.io.codecs.local_rasters import configure_gdal
from mmtiny.io.codecs.sidecars import list_sidecar_files
from mmtiny.io.codecs.tiff import Raster, write_tiff
from mmtiny.io.georeference import Georeference
from mmtiny.io.image_reader import is_image, read_header, read_pixels
from mmtiny.io.intensity import compute_intensity_range, to_uint8
from mmtiny.io.pixel_size import read_georeference, read_pixel_size
from mmtiny.io.preprocessing import PreprocessConfig

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

# Every uint8 level occurs, so a linear encoding of it decodes to exactly these values.
TEXTURE = np.random.default_rng(0).permutation(np.arange(48 * 64) % 256).reshape(48, 64, 1).astype(np.uint8)
VALID = np.pad(np.ones((40, 56, 1), bool), ((4, 4), (4, 4), (0, 0)))
EXPECTED = TEXTURE * VALID
THERMAL = TEXTURE.astype(np.uint16) * 4 + 29000
# The invalid pixels vary, so only a mask identifies them.
THERMAL_WITH_NOISE = np.where(VALID, THERMAL, TEXTURE)
UTM = {"transform": rasterio.Affine(0.1, 0, 500000, 0, -0.2, 5200000), "crs": "EPSG:32633"}


@pytest.mark.parametrize(
    ("dtype", "band_count", "options"),
    [("uint16", 1, {}), ("float32", 1, {}), ("uint16", 5, {}), ("uint16", 1, {"nodata": 65535})],
)
def test_alpha_band_excludes_pixels_from_range(tmp_path, dtype, band_count, options):
    pixels = np.dstack([*[THERMAL_WITH_NOISE] * band_count, VALID * 255]).astype(dtype)
    path = write_geotiff(tmp_path / "a.tif", pixels, **options)
    with rasterio.open(path, "r+") as raster:
        raster.colorinterp = [
            ColorInterp.gray,
            *[ColorInterp.undefined] * (band_count - 1),
            ColorInterp.alpha,
        ]
    np.testing.assert_array_equal(
        PreprocessConfig(band_count).read_image(path), EXPECTED.repeat(band_count, 2)
    )
    with Raster(path) as raster:
        assert raster.is_fully_masked((0, 0, 64, 4))
        assert not raster.is_fully_masked((0, 0, 64, 5))


@pytest.mark.parametrize("pixels", [THERMAL_WITH_NOISE, TEXTURE], ids=["uint16", "uint8"])
def test_mask_band_round_trips(tmp_path, pixels):
    write_tiff(tmp_path / "a.tif", np.ma.masked_array(pixels, ~VALID))
    np.testing.assert_array_equal(PreprocessConfig(1).read_image(tmp_path / "a.tif"), EXPECTED)


@pytest.mark.parametrize("pixels", [THERMAL_WITH_NOISE, TEXTURE], ids=["uint16", "uint8"])
def test_png_alpha_excludes_pixels(tmp_path, pixels):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([pixels] * 3 + [VALID.astype(pixels.dtype) * 255]))
    np.testing.assert_array_equal(PreprocessConfig(3).read_image(tmp_path / "a.png"), EXPECTED.repeat(3, 2))


def test_all_zero_png_alpha_is_ignored(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([TEXTURE] * 3 + [0 * TEXTURE]))
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.png")[..., :1], TEXTURE)


@pytest.mark.parametrize(
    ("dtype", "border_value"), [("uint16", 0), ("uint16", 65535), ("float32", -9999), ("float32", -3.4e38)]
)
def test_constant_border_is_excluded_from_range(dtype, border_value):
    pixels = np.where(VALID, THERMAL.astype(float), border_value).astype(dtype)
    np.testing.assert_array_equal(to_uint8(pixels, None), EXPECTED)
    np.testing.assert_array_equal(
        to_uint8(pixels, compute_intensity_range(np.split(pixels, 16), pixels.shape)), EXPECTED
    )


@pytest.mark.parametrize("angle", np.random.default_rng(0).uniform(0, 90, 5).round().tolist())
def test_rotated_footprint_with_blended_edge_keeps_contrast(angle):
    rotation = cv2.getRotationMatrix2D((32, 24), angle, 1) + np.array([[0, 0, 18], [0, 0, 26]])
    result = to_uint8(cv2.warpAffine(THERMAL, rotation, (100, 100))[..., None], None)
    assert result[0, 0] == 0
    assert np.ptp(result[40:60, 40:60]) > 200  # With the border in the range, it is at most 9.


def test_saturated_edge_and_constant_background_are_not_borders():
    saturated = np.where(VALID, THERMAL, THERMAL.max())
    assert to_uint8(saturated, None)[0, 0] == 255
    objects = np.zeros((50, 50, 1), np.uint16)
    objects[5:15, 5:15] = 800
    objects[30:40, 30:40] = 1000
    assert np.unique(to_uint8(objects, None)).tolist() == [0, 204, 255]


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (255 - TEXTURE, {}),
        (65535 - THERMAL, {}),
        (4095 - TEXTURE.astype(np.uint16) * 16, {"nbits": 12}),
        (-THERMAL.astype(np.float32), {}),
    ],
    ids=["uint8", "uint16", "12_bit", "float32"],
)
def test_min_is_white_is_inverted(tmp_path, pixels, options):
    path = write_geotiff(tmp_path / "a.tif", pixels, photometric="MINISWHITE", **options)
    np.testing.assert_array_equal(PreprocessConfig(1).read_image(path), TEXTURE)
    assert read_header(path).band_count == 1
    rasterio.shutil.copy(path, tmp_path / "a.vrt", "VRT")
    np.testing.assert_array_equal(PreprocessConfig(1).read_image(tmp_path / "a.vrt"), TEXTURE)


def test_bilevel_min_is_white_uses_full_range(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", (~VALID).astype(np.uint8), photometric="MINISWHITE", nbits=1)
    np.testing.assert_array_equal(read_pixels(path), VALID * 255)


def test_complex_raster_is_read_as_magnitude(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.array([[[3 + 4j], [-5 + 12j]]], np.complex64))
    assert read_pixels(path).ravel().tolist() == pytest.approx([5, 13])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.vrt", {"driver": "VRT"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "QUALITY": 100, "REVERSIBLE": "YES"}),
        ("a.png", {"driver": "PNG", "WORLDFILE": "YES"}),
        ("a.img", {"driver": "HFA"}),
        ("a.dat", {"driver": "ENVI"}),
        ("a", {"driver": "ENVI"}),
        ("a.bil", {"driver": "EHdr"}),
        ("a.nc", {"driver": "netCDF"}),
    ],
)
def test_raster_format_provides_pixels_and_pixel_size(tmp_path, name, options):
    rasterio.shutil.copy(write_geotiff(tmp_path / "source/a.tif", THERMAL, **UTM), tmp_path / name, **options)
    assert [path.name for path in tmp_path.iterdir() if is_image(tmp_path, path.name)] == [name]
    np.testing.assert_array_equal(read_pixels(tmp_path / name), THERMAL)
    # The UTM scale factor on the central meridian is 0.9996.
    assert read_pixel_size(tmp_path / name)[:2] == pytest.approx((0.1 / 0.9996, 0.2 / 0.9996), rel=1e-4)


def test_subdatasets_are_frames(tmp_path):
    rasterio.shutil.copy(
        write_geotiff(tmp_path / "a.tif", np.dstack([THERMAL, THERMAL + 1])), tmp_path / "a.nc", "netCDF"
    )
    assert read_header(tmp_path / "a.nc").frame_count == 2
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.nc", 1), THERMAL + 1)


def test_other_data_with_raster_suffix_is_not_an_image(tmp_path):
    assert not is_image(tmp_path, write_file(tmp_path / "notes.dat", "calibration run 7").name)


@pytest.mark.parametrize(
    ("orientation", "expected"), [(1, [[2, 0, 100], [0, -3, 900]]), (6, [[0, 2, 100], [3, 0, 756]])]
)
def test_world_file_with_prj_georeferences_exif_oriented_jpeg(tmp_path, orientation, expected):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(TEXTURE[..., 0]).save(tmp_path / "a.jpg", exif=exif)
    write_file(tmp_path / "a.jgw", "2\n0\n0\n-3\n101\n898.5\n")  # The center of the first pixel.
    assert read_georeference(tmp_path / "a.jpg") is None
    write_file(tmp_path / "a.prj", CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    np.testing.assert_allclose(read_georeference(tmp_path / "a.jpg").affine, expected)
    assert [path.name for path in list_sidecar_files(tmp_path / "a.jpg")] == ["a.jgw", "a.prj"]


@pytest.mark.parametrize(
    ("west", "geometry_type", "expected_range"),
    [(179, "Polygon", (179, 180)), (-180, "Polygon", (-180, -179)), (179.5, "MultiPolygon", (-180, 180))],
)
def test_only_box_across_antimeridian_is_split(west, geometry_type, expected_range):
    georeference = Georeference(np.array([[1, 0, west], [0, -1, 0.0]]), CRS.from_epsg(4326), (1, 1))
    (geometry,) = georeference.build_geojson_geometries(np.array([[[0, 0], [1, 0], [1, 1], [0, 1.0]]]))
    longitudes = np.array(geometry["coordinates"])[..., 0]
    assert (geometry["type"], (longitudes.min(), longitudes.max())) == (geometry_type, expected_range)


@pytest.fixture
def mock_server():
    """A loopback HTTP server with `url`, and the paths requested so far in `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write_vrt(path, source_name):
    source = f'<SimpleSource><SourceFilename relativeToVRT="1">{source_name}</SourceFilename></SimpleSource>'
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    return write_file(path, f'<VRTDataset rasterXSize="64" rasterYSize="48">{band}</VRTDataset>')


@pytest.mark.parametrize("case", ["url", "vsicurl", "nested", "service", "mask", "overview", "overview_tag"])
def test_remote_reference_is_rejected_without_request(tmp_path, mock_server, case):
    url = f"{mock_server.url}/a.tif"
    path = write_vrt(tmp_path / "a.vrt", url if case == "url" else f"/vsicurl/{url}")
    if case == "nested":
        path = write_vrt(tmp_path / "outer.vrt", "a.vrt")
    elif case == "service":
        write_file(
            tmp_path / "tiles.xml", f"<GDAL_WMTS><GetCapabilitiesUrl>{url}</GetCapabilitiesUrl></GDAL_WMTS>"
        )
        path = write_vrt(tmp_path / "outer.vrt", "tiles.xml")
    elif case in ("mask", "overview"):
        path.rename(tmp_path / ("a.tif.msk" if case == "mask" else "a.tif.ovr"))
        path = write_geotiff(tmp_path / "b.tif", TEXTURE).rename(tmp_path / "a.tif")
    elif case == "overview_tag":
        path = write_geotiff(tmp_path / "a.tif", TEXTURE)
        with rasterio.open(path, "r+") as raster:
            raster.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=url)
    with pytest.raises(UserError, match=r"not a local file|web service|is a VRT"):
        read_pixels(path)
    assert mock_server.requests == []


@pytest.mark.parametrize("prefix", ["/vsicurl/", "/vsicurl_streaming/"])
def test_gdal_configuration_blocks_http(mock_server, monkeypatch, prefix):
    for name in ("http_proxy", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with configure_gdal(), pytest.raises(RasterioIOError):
        rasterio.open(f"{prefix}{mock_server.url}/blocked.tif")
    assert mock_server.requests == []


def test_vrt_with_missing_or_circular_source_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"missing\.tif is not an existing file"):
        read_header(write_vrt(tmp_path / "a.vrt", "missing.tif"))
    with pytest.raises(UserError, match="circular"):
        read_header(write_vrt(tmp_path / "a.vrt", "a.vrt"))
