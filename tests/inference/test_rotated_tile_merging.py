import numpy as np
import shapely

from mmtiny.inference.tile_merging import filter_to_tile_core, merge_tile_detections
from mmtiny.inference.tiling import compute_tiles
from mmtiny.ops.boxes import rbox_to_corners
from mmtiny.ops.rotated_boxes import polygons_to_rboxes
from mmtiny.structures.detection_array import build_detection_array, get_quads
from rotated_box_helpers import compute_shapely_iou


def test_merging_keeps_adjacent_rotated_boxes_and_joins_fragments():
    tiles = compute_tiles((2600, 900), 1, 64)
    boundary_x = (tiles[0].window[2] + tiles[1].window[0]) / 2
    adjacent_rboxes = np.array([[boundary_x - 5, 200, 60, 8, 0.7], [boundary_x + 5, 192, 60, 8, 0.7]])
    long_rbox = np.array([[boundary_x, 600, 700, 20, 0.2]])
    detections_per_tile = []
    for tile in tiles:
        fragment = shapely.intersection(
            shapely.Polygon(rbox_to_corners(long_rbox)[0]), shapely.box(*tile.window)
        )
        tile_rboxes = np.vstack([adjacent_rboxes, polygons_to_rboxes([shapely.get_coordinates(fragment)])])
        tile_rboxes[:, :2] -= tile.window[:2]
        detections_per_tile.append(
            filter_to_tile_core(
                tile, build_detection_array(tile_rboxes, np.array([0.9, 0.8, 0.7]), np.zeros(3))
            )
        )
    merged = merge_tile_detections(tiles, detections_per_tile, 0.5)
    assert (
        compute_shapely_iou(get_quads(merged), rbox_to_corners(np.vstack([adjacent_rboxes, long_rbox]))).min()
        > 0.97
    )
