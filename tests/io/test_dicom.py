"""Recognition, display and subtraction of DICOM files."""

import zlib
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from helpers import write_dicom
from mmtiny.errors import UserError
from mmtiny.io.codecs.dicom import MultiFrameDicom
from mmtiny.io.codecs.dicom_subtraction import assign_masks
from mmtiny.io.frames import FrameReader
from mmtiny.io.image_reader import is_image, is_non_image_dicom, read_header, read_pixels
from mmtiny.io.pixel_size import read_pixel_size
from mmtiny.io.preprocessing import PreprocessConfig

# Every uint8 level occurs, so a linear encoding of it decodes to exactly these values.
TEXTURE = np.random.default_rng(0).permutation(np.arange(48 * 64) % 256).reshape(48, 64).astype(np.uint8)
TEXTURE_12_BIT = TEXTURE.astype(np.uint16) * 14 + 300


def make_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def read_input(path, frame=None):
    return PreprocessConfig(1, window=True).read_image(path, frame)[..., 0]


@pytest.mark.parametrize("name", ["IM1", "a.img", "1.2.826.v2", "a.dcm"])
@pytest.mark.parametrize("encoding", ["preamble", "implicit", "explicit"])
def test_dicom_is_recognized_by_content(tmp_path, name, encoding):
    path = write_dicom(tmp_path / name, TEXTURE)
    if encoding != "preamble":
        dataset = pydicom.dcmread(path)
        dataset.preamble = None
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.save_as(path, implicit_vr=encoding == "implicit", little_endian=True)
    assert is_image(tmp_path, name)
    np.testing.assert_array_equal(read_input(path), TEXTURE)


@pytest.mark.parametrize(
    "sop_class", [uid.XRayRadiationDoseSRStorage, uid.GrayscaleSoftcopyPresentationStateStorage, "1.2.3.4.5"]
)
def test_non_image_object_is_identified(tmp_path, sop_class):
    dataset = make_item(SOPClassUID=sop_class, SOPInstanceUID="1.2.3")
    dataset.save_as(tmp_path / "a.dcm", implicit_vr=True, enforce_file_format=True)
    assert is_non_image_dicom(tmp_path / "a.dcm")
    assert not is_image(tmp_path, "a.dcm")
    with pytest.raises(UserError, match="not an image"):
        read_header(tmp_path / "a.dcm")


@pytest.mark.parametrize("byte_count", [0, 140, 360])
def test_truncated_image_is_reported_not_skipped(tmp_path, byte_count):
    path = write_dicom(tmp_path / "a.dcm", TEXTURE)
    path.write_bytes(path.read_bytes()[:byte_count])
    assert is_image(tmp_path, "a.dcm")
    with pytest.raises(UserError, match="cannot be read"):
        read_pixels(path)


@pytest.mark.parametrize("frame_count", [-1, 50_000, 2_000_000_000])
def test_impossible_frame_count_is_rejected_from_header(tmp_path, frame_count):
    with pytest.raises(UserError, match=f"NumberOfFrames is {frame_count:,}"):
        read_header(write_dicom(tmp_path / "a.dcm", TEXTURE, NumberOfFrames=frame_count))


def test_deflated_file_is_not_inflated_per_frame(tmp_path, monkeypatch):
    frames = np.stack([TEXTURE + index for index in range(20)])
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", frames))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(tmp_path / "a.dcm")
    monkeypatch.setattr(zlib, "decompress", decompress := Mock(wraps=zlib.decompress))
    np.testing.assert_array_equal([read_input(tmp_path / "a.dcm", index) for index in range(20)], frames)
    assert decompress.call_count == 2
    np.testing.assert_array_equal(read_input(write_dicom(tmp_path / "a.dcm", frames[::-1]), 0), frames[-1])


@pytest.mark.filterwarnings("ignore:The decoded RLE")
def test_corrupt_frame_does_not_affect_other_frames(tmp_path):
    dataset = pydicom.dcmread(
        write_dicom(tmp_path / "a.dcm", np.stack([TEXTURE + index for index in range(4)]))
    )
    dataset.compress(uid.RLELossless)
    encoded = list(generate_frames(dataset.PixelData, number_of_frames=4))
    dataset.PixelData = encapsulate([encoded[0], bytes(100), *encoded[2:]])
    dataset.save_as(tmp_path / "a.dcm")
    sources = list(FrameReader("a.dcm", tmp_path / "a.dcm", PreprocessConfig(1)).iter_sources())
    assert [source.error is None for source in sources] == [True, False, True, True]
    assert "Frame 1 of" in str(sources[1].error)
    np.testing.assert_array_equal(sources[2].read_window((0, 0, 64, 48), (64, 48))[..., 0], TEXTURE + 2)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_padding_range_is_excluded_from_intensity_range(tmp_path, photometric):
    pixels = (TEXTURE if photometric == "MONOCHROME2" else 255 - TEXTURE).astype(np.int16) * 4
    pixels[:8] = -2000 - TEXTURE[:8].astype(np.int16)
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", pixels, photometric))
    dataset.add_new("PixelPaddingValue", "SS", -2255)
    dataset.add_new("PixelPaddingRangeLimit", "SS", -2000)
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_input(tmp_path / "a.dcm"), np.vstack([0 * TEXTURE[:8], TEXTURE[8:]]))


@pytest.mark.parametrize(
    ("center", "width"),
    [(128, 256), (200, 400), (9000, 100), (32768, 65536)],
    ids=["white", "nearly_white", "black", "flat"],
)
def test_stale_window_falls_back_to_data_range(tmp_path, center, width):
    path = write_dicom(
        tmp_path / "a.dcm", TEXTURE_12_BIT, bits_stored=12, WindowCenter=center, WindowWidth=width
    )
    np.testing.assert_array_equal(read_input(path), TEXTURE)
    assert read_pixels(path, window=(128, 256)).min() == 255


def test_narrow_window_and_window_on_small_object_are_applied(tmp_path):
    path = write_dicom(
        tmp_path / "a.dcm", TEXTURE_12_BIT, bits_stored=12, WindowCenter=2000, WindowWidth=1000
    )
    np.testing.assert_allclose(read_input(path), np.interp(TEXTURE_12_BIT, [1500, 2499], [0, 255]), atol=0.51)
    pixels = np.full((400, 400), 500, np.uint16)
    pixels[201, 201] = 1100
    path = write_dicom(tmp_path / "b.dcm", pixels, bits_stored=12, WindowCenter=1128, WindowWidth=256)
    assert np.unique(read_input(path)).tolist() == [0, 100]


def test_enhanced_image_uses_window_of_each_frame(tmp_path):
    groups = [
        make_item(FrameVOILUTSequence=[make_item(WindowCenter=center, WindowWidth=256)])
        for center in (128, 178)
    ]
    frames = np.stack([TEXTURE, TEXTURE]).astype(np.uint16)
    path = write_dicom(tmp_path / "a.dcm", frames, PerFrameFunctionalGroupsSequence=groups)
    np.testing.assert_array_equal(read_input(path, 1), TEXTURE.clip(50) - 50)
    np.testing.assert_array_equal(read_input(path, 0), TEXTURE)


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_voi_lut_with_8_bit_entries_is_applied(tmp_path, dtype):
    lut = make_item()
    lut.add_new("LUTDescriptor", "US", [256, 0, 8])
    lut.add_new("LUTData", "OW", np.arange(255, -1, -1).astype(dtype).tobytes())
    np.testing.assert_array_equal(
        read_input(write_dicom(tmp_path / "a.dcm", 255 - TEXTURE, VOILUTSequence=[lut])), TEXTURE
    )


def test_pixel_size_is_column_spacing_then_row_spacing(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", TEXTURE, ImagerPixelSpacing=[0.5, 0.25])
    assert read_pixel_size(path) == (0.00025, 0.0005, "detector")


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([{"MaskOperation": "NONE"}], {}),
        ([{"MaskOperation": "TID", "TIDOffset": 4}], {4: (0,), 5: (1,)}),
        ([{"MaskOperation": "TID", "TIDOffset": -5}], {0: (5,)}),
        ([{"MaskOperation": "TID", "ApplicableFrameRange": [2, 2, 6, 9]}], {1: (0,), 5: (4,)}),
        ([{"MaskOperation": "REV_TID", "TIDOffset": 2, "ApplicableFrameRange": [5, 6]}], {4: (2,), 5: (1,)}),
        (
            [
                {"MaskOperation": "AVG_SUB", "MaskFrameNumbers": [1, 2], "ApplicableFrameRange": [4, 5]},
                {"MaskOperation": "AVG_SUB", "MaskFrameNumbers": 3, "ApplicableFrameRange": [6, 6]},
            ],
            {3: (0, 1), 4: (0, 1), 5: (2,)},
        ),
    ],
)
def test_mask_module_assigns_masks(items, expected):
    assignments = assign_masks(make_item(MaskSubtractionSequence=[make_item(**item) for item in items]), 6)
    assert {index: assignment.mask_indices for index, assignment in assignments.items()} == expected


def subtract_frames(path, frames, mask_tags, **tags):
    write_dicom(
        path, np.stack(frames), bits_stored=12, MaskSubtractionSequence=[make_item(**mask_tags)], **tags
    )
    return np.stack(list(MultiFrameDicom(path).iter_subtracted_frames(None, None)))[..., 0]


def test_time_interval_subtraction_cancels_each_view(tmp_path):
    masks = [TEXTURE_12_BIT, TEXTURE_12_BIT[::-1]]
    contrast = np.zeros_like(TEXTURE_12_BIT)
    contrast[:8] = 200
    frames = [*masks, *(mask - contrast for mask in masks)]
    result = subtract_frames(tmp_path / "a.dcm", frames, {"MaskOperation": "TID", "TIDOffset": 2})
    np.testing.assert_array_equal(result[2:], [np.where(contrast, 0, 128)] * 2)
    assert (result[:2] == 128).all()


def test_mask_shift_moves_mask_down_and_left(tmp_path):
    frames = [TEXTURE_12_BIT, np.roll(TEXTURE_12_BIT, (2, -3), (0, 1))]
    mask_tags = {"MaskOperation": "AVG_SUB", "MaskFrameNumbers": 1, "MaskSubPixelShift": [2, 3]}
    assert (subtract_frames(tmp_path / "a.dcm", frames, mask_tags)[1, 2:, :-3] == 128).all()


def test_contrast_frames_are_averaged(tmp_path):
    frames = [TEXTURE_12_BIT - offset for offset in (0, 100, 200)]
    mask_tags = {"MaskOperation": "AVG_SUB", "MaskFrameNumbers": 1, "ContrastFrameAveraging": 2}
    # The differences are -50, -150 and -200.
    assert subtract_frames(tmp_path / "a.dcm", frames, mask_tags)[:, 0, 0].tolist() == [96, 32, 0]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_subtraction_follows_intensity_sign(tmp_path, sign, photometric):
    intensity = np.stack([TEXTURE_12_BIT + 1] * 2)
    intensity[1, :8] //= 2  # log(1 + x) falls by exactly log 2.
    result = subtract_frames(
        tmp_path / "a.dcm",
        intensity if sign == 1 else 4095 - intensity,
        {"MaskOperation": "AVG_SUB", "MaskFrameNumbers": 1},
        photometric=photometric,
        PixelIntensityRelationship="LIN",
        PixelIntensityRelationshipSign=sign,
    )
    assert (np.unique(result[1, :8]).tolist(), np.unique(result[1, 8:]).tolist()) == ([0], [128])
