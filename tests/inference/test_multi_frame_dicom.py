import json
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import mmtiny
from dicom_helpers import build_sequence
from helpers import REAL_DATA_ROOT, draw_boxes_image, needs_real_data, write_dicom
from mmtiny.errors import UserError
from mmtiny.inference.jobs import prediction_job


def draw_lesion_frames(frame_count=12):
    """A moving lesion that is absent from frames 4 to 6, and a static one that appears in frame 9."""
    frames = []
    for index in range(frame_count):
        boxes = []
        if index not in (4, 5, 6):
            boxes.append((10 + 2 * index, 20, 30 + 2 * index, 30))
        if index > 8:
            boxes.append((90, 60, 100, 80))
        intensities = [250 if index == 7 else 220, 210]
        frames.append(draw_boxes_image((128, 96), boxes, intensities)[..., 0])
    return np.stack(frames)


def test_subtract_option_passes_subtracted_frames_to_model(oracle_backend, tmp_path):
    oracle_backend()
    frames = np.stack([draw_boxes_image((100, 80), [(60, 10, 80, 30)])[..., 0]] * 2)
    frames[1, 40:50, 10:30] = 90
    _, image = mmtiny.predict("any", write_dicom(tmp_path / "a.dcm", frames), tmp_path / "out", subtract=True)
    assert image.objects.boxes.tolist() == [[10, 40, 30, 50]]


@pytest.mark.parametrize(
    ("tags", "size_mm", "plane"),
    [
        ({}, None, None),
        ({"PixelSpacing": [0, 0]}, None, None),
        # Within 10% of square, because OracleBackend detects the interpolated edges of a resampled box.
        ({"PixelSpacing": [0.21, 0.2], "ImagerPixelSpacing": [0.4, 0.4]}, [4, 2.1], "patient"),
        ({"ImagerPixelSpacing": [0.3, 0.3], "PixelSpacing": [0.3, 0.3]}, [6, 3], "detector"),
        (
            {
                "ImagerPixelSpacing": [0.3, 0.3],
                "DistanceSourceToDetector": 1200,
                "DistanceSourceToPatient": 800,
            },
            [4, 2],
            "isocentre",
        ),
    ],
)
def test_each_lesion_gives_one_finding(oracle_backend, tmp_path, tags, size_mm, plane):
    oracle_backend()
    mmtiny.predict("any", write_dicom(tmp_path / "IM1", draw_lesion_frames(), **tags), tmp_path / "out")
    (report,) = json.loads((tmp_path / "out/findings.json").read_text())["runs"]
    moving_finding, static_finding = report["findings"]
    assert moving_finding["best_frame"] == 7
    assert moving_finding["bbox"] == [24, 20, 20, 10]
    assert moving_finding["frames"] == [0, 1, 2, 3, *range(7, 12)]
    assert moving_finding["size_mm"] == size_mm
    assert report["spacing_at"] == plane
    assert static_finding["frames"] == [9, 10, 11]
    assert Image.open((tmp_path / "out/contact_sheets" / report["file"]).with_suffix(".jpg")).width > 1000


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_outputs_contain_no_patient_identifiers(oracle_backend, tmp_path, capfd, recwarn):
    oracle_backend()
    identifying_tags = {
        "PatientBirthDate": "19510203",
        "StudyDate": "20240506",
        "StudyInstanceUID": "1.2.020240506.x",
    }
    identifying_tags["SharedFunctionalGroupsSequence"] = build_sequence(
        IrradiationEventIdentificationSequence=build_sequence(IrradiationEventUID="1.020240506")
    )
    path = write_dicom(
        tmp_path / "a.dcm",
        draw_lesion_frames(),
        patient_id="ID778899",
        BurnedInAnnotation="YES",
        **identifying_tags,
    )
    recwarn.clear()
    images = mmtiny.predict("any", path, tmp_path / "out", formats=["csv", "voc"])
    console_output = "".join(capfd.readouterr())
    assert "burned-in text" in console_output
    file_contents = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))
    all_output = (
        file_contents + f"{console_output}{images}{[str(warning.message) for warning in recwarn]}".encode()
    )
    assert not [text for text in (b"Secret", b"ID778899", b"19510203", b"20240506") if text in all_output]
    assert b'"burned_in_text": true' in file_contents
    assert images[0].dicom_id_hashes is None


def test_truncated_file_keeps_findings_and_lists_missing_frames(oracle_backend, tmp_path):
    oracle_backend()
    path = write_dicom(tmp_path / "a.dcm", draw_lesion_frames())
    path.write_bytes(path.read_bytes()[:-30_000])
    with pytest.raises(UserError, match=r"a\.dcm cannot be read"):
        mmtiny.predict("any", path, tmp_path / "out")
    (report,) = json.loads((tmp_path / "out/findings.json").read_text())["runs"]
    assert report["missing_frames"] == [9, 10, 11]  # Each frame has 12,288 bytes.
    assert [finding["frames"] for finding in report["findings"]] == [[0, 1, 2, 3, 7, 8]]


@needs_real_data
def test_real_multi_frame_file_gives_anonymized_report(tmp_path):
    assert len(mmtiny.predict("speck_hit_uav", REAL_DATA_ROOT / "dicom", tmp_path)) == 96
    text = (tmp_path / "findings.json").read_text()
    assert json.loads(text)["runs"][0]["frames"] == 96
    assert "Rubo" not in text
    assert len(list(tmp_path.glob("contact_sheets/anon-*.jpg"))) == 1


@pytest.mark.parametrize("file_count", [1, 2])
def test_interrupt_during_report_keeps_detections(oracle_backend, tmp_path, monkeypatch, file_count):
    oracle_backend()
    monkeypatch.setattr(prediction_job, "link_detections", Mock(side_effect=KeyboardInterrupt))
    paths = [write_dicom(tmp_path / f"{index}.dcm", draw_lesion_frames()) for index in range(file_count)]
    with pytest.raises(KeyboardInterrupt):
        mmtiny.predict("any", paths, tmp_path / "out")
    assert len(json.loads((tmp_path / "out/interrupted/predictions.json").read_text())["images"]) == 12
