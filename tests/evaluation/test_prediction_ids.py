"""Predictions without class or file names are evaluated under any numbering, or rejected if it is ambiguous."""

import pytest

import mmtiny
from helpers import build_coco_dict, write_file, write_image
from mmtiny.errors import UserError

BOXES = [[0, 0, 20, 20], [30, 0, 20, 20], [60, 0, 20, 20]]


def write_dataset(directory, categories, category_ids):
    write_image(directory / "data/val/a.png")
    rows = [(class_id, *box) for class_id, box in zip(category_ids, BOXES, strict=False)]
    write_file(directory / "data/val.json", build_coco_dict({"a.png": rows}, categories))
    return directory / "data"


def write_results(directory, class_ids, **image_fields):
    rows = [
        {"image_id": 0, "category_id": class_id, "bbox": box, "score": 0.9} | image_fields
        for class_id, box in zip(class_ids, BOXES, strict=False)
    ]
    return write_file(directory / "results.json", rows)


def write_yolo_text(directory, class_ids):
    lines = [f"{class_id} {0.1 + 0.3 * index} 0.125 0.2 0.25 0.9" for index, class_id in enumerate(class_ids)]
    return write_file(directory / "results/a.txt", "\n".join(lines)).parent


@pytest.mark.parametrize("category_ids", [(0, 1, 2), (1, 2, 3), (2, 3, 4), (1, 3, 30)])
@pytest.mark.parametrize("offset", [0, 1, None])
@pytest.mark.parametrize("image_fields", [{}, {"image_id": "a"}, {"image_id": "a", "file_name": "a.png"}])
def test_perfect_results_give_map_one(tmp_path, category_ids, offset, image_fields):
    """The last category has no boxes, so a shifted numbering often uses valid ids only."""
    categories = dict(zip(category_ids, ["van", "car", "bus"], strict=True))
    dataset_root = write_dataset(tmp_path, categories, category_ids[:2])
    class_ids = category_ids[:2] if offset is None else (offset, offset + 1)
    assert mmtiny.score(dataset_root, write_results(tmp_path, class_ids, **image_fields))[
        "mAP"
    ] == pytest.approx(1)


@pytest.mark.parametrize(
    ("categories", "category_ids", "class_ids"),
    [
        ({0: "vehicles", 1: "car", 2: "van"}, (1, 2), (0, 1)),
        ({0: "vehicles", 1: "car", 2: "van"}, (1, 2), (1, 2)),
        ({1: "car", 2: "DontCare", 3: "van"}, (1, 3), (0, 2)),
        ({1: "car", 2: "DontCare", 3: "van"}, (1, 3), (0, 1)),
        ({1: "van", 2: "bus", 3: "car"}, (1, 2, 3), (2, 0, 1)),
        ({1: "car", 12: "van"}, (1, 12), (0, 11)),
    ],
)
def test_perfect_yolo_text_gives_map_one(tmp_path, categories, category_ids, class_ids):
    dataset_root = write_dataset(tmp_path, categories, category_ids)
    assert mmtiny.score(dataset_root, write_yolo_text(tmp_path, class_ids))["mAP"] == pytest.approx(1)


def test_results_list_is_scored_against_yolo_labels(tmp_path):
    write_image(tmp_path / "data/images/val/007.png")
    write_file(tmp_path / "data/labels/val/007.txt", "0 0.1 0.125 0.2 0.25\n1 0.4 0.125 0.2 0.25")
    results_file = write_results(tmp_path, (1, 2), image_id=7)
    assert mmtiny.score(tmp_path / "data", results_file)["mAP"] == pytest.approx(1)


@pytest.mark.parametrize("image_id", [0, 1])
def test_numeric_stems_are_distinguished_from_coco_image_ids(tmp_path, image_id):
    """1.png has the id 0, and 0.png has the id 1."""
    for name in ("0.png", "1.png"):
        write_image(tmp_path / "data/val" / name)
    write_file(tmp_path / "data/val.json", build_coco_dict({"1.png": [(1, *BOXES[0])], "0.png": []}))
    results_file = write_results(tmp_path, [1], image_id=image_id)
    assert mmtiny.score(tmp_path / "data", results_file)["mAP"] == pytest.approx(1)


def test_swapped_classes_with_declared_ids_give_map_zero(tmp_path):
    dataset_root = write_dataset(tmp_path, {1: "car", 2: "van"}, (1, 2))
    assert mmtiny.score(dataset_root, write_results(tmp_path, (2, 1)))["mAP"] == 0


def test_shift_of_one_declared_id_is_rejected(tmp_path):
    dataset_root = write_dataset(tmp_path, {1: "car", 2: "van"}, (2, 2))
    with pytest.raises(UserError, match="ambiguous: 1 would be car but overlaps van"):
        mmtiny.score(dataset_root, write_results(tmp_path, (1, 1)))


def test_unknown_class_order_is_rejected_until_classes_are_named(tmp_path):
    dataset_root = write_dataset(tmp_path, {1: "bus", 2: "car", 3: "van"}, (1, 2, 3))
    predictions = write_yolo_text(tmp_path, (0, 2, 1))
    with pytest.raises(UserError, match=r"2 would be van but overlaps car.*classes\.txt"):
        mmtiny.score(dataset_root, predictions)
    write_file(predictions / "classes.txt", "bus\nvan\ncar")
    assert mmtiny.score(dataset_root, predictions)["mAP"] == pytest.approx(1)


def test_class_under_another_name_is_rejected(tmp_path):
    dataset_root = write_dataset(tmp_path, {1: "car", 2: "person"}, (1, 2))
    predictions = write_yolo_text(tmp_path, (0, 1))
    write_file(predictions / "classes.txt", "car\npedestrian")
    with pytest.raises(UserError, match=r"'pedestrian' where .* has 'person'"):
        mmtiny.score(dataset_root, predictions)
    write_file(predictions / "classes.txt", "car\npedestrian\nkite")
    assert mmtiny.score(dataset_root, predictions)["mAP"] == pytest.approx(0.5)
