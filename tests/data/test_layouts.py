"""Matching annotations to images and splits in different directory layouts."""

import itertools

import numpy as np
import pytest
from PIL import ExifTags, Image

from helpers import (
    build_coco_dict,
    build_voc_xml,
    get_boxes_by_image,
    load_dataset,
    write_dicom,
    write_file,
    write_image,
)
from mmtiny.data.loading import metadata_prefetch
from mmtiny.errors import UserError
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.utils.diagnostics import DiagnosticCode

YOLO_ROW = "0 0.5 0.5 0.2 0.25"
COCO_BOX = (1, 40, 30, 20, 20)


def get_names_by_split(dataset):
    return {split: [image.name for image in images] for split, images in dataset.splits.items()}


@pytest.mark.parametrize(
    ("image_path", "annotation_path"),
    [
        ("images/{split}/1.png", "labels/{split}/1.txt"),
        ("{split}/images/1.png", "{split}/labels/1.txt"),
        ("{split}/1.png", "{split}/1.txt"),
        ("{split}/seq 1/1.png", "{split}/seq 1/1.xml"),
        ("{split}2017/1.png", "annotations/instances_{split}2017.json"),
        ("{split}/1.png", "{split}/_annotations.coco.json"),
        ("{split}/images/1.png", "{split}/annotations/{split}.json"),
    ],
)
def test_common_layouts_give_splits_and_boxes(tmp_path, image_path, annotation_path):
    texts = {
        "txt": YOLO_ROW,
        "xml": build_voc_xml(("car", 40, 30, 60, 50, 0)),
        "json": build_coco_dict({"1.png": [COCO_BOX]}),
    }
    directory_names = {"train": "Train", "val": "valid", "test": "test"}
    for directory_name in directory_names.values():
        write_image(tmp_path / image_path.format(split=directory_name))
        write_file(
            tmp_path / annotation_path.format(split=directory_name), texts[annotation_path.rpartition(".")[2]]
        )
    write_file(tmp_path / "README.txt", "1 2 3 4 5")
    dataset = load_dataset(tmp_path)
    assert get_names_by_split(dataset) == {
        split: [image_path.format(split=directory_name)] for split, directory_name in directory_names.items()
    }
    assert {rows[0][1:] for rows in get_boxes_by_image(dataset).values()} == {(40, 30, 60, 50)}
    assert len(get_boxes_by_image(load_dataset(tmp_path / annotation_path.format(split="valid")))) == 1


def test_missing_image_is_not_resolved_from_another_split(tmp_path):
    for name in ("train/1.png", "train/2.png", "val/1.png"):
        write_image(tmp_path / name)
    for split in ("train", "val"):
        write_file(
            tmp_path / f"annotations/{split}.json",
            build_coco_dict({"1.png": [COCO_BOX], "2.png": [COCO_BOX]}),
        )
    dataset = load_dataset(tmp_path)
    assert get_names_by_split(dataset)["val"] == ["val/1.png"]
    assert dataset.diagnostics.get_count(DiagnosticCode.MISSING_IMAGE) == 1


def test_split_files_can_share_one_image_directory(tmp_path):
    for split, name in (("train", "1.png"), ("val", "2.png")):
        write_image(tmp_path / "photos" / name)
        write_file(tmp_path / f"{split}.json", build_coco_dict({name: [COCO_BOX]}))
    assert get_names_by_split(load_dataset(tmp_path)) == {"train": ["photos/1.png"], "val": ["photos/2.png"]}


def test_voc_image_sets_assign_splits(tmp_path):
    for stem in "abc":
        write_image(tmp_path / f"JPEGImages/{stem}.jpg")
        write_image(tmp_path / f"SegmentationClass/{stem}.png")
        write_file(tmp_path / f"Annotations/{stem}.xml", build_voc_xml(("car", 1, 2, 3, 4, 0)))
    for name, text in {
        "train": "a\r\n",
        "val": "b\n\n",
        "trainval": "a\nb",
        "car_train": "a 1\nb -1",
    }.items():
        write_file(tmp_path / f"ImageSets/Main/{name}.txt", text)
    dataset = load_dataset(tmp_path)
    assert get_names_by_split(dataset) == {"train": ["JPEGImages/a.jpg"], "val": ["JPEGImages/b.jpg"]}
    assert dataset.diagnostics.get_count(DiagnosticCode.NO_SPLIT_OMITTED) == 1


def test_darknet_lists_assign_splits_including_negatives(tmp_path):
    for stem in "abc":
        write_image(tmp_path / f"obj/{stem}.jpg")
    write_file(tmp_path / "obj/a.txt", YOLO_ROW)
    write_file(tmp_path / "obj/b.txt", "")
    write_file(tmp_path / "obj.names", "car")
    write_file(tmp_path / "train.txt", "data/obj/a.jpg\ndata/obj/c.jpg")
    write_file(tmp_path / "valid.txt", "C:\\darknet\\obj\\b.jpg")
    dataset = load_dataset(tmp_path)
    assert get_names_by_split(dataset) == {"train": ["obj/a.jpg", "obj/c.jpg"], "val": ["obj/b.jpg"]}
    assert dataset.diagnostics.get_count(DiagnosticCode.UNANNOTATED_IMAGE_AS_NEGATIVE) == 1


@pytest.mark.parametrize(
    "paths",
    [
        "train: images/north\nval: images/south",
        "train: ../images/north\nval: [../images/south]",
        "path: /home/someone/set\ntrain: images/north\nval: held_out.txt",
    ],
)
def test_data_yaml_paths_assign_splits(tmp_path, paths):
    for site in ("north", "south"):
        write_image(tmp_path / f"images/{site}/1.png")
        write_file(tmp_path / f"labels/{site}/1.txt", YOLO_ROW)
    write_file(tmp_path / "held_out.txt", "./images/south/1.png")
    write_file(tmp_path / "data.yaml", f"{paths}\nnames: [car]")
    for input_path in (tmp_path, tmp_path / "data.yaml"):
        assert get_names_by_split(load_dataset(input_path)) == {
            "train": ["images/north/1.png"],
            "val": ["images/south/1.png"],
        }


@pytest.mark.parametrize(
    ("yaml_directory", "path", "val"), [("configs", "../b", "images/val"), (".", "b", "val.txt")]
)
def test_data_yaml_path_selects_dataset_directory(tmp_path, yaml_directory, path, val):
    for name, split in itertools.product("ab", ("train", "val")):
        write_image(tmp_path / f"{name}/images/{split}/{name}.png")
        write_file(tmp_path / f"{name}/labels/{split}/{name}.txt", YOLO_ROW)
    write_file(tmp_path / "b/val.txt", "./images/val/b.png")
    dataset = load_dataset(
        write_file(
            tmp_path / yaml_directory / "cars.yaml",
            f"path: {path}\ntrain: images/train\nval: {val}\nnames: [car]",
        )
    )
    assert get_names_by_split(dataset) == {split: [f"images/{split}/b.png"] for split in ("train", "val")}
    assert not dataset.diagnostics


def test_cvat_export_uses_split_of_outer_directory(tmp_path):
    for split in ("train", "val"):
        write_image(tmp_path / split / "obj_train_data/frame_0.png")
        write_file(tmp_path / split / "obj_train_data/frame_0.txt", YOLO_ROW)
        write_file(tmp_path / split / "train.txt", "data/obj_train_data/frame_0.png")
    assert get_names_by_split(load_dataset(tmp_path)) == {
        split: [f"{split}/obj_train_data/frame_0.png"] for split in ("train", "val")
    }


def test_sidecars_and_predictions_are_not_read_as_annotations(tmp_path):
    for directory in ("images", "results/pictures"):
        write_image(tmp_path / directory / "1.jpg")
    write_file(tmp_path / "labels/1.txt", "0 0.4 0.375 0.6 0.4 0.5 0.625")
    write_file(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "car"}]})
    write_file(tmp_path / "images/1.json", {"shapes": []})
    write_file(tmp_path / "images/1.jpg.xml", "<metadata/>")
    write_file(tmp_path / "results/predictions.json", build_coco_dict({"1.jpg": [(1, 1, 2, 3, 4)]}))
    assert get_boxes_by_image(load_dataset(tmp_path)) == {"images/1.jpg": [("0", 40, 30, 60, 50)]}


def test_repeated_frame_names_resolve_by_sequence_directory(tmp_path):
    images = {f"seq{number}/img/1.png": [(1, number, 2, 3, 4)] for number in range(3)}
    for name in images:
        write_image(tmp_path / "photos" / name)
    dataset = load_dataset(write_file(tmp_path / "train.json", build_coco_dict(images)))
    assert {name: rows[0][1] for name, rows in get_boxes_by_image(dataset).items()} == {
        f"photos/seq{number}/img/1.png": number for number in range(3)
    }


def test_val_split_equal_to_train_is_dropped(tmp_path):
    write_image(tmp_path / "images/1.png")
    write_file(tmp_path / "labels/1.txt", YOLO_ROW)
    write_file(tmp_path / "data.yaml", "train: images\nval: images\nnames: [car]")
    assert get_names_by_split(load_dataset(tmp_path)) == {"train": ["images/1.png"]}


def test_labels_option_selects_among_annotation_sets(tmp_path):
    write_image(tmp_path / "images/1.png")
    write_file(tmp_path / "a_oriented/labels.json", build_coco_dict({"1.png": [(1, 50, 40, 10, 10, 0)]}))
    write_file(tmp_path / "Annotations/1.xml", build_voc_xml(("van", 1, 2, 3, 4, 0)))
    default = load_dataset(tmp_path)
    assert default.classes == ["van"]
    assert "oriented" in default.source
    assert (
        load_dataset(tmp_path, labels="oriented").classes
        == load_dataset(tmp_path, labels="coco").classes
        == ["car"]
    )
    with pytest.raises(UserError, match="no annotation set 'yolo'"):
        load_dataset(tmp_path, labels="yolo")


@pytest.mark.parametrize("pair", [("images/1.jpg", "images/1.png"), ("infrared/1.png", "visible/1.png")])
def test_ambiguous_image_error_names_both_candidates(tmp_path, pair):
    for name in pair:
        write_image(tmp_path / name)
    write_file(tmp_path / "Annotations/1.xml", build_voc_xml(("van", 1, 2, 3, 4, 0)))
    with pytest.raises(UserError, match=" or ".join(pair)):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("modality", "directory"), [("rgb", "visible"), ("ir", "infrared"), ("fused", "visible")]
)
def test_modality_selects_sibling_directory_of_pair(tmp_path, modality, directory):
    for name in ("visible", "infrared"):
        write_image(tmp_path / name / "1.png")
    write_file(tmp_path / "Annotations/1.xml", build_voc_xml(("van", 1, 2, 3, 4, 0)))
    assert get_names_by_split(load_dataset(tmp_path, pair=("visible", "infrared"), modality=modality)) == {
        "all": [f"{directory}/1.png"]
    }


def test_box_sanitization_reports_each_change(tmp_path):
    write_image(tmp_path / "1.png")
    boxes = [(1, 90, 70, 20, 20), (1, 5, 5, 0, 9), (1, 200, 5, 9, 9), (1, 20, 20, -10, 5), COCO_BOX, COCO_BOX]
    dataset = load_dataset(write_file(tmp_path / "labels.json", build_coco_dict({"1.png": boxes})))
    assert [row[1:] for row in get_boxes_by_image(dataset)["1.png"]] == [
        (90, 70, 100, 80),
        (10, 20, 20, 25),
        (40, 30, 60, 50),
    ]
    assert {diagnostic.code: diagnostic.count for diagnostic in dataset.diagnostics.values()} == {
        DiagnosticCode.CLIPPED_BOX: 1,
        DiagnosticCode.EMPTY_BOX: 1,
        DiagnosticCode.BOX_OUTSIDE_IMAGE: 1,
        DiagnosticCode.SWAPPED_CORNERS: 1,
        DiagnosticCode.DUPLICATE_BOX: 1,
    }


def test_image_resized_after_annotation_is_an_error(tmp_path):
    write_image(tmp_path / "1.png", (50, 40))
    with pytest.raises(UserError, match=r"1\.png is 50×40, but labels\.json declares 100×80"):
        load_dataset(
            write_file(tmp_path / "labels.json", build_coco_dict({"1.png": [COCO_BOX]}))
        ).diagnostics.raise_errors()


@pytest.mark.parametrize(
    ("orientation", "is_annotated_after_rotation"),
    [*((value, True) for value in range(1, 9)), *((value, False) for value in range(5, 9))],
)
def test_boxes_follow_exif_orientation(tmp_path, orientation, is_annotated_after_rotation):
    def compute_foreground_box(pixels):
        rows, columns = np.nonzero(pixels > 128)
        return int(columns.min()), int(rows.min()), int(columns.max() + 1), int(rows.max() + 1)

    stored_pixels = np.zeros((80, 104), np.uint8)
    stored_pixels[8:24, 16:48] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored_pixels).save(tmp_path / "1.jpg", exif=exif)
    rotated_pixels = PreprocessConfig(1).read_image(tmp_path / "1.jpg")[..., 0]
    assert rotated_pixels.shape == ((104, 80) if orientation > 4 else (80, 104))
    annotated_pixels = rotated_pixels if is_annotated_after_rotation else stored_pixels
    write_file(
        tmp_path / "1.xml",
        build_voc_xml(
            ("car", *compute_foreground_box(annotated_pixels), 0), size_wh=annotated_pixels.shape[::-1]
        ),
    )
    assert get_boxes_by_image(load_dataset(tmp_path)) == {
        "1.jpg": [("car", *compute_foreground_box(rotated_pixels))]
    }


def test_data_yaml_overrides_directory_splits_and_keeps_unlisted_splits(tmp_path):
    for directory in ("train", "test", "spare"):
        write_image(tmp_path / f"images/{directory}/1.png")
    for directory in ("train", "test"):
        write_file(tmp_path / f"labels/{directory}/1.txt", YOLO_ROW)
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/test\nnames: [car]")
    dataset = load_dataset(tmp_path)
    assert get_names_by_split(dataset) == {"train": ["images/train/1.png"], "val": ["images/test/1.png"]}
    assert dataset.diagnostics.get_count(DiagnosticCode.UNANNOTATED_DIRECTORY) == 1
    write_file(tmp_path / "data.yaml", "train: images/train\nnames: [car]")
    assert get_names_by_split(load_dataset(tmp_path)).keys() == {"train", "test"}


def test_hash_suffix_denotes_frame_only_for_multi_frame_file(tmp_path):
    write_image(tmp_path / "scan#1.png")
    write_dicom(tmp_path / "run.dcm", np.zeros((3, 80, 100), np.uint8))
    for stem, split in (("scan#1", "train"), ("run#2", "val")):
        write_file(tmp_path / f"{stem}.txt", YOLO_ROW)
        write_file(tmp_path / f"{split}.txt", stem)
    assert get_names_by_split(load_dataset(tmp_path)) == {"train": ["scan#1.png"], "val": ["run.dcm#2"]}


def test_split_lists_apply_to_single_coco_file(tmp_path):
    for split in ("train", "val"):
        write_file(tmp_path / f"{split}.txt", write_image(tmp_path / f"images/{split[0]}.png").name)
    write_file(tmp_path / "labels.json", build_coco_dict({"t.png": [COCO_BOX], "v.png": [COCO_BOX]}))
    assert get_names_by_split(load_dataset(tmp_path)) == {"train": ["images/t.png"], "val": ["images/v.png"]}


def test_prefetched_metadata_matches_each_image(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata_prefetch, "CHUNK_SIZE", 3)
    for number in range(1, 31):
        write_image(tmp_path / f"{number}.png", (number, 40))
        write_file(tmp_path / f"{number}.txt", YOLO_ROW)
    write_file(tmp_path / "10.png", "damaged")
    dataset = load_dataset(tmp_path)
    assert {image.name: image.size_wh for image in dataset} == {
        f"{number}.png": (number, 40) for number in range(1, 31) if number != 10
    }
    assert dataset.diagnostics.get_count(DiagnosticCode.INVALID_IMAGE) == 1


@pytest.mark.parametrize(
    "text",
    [
        "train: first.txt\nval: images/c.png\nnc: 1",
        "train: first.txt\nval: images/c.png\nnames: {}",
        "train: [images/a.png, images/b.png]\nval: images/c.png",
    ],
)
def test_data_yaml_without_names_keeps_its_splits(tmp_path, text):
    for stem in "abc":
        write_image(tmp_path / f"images/{stem}.png")
        write_file(tmp_path / f"labels/{stem}.txt", YOLO_ROW)
    write_file(tmp_path / "first.txt", "./images/a.png\n./images/b.png")
    write_file(tmp_path / "classes.txt", "car")
    for input_path in (write_file(tmp_path / "data.yaml", text), tmp_path):
        dataset = load_dataset(input_path)
        assert get_names_by_split(dataset) == {
            "train": ["images/a.png", "images/b.png"],
            "val": ["images/c.png"],
        }
        assert dataset.classes == ["car"]


def test_data_yaml_with_a_missing_val_path_is_rejected(tmp_path):
    for site in ("north", "south"):
        write_image(tmp_path / f"images/{site}/1.png")
        write_file(tmp_path / f"labels/{site}/1.txt", YOLO_ROW)
    write_file(tmp_path / "data.yaml", "train: images/north\nval: images/suoth\nnames: [car]")
    with pytest.raises(UserError, match="images/suoth, does not exist"):
        load_dataset(tmp_path)


def test_labels_option_selects_a_version_in_all_splits(tmp_path):
    for split in ("train", "val"):
        write_image(tmp_path / split / "images/P1.png")
        for version, name in (("1.0", "ship"), ("1.5", "crane")):
            write_file(tmp_path / split / f"annotations/version{version}/P1.txt", f"1 2 9 2 9 8 1 8 {name} 0")
    assert load_dataset(tmp_path).classes == ["ship"]
    assert get_boxes_by_image(load_dataset(tmp_path, labels="version1.5")) == {
        f"{split}/images/P1.png": [("crane", 1, 2, 9, 8)] for split in ("train", "val")
    }


def test_annotation_directories_for_different_images_are_one_set(tmp_path):
    for batch, stem in (("monday", "a"), ("tuesday", "b")):
        write_image(tmp_path / f"images/{stem}.png")
        write_file(tmp_path / f"labels/{batch}/{stem}.txt", YOLO_ROW)
    assert [len(image.objects) for image in load_dataset(tmp_path)] == [1, 1]


def test_original_dota_files_are_preferred_to_their_yolo_conversion(tmp_path):
    for split in ("train", "val"):
        write_image(tmp_path / f"images/{split}/P1.png")
        write_file(tmp_path / f"labels/{split}/P1.txt", YOLO_ROW)
        write_file(tmp_path / f"labels/{split}_original/P1.txt", "1 2 9 2 9 8 1 8 small-vehicle 1")
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [small vehicle]")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["small-vehicle"]
    assert list(dataset.splits) == ["train", "val"]
    assert (
        load_dataset(tmp_path, labels="yolo").classes
        == load_dataset(tmp_path / "data.yaml").classes
        == ["small vehicle"]
    )


@pytest.mark.parametrize("has_combined_files", [False, True])
@pytest.mark.parametrize(("labels", "image_size"), [(None, 1024), ("512", 512)])
def test_vedai_mirror_without_co_suffix_is_read_at_both_sizes(
    tmp_path, labels, image_size, has_combined_files
):
    for size in (512, 1024):
        corners = f"10 {size // 4} {size // 4} 10 20 20 44 44"
        (tmp_path / f"image_{size}").mkdir()
        for number in (1, 2):
            Image.new("L", (size, size)).save(tmp_path / f"image_{size}/{number:08d}.jpg")
            write_file(tmp_path / f"annotations{size}/{number:08d}.txt", f"25.5 32.0 0.1 2 1 0 {corners}")
        if has_combined_files:
            rows = (f"{number:08d} 25.5 32.0 0.1 {corners} 002 1 0" for number in (1, 2))
            write_file(tmp_path / f"annotation{size}.txt", "\n".join(rows))
    write_file(tmp_path / "class.txt", "CLASS DESCRIPTION\n1: car\n2:truck")
    write_file(tmp_path / "folds/fold01.txt", "00000002")
    write_file(tmp_path / "folds/fold01test.txt", "00000001")
    dataset = load_dataset(tmp_path, labels=labels, fold=1)
    assert dataset.format.title == ("VEDAI" if has_combined_files else "VEDAI per-image")
    assert get_names_by_split(dataset) == {
        "train": [f"image_{image_size}/00000002.jpg"],
        "test": [f"image_{image_size}/00000001.jpg"],
    }
    assert list(get_boxes_by_image(dataset).values()) == [[("truck", 10, 20, image_size // 4, 44)]] * 2
