import numpy as np
import pydicom
import pytest

from dicom_helpers import build_sequence
from helpers import write_dicom
from mmtiny.errors import UserError
from mmtiny.io.codecs.dicom import MultiFrameDicom
from mmtiny.io.image_reader import read_pixels

STORED_VALUES = np.array([[0, 999, 1000, 1100, 1255, 4095]], np.uint16)
WINDOWED_VALUES = [0, 0, 0, 100, 255, 255]


@pytest.mark.parametrize(
    ("pixels", "photometric", "tags"),
    [
        (STORED_VALUES, "MONOCHROME2", {"WindowCenter": 1128, "WindowWidth": 256}),
        (STORED_VALUES, "MONOCHROME2", {"WindowCenter": [1128, 5], "WindowWidth": [256, 9]}),
        (4095 - STORED_VALUES, "MONOCHROME1", {"WindowCenter": 4096 - 1128, "WindowWidth": 256}),
        (
            STORED_VALUES,
            "MONOCHROME2",
            {"WindowCenter": 104, "WindowWidth": 256, "RescaleSlope": 1, "RescaleIntercept": -1024},
        ),
        (
            4095 - STORED_VALUES,
            "MONOCHROME2",
            {"WindowCenter": 1128, "WindowWidth": 256, "RescaleSlope": -1, "RescaleIntercept": 4095},
        ),
        (
            STORED_VALUES,
            "MONOCHROME2",
            {
                "VOILUTSequence": build_sequence(
                    LUTDescriptor=[4096, 0, 8],
                    LUTData=np.arange(-1000, 3096).clip(0, 255).astype("<u2").tobytes(),
                )
            },
        ),
        (
            STORED_VALUES.astype(np.int16) - 2048,
            "MONOCHROME2",
            {"WindowCenter": 1128 - 2048, "WindowWidth": 256},
        ),
        (
            STORED_VALUES,
            "MONOCHROME2",
            {
                "SharedFunctionalGroupsSequence": build_sequence(
                    FrameVOILUTSequence=build_sequence(WindowCenter=1128, WindowWidth=256)
                )
            },
        ),
        (
            STORED_VALUES,
            "MONOCHROME2",
            {
                "VOILUTSequence": build_sequence(
                    LUTDescriptor=[256, 1000, 16], LUTData=(np.arange(256, dtype="<u2") * 257).tobytes()
                )
            },
        ),
    ],
)
def test_voi_window_matches_hand_computed_values(tmp_path, pixels, photometric, tags):
    path = write_dicom(tmp_path / "a.dcm", pixels, photometric, 12, **tags)
    assert read_pixels(path, window=True).ravel().tolist() == WINDOWED_VALUES
    assert np.ptp(read_pixels(path)) == 4095


def test_explicit_window_applies_and_invalid_stored_window_is_skipped(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", STORED_VALUES, bits_stored=12, WindowCenter=0, WindowWidth=0)
    assert read_pixels(path, window=(1128, 256)).ravel().tolist() == WINDOWED_VALUES
    assert read_pixels(path, window=True).ravel().tolist() == STORED_VALUES.ravel().tolist()


@pytest.mark.parametrize("syntax", ["RLELossless", "JPEG2000Lossless", "DeflatedExplicitVRLittleEndian"])
def test_compressed_multi_frame_file_keeps_bit_depth(tmp_path, syntax):
    frames = np.random.default_rng(0).integers(4096, size=(3, 48, 64), dtype=np.uint16)
    tags = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", frames, bits_stored=12))
    if syntax.startswith("Deflated"):
        tags.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    else:
        tags.compress(getattr(pydicom.uid, syntax))
    tags.save_as(tmp_path / "a.dcm")
    np.testing.assert_array_equal(
        np.stack([*MultiFrameDicom(tmp_path / "a.dcm").iter_frames()])[..., 0], frames
    )


@pytest.mark.parametrize("relationship", ["LIN", "LOG"])
@pytest.mark.parametrize(("photometric", "vessel_intensity"), [("MONOCHROME2", 0), ("MONOCHROME1", 255)])
def test_subtraction_leaves_only_contrast_agent(tmp_path, relationship, photometric, vessel_intensity):
    mask_frame = np.random.default_rng(0).integers(1000, 4000, (48, 64)).astype(np.uint16)
    contrast_frame = mask_frame.copy()
    contrast_frame[10:20] = (mask_frame[10:20] + 1) // 2 if relationship == "LIN" else mask_frame[10:20] - 700
    mask_sequence = build_sequence(MaskOperation="AVG_SUB", MaskFrameNumbers=2)
    path = write_dicom(
        tmp_path / "a.dcm",
        np.stack([contrast_frame, mask_frame, mask_frame]),
        photometric,
        12,
        PixelIntensityRelationship=relationship,
        MaskSubtractionSequence=mask_sequence,
    )
    first_frame, _, last_frame = MultiFrameDicom(path).iter_subtracted_frames(None, None)
    assert first_frame[10:20].mean().round() == vessel_intensity
    assert np.unique(first_frame[20:]).tolist() == [128]
    assert np.unique(last_frame).tolist() == [128]
    assert (
        next(MultiFrameDicom(path).iter_subtracted_frames([1], 0))[10:20].mean().round()
        == 255 - vessel_intensity
    )
    with pytest.raises(UserError, match="frame 3 cannot be its mask"):
        MultiFrameDicom(path).iter_subtracted_frames(None, 3)
