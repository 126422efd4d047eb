"""The reader of image annotation format."""

import math

import numpy as np
import pytest

from helpers import (
    build_coco_dict,
    build_voc_xml,
    get_boxes_by_image,
    load_dataset,
    write_dicom,
    write_file,
    write_image,
    write_vedai,
)
from mmtiny.data.formats import base
from mmtiny.errors import UserError
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils import files
from mmtiny.utils.diagnostics import DiagnosticCode


@pytest.fixture
def root(tmp_path):
    write_image(tmp_path / "a.png")
    return tmp_path


def build_coco_with_annotations(*annotations):
    content = build_coco_dict({"a.png": []})
    return content | {
        "annotations": [{"image_id": 0, "category_id": 1} | annotation for annotation in annotations]
    }


def test_coco_categories_are_mapped_by_name(tmp_path):
    for split, categories in (
        ("train", {0: "car", 5: "van", 9: "bus"}),
        ("val", {0: "Van", 1: "unused", 5: "car"}),
    ):
        write_image(tmp_path / split / "a.png")
        write_file(
            tmp_path / f"annotations/{split}.json",
            build_coco_dict({"a.png": [(5, 1, 2, 3, 4), (0, 5, 6, 7, 8)]}, categories),
        )
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["car", "van"]
    assert get_boxes_by_image(dataset) == {
        "train/a.png": [("van", 1, 2, 4, 6), ("car", 5, 6, 12, 14)],
        "val/a.png": [("car", 1, 2, 4, 6), ("van", 5, 6, 12, 14)],
    }


def test_coco_accepts_hit_uav_and_arcade_key_variants(root):
    annotation = {"id": 0, "image_id": "0", "category_id": 0, "bbox": ["1", 2, 3, 4]}
    content = {
        "images": [{"id": 0, "filename": "C:\\data\\A.JPG"}],
        "annotation": [annotation, annotation | {"category_id": 4, "bbox": [9, 9, 9, 9]}],
        "categories": [{"id": 0, "name": "Person"}, {"id": 4, "name": "DontCare"}],
    }
    dataset = load_dataset(write_file(root / "labels.json", content))
    assert get_boxes_by_image(dataset) == {"a.png": [("Person", 1, 2, 4, 6), ("*", 9, 9, 18, 18)]}
    assert next(iter(dataset)).objects.ignore_types.tolist() == [IgnoreType.NONE, IgnoreType.REGION]
    assert dataset.diagnostics.get_count(DiagnosticCode.COCO_DUPLICATE_ID) == 1


@pytest.mark.parametrize(
    ("annotation", "box", "ignore_type"),
    [
        (
            {"segmentation": [[10, 10, 30, 15, 20, 40], [50, 5, 60, 5, 60, 9]]},
            (10, 5, 60, 40),
            IgnoreType.NONE,
        ),
        ({"bbox": [50, 40, 20, 10, math.pi / 2]}, (45, 30, 55, 50), IgnoreType.NONE),
        ({"bbox": [50, 40, 20, 10, 90]}, (45, 30, 55, 50), IgnoreType.NONE),
        ({"bbox": [40, 35, 20, 10], "attributes": {"rotation": 90}}, (45, 30, 55, 50), IgnoreType.NONE),
        (
            {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"counts": "x"}},
            (1, 2, 4, 6),
            IgnoreType.NONE,
        ),
        ({"bbox": [10, 20, 40, 44], "bbox_mode": 0}, (10, 20, 40, 44), IgnoreType.NONE),
        ({"bbox": [10, 20, 40, 44], "bbox_mode": "BoxMode.XYWH_ABS"}, (10, 20, 50, 64), IgnoreType.NONE),
        ({"bbox": [1, 2, 3, 4], "difficult": True}, (1, 2, 4, 6), IgnoreType.DIFFICULT),
    ],
)
def test_coco_geometry_and_flags_give_box_and_ignore_type(root, annotation, box, ignore_type):
    dataset = load_dataset(
        write_file(root / "labels.json", build_coco_with_annotations(annotation)), load_polygons=True
    )
    assert get_boxes_by_image(dataset) == {"a.png": [("car", *box)]}
    assert next(iter(dataset)).objects.ignore_types.tolist() == [ignore_type]


def test_coco_frame_suffix_and_key_select_dicom_frames(tmp_path):
    write_dicom(tmp_path / "run.dcm", np.zeros((3, 80, 100), np.uint8))
    content = build_coco_dict({"run.dcm#2": [(1, 1, 2, 3, 4)], "run.dcm": []})
    content["images"][1]["frame"] = 0
    assert get_boxes_by_image(load_dataset(write_file(tmp_path / "labels.json", content))) == {
        "run.dcm#2": [("car", 1, 2, 4, 6)],
        "run.dcm#0": [],
    }


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.5 0.2 0.25",
        "\ufeff1 0.5 0.5 0.2 0.25\r\n\r\n",
        "1.0\t0.5  0.5 2e-1 .25 \n",
        "1,0.5,0.5,0.2,0.25\n,,,,\n",
        "1;0,5;0,5;0,2;0,25",
        "1 0,5 0,5 0,2 0,25",
        '"1","0,5","0,5","0,2","0,25"',
        "Labels of flight 7\n\nclass x y w h\n# checked\n1 0.5 0.5 0.2 0.25 # a van",
        "1 0.4 0.375 0.6 0.4 0.5 0.625",
        "1 0.4 0.375 0.6 0.375 0.6 0.625 0.4 0.625",
    ],
)
def test_yolo_accepts_separator_and_header_variants(root, text):
    write_file(root / "a.txt", text)
    write_file(root / "classes.txt", "car\r\nvan\r\n\r\n")
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": [("van", 40, 30, 60, 50)]}


def test_yolo_yaml_keeps_names_as_strings_and_skips_keypoints(root):
    write_file(root / "a.txt", "3 0.5 0.5 0.2 0.25 0.1 0.1 0.9 0.9")
    write_file(root / "data.yaml", "names: {0: 007, 3: no}\nkpt_shape: [2, 2]")
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": [("no", 40, 30, 60, 50)]}


def test_yolo_uses_class_list_of_each_directory(tmp_path):
    for directory, names in (("day1", "car\nvan"), ("day2", "van\ncar")):
        write_image(tmp_path / directory / "a.png")
        write_file(tmp_path / directory / "a.txt", "0 0.5 0.5 0.2 0.25")
        write_file(tmp_path / directory / "classes.txt", names)
    assert [rows[0][0] for rows in get_boxes_by_image(load_dataset(tmp_path)).values()] == ["car", "van"]


def test_voc_ignores_stale_filename_and_size(root):
    write_image(root / "stale.jpg")
    write_file(
        root / "A.XML", build_voc_xml(("Car ", 1.5, 2, 30, 40, 0), ("car", 5, 6, 7, 8, 1), size_wh=(640, 480))
    )
    dataset = load_dataset(root)
    assert get_boxes_by_image(dataset) == {"a.png": [("Car", 1.5, 2, 30, 40), ("Car", 5, 6, 7, 8)]}
    assert next(iter(dataset)).objects.ignore_types.tolist() == [IgnoreType.NONE, IgnoreType.DIFFICULT]
    assert dataset.diagnostics.get_count(DiagnosticCode.DECLARED_SIZE_MISMATCH) == 1
    assert dataset.diagnostics.get_count(DiagnosticCode.UNANNOTATED_IMAGE_OMITTED) == 1


def test_dota_skips_headers_and_reads_difficult_flags(root):
    rows = [
        "imagesource:GoogleEarth",
        "gsd:null",
        "",
        "1 2 9 2 9 8.5 1 8 small-vehicle 0",
        "5 0 9 4 5 8 1 4 ship 2",
    ]
    write_file(root / "labelTxt/a.txt", "\r\n".join([*rows, "1 1 3 1 3 3 1 3 tennis court"]))
    dataset = load_dataset(root)
    assert get_boxes_by_image(dataset) == {
        "a.png": [("small-vehicle", 1, 2, 9, 8.5), ("ship", 1, 0, 9, 8), ("tennis court", 1, 1, 3, 3)]
    }
    assert next(iter(dataset)).objects.ignore_types.tolist() == [
        IgnoreType.NONE,
        IgnoreType.DIFFICULT,
        IgnoreType.NONE,
    ]
    assert not dataset.diagnostics


def test_soda_ignore_polygons_are_regions(root):
    annotations = [
        {"poly": [1, 2, 9, 2, 9, 8, 1, 8], "category_id": 8},
        {"poly": [0, 0, 5, 0, 7, 3, 5, 6, 0, 6], "category_id": 9},
    ]
    write_file(
        root / "Annotations/a.json",
        {"images": {"file_name": "a.jpg"}, "annotations": annotations, "categories": [{"id": 0}]},
    )
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": [("windmill", 1, 2, 9, 8), ("*", 0, 0, 7, 6)]}


def test_vedai_split_is_independent_of_missing_images(tmp_path):
    complete = load_dataset(write_vedai(tmp_path))
    assert get_boxes_by_image(complete)["Vehicules512/00000003_co.jpg"] == [
        ("car", 100, 110, 200, 190),
        ("other", 300, 310, 400, 390),
    ]
    assert {split: len(images) for split, images in complete.splits.items()} == {"train": 8, "val": 2}
    complete.splits["train"][0].path.unlink()
    incomplete = load_dataset(tmp_path)
    assert [image.name for image in incomplete.splits["val"]] == [
        image.name for image in complete.splits["val"]
    ]
    assert incomplete.diagnostics.get_count(DiagnosticCode.MISSING_IMAGE) == 1
    assert all(image.name.endswith("_ir.jpg") for image in load_dataset(tmp_path, modality="ir"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.txt",
            "0 0.5 0.5 0.2 0.2\n\n2 0.5 0.5 0.2 0.2",
            r"a\.txt, line 3: class 2 is beyond the 2 names in classes\.txt",
        ),
        ("a.txt", "0 50 40 20 20", "line 1: 50 is over 1"),
        ("a.txt", "0 0.5 0.5 0.2", "line 1: 4 values"),
        ("a.txt", "0 0.5 0.5 0.2 0.2 17", "score or a track id"),
        ("a.txt", "0 0.5 0.5 nan 0.2", "'nan' is not a finite number"),
        ("a.txt", "car 0.5 0.5 0.2 0.2", "'car' is not a finite number"),
        ("a.txt", "1 2 9 2 9 8 1 8 ship 0\n1 2 9 2 ship 0", "line 2: 6 values"),
        (
            "a.xml",
            build_voc_xml(("car", 1, 2, 3, 4, 0), ("car", 1, "x", 3, 4, 0)),
            "line 4, object 2: <ymin> is 'x'",
        ),
        ("a.xml", "<annotation>\n<object></annotation>", "not valid XML.*line 2"),
        (
            "a.xml",
            '<!DOCTYPE a [<!ENTITY e "car">]>' + build_voc_xml(("&e;", 1, 2, 3, 4, 0)),
            "never expanded",
        ),
        ("val.json", '{"images": [{"id": 0},\n{"id"', "line 2: not valid JSON"),
        ("val.json", build_coco_with_annotations({"bbox": [1, 2, 3]}), "annotation 0: bbox is"),
        (
            "val.json",
            build_coco_with_annotations({"bbox": [1, 2, 3, 4], "category_id": 2}),
            "category_id 2 is not among",
        ),
        (
            "val.json",
            build_coco_dict({}) | {"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]},
            "'a' or 'b'",
        ),
    ],
)
def test_invalid_annotation_error_names_its_location(root, name, text, message):
    write_file(root / "classes.txt", "car\nvan")
    write_file(root / name, text)
    with pytest.raises(UserError, match=message):
        load_dataset(root)


def test_non_utf8_annotation_is_rejected(root):
    (root / "a.txt").write_text("0 0.5 0.5 0.2 0.2", encoding="utf-16")
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        load_dataset(root)


def test_box_count_and_file_size_limits_are_enforced(root, monkeypatch):
    path = write_file(root / "a.txt", "0 0.5 0.5 0.2 0.2\n" * 4)
    monkeypatch.setattr(base, "MAX_BOXES_PER_IMAGE", 3)
    with pytest.raises(UserError, match="over 3 boxes"):
        load_dataset(root)
    with path.open("ab") as file:
        file.truncate(files.MAX_IMAGE_ANNOTATION_BYTES + 2**20)
    with pytest.raises(UserError, match="over the limit of 64 MiB"):
        load_dataset(root)


def test_voc_applies_cvat_rotation(root):
    attributes = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
    )
    write_file(root / "a.xml", build_voc_xml(("car", 40, 35, 60, 45, 0)).replace("</object>", attributes))
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": [("car", 45, 30, 55, 50)]}


def test_uppercase_voc_tags_and_control_characters_are_normalized(root):
    write_file(
        root / "a.xml",
        build_voc_xml(("car", 1, 2, 3, 4, 0)).replace("bndbox", "BndBox").replace("object", "Object"),
    )
    write_file(
        root / "labels.json", build_coco_dict({"a.png": [(1, 1, 2, 2, 2)]}, {1: "\x1b[32mcar\x1b[0m\0"})
    )
    assert (
        get_boxes_by_image(load_dataset(root, labels="voc"))
        == get_boxes_by_image(load_dataset(root))
        == {"a.png": [("car", 1, 2, 3, 4)]}
    )
