import csv
import itertools
import json
import os

import cv2
import numpy as np
import pytest
from PIL import Image

import mmtiny
from helpers import draw_boxes_image, write_dicom, write_file
from mmtiny.cli.main import main
from mmtiny.errors import UserError
from mmtiny.io.codecs import video

BOX = (10, 20, 40, 60)


def write_box_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_boxes_image((100, 80), [BOX])[..., 0]).save(path)
    return path


def test_each_output_format_matches_expected_text(oracle_backend, tmp_path, capsys):
    oracle_backend(classes=["small car"])
    output_directory = tmp_path / "out"
    mmtiny.predict(
        "any",
        write_box_image(tmp_path / "classes.png"),
        output_directory,
        formats=["yolo", "DOTA", "csv", "geojson"],
    )
    assert (output_directory / "yolo/classes~2.txt").read_text() == "0 0.25 0.5 0.3 0.5 1\n"
    assert (output_directory / "yolo/classes.txt").read_text() == "small car\n"
    assert (output_directory / "dota/classes~2.txt").read_text() == "10 20 40 20 40 60 10 60 small-car 1\n"
    csv_lines = (output_directory / "predictions.csv").read_text("utf-8-sig").splitlines()
    assert csv_lines[1] == '"classes.png","","small car",1.0,10.0,20.0,40.0,60.0'
    assert "no georeference" in capsys.readouterr().err
    mmtiny.predict("any", tmp_path / "classes.png", output_directory)
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == ["pictures", "predictions.json"]


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", "-2", " +3", '汽车,"x"\n'])
def test_csv_escapes_spreadsheet_formulas(oracle_backend, tmp_path, name):
    oracle_backend(classes=[name])
    mmtiny.predict("any", write_box_image(tmp_path / "=машина.png"), tmp_path / "out", formats="csv")
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["file"] == "'=машина.png"
    assert row["class"] == name if "汽" in name else f"'{name}"


def test_non_utf8_file_name_is_escaped(oracle_backend, tmp_path):
    oracle_backend()
    write_box_image(tmp_path / "in" / os.fsdecode(b"stra\xdfe.png"))
    (image,) = mmtiny.predict("any", tmp_path / "in", tmp_path / "out")
    assert image.name == "stra\\xdfe.png"
    assert len(image.objects) == 1


def test_frames_and_files_get_distinct_visualization_names(oracle_backend, tmp_path):
    oracle_backend()
    write_dicom(tmp_path / "in/run.dcm", np.stack([draw_boxes_image((100, 80), [BOX])[..., 0]] * 2))
    write_box_image(tmp_path / "in/run_1.png")
    mmtiny.predict("any", tmp_path / "in", tmp_path / "out", keep_names=True)
    assert sorted(path.stem for path in (tmp_path / "out/pictures").iterdir()) == [
        "run_1",
        "run__0",
        "run__1",
    ]


@pytest.fixture
def video_path(tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.AVI"), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"FFV1"), 12, (100, 80)
    )
    for index in range(9):
        pixels = draw_boxes_image((100, 80), [(5 * index, 20, 5 * index + 30, 60)]).repeat(3, 2)
        pixels[..., 0] = 30  # Clear the blue channel, so that only RGB order puts the box in channel 0.
        writer.write(pixels)
    writer.release()
    return tmp_path / "clip.AVI"


def test_video_gives_detections_per_frame_and_annotated_video(oracle_backend, video_path, tmp_path):
    oracle_backend(channels=3)
    mmtiny.predict("any", tmp_path, tmp_path / "out")
    predictions = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [(image["file_name"], image["frame"]) for image in predictions["images"]] == [
        ("clip.AVI", index) for index in range(9)
    ]
    assert [annotation["bbox"] for annotation in predictions["annotations"]] == [
        [5 * index, 20, 30, 40] for index in range(9)
    ]
    reader = video.VideoReader(tmp_path / "out/pictures/clip.mp4")
    frames = list(reader.iter_frames())
    assert len(frames) == 9
    assert reader.fps == 12
    for index, frame in enumerate(frames):
        assert 0 <= frame[40, :, 0].argmax() - 5 * index <= 30
    assert len(list(mmtiny.Detector("any").predict_all(video_path))) == 9


def test_camera_is_read_until_interrupt(oracle_backend, video_path, tmp_path, monkeypatch):
    oracle_backend(channels=3)
    video_capture_class = cv2.VideoCapture

    class FakeCamera:
        def __init__(self, device_index):
            assert device_index == 3
            self.frame = video_capture_class(str(video_path)).read()
            self.read_count = 0

        def get(self, _):
            return -1

        def read(self):
            self.read_count += 1
            if self.read_count > 60:
                raise KeyboardInterrupt
            return self.frame

        def release(self):
            pass

    with monkeypatch.context() as patch:
        patch.setattr(cv2, "VideoCapture", FakeCamera)
        assert len(mmtiny.predict("any", "camera:3", tmp_path / "limited", max_frames=4)) == 4
        images = mmtiny.predict("any", "camera:3", tmp_path / "out")
        with pytest.raises(UserError, match="overwrite=True"):
            mmtiny.predict("any", "camera:3", tmp_path / "out")
    assert 10 < len(images) == video.VideoReader(tmp_path / "out/pictures/camera_3.mp4").frame_count


def test_corrupt_video_is_reported_and_other_results_are_written(oracle_backend, tmp_path):
    oracle_backend()
    write_file(tmp_path / "in/a.mp4", "not a video")
    write_box_image(tmp_path / "in/b.png")
    with pytest.raises(UserError, match=r"a\.mp4 gives no frame"):
        mmtiny.predict("any", tmp_path / "in", tmp_path / "out")
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())["annotations"]) == 1


def test_interrupt_saves_partial_results_and_allows_rerun(oracle_backend, tmp_path, monkeypatch):
    backend = oracle_backend()
    for index in range(60):
        write_box_image(tmp_path / f"{index:02}.png")
    call_counter = itertools.count()
    run_network = backend.run_network

    def interrupt_after_15_calls(*args, **kwargs):
        if next(call_counter) >= 15:
            raise KeyboardInterrupt
        return run_network(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(backend, "run_network", interrupt_after_15_calls)
        assert main(["predict", "any", str(tmp_path), "--out", str(tmp_path / "out")]) == 130
    assert 0 < len(json.loads((tmp_path / "out/interrupted/predictions.json").read_text())["images"]) < 60
    assert not (tmp_path / "out/predictions.json").exists()
    assert len(mmtiny.predict("any", tmp_path, tmp_path / "out")) == 60


def test_visualization_write_error_keeps_detections(oracle_backend, tmp_path):
    oracle_backend()
    (tmp_path / "out/pictures/a.jpg").mkdir(parents=True)
    with pytest.raises(UserError, match=r"a\.jpg"):
        mmtiny.predict("any", write_box_image(tmp_path / "a.png"), tmp_path / "out")
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())["annotations"]) == 1


def test_predict_all_raises_at_index_of_invalid_input(oracle_backend, tmp_path):
    oracle_backend()
    results = mmtiny.Detector("any").predict_all(
        [write_box_image(tmp_path / "a.png")] * 5 + [tmp_path / "missing.png"]
    )
    assert [len(next(results)) for _ in range(5)] == [1] * 5
    with pytest.raises(UserError, match="missing"):
        next(results)
