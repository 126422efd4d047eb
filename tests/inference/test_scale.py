import numpy as np
import pytest
import rasterio

import mmtiny
from helpers import draw_boxes_image, write_geotiff, write_image
from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.inference.scale_estimation import compute_quality
from mmtiny.inference.scale_selection import MAX_SAMPLE_COUNT
from mmtiny.io.declared_pixel_sizes import write_pixel_sizes
from mmtiny.io.input_paths import build_frame_records
from mmtiny.io.pixel_size import PixelSize
from mmtiny.io.preprocessing import PreprocessConfig


def draw_grid(image_size, object_size):
    starts = range(object_size, image_size - 2 * object_size, 4 * object_size)
    boxes = [(x, y, x + object_size, y + object_size) for x in starts for y in starts]
    return draw_boxes_image((image_size, image_size), boxes), len(boxes)


def test_quality_matches_hand_computed_value():
    assert compute_quality(np.array([0.5, 0.5])) == pytest.approx(0.125 * 0.25**3)
    assert compute_quality(np.zeros(0)) == 0


@pytest.mark.parametrize(
    ("image_size", "object_size", "expected_scale"),
    [(640, 40, 0.5), (960, 60, 0.333), (160, 10, 2), (640, 20, 1), (1280, 40, 0.5), (640, 10, 2)],
)
def test_scale_is_estimated_once_per_group(backend, capsys, image_size, object_size, expected_scale):
    pixels, object_count = draw_grid(image_size, object_size)
    detector = mmtiny.Detector("any", score_threshold=0.75)
    assert len(detector.predict(pixels)) == object_count
    assert f"use scale {expected_scale} (estimated" in capsys.readouterr().err
    # An estimate probes up to `MAX_SAMPLE_COUNT` images. Each further image adds only its own input.
    input_counts = []
    for image_count in (MAX_SAMPLE_COUNT, MAX_SAMPLE_COUNT + 2):
        backend.input_sizes.clear()
        results = detector.predict_all([pixels] * image_count)
        assert [len(result) for result in results] == [object_count] * image_count
        input_counts.append(len(backend.input_sizes))
    assert input_counts[1] == input_counts[0] + 2


def test_training_size_is_not_probed(backend):
    mmtiny.Detector("any").predict(draw_grid(320, 40)[0])
    assert backend.input_sizes == [(320, 320)]


def test_estimate_is_retried_after_an_empty_image(backend):
    detector = mmtiny.Detector("any", score_threshold=0.75)
    detector.predict(draw_boxes_image((640, 640), []))
    pixels, object_count = draw_grid(640, 40)
    assert len(detector.predict(pixels)) == object_count


def test_non_square_pixels_are_resampled_per_axis(oracle_backend, tmp_path):
    backend = oracle_backend()
    transform = rasterio.Affine(0.1, 0, 500_000, 0, -0.4, 5_000_000)
    pixels = draw_boxes_image((256, 64), [(40, 10, 120, 30)])
    path = write_geotiff(tmp_path / "a.tif", pixels, crs="EPSG:32633", transform=transform)
    assert mmtiny.Detector("any").predict(path).boxes[0] == pytest.approx([40, 10, 120, 30], abs=1)
    assert backend.input_sizes == [(128, 128)]
    cache = ImageCache(build_frame_records("a", path), PreprocessConfig(1), 1e6, None)
    assert cache[0].shape == (128, 128, 1)


@pytest.mark.parametrize(("plane", "expected_size"), [("detector", 64), ("patient", 128)])
def test_pixel_spacing_applies_only_in_the_training_plane(oracle_backend, tmp_path, plane, expected_size):
    backend = oracle_backend(gsd_range=(4e-4, 4e-4), pixel_size_plane="detector")
    path = write_image(tmp_path / "a.png", (128, 128))
    write_pixel_sizes(tmp_path, {"a.png": PixelSize(2e-4, 2e-4, plane)})
    mmtiny.Detector("any").predict(path)
    assert backend.input_sizes == [(expected_size, expected_size)]
