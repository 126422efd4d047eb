"""Failure isolation, signals, output ownership and privacy of `predict`."""

import csv
import json
import os
import re
import resource
import shutil
import signal
from itertools import count
from unittest.mock import Mock

import cv2
import numpy as np
import pydicom
import pytest
from PIL import Image

import mmtiny
from helpers import draw_boxes_image, write_dicom, write_file
from mmtiny.errors import UserError
from mmtiny.inference.jobs import prediction_job
from mmtiny.io.codecs import video
from mmtiny.io.privacy import PseudonymResolver, assign_pseudonyms, write_sources
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.logging import Progress
from mmtiny.utils.manifest import MANIFEST_NAME

PIXELS = draw_boxes_image((100, 80), [(10, 20, 40, 60)])[..., 0]


@pytest.fixture(autouse=True)
def backend(oracle_backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return oracle_backend()


def write_images(directory, *stems):
    directory.mkdir(parents=True, exist_ok=True)
    for stem in stems:
        Image.fromarray(PIXELS).save(directory / f"{stem}.png")
    return directory


def write_video(path, frame_count):
    """Write Motion JPEG in which frame `index` has the gray level `10 * index`."""
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 64))
    for index in range(frame_count):
        writer.write(np.full((64, 96, 3), 10 * index, np.uint8))
    writer.release()
    return path


def find_frame_offsets(content):
    return [match.start() + 8 for match in re.finditer(b"00dc....\xff\xd8", content, re.DOTALL)]


def read_images(directory):
    return json.loads((directory / "predictions.json").read_text())["images"]


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("corrupt_indices", "max_frames", "message"),
    [([0], None, "0"), ([3, 4, 5, 9], None, "3-5, 9"), ([3], 19, "3")],
)
def test_corrupt_video_frames_keep_other_frames_and_indices(tmp_path, corrupt_indices, max_frames, message):
    path = write_video(tmp_path / "flight.avi", 20)
    content = bytearray(path.read_bytes())
    for offset in np.take(find_frame_offsets(content), corrupt_indices).tolist():
        size = int.from_bytes(content[offset - 4 : offset], "little")
        content[offset : offset + size] = bytes(size)
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"flight.avi: frames {message} are corrupt"):
        mmtiny.predict("any", path, "out", max_frames=max_frames)
    expected = [index for index in range(20) if index not in corrupt_indices]
    assert [image["frame"] for image in read_images(tmp_path / "out")] == expected


def test_truncated_video_is_an_error(tmp_path):
    path = write_video(tmp_path / "flight.avi", 20)
    content = path.read_bytes()
    path.write_bytes(content[: find_frame_offsets(content)[12] - 8])
    with pytest.raises(UserError, match="frames 12-19 are corrupt or missing"):
        mmtiny.predict("any", path, "out")
    assert len(read_images(tmp_path / "out")) == 12


def test_video_frame_limit_applies_without_max_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MAX_VIDEO_FRAMES", 5)
    path = write_video(tmp_path / "flight.avi", 8)
    with pytest.raises(UserError, match="8 frames, over the limit of 5"):
        mmtiny.predict("any", path, "out")
    assert len(mmtiny.predict("any", path, "out", max_frames=7)) == 7


@pytest.mark.parametrize("missing_byte_count", [1, 2000])
def test_failed_video_write_raises_and_leaves_no_file(tmp_path, missing_byte_count):
    def write_noise(path):
        writer = video.VideoWriter(path, 10)
        for pixels in np.random.default_rng(0).integers(256, size=(4, 256, 256, 3), dtype=np.uint8):
            writer.write(pixels)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit or limits[0], limits[1]))
        try:
            writer.close()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    size_limit = None
    write_noise(tmp_path / "control.mp4")
    size_limit = (tmp_path / "control.mp4").stat().st_size - missing_byte_count
    with pytest.raises(UserError, match=r"Cannot write .*flight\.mp4"):
        write_noise(tmp_path / "out/flight.mp4")
    assert not read_files(tmp_path / "out")


def test_memory_error_while_drawing_keeps_detections(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_job, "draw_source", Mock(side_effect=MemoryError))
    with pytest.raises(UserError, match=r"a\.png needs more memory"):
        mmtiny.predict("any", write_images(tmp_path / "in", "a", "b"), "out")
    assert len(read_images(tmp_path / "out")) == 2


def test_sigterm_saves_partial_results_and_rerun_removes_them(tmp_path, monkeypatch):
    inputs = write_images(tmp_path / "in", *range(30))
    call_counter = count()

    def terminate_at_tenth_update(*_):
        if next(call_counter) == 10:
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Progress, "update", terminate_at_tenth_update)
    with pytest.raises(KeyboardInterrupt):
        mmtiny.predict("any", inputs, "out", pictures=False)
    assert len(read_images(tmp_path / "out/interrupted")) == 10
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    mmtiny.predict("any", inputs, "out", pictures=False)
    assert list(read_files(tmp_path / "out")) == ["predictions.json"]


def test_unexpected_exception_saves_partial_results(tmp_path, monkeypatch):
    monkeypatch.setattr(Progress, "update", Mock(side_effect=[None] * 3 + [RuntimeError("device lost")]))
    with pytest.raises(RuntimeError, match="device lost"):
        mmtiny.predict("any", write_images(tmp_path / "in", *range(6)), "out", pictures=False)
    assert len(read_images(tmp_path / "out/interrupted")) == 3


@pytest.mark.parametrize(
    "name", ["predictions.json", "predictions.csv", "pictures/a.jpg", "yolo/a.txt", "yolo/classes.txt"]
)
def test_foreign_file_is_rejected_before_any_write(tmp_path, name):
    write_file(tmp_path / "out" / name, "user data")
    with pytest.raises(UserError, match=name):
        mmtiny.predict(
            "any", write_images(tmp_path / "in", "a"), "out", formats=["csv", "yolo"], overwrite=True
        )
    assert read_files(tmp_path / "out") == {name: b"user data"}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_other_inputs_need_overwrite_which_keeps_user_files(tmp_path, has_manifest):
    output_directory = tmp_path / "out"
    first_inputs = write_images(tmp_path / "first", "a", "b")
    for _ in range(2):
        mmtiny.predict("any", first_inputs, output_directory, formats=["csv", "yolo"])
        if not has_manifest:
            (output_directory / MANIFEST_NAME).unlink()
    edited_path = output_directory / "yolo/b.txt"
    edited_path.write_text("edited")
    os.utime(edited_path, (0, edited_path.stat().st_mtime + 3600))
    expected = read_files(output_directory)
    second_inputs = write_images(tmp_path / "second", "c")
    with pytest.raises(UserError, match="overwrite=True"):
        mmtiny.predict("any", second_inputs, output_directory)
    assert read_files(output_directory) == expected
    mmtiny.predict("any", second_inputs, output_directory, overwrite=True)
    assert read_files(output_directory).keys() == {"predictions.json", "pictures/c.jpg", "yolo/b.txt"}


def test_other_weights_need_overwrite(tmp_path):
    inputs = write_images(tmp_path / "in", "a")
    mmtiny.predict("any", inputs, "out")
    with pytest.raises(UserError, match="overwrite=True"):
        mmtiny.predict("other", inputs, "out")


def test_visualizations_of_earlier_jobs_are_not_inputs(tmp_path):
    inputs = write_images(tmp_path / "in", "a")
    for name in ("first", "first", "second"):
        assert [image.name for image in mmtiny.predict("any", inputs, inputs / name)] == ["a.png"]


def test_only_sources_csv_contains_dicom_paths(tmp_path):
    study = tmp_path / "study"
    paths = [write_dicom(study / name, np.stack([PIXELS] * 2)) for name in ("DOE_JANE/IM1", "MRN123.dcm")]
    paths.append(write_images(study / "DOE_JANE", "screenshot") / "screenshot.png")
    mmtiny.predict("any", study, "out", formats=["csv", "voc", "yolo", "dota", "dota_submission"])
    files = read_files(tmp_path / "out")
    sources = dict(list(csv.reader(files.pop("sources.csv").decode().splitlines()))[1:])
    assert not re.search("DOE_JANE|MRN123|IM1", str(files) + (tmp_path / "out" / MANIFEST_NAME).read_text())
    assert sorted(sources.values()) == sorted(map(str, paths))
    assert {image["file_name"] for image in read_images(tmp_path / "out")} == sources.keys()


def test_pseudonyms_resolve_by_content_or_by_key_file(tmp_path):
    files = {name: write_dicom(tmp_path / name, PIXELS) for name in ("a/IM1", "b/IM1")}
    files["copy.dcm"] = shutil.copy(files["a/IM1"], tmp_path / "copy.dcm")
    pseudonyms = assign_pseudonyms(files)
    images = [ImageRecord(name, path=path) for name, path in files.items()]
    resolver = PseudonymResolver(images, tmp_path / "predictions.json")
    for name, pseudonym in pseudonyms.items():
        assert resolver.resolve_name(pseudonym) == name
        assert resolver.resolve_name(f"{pseudonym}#7") == f"{name}#7"
        assert resolver.resolve_name(pseudonym.replace(".dcm", "_7")) == f"{name}#7"
    write_sources(tmp_path / "sources.csv", {pseudonyms["b/IM1"]: files["b/IM1"]})
    resolver = PseudonymResolver([], tmp_path / "predictions.json")
    assert resolver.resolve_name(pseudonyms["b/IM1"]) == str(files["b/IM1"])


@pytest.mark.parametrize(("is_allowed", "expected_count"), [(False, 0), (True, 3)])
def test_burned_in_frames_are_drawn_only_on_request(tmp_path, is_allowed, expected_count):
    path = write_dicom(tmp_path / "run.dcm", np.stack([PIXELS] * 2), BurnedInAnnotation="YES")
    images = mmtiny.predict("any", path, "out", allow_burned_in_text=is_allowed)
    assert [len(image.objects) for image in images] == [1, 1]
    assert len(list((tmp_path / "out").rglob("*.jpg"))) == expected_count


def test_non_image_dicom_named_directly_is_skipped(tmp_path):
    report = pydicom.dcmread(write_dicom(tmp_path / "run.dcm", PIXELS))
    del report[0x00280000:]
    report.SOPClassUID = pydicom.uid.XRayRadiationDoseSRStorage
    report.save_as(tmp_path / "dose.dcm", enforce_file_format=True)
    assert [image.name for image in mmtiny.predict("any", ["dose.dcm", "run.dcm"], "out")] == ["run.dcm"]
