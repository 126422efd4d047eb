"""`mmtiny data convert`: round trips between formats, tiling, and DICOM input."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

import mmtiny
from helpers import (
    build_coco_dict,
    get_boxes_by_image,
    load_dataset,
    write_dicom,
    write_file,
    write_geotiff,
    write_image,
)
from mmtiny.errors import UserError
from mmtiny.io.declared_pixel_sizes import PixelSizeReader
from mmtiny.io.image_reader import read_pixels
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.privacy import SOURCES_FILE, read_sources
from mmtiny.structures.instances import IgnoreType

FORMATS = ["coco", "yolo", "voc", "dota"]
CATEGORIES = {3: "small car", 7: "<Лодка> & 船", 8: "no"}
COCO_BOXES = st.tuples(
    st.sampled_from([3, 7, 8]),
    st.floats(0, 19_000),
    st.floats(0, 4),
    st.floats(0.5, 999),
    st.floats(0.5, 3.9),
)


@given(
    st.lists(COCO_BOXES, min_size=1, max_size=5, unique_by=lambda row: round(row[1])),
    st.permutations(FORMATS),
)
def test_boxes_are_preserved_through_all_formats_in_any_order(rows, formats):
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "source"
        for split, split_rows in (("train", rows), ("val", [])):
            write_image(source / split / "a b.png", (20_000, 8))
            write_file(
                source / f"{split}.json", build_coco_dict({"a b.png": split_rows}, CATEGORIES, (20_000, 8))
            )
        categories = CATEGORIES
        tolerance = 0.01
        for output_format in formats:
            if output_format == "dota":
                categories = {key: value.replace(" ", "-") for key, value in CATEGORIES.items()}
            if output_format == "voc":  # Integer coordinates from 1, with a positive width and height.
                tolerance = 1.51
            mmtiny.convert_data(source, Path(directory) / output_format, output_format)
            source = Path(directory) / output_format
            dataset = load_dataset(source)
            (train_image,) = dataset.splits["train"]
            (val_image,) = dataset.splits["val"]
            assert [dataset.classes[label] for label in train_image.objects.labels] == [
                categories[row[0]] for row in rows
            ]
            expected = [(x, y, x + width, y + height) for _, x, y, width, height in rows]
            np.testing.assert_allclose(train_image.objects.boxes, expected, atol=tolerance, rtol=0)
            assert len(val_image.objects) == 0
            assert dataset.diagnostics == {}


@pytest.fixture
def dota_dataset(tmp_path):
    """One image with an oriented box, a difficult box and an ignore region."""
    write_image(tmp_path / "source/images/a.png")
    rows = ["5 0 9 4 5 8 1 4 ship 0", "11 2 19 2 19 8 11 8 ship 1", "21 2 29 2 29 8 21 8 ignore 0"]
    return write_file(tmp_path / "source/labelTxt/a.txt", "\n".join(rows)).parents[1]


@pytest.mark.parametrize("output_format", ["coco", "voc", "dota"])
def test_difficult_flags_and_ignore_regions_are_preserved(dota_dataset, tmp_path, output_format):
    mmtiny.convert_data(dota_dataset, tmp_path / "out", output_format)
    (image,) = load_dataset(tmp_path / "out", load_polygons=True)
    assert image.objects.ignore_types.tolist() == [IgnoreType.NONE, IgnoreType.DIFFICULT, IgnoreType.REGION]
    assert output_format == "voc" or image.objects.outlines[0].tolist() == [[5, 0], [9, 4], [5, 8], [1, 4]]


def test_yolo_conversion_reports_unsupported_annotations(dota_dataset, tmp_path):
    warnings = "\n".join(mmtiny.convert_data(dota_dataset, tmp_path / "out", "yolo"))
    assert all(text in warnings for text in ("YOLO has none: 1", "no flag: 1", "horizontal boxes: 2"))


def test_pycocotools_reads_the_coco_output(synthetic_dataset, tmp_path):
    mmtiny.convert_data(synthetic_dataset, tmp_path / "out", "coco")
    coco = COCO(tmp_path / "out/annotations/val.json")
    assert len(coco.anns) == sum(
        len(image.objects) for image in load_dataset(synthetic_dataset).splits["val"]
    )
    assert all((tmp_path / "out/images/val" / image["file_name"]).is_file() for image in coco.imgs.values())


@pytest.mark.parametrize(
    ("dtype", "band_count"), [(np.uint8, 3), (np.uint16, 1), (np.uint8, 4), (np.int16, 5)]
)
def test_tiling_preserves_pixels_and_boxes(tmp_path, dtype, band_count):
    pixels = np.random.default_rng(0).integers(255, size=(64, 100, band_count)).astype(dtype)
    write_geotiff(tmp_path / "source/a.tif", pixels, photometric="minisblack")
    write_file(
        tmp_path / "source/labels.json",
        build_coco_dict({"a.tif": [(1, 5, 5, 10, 10), (1, 60, 20, 10, 10)]}, size_wh=(100, 64)),
    )
    mmtiny.convert_data(tmp_path / "source", tmp_path / "out", "coco", tile=64, overlap=16)
    dataset = load_dataset(tmp_path / "out")
    left_tile, right_tile = dataset
    assert list(get_boxes_by_image(dataset).values()) == [
        [("car", 5, 5, 15, 15), ("car", 60, 20, 64, 30)],
        [("car", 24, 20, 34, 30)],
    ]
    assert left_tile.objects.ignore_types.tolist() == [IgnoreType.NONE, IgnoreType.REGION]
    np.testing.assert_array_equal(
        read_pixels(right_tile.path),
        PreprocessConfig(band_count).read_image(tmp_path / "source/a.tif")[:, 36:],
    )


def test_failed_conversion_overwrites_nothing_and_leaves_no_partial_output(dota_dataset, tmp_path):
    with pytest.raises(UserError, match="is not empty"):
        mmtiny.convert_data(
            dota_dataset, write_file(tmp_path / "existing/keep.txt", "user data").parent, "coco"
        )
    with pytest.raises(UserError, match="never written to"):
        mmtiny.convert_data(dota_dataset, dota_dataset / "out", "coco")
    image = dota_dataset / "images/a.png"
    image.write_bytes(image.read_bytes()[:500])
    with pytest.raises(UserError, match="cannot be read"):
        mmtiny.convert_data(dota_dataset, tmp_path / "out", "coco", tile=64)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["existing", "source"]


@pytest.mark.parametrize("output_format", FORMATS)
def test_tiling_preserves_dota_gsd(tmp_path, output_format):
    write_image(tmp_path / "source/train/images/a.png", (128, 64))
    write_file(
        tmp_path / "source/train/labelTxt/a.txt", "imagesource:GF\ngsd:0.8\n70 5 90 5 90 25 70 25 ship 0"
    )
    mmtiny.convert_data(tmp_path / "source", tmp_path / "out", output_format, tile=64, overlap=0)
    tiles = list(load_dataset(tmp_path / "out"))
    assert [tile.file.stem for tile in tiles] == ["a__1__0___0", "a__1__64___0"]
    assert [PixelSizeReader().read(tile) for tile in tiles] == [(0.8, 0.8, "ground")] * 2


def test_tiling_preserves_georeference(tmp_path):
    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
    write_geotiff(
        tmp_path / "source/a.tif", np.ones((64, 128, 1), np.uint8), crs="EPSG:32633", transform=transform
    )
    mmtiny.convert_data(tmp_path / "source", tmp_path / "out", "yolo", tile=64, overlap=0)
    with rasterio.open(tmp_path / "out/images/all/a__1__64___0.tif") as tile:
        assert tuple(tile.bounds) == (500_032, 4_999_968, 500_064, 5_000_000)
    assert not list((tmp_path / "out").rglob("*.txt"))


@pytest.mark.parametrize(("tile_size", "tiles_per_frame"), [(None, 1), (64, 4)])
@pytest.mark.parametrize("output_format", FORMATS)
def test_dicom_conversion_writes_pseudonyms_and_preserves_pixel_spacing(
    tmp_path, output_format, tile_size, tiles_per_frame
):
    source = tmp_path / "source"
    output_directory = tmp_path / "out"
    rng = np.random.default_rng(0)
    # DICOM stores (row spacing, column spacing) in millimeters, and PixelSize is (x, y) in meters.
    files = [
        ("Doe_Jane/MRN4711.dcm", 2, [0.3, 0.2], (0.0002, 0.0003)),
        ("Roe_John/MRN4712.dcm", 1, [0.5, 0.4], (0.0004, 0.0005)),
    ]
    annotations = {}
    expected_pixel_sizes = {}
    for name, frame_count, spacing_yx, expected_xy in files:
        pixels = rng.integers(256, size=(frame_count, 80, 100), dtype=np.uint8).squeeze()
        path = write_dicom(source / name, pixels, patient_id=Path(name).stem, ImagerPixelSpacing=spacing_yx)
        image_names = [f"{name}#{frame}" for frame in range(frame_count)] if frame_count > 1 else [name]
        annotations |= {image_name: [(1, 5, 5, 10, 10)] for image_name in image_names}
        expected_pixel_sizes[str(path)] = expected_xy
    write_file(source / "labels.json", build_coco_dict(annotations))

    mmtiny.convert_data(source, output_directory, output_format, tile=tile_size)

    source_paths = read_sources(output_directory / SOURCES_FILE)
    assert sorted(source_paths.values()) == sorted(expected_pixel_sizes)
    images = list(load_dataset(output_directory))
    assert len(images) == 3 * tiles_per_frame
    for image in images:
        pseudonym = re.match(r"anon-[0-9a-f]{12}", image.file.name)
        assert pseudonym, image.name
        x, y, plane = PixelSizeReader().read(image)
        assert (x, y) == pytest.approx(expected_pixel_sizes[source_paths[pseudonym[0]]])
        assert plane == "detector"
    identifiers = re.compile(rb"Doe_Jane|Roe_John|MRN471|Secret")
    for path in output_directory.rglob("*"):
        assert not identifiers.search(bytes(path.relative_to(output_directory)))
        if path.is_file() and path.name != SOURCES_FILE:
            assert not identifiers.search(path.read_bytes()), path
