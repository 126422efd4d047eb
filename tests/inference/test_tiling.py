import time

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import mmtiny
from helpers import draw_boxes_image
from mmtiny.inference import tiling
from mmtiny.inference.tile_merging import merge_tile_detections


@given(st.integers(1, 20_000), st.integers(8, 700), st.floats(0, 1), st.sampled_from([1, 0.35, 2]))
def test_object_is_complete_in_each_tile_whose_core_contains_its_center(
    width, object_size, relative_position, scale
):
    tiles = tiling.compute_tiles((width, 10), scale, object_size)
    length = min(object_size / scale, width)
    left = relative_position * (width - length)
    containing_tiles = [tile for tile in tiles if tile.core[0] <= left + length / 2 < tile.core[2]]
    assert containing_tiles
    assert all(tile.window[0] <= left and left + length <= tile.window[2] + 1e-6 for tile in containing_tiles)
    assert all(tile.size_wh[0] <= tiling.MAX_TILE_SIZE and tile.window[2] <= width for tile in tiles)
    assert len({tiling.round_up_to_stride(tile.size_wh[0]) for tile in tiles}) == 1


def test_tile_overlap_adds_under_a_quarter_to_image_area():
    tiles = tiling.compute_tiles((8000, 8000), 1, 64)
    assert sum(np.prod(tile.size_wh) for tile in tiles) / 8000**2 < 1.25


def test_objects_at_tile_boundaries_are_detected_once_and_complete(oracle_backend):
    oracle_backend()
    first_tile = tiling.compute_tiles((2000, 2000), 1, 64)[0]
    boundary = int(first_tile.core[2]) - tiling.BOUNDARY_MARGIN_PX
    edge = first_tile.window[2]
    boxes = {
        "across a tile boundary": (boundary - 30, 100, boundary + 30, 140),
        "on the corner of four tiles": (boundary - 20, boundary - 25, boundary + 22, boundary + 20),
        "across a tile's edge": (edge - 20, 200, edge + 20, 240),
        "outer": (boundary - 30, 300, boundary + 30, 360),
        "nested": (boundary - 8, 320, boundary + 12, 340),
        "left of an adjacent pair": (boundary - 30, 400, boundary, 430),
        "right of an adjacent pair": (boundary, 400, boundary + 30, 430),
        "longer than the overlap": (boundary - 400, 500, boundary + 300, 560),
        "adjacent and longer than the overlap": (boundary - 350, 560, boundary + 380, 600),
    }
    pixels = draw_boxes_image((2000, 2000), boxes.values(), range(255, 200, -1))
    detections = mmtiny.Detector("any").predict(pixels)
    assert detections.boxes.tolist() == [list(box) for box in boxes.values()]


@given(st.integers(0, 1500), st.integers(0, 1500), st.integers(4, 1700), st.integers(4, 1700))
def test_fragments_of_any_box_merge_to_original_box(left, top, width, height):
    box = np.array([left, top, min(left + width, 3200), min(top + height, 3200)], float)
    tiles = tiling.compute_tiles((3200, 3200), 1, 64)
    detections_per_tile = []
    for tile in tiles:
        fragment = np.clip(box, np.tile(tile.window[:2], 2), np.tile(tile.window[2:], 2))
        center = (fragment[:2] + fragment[2:]) / 2
        is_in_core = (
            (fragment[2:] > fragment[:2]).all()
            and (center >= tile.core[:2]).all()
            and (center < tile.core[2:]).all()
        )
        detections_per_tile.append(np.array([[*fragment, 0.9, 0]])[: int(is_in_core)])
    assert merge_tile_detections(tiles, detections_per_tile, 0.5).tolist() == [[*box, 0.9, 0]]


def test_blank_tiles_are_skipped(oracle_backend):
    backend = oracle_backend()
    detections = mmtiny.Detector("any").predict(draw_boxes_image((4000, 4000), [(10, 10, 30, 30)]))
    assert detections.boxes.tolist() == [[10, 10, 30, 30]]
    assert len(backend.input_sizes) == 1


def test_large_image_uses_scale_of_resized_training_images(oracle_backend):
    backend = oracle_backend(input_size=320, max_train_image_size=640)
    detector = mmtiny.Detector("any")
    assert detector.predict(draw_boxes_image((6000, 400), [(5000, 100, 5008, 108)])).boxes.tolist() == [
        [5000, 100, 5008, 108]
    ]
    detector.predict(draw_boxes_image((160, 80), [(20, 20, 40, 40)]))
    assert backend.input_sizes[0] == (224, 1088)
    assert backend.input_sizes[-1] == (160, 320)


def test_mixed_size_batches_preserve_input_order(oracle_backend):
    oracle_backend()
    boxes = [(index, 2, index + 9, 12) for index in range(11)]
    images = [draw_boxes_image((100 if index % 5 else 70, 50), [box]) for index, box in enumerate(boxes)]
    assert [tuple(detections.boxes[0]) for detections in mmtiny.Detector("any").predict_all(images)] == boxes


def test_fragments_of_long_diagonal_object_are_merged(oracle_backend):
    oracle_backend()
    pixels = draw_boxes_image((2000, 900), [])
    cv2.line(pixels, (600, 50), (1400, 850), 255, 9)
    rows, columns = np.nonzero(pixels[..., 0] == 255)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert mmtiny.Detector("any").predict(pixels).boxes.tolist() == [expected]


def test_first_backend_call_is_not_concurrent(oracle_backend, monkeypatch):
    backend = oracle_backend()
    events = []
    run_network = backend.run_network

    def run_with_delay(images, low_latency):
        events.append("start")
        time.sleep(0.1)
        events.append("end")
        return run_network(images, low_latency)

    monkeypatch.setattr(backend, "run_network", run_with_delay)
    assert (
        len(list(mmtiny.Detector("any").predict_all([draw_boxes_image((64, 64), [(1, 1, 9, 9)])] * 7))) == 7
    )
    assert events[:2] == ["start", "end"]
