"""Merging detections between overlapping rasters."""

import numpy as np
import pytest
from rasterio.crs import CRS

from helpers import build_instances
from mmtiny.inference.jobs.map_merging import MapLayer, merge_map_layers
from mmtiny.io.georeference import Georeference
from mmtiny.ops.boxes import points_to_xyxy
from mmtiny.structures.image import ImageRecord


def build_layer(
    name, boxes, scores, left=0, top=0, labels=None, epsg=32633, origin_x=500_000, pixel_size=0.1
):
    """A 100x100 px raster whose corner is `left` and `top` pixels from the origin."""
    affine = np.array(
        [[pixel_size, 0, origin_x + left * pixel_size], [0, -pixel_size, 40 - top * pixel_size]]
    )
    detections = build_instances(boxes, labels or [0] * len(boxes), scores=scores)
    image = ImageRecord(name, detections, size_wh=(100, 100))
    return MapLayer.from_image(image, Georeference(affine, CRS.from_epsg(epsg), (100, 100)))


def merge_to_boxes(*layers):
    return [points_to_xyxy(layer.quads).round(2).tolist() for layer in merge_map_layers(layers)]


@pytest.mark.parametrize("options", [{}, {"epsg": 4326, "origin_x": 180 - 65e-6, "pixel_size": 1e-6}])
def test_higher_score_is_kept_in_utm_and_across_antimeridian(options):
    west = build_layer("west", [[60, 10, 70, 20], [10, 10, 20, 20]], [0.6, 0.5], **options)
    east = build_layer("east", [[11, 10, 21, 20]], [0.9], left=50, **options)
    assert merge_to_boxes(west, east) == [[[10, 10, 20, 20]], [[11, 10, 21, 20]]]


def test_complete_box_is_kept_over_higher_scoring_fragment():
    west = build_layer("west", [[96, 10, 100, 20]], [0.9])
    east = build_layer("east", [[46, 10, 66, 20]], [0.5], left=50)
    assert merge_to_boxes(west, east) == [[], [[46, 10, 66, 20]]]


def test_fragments_longer_than_overlap_are_joined():
    west = build_layer("west", [[60, 10, 100, 20]], [0.9])
    east = build_layer("east", [[0, 10, 40, 20]], [0.5], left=90)
    assert merge_to_boxes(west, east) == [[[60, 10, 130, 20]], []]


def test_adjacent_objects_and_other_classes_stay_separate():
    west = build_layer("west", [[60, 10, 70, 20], [64, 10, 74, 20], [60, 50, 80, 70]], [0.9, 0.8, 0.7])
    east = build_layer("east", [[12, 10, 22, 20], [12, 52, 18, 58]], [0.5, 0.5], left=50, labels=[0, 1])
    assert [len(boxes) for boxes in merge_to_boxes(west, east)] == [3, 1]


def test_rasters_without_detections_give_empty_layers():
    assert merge_to_boxes(build_layer("west", [], []), build_layer("east", [], [])) == [[], []]


def test_random_mosaic_counts_each_object_once():
    generator = np.random.default_rng(0)
    origins = np.mgrid[5:330:15, 5:330:15].reshape(2, -1).T + generator.uniform(0, 3, (484, 2))
    mosaic_boxes = np.hstack([origins, origins + 9])
    layers = []
    for left, top in np.mgrid[0:241:60, 0:241:60].reshape(2, -1).T.tolist():
        boxes = (mosaic_boxes - [left, top, left, top] + generator.uniform(-0.5, 0.5, (484, 4))).clip(0, 100)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2] > 4).all(1)]
        layers.append(build_layer(f"{left}_{top}", boxes, generator.random(len(boxes)), left, top))
    assert sum(len(layer.quads) for layer in layers) > 900
    assert sum(map(len, merge_to_boxes(*layers))) == 484
