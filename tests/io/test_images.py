"""Image decoding, preprocessing and input naming."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from helpers import REAL_DATA_ROOT, needs_real_data, write_dicom, write_file, write_geotiff, write_image
from mmtiny.errors import UserError
from mmtiny.io.image_reader import read_header, read_pixels, select_codec
from mmtiny.io.input_paths import find_images, make_unique_stems
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.rgb_ir import is_infrared, to_infrared_name

RGB = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)


def build_blob_image(dtype=np.uint16, noise=0):
    pixels = 1030 + np.random.default_rng(0).integers(-noise, noise + 1, (200, 200))
    pixels[50:53, 60:63] = 1200
    return pixels.astype(dtype)


@pytest.mark.parametrize("name", ["a.png", "B b.BMP", "снимок 図.TIF", "c.Tiff"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_read_image_decodes_every_pillow_mode(tmp_path, name, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / name)
    expected = np.atleast_3d(image.convert("L" if mode == "L" else "RGB"))
    np.testing.assert_array_equal(PreprocessConfig(3).read_image(tmp_path / name), expected)
    assert read_header(tmp_path / name).band_count == expected.shape[2]


def test_read_image_converts_rgb_to_luma(tmp_path):
    Image.new("RGB", (2, 2), (255, 0, 0)).save(tmp_path / "red.png")
    assert PreprocessConfig(1).read_image(tmp_path / "red.png").ravel().tolist() == [76] * 4


@pytest.mark.parametrize("noise", [0, 5])
@pytest.mark.parametrize("suffix", ["png", "rgb.png", "tif", "float.tif", "dcm"])
def test_intensity_range_preserves_low_contrast_object(tmp_path, suffix, noise):
    path = tmp_path / f"a.{suffix}"
    pixels = build_blob_image(noise=noise)
    if suffix.endswith("png"):
        cv2.imwrite(str(path), np.dstack([pixels] * 3) if "rgb" in suffix else pixels)
    elif suffix == "dcm":
        write_dicom(path, pixels, bits_stored=12)
    else:
        write_geotiff(path, pixels[..., None].astype(np.float32 if "float" in suffix else np.uint16))
    actual = PreprocessConfig(3).read_image(path)
    assert (actual[51, 61] == 255).all()
    assert actual[100:].max() < 100


def test_intensity_range_excludes_hot_and_nodata_pixels(tmp_path):
    pixels = np.tile(np.linspace(1000, 1100, 200), (200, 1)).astype(np.uint16)[..., None]
    pixels[0, 0] = 65535
    pixels[150:] = 0
    actual = PreprocessConfig(1).read_image(write_geotiff(tmp_path / "scene.tif", pixels, nodata=0))
    assert (actual[1, 0, 0], actual[1, -1, 0], actual[160, 50, 0]) == (0, 85, 0)


def test_fixed_intensity_range_is_applied(tmp_path):
    actual = PreprocessConfig(1, intensity=(1000, 1255)).read_image(
        write_geotiff(tmp_path / "a.tif", build_blob_image()[..., None])
    )
    assert (actual[0, 0, 0], actual[51, 61, 0]) == (30, 200)


def test_read_image_keeps_bands_and_rejects_count_mismatch(tmp_path):
    pixels = np.dstack([RGB, RGB[::-1]])
    path = write_geotiff(tmp_path / "six.tif", pixels)
    np.testing.assert_array_equal(PreprocessConfig(6).read_image(path), pixels)
    assert PreprocessConfig(6, input_size=8).resize_to_input(pixels).shape == (6, 8, 6)
    with pytest.raises(UserError, match="6 bands, and the model takes 3"):
        PreprocessConfig(3).read_image(path)


def test_read_image_stacks_rgb_ir_pair(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "1_co.png")
    Image.fromarray(RGB[..., 1]).save(tmp_path / "1_ir.png")
    preprocess = PreprocessConfig(4, pair=("_co", "_ir"))
    np.testing.assert_array_equal(preprocess.read_image(tmp_path / "1_co.png"), RGB[..., [0, 1, 2, 1]])
    with pytest.raises(UserError, match="no matching infrared file"):
        preprocess.read_image(write_image(tmp_path / "2_co.png"))


@pytest.mark.parametrize(("dtype", "bits_stored"), [(np.uint8, 8), (np.uint16, 12)])
def test_monochrome1_and_monochrome2_decode_identically(tmp_path, dtype, bits_stored):
    pixels = RGB[..., 0].astype(dtype)
    monochrome2_path = write_dicom(tmp_path / "two.dcm", pixels, bits_stored=bits_stored)
    monochrome1_path = write_dicom(
        tmp_path / "one.dcm", 2**bits_stored - 1 - pixels, "MONOCHROME1", bits_stored
    )
    np.testing.assert_array_equal(
        PreprocessConfig(1).read_image(monochrome2_path), PreprocessConfig(1).read_image(monochrome1_path)
    )


@pytest.mark.parametrize("frame_count", [3, 5])
def test_dicom_frames_are_not_read_as_bands(tmp_path, frame_count):
    frames = np.random.default_rng(0).integers(256, size=(frame_count, 48, 64), dtype=np.uint8)
    path = write_dicom(tmp_path / "IM0001", frames)
    metadata = read_header(path)
    assert (metadata.frame_count, metadata.size_wh, metadata.band_count) == (frame_count, (64, 48), 1)
    np.testing.assert_array_equal(read_pixels(path, 2)[..., 0], frames[2])
    assert list(find_images([tmp_path])) == ["IM0001"]
    with pytest.raises(UserError, match="no frame index is specified"):
        read_pixels(path)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_truncated_file_is_rejected(tmp_path, name):
    path = write_image(tmp_path / name)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        read_pixels(path)


def test_vrt_with_tiff_suffix_is_rejected(tmp_path):
    source = (
        f"<SimpleSource><SourceFilename>{write_image(tmp_path / 'real.png')}</SourceFilename></SimpleSource>"
    )
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    with pytest.raises(UserError, match="cannot be read"):
        read_pixels(
            write_file(
                tmp_path / "a.tif", f'<VRTDataset rasterXSize="100" rasterYSize="80">{band}</VRTDataset>'
            )
        )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("image_size", "is_allowed"), [(20_000, True), (40_000, False)])
def test_pixel_limit_is_enforced_from_header(tmp_path, image_size, is_allowed):
    path = write_image(tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", image_size, image_size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    if is_allowed:
        assert read_header(path).size_wh == (image_size, image_size)
    else:
        with pytest.raises(UserError, match="over the limit"):
            read_pixels(path)


def test_pillow_pixel_limit_is_neither_applied_nor_modified(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for name in ("a.jpg", "a.png", "a.bmp", "a.webp"):
        assert read_pixels(write_image(tmp_path / name)).shape[:2] == (80, 100)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(("name", "expected"), [("a.img", "pillow"), ("a", "pillow"), ("a.dcm", "dicom")])
def test_select_codec_uses_signature_only_for_ambiguous_suffix(tmp_path, name, expected):
    assert select_codec(write_image(tmp_path / name, format="PNG")) == expected


def test_make_unique_stems_resolves_collisions():
    assert make_unique_stems(["x/a.jpg", "y/A.png", "a~2.jpg", "run.dcm#3"]) == ["a", "A~2", "a~2~2", "run_3"]


@needs_real_data
@pytest.mark.parametrize(
    ("name", "frame", "shape"),
    [
        ("dicom/0002.DCM", 95, (512, 512, 1)),
        ("geotiff/pan_uint16.tif", None, (600, 600, 1)),
        ("geotiff/rgb_cars_epsg3395.tif", None, (2048, 2048, 3)),
    ],
)
def test_read_image_decodes_real_files(name, frame, shape):
    pixels = PreprocessConfig(3).read_image(REAL_DATA_ROOT / name, frame)
    assert (pixels.shape, pixels.dtype, pixels.std() > 10) == (shape, np.uint8, True)


def test_tiff_pages_are_frames(tmp_path):
    first_page, *other_pages = (Image.fromarray(RGB[..., band]) for band in range(3))
    first_page.save(tmp_path / "stack.tif", save_all=True, append_images=other_pages)
    assert read_header(tmp_path / "stack.tif").frame_count == 3
    np.testing.assert_array_equal(read_pixels(tmp_path / "stack.tif", 2), RGB[..., 2:])


@pytest.mark.parametrize(
    ("rgb_name", "infrared_name", "pair"),
    [
        ("rgb/airport.png", "ir/airport.png", ("rgb", "ir")),
        ("my_coco/1_co.png", "my_coco/1_ir.png", ("_co", "_ir")),
        ("images/1.png", "images_ir/1.png", ("images", "images_ir")),
    ],
)
def test_pair_tokens_match_only_whole_words(rgb_name, infrared_name, pair):
    assert to_infrared_name(rgb_name, pair) == infrared_name
    assert not is_infrared(rgb_name, pair)
    assert is_infrared(infrared_name, pair)
