"""An annotation file is read correctly, or rejected with its cause."""

import numpy as np
import pytest

from helpers import build_coco_dict, build_voc_xml, get_boxes_by_image, load_dataset, write_file, write_image
from mmtiny.data.formats.text_rows import read_class_names
from mmtiny.errors import UserError
from mmtiny.structures.instances import IgnoreType

YOLO_ROW = "0 0.5 0.5 0.2 0.25"
RLE_CROWD = {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"counts": "x"}}
UNSUPPORTED_FILES = {
    "VisDrone": ("annotations/a.txt", "10,20,30,24,1,4,0,0\n"),
    "LabelMe": ("a.json", {"shapes": [{"label": "car", "points": [[1, 2], [3, 4]]}]}),
    "Label Studio": ("project.json", [{"annotations": [{"result": [{"value": {"rectanglelabels": []}}]}]}]),
    "Create ML": ("export.json", [{"annotations": [{"coordinates": {"x": 1}}]}]),
    "VGG Image Annotator": ("via.json", {"a.png1": {"regions": [{"shape_attributes": {}}]}}),
    "GeoJSON": ("a.geojson", {"type": "FeatureCollection", "features": []}),
    "Shapefile": ("a.shp", "\0\0'\n"),
    "CVAT XML": ("annotations.xml", "<annotations>\n<version>1.1</version></annotations>"),
    "FAIR1M": (
        "labelXml/a.xml",
        "<annotation><objects><object><possibleresult/></object></objects></annotation>",
    ),
    "CSV": ("boxes.csv", "image_path,xmin,ymin,xmax,ymax,label\n"),
}


@pytest.fixture
def root(tmp_path):
    write_image(tmp_path / "a.png")
    return tmp_path


def build_coco(*annotations):
    entries = [{"image_id": 0, "category_id": 1} | annotation for annotation in annotations]
    return build_coco_dict({"a.png": []}) | {"annotations": entries}


def load_valid_dataset(root, **options):
    dataset = load_dataset(root, **options)
    dataset.diagnostics.raise_errors()
    return dataset


@pytest.mark.parametrize("title", UNSUPPORTED_FILES)
def test_unsupported_format_is_rejected_by_name_unless_a_supported_one_exists(root, title):
    name, content = UNSUPPORTED_FILES[title]
    write_file(root / name, content)
    with pytest.raises(UserError, match=f"{name} is in {title} format"):
        load_dataset(root)
    write_file(root / "coco.json", build_coco({"bbox": [1, 2, 3, 4]}))
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": [("car", 1, 2, 4, 6)]}


def test_metadata_and_prediction_tables_are_not_annotation_files(root):
    write_file(root / "groups.csv", "image,group\na.png,bbox_batch\n")
    write_file(root / "patients.csv", "image,age\na.png,70\n")
    write_file(root / "results/predictions.json", build_coco())
    write_file(root / "results/predictions.csv", "image,xmin,ymin,xmax,ymax,score\n")
    assert load_dataset(root).format is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("val.json", build_coco({"bbox": [0.1, 0.2, 0.3, 0.4]}), r"val\.json: .* normalized"),
        ("a.xml", build_voc_xml(("car", 0.1, 0.2, 0.3, 0.4, 0)), r"a\.xml: .* normalized"),
        ("a.txt", "0.1 0.1 0.3 0.1 0.3 0.3 0.1 0.3 ship 0", r"a\.txt: .* normalized"),
        ("val.json", build_coco({"bbox": [10, 20, 40, 44], "area": 720}), "bbox is .x1, y1, x2, y2"),
        (
            "val.json",
            build_coco({"bbox": [20, 30, 20, 20], "segmentation": [[10, 20, 30, 20, 30, 40]]}),
            "bbox is .cx, cy",
        ),
        ("val.json", build_coco(*({"bbox": [x, 9, x + 5, 14]} for x in (9, 60, 70, 80))), "3 of 4 exceed"),
        ("a.txt", "".join(f"0 0.{x} 0.1 0.{x}5 0.2\n" for x in (1, 7, 8, 9)), "3 of 4 exceed"),
        ("val.json", build_coco({"bbox": [1, 2, 3, 4], "bbox_mode": 2}), "bbox_mode is 2"),
        ("val.json", build_coco({"bbox": [1, 2, 3, 4], "iscrowd": 1}), "every annotation has iscrowd=1"),
        ("val.json", build_coco({"bbox": [1, 2, 3, 4], "image_id": "a"}), "image_id a is not among"),
        (
            "a.xml",
            build_voc_xml(*(("car", 20 + x, 30, 8, 8, 0) for x in range(10))),
            "10 of 10 boxes have swapped",
        ),
        ("a.xml", build_voc_xml(("car", 90, 90, 150, 120, 0), size_wh=(200, 160)), "declares 200×160"),
        (
            "a.xml",
            build_voc_xml(*(("car", x, 9, 40, 30, 0) for x in range(10)), size_wh=(50, 40)),
            "declares 50×40",
        ),
        ("a.xml", "<annotation><item><xmin>1</xmin></item></annotation>", "no <object>"),
        ("a.txt", "1 2 9 2 9 8 1 8 ship 0 checked", "'checked' follows the difficult flag"),
        ("labels.json", "", "not valid JSON"),
        ("a.txt", "(56,47),(63,57),1\n", "line 1: this is not a row of coordinates"),
        ("a.txt", f"{YOLO_ROW} 0.4 0.4 2 0.6 0.6 1", "kpt_shape"),
    ],
)
def test_coordinates_that_contradict_the_format_are_rejected(root, name, content, message):
    write_file(root / name, content)
    with pytest.raises(UserError, match=message):
        load_valid_dataset(root)


@pytest.mark.parametrize("seed", range(5))
def test_valid_coco_boxes_of_any_size_are_accepted(root, seed):
    generator = np.random.default_rng(seed)
    origins = generator.uniform(0, 2 * 2**seed, (12, 2))
    sizes = generator.uniform(0.1, (100, 80) - origins)
    rows = [{"bbox": box, "area": box[2] * box[3]} for box in np.hstack([origins, sizes]).tolist()]
    (image,) = load_valid_dataset(write_file(root / "val.json", build_coco(*rows)))
    np.testing.assert_allclose(image.objects.boxes, np.hstack([origins, origins + sizes]))


def test_rle_crowd_beside_objects_is_a_region_unless_cvat_wrote_it(root):
    cvat_mask = RLE_CROWD | {"bbox": [5, 5, 5, 5], "attributes": {"occluded": False}}
    (image,) = load_dataset(
        write_file(root / "val.json", build_coco({"bbox": [9, 9, 9, 9]}, RLE_CROWD, cvat_mask))
    )
    assert image.objects.ignore_types.tolist() == [IgnoreType.NONE, IgnoreType.REGION, IgnoreType.NONE]


def test_voc_reads_nested_objects_and_repeated_boxes(root):
    box = "<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
    element = f"<object><name>car</name>{box.format(1)}{box.format(5)}</object>"
    write_file(root / "a.xml", f"<annotation><objects>{element}</objects></annotation>")
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": [("car", 1, 2, 30, 40), ("car", 5, 2, 30, 40)]}


def test_class_names_are_normalized_to_nfc(root):
    write_file(root / "a.xml", build_voc_xml(("ve\u0301lo", 1, 2, 30, 40, 0)))
    assert load_dataset(root).classes == ["v\u00e9lo"]


def test_yolo_file_with_only_a_column_header_has_no_objects(root):
    write_file(root / "a.txt", "class x y w h\n")
    assert get_boxes_by_image(load_dataset(root)) == {"a.png": []}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("names:\ncar\nvan\n\n", ["car", "van"]),
        ("0 label\n1: big van\n", ["label", "big van"]),
        ("1 euro\n2 euro\n", ["1 euro", "2 euro"]),
        ("car\n\nvan\n\nbus\n", ["car", "van", "bus"]),
    ],
)
def test_class_list_gives_names_in_id_order(tmp_path, text, expected):
    assert read_class_names(write_file(tmp_path / "classes.txt", text)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("classes.txt", "label\nbottle\ncap\n", "line 1: 'label' could be a header"),
        ("classes.txt", "car\nvan\n\nbus\n", "line 3: an empty line"),
        ("data.yaml", "", "has no keys"),
        ("train.txt", "", "names none of the annotated images"),
        ("data.yaml", "nc: 3\nnames: [car van, bus]", "nc is 3, but names has 2"),
    ],
)
def test_ambiguous_or_empty_metadata_file_is_rejected(root, name, text, message):
    write_file(root / "a.txt", YOLO_ROW)
    write_file(root / name, text)
    with pytest.raises(UserError, match=message):
        load_dataset(root)
