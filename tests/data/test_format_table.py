"""The format table, and custom formats that users register in it."""

import subprocess
import sys

import pytest

import mmtiny
from helpers import build_voc_xml, get_boxes_by_image, load_dataset, write_file, write_image
from mmtiny.data.formats import get_per_image_writers, list_writable_formats, register_format, table
from mmtiny.data.formats.base import AnnotationFormat, InstancesBuilder
from mmtiny.data.formats.base_writer import PerImageWriter, iterate_instances, join_lines
from mmtiny.errors import UserError
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import Diagnostics

EXPECTED_BOXES = {"a.png": [("car", 1, 2, 30, 40)]}


class BoxListWriter(PerImageWriter):
    annotation_path = "labels/{split}/{stem}.boxes"

    def format_image(self, image):
        rows = ([self.classes[label], *map(str, box)] for box, label, *_ in iterate_instances(image))
        return join_lines(map(" ".join, rows))


class BoxList(AnnotationFormat):
    """The example in docs/data.md, with a writer."""

    title = "Box list"
    suffix = "boxes"
    writer = BoxListWriter

    @classmethod
    def matches_file(cls, path, head):
        return True

    def read(self, path):
        builder = InstancesBuilder(path, self.load_polygons)
        for line in path.read_text().splitlines():
            name, *xyxy = line.split()
            builder.add_box([float(value) for value in xyxy], self.classes.get_label(name))
        return [ImageRecord(self.get_image_name(path), builder.build())]


class BoxTable(AnnotationFormat):
    """One CSV file for all images."""

    title = "Box table"
    suffix = "csv"
    per_image = False

    @classmethod
    def matches_file(cls, path, head):
        return head.startswith(b"image,class,xmin")

    def read(self, path):
        builders = {}
        for line in path.read_text().splitlines()[1:]:
            image_name, class_name, *xyxy = line.split(",")
            builder = builders.setdefault(image_name, InstancesBuilder(path, self.load_polygons))
            builder.add_box([float(value) for value in xyxy], self.classes.get_label(class_name))
        return [ImageRecord(name, builder.build()) for name, builder in builders.items()]


@pytest.fixture(autouse=True)
def _isolate_custom_formats(monkeypatch):
    monkeypatch.setattr(table, "CUSTOM_FORMATS", {})
    table.load_plugins.cache_clear()


@pytest.fixture
def root(tmp_path):
    return write_image(tmp_path / "data/a.png").parent


@pytest.mark.parametrize("name", table.BUILT_IN_FORMATS)
def test_table_row_agrees_with_format_class(name):
    entry = table.BUILT_IN_FORMATS[name]
    assert entry.is_writable == (entry.load_class().writer is not None)


def test_listing_writable_formats_does_not_import_numpy():
    code = (
        "import sys; from mmtiny.data.formats import list_writable_formats; "
        "print(*list_writable_formats(), 'numpy' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["coco", "voc", "dota", "yolo", "False"]


def test_registered_per_image_format_is_detected(root):
    write_file(root / "a.boxes", "car 1 2 30 40")
    assert load_dataset(root).format is None
    register_format("boxes")(BoxList)
    dataset = load_dataset(root)
    assert dataset.format is BoxList
    assert get_boxes_by_image(dataset) == EXPECTED_BOXES


def test_registered_dataset_level_format_overrides_unsupported_format(root):
    write_file(root / "val.csv", "image,class,xmin,ymin,xmax,ymax\na.png,car,1,2,30,40\n")
    with pytest.raises(UserError, match="CSV format, which is not supported"):
        load_dataset(root)
    register_format("box_table")(BoxTable)
    dataset = load_dataset(root)
    assert get_boxes_by_image(dataset) == EXPECTED_BOXES
    assert list(dataset.splits) == ["val"]
    assert "box_table" not in list_writable_formats()


def test_conversion_to_registered_format_preserves_boxes(root, tmp_path):
    register_format("boxes")(BoxList)
    write_file(root / "a.xml", build_voc_xml(("car", 1, 2, 30, 40, 0)))
    mmtiny.convert_data(root, tmp_path / "converted", "boxes")
    dataset = load_dataset(tmp_path / "converted")
    assert dataset.format is BoxList
    assert list(get_boxes_by_image(dataset).values()) == list(EXPECTED_BOXES.values())


def test_registered_writer_writes_predictions(root, tmp_path):
    register_format("boxes")(BoxList)
    write_file(root / "a.boxes", "car 1 2 30 40")
    (image,) = load_dataset(root)
    writer = get_per_image_writers()["boxes"](tmp_path / "output", ["car"], Diagnostics())
    writer.write_predictions([("a", image)])
    assert (tmp_path / "output/a.boxes").read_text() == "car 1.0 2.0 30.0 40.0\n"


def test_entry_point_registers_format(root, tmp_path, monkeypatch):
    site = tmp_path / "site"
    write_file(site / "box_plugin-1.0.dist-info/METADATA", "Name: box-plugin\nVersion: 1.0\n")
    write_file(site / "box_plugin-1.0.dist-info/entry_points.txt", "[mmtiny.formats]\nboxes = box_plugin\n")
    module_lines = [
        "from mmtiny.data.formats import register_format",
        f"from {__name__} import BoxList",
        "register_format('boxes')(BoxList)",
    ]
    write_file(site / "box_plugin.py", join_lines(module_lines))
    monkeypatch.syspath_prepend(site)
    write_file(root / "a.boxes", "car 1 2 30 40")
    assert get_boxes_by_image(load_dataset(root)) == EXPECTED_BOXES


@pytest.mark.parametrize(
    ("name", "format_class", "message"),
    [
        ("coco", BoxList, "'coco' is a built-in format"),
        (BoxList, BoxList, "not a lowercase identifier"),
        ("boxes", type("Empty", (AnnotationFormat,), {}), "must define title, suffix, matches_file, read"),
        ("boxes", type("Dotted", (BoxList,), {"suffix": ".boxes"}), "lowercase and no dot"),
    ],
)
def test_invalid_registration_is_rejected(name, format_class, message):
    with pytest.raises(UserError, match=message):
        register_format(name)(format_class)
