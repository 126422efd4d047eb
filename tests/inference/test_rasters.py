import json
import math
import tracemalloc

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

import mmtiny
from helpers import (
    REAL_DATA_ROOT,
    build_coco_dict,
    draw_boxes_image,
    load_dataset,
    needs_real_data,
    write_file,
    write_geotiff,
    write_image,
)
from mmtiny.cli.main import main
from mmtiny.config.derive import derive_config
from mmtiny.config.loader import load_config
from mmtiny.errors import UserError
from mmtiny.io import sources
from mmtiny.io.codecs import tiff
from mmtiny.io.input_paths import build_frame_records
from mmtiny.io.preprocessing import PreprocessConfig

EARTH_RADIUS = 6_378_137


def build_mercator_profile(gsd, west, north):
    return {"crs": "EPSG:3857", "transform": rasterio.Affine(gsd, 0, west, 0, -gsd, north)}


def read_features(output_directory):
    layer = json.loads((output_directory / "predictions.geojson").read_text(encoding="utf-8"))
    assert layer.keys() == {"type", "features"}
    return layer["features"]


def test_geojson_coordinates_have_subpixel_accuracy(oracle_backend, tmp_path):
    backend = oracle_backend()
    boxes = [(10, 20, 40, 60), (3240, 2630, 3270, 2670), (6460, 5270, 6500, 5300)]
    image_path = write_geotiff(
        tmp_path / "a.tif",
        draw_boxes_image((6500, 5300), boxes, (255, 254, 253)),
        **build_mercator_profile(0.5, 1e6, 6e6),
    )
    mmtiny.predict("any", image_path, tmp_path / "out")
    for feature, (left, top, right, bottom) in zip(read_features(tmp_path / "out"), boxes, strict=True):
        (ring,) = feature["geometry"]["coordinates"]
        assert ring[0] == ring[-1]
        assert len(ring) == 5
        assert shapely.LinearRing(ring).is_ccw
        longitude, latitude = np.radians(ring).T
        x = (EARTH_RADIUS * longitude - 1e6) / 0.5
        y = (6e6 - EARTH_RADIUS * np.log(np.tan(np.pi / 4 + latitude / 2))) / 0.5
        assert [x.min(), y.min(), x.max(), y.max()] == pytest.approx([left, top, right, bottom], abs=0.01)
    assert max(map(max, backend.input_sizes)) <= 1536
    preview = Image.open(tmp_path / "out/pictures/a.jpg")
    assert preview.size == (4096, 3340)
    box_intensity, background_intensity = (
        preview.getpixel(point)[0] for point in ((2051, 1670), (3000, 900))
    )
    assert (box_intensity, background_intensity) == pytest.approx((254, 30), abs=4)


def test_box_across_antimeridian_is_split(oracle_backend, tmp_path):
    oracle_backend()
    profile = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.001, 0, 179.95, 0, 0.001, -17)}
    mmtiny.predict(
        "any",
        write_geotiff(tmp_path / "a.tif", draw_boxes_image((100, 80), [(40, 10, 70, 30)]), **profile),
        tmp_path / "out",
    )
    west, east = shapely.geometry.shape(read_features(tmp_path / "out")[0]["geometry"]).geoms
    assert west.bounds == pytest.approx((179.99, -16.99, 180, -16.97))
    assert east.bounds == pytest.approx((-180, -16.99, -179.98, -16.97))
    assert west.exterior.is_ccw
    assert east.exterior.is_ccw


def test_read_gsd_corrects_for_projection_scale(tmp_path):
    north = EARTH_RADIUS * math.log(math.tan(math.radians(45 + 60 / 2)))
    pixels = draw_boxes_image((20, 20), [])
    assert sources.read_gsd(
        write_geotiff(tmp_path / "a.tif", pixels, **build_mercator_profile(1, 0, north))
    ) == pytest.approx(0.5, 0.005)
    geographic_profile = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-5, 0, 10, 0, -1e-5, 0)}
    assert sources.read_gsd(write_geotiff(tmp_path / "b.tif", pixels, **geographic_profile)) == pytest.approx(
        1.11, 0.005
    )
    assert sources.read_gsd(write_image(tmp_path / "c.tif")) is None


@pytest.mark.parametrize(
    ("gsd", "expected_size_hw"), [(0.25, (64, 128)), (0.52, (128, 256)), (1, (256, 512))]
)
def test_input_is_resampled_to_training_gsd(oracle_backend, tmp_path, gsd, expected_size_hw):
    backend = oracle_backend(gsd_range=(0.5, 0.5))
    pixels = draw_boxes_image((256, 128), [(40, 40, 80, 80)])
    detections = mmtiny.Detector("any").predict(
        write_geotiff(tmp_path / "a.tif", pixels, **build_mercator_profile(gsd, 9, 0))
    )
    assert detections.boxes[0] == pytest.approx([40, 40, 80, 80], abs=1)
    mmtiny.Detector("any", gsd=gsd).predict(pixels)
    assert backend.input_sizes == [expected_size_hw, expected_size_hw]
    with pytest.raises(UserError, match="20 times what the model was trained on"):
        mmtiny.Detector("any", gsd=10).predict(pixels)


def test_derived_config_records_gsd_range(tmp_path):
    def derive_preprocess(root, **overrides):
        return derive_config(load_config("speck", overrides=overrides), load_dataset(root))

    for name in ("a", "b"):
        write_geotiff(
            tmp_path / f"geo/train/{name}.tif",
            draw_boxes_image((100, 80), []),
            **build_mercator_profile(0.3, 0, 0),
        )
        write_image(tmp_path / f"dota/train/images/{name}.png")
        write_file(
            tmp_path / f"dota/train/labelTxt/{name}.txt",
            "imagesource:GF\r\ngsd:0.8\r\n1 1 21 1 21 21 1 21 car 0",
        )
    write_file(tmp_path / "geo/train.json", build_coco_dict({"a.tif": [(1, 5, 5, 20, 20)], "b.tif": []}))
    assert derive_preprocess(tmp_path / "geo").gsd_range == pytest.approx((0.3, 0.3), 0.005)
    assert derive_preprocess(tmp_path / "dota", image_scale=2).gsd_range == pytest.approx((0.4, 0.4))
    for name in ("a", "b"):
        write_file(tmp_path / f"dota/train/labelTxt/{name}.txt", "gsd:null\n1 1 21 1 21 21 1 21 car 0")
    assert derive_preprocess(tmp_path / "dota").gsd_range is None
    declared = derive_preprocess(tmp_path / "dota", **{"dataset.gsd": 5})
    assert declared.gsd_range == (5, 5)
    assert declared.max_train_image_size == 100


@pytest.mark.parametrize("bands", [None, (5, 1, 2), (4,)])
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_window_read_matches_crop_of_full_image(tmp_path, monkeypatch, bands, dtype):
    monkeypatch.setattr(tiff, "VALUES_PER_STRIP", 100_000)
    pixels = np.random.default_rng(0).gamma(2, 300, (1100, 1000, 5)).astype(dtype) + 1
    pixels[:100, :200] = 0
    pixels[900, 17] = 60_000
    path = write_geotiff(tmp_path / "a.tif", pixels, nodata=0, tiled=True)
    preprocess = PreprocessConfig(len(bands or range(5)), bands=bands)
    window = sources.WindowedRasterSource(build_frame_records("a", path)[0], preprocess).read_window(
        (150, 50, 450, 250), (300, 200)
    )
    np.testing.assert_array_equal(window, preprocess.read_image(path)[50:250, 150:450])
    assert window[60:].std() > 5


def test_multiband_input_requires_valid_band_selection(oracle_backend, tmp_path, capsys):
    oracle_backend()
    pixels = np.dstack(
        [draw_boxes_image((100, 80), [(10 * band, 5, 10 * band + 8, 15)]) for band in range(1, 5)]
    )
    command = [
        "predict",
        "any",
        str(write_geotiff(tmp_path / "a.tif", pixels, photometric="minisblack", alpha="no")),
        "--out",
        str(tmp_path / "out"),
    ]
    assert main(command) == 2
    assert "with --bands" in capsys.readouterr().err
    assert main([*command, "--bands", "5"]) == 2
    assert "bands 1 to 4" in capsys.readouterr().err
    assert main([*command, "--bands", "4,4,4"]) == 0
    annotations = json.loads((tmp_path / "out/predictions.json").read_text())["annotations"]
    assert annotations[0]["bbox"] == [40, 5, 8, 10]


def test_masked_tiles_are_skipped(oracle_backend, tmp_path):
    backend = oracle_backend()
    path = write_geotiff(
        tmp_path / "a.tif", draw_boxes_image((2900, 1500), [(10, 10, 30, 30), (2800, 10, 2830, 30)])
    )
    with rasterio.open(path, "r+") as raster:
        raster.write_mask(np.arange(2900)[None].repeat(1500, 0) < 500)
    assert mmtiny.Detector("any").predict(path).boxes.tolist() == [[10, 10, 30, 30]]
    assert len(backend.input_sizes) == 1


def test_oracle_reaches_map_one_with_tiled_inference(oracle_backend, tmp_path):
    oracle_backend(classes=["car"])
    boxes = [
        (left, top, left + 30, top + 24) for left in range(880, 1130, 37) for top in range(20, 1450, 170)
    ]
    write_geotiff(tmp_path / "val/a.tif", draw_boxes_image((2000, 1500), boxes))
    write_file(
        tmp_path / "val.json",
        build_coco_dict({"a.tif": [(1, *box[:2], 30, 24) for box in boxes]}, size_wh=(2000, 1500)),
    )
    metrics = mmtiny.test("any", tmp_path)
    assert metrics["mAP"] == 1
    assert metrics["precision"] == 1
    assert metrics["boxes"] == len(boxes)


def test_large_dense_raster_uses_bounded_memory(oracle_backend, tmp_path):
    oracle_backend()
    strip = draw_boxes_image(
        (20_000, 400),
        [(left, top, left + 12, top + 12) for left in range(5, 20_000, 80) for top in range(7, 400, 100)],
    )
    profile = {
        "tiled": True,
        "blockysize": 400,
        "compress": "zstd",
        "zstd_level": 1,
        **build_mercator_profile(1, 9, 0),
    }
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 20_000, 20_000, 1, dtype="uint8", **profile
    ) as raster:
        for top in range(0, 20_000, 400):
            raster.write(strip[..., 0], 1, window=((top, top + 400), (0, 20_000)))
    tracemalloc.start()
    detections = mmtiny.Detector("any").predict(tmp_path / "a.tif")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(detections) == len(np.unique(detections.boxes, axis=0)) == 50_000
    assert (detections.boxes[:, 2:] - detections.boxes[:, :2] == 12).all()
    assert peak_bytes < 20_000**2 / 2


def test_truncated_raster_gives_no_partial_result(oracle_backend, tmp_path):
    oracle_backend()
    path = write_geotiff(tmp_path / "in/a.tif", draw_boxes_image((2500, 2500), [(10, 10, 30, 30)]))
    path.write_bytes(path.read_bytes()[:5_000_000])
    write_geotiff(tmp_path / "in/b.tif", draw_boxes_image((100, 80), [(10, 10, 30, 30)]))
    with pytest.raises(UserError, match=r"a\.tif cannot be read"):
        mmtiny.predict("any", tmp_path / "in", tmp_path / "out")
    assert [feature["properties"]["file"] for feature in read_features(tmp_path / "out")] == ["b.tif"]


@needs_real_data
def test_real_geotiff_detections_have_expected_coordinates(tmp_path):
    mmtiny.predict(
        "speck_hit_uav", REAL_DATA_ROOT / "geotiff/rgb_cars_epsg3395.tif", tmp_path, score_threshold=0.05
    )
    corners = np.array([feature["geometry"]["coordinates"][0] for feature in read_features(tmp_path)])
    assert np.abs(corners - (120.982, 14.597)).max() < 0.005
