import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import mmtiny
from helpers import build_instances, write_file
from mmtiny.errors import UserError
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.metrics.protocols import IOU_THRESHOLDS, PROTOCOLS, ProtocolName, get_protocol
from mmtiny.ops.boxes import compute_areas, compute_box_intersections, xywh_to_xyxy
from mmtiny.structures.instances import IgnoreType

BOX_A = [0, 0, 10, 10]
BOX_B = [20, 20, 30, 30]
COCO_METRIC_KEYS = ("mAP", "mAP50", "mAP75", "mAP_small", "mAP_medium", "mAP_large")


def evaluate_image(ground_truth, detections, protocol_name):
    return evaluate_detections([ground_truth], [detections], ["car"], protocol=PROTOCOLS[protocol_name])


def sample_crowded_image(rng, box_count):
    """Return ground-truth xywh, predicted xywh and scores, quantized so that overlaps, areas and scores tie."""
    origins = rng.integers(0, 5, (box_count, 2)) * 8
    sizes = rng.choice([8, 16, 24, 32, 40, 96, 104], (box_count, 2))
    gt_xywh = np.c_[origins, sizes]
    copy_count = rng.choice([1, 3, 40], p=[0.5, 0.4, 0.1])
    jitter = rng.integers(-1, 2, (copy_count * box_count, 4)) * rng.choice([0, 2, 4])
    predicted_xywh = np.repeat(gt_xywh, copy_count, 0) + jitter
    return gt_xywh, predicted_xywh, rng.random(len(predicted_xywh)).round(1)


def compute_reference_ap(ground_truth, detections, iou_threshold, protocol_name):
    """Match one detection at a time, and integrate as the benchmark describes."""
    ranked_detections = [
        (score, image_index, box)
        for image_index, instances in enumerate(detections)
        for score, box in zip(instances.scores, instances.boxes, strict=True)
    ]
    ranked_detections.sort(key=lambda detection: -detection[0])
    matched_objects = set()
    is_true_positive = []
    for _, image_index, box in ranked_detections:
        gt_boxes = ground_truth[image_index].boxes
        intersections = compute_box_intersections(box, gt_boxes)
        ious = intersections / (compute_areas(box[None]) + compute_areas(gt_boxes) - intersections)
        is_match = ious.max() > iou_threshold if protocol_name == "voc07" else ious.max() >= iou_threshold
        best_object = (image_index, ious.argmax())
        is_true_positive.append(is_match and best_object not in matched_objects)
        if is_match:
            matched_objects.add(best_object)
    true_positives = np.cumsum(is_true_positive)
    recall = true_positives / sum(map(len, ground_truth))
    precision = true_positives / np.arange(1, len(true_positives) + 1)
    if protocol_name == "voc07":
        return np.mean(
            [precision[recall >= threshold].max(initial=0) for threshold in np.arange(0, 1.1, 0.1)]
        )
    envelope = np.maximum.accumulate(np.r_[1, precision, 0][::-1])[::-1]
    interpolated = np.interp(np.linspace(0, 1, 101), np.r_[0, recall, 1], envelope)
    return (interpolated[1:] + interpolated[:-1]).sum() / 200


@pytest.mark.parametrize(
    ("protocol_name", "half_recall_ap", "perfect_ap", "dense_image_ap"),
    [
        ("default", 51 / 101, 1, 1),
        ("coco", 51 / 101, 1, 26 / 101),
        ("voc07", 6 / 11, 1, 1),
        ("ultralytics", 0.75, 0.995, 0.875),
        ("dota", 6 / 11, 1, 1),
        ("soda", 51 / 101, 1, 1),
    ],
)
def test_ap_matches_hand_computed_values(protocol_name, half_recall_ap, perfect_ap, dense_image_ap):
    dense_boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(400)]
    for gt_boxes, predicted_boxes, expected_ap in (
        ([BOX_A, BOX_B], [BOX_A], half_recall_ap),
        ([BOX_A, BOX_B], [BOX_A, BOX_B], perfect_ap),
        (dense_boxes, dense_boxes, dense_image_ap),
    ):
        detections = build_instances(predicted_boxes, scores=[0.9] * len(predicted_boxes))
        metrics = evaluate_image(build_instances(gt_boxes), detections, protocol_name)
        assert metrics["mAP50"] == pytest.approx(expected_ap)
        assert metrics["convention"] == PROTOCOLS[protocol_name].title


def test_every_protocol_name_has_a_protocol():
    assert list(PROTOCOLS) == list(ProtocolName)


@pytest.mark.parametrize(
    ("name", "expected"), [("COCO", "coco"), ("strict-coco", "coco"), ("Ultralytics 8.1", "ultralytics")]
)
def test_get_protocol_accepts_alternative_spellings(name, expected):
    assert get_protocol(name).name == expected


def test_get_protocol_lists_choices_for_unknown_name():
    with pytest.raises(UserError, match="default, coco, voc07, ultralytics"):
        get_protocol("voc12")


def test_only_coco_protocols_match_next_best_ground_truth():
    ground_truth = build_instances([BOX_A, [2, 0, 12, 10]])
    detections = build_instances([BOX_A, BOX_A], scores=[0.9, 0.8])
    recalls = [evaluate_image(ground_truth, detections, name)["recall"] for name in PROTOCOLS]
    assert recalls == [1, 1, 0.5, 0.5, 0.5, 0.5]


def test_voc07_ignores_all_detections_of_difficult_object():
    ground_truth = build_instances([BOX_A, BOX_B], [0, 0], [0, IgnoreType.DIFFICULT])
    detections = build_instances([BOX_B, BOX_B, BOX_A], scores=[0.9, 0.8, 0.7])
    assert evaluate_image(ground_truth, detections, "voc07")["mAP50"] == pytest.approx(1)


@pytest.mark.parametrize(("protocol_name", "expected_ap"), [("voc07", 0), ("default", 1)])
def test_iou_equal_to_threshold_matches_unless_protocol_is_strict(protocol_name, expected_ap):
    ground_truth = build_instances([BOX_A, BOX_B], [0, 0], [0, IgnoreType.DIFFICULT])
    detections = build_instances([[0, 0, 10, 5]], scores=[0.9])
    assert evaluate_image(ground_truth, detections, protocol_name)["mAP50"] == pytest.approx(expected_ap)


@pytest.mark.parametrize("seed", range(12))
def test_coco_protocol_matches_pycocotools_on_same_files(tmp_path, seed):
    """Covers crowds, empty images, shuffled ids, declared areas, duplicates, out-of-bounds boxes and maxDets."""
    rng = np.random.default_rng(seed)
    annotations = []
    results = []
    image_ids = rng.permutation(200)[:14].tolist()
    for image_id in image_ids:
        gt_xywh, predicted_xywh, scores = sample_crowded_image(rng, rng.choice([0, 1, 4, 12]))
        for box in gt_xywh.tolist():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": int(rng.choice([3, 3, 3, 7])),
                    "bbox": box,
                    "area": box[2] * box[3] * rng.choice([1, 0.6]),
                    "iscrowd": int(rng.random() < 0.15),
                    "ignore": int(box[2] == 24),
                }
            )
        for box, score in zip(predicted_xywh.tolist(), scores.tolist(), strict=True):
            category_id = int(rng.choice([3, 3, 3, 7, 9]))
            results.append({"image_id": image_id, "category_id": category_id, "bbox": box, "score": score})
    images = [
        {"id": image_id, "file_name": f"{image_id}.jpg", "width": 100, "height": 100}
        for image_id in image_ids
    ]
    categories = [{"id": category_id, "name": f"c{category_id}"} for category_id in (3, 7, 9)]
    annotation_file = write_file(
        tmp_path / "data/val.json",
        {"info": {}, "images": images, "categories": categories, "annotations": annotations},
    )
    results_file = write_file(tmp_path / "results.json", results)
    metrics = mmtiny.score(annotation_file, results_file, convention="coco")

    coco = COCO(annotation_file)
    coco_eval = COCOeval(coco, coco.loadRes(json.loads(results_file.read_text())), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    actual = [-1 if metrics[key] is None else metrics[key] for key in COCO_METRIC_KEYS]
    assert actual == pytest.approx(coco_eval.stats[:6], abs=1e-9)


@pytest.mark.parametrize("protocol_name", ["voc07", "ultralytics"])
@given(st.integers(0, 10_000))
def test_ap_matches_sequential_reference(protocol_name, seed):
    rng = np.random.default_rng(seed)
    images = [sample_crowded_image(rng, rng.choice([1, 2, 5])) for _ in range(4)]
    ground_truth = [build_instances(xywh_to_xyxy(gt_xywh)) for gt_xywh, _, _ in images]
    detections = [build_instances(xywh_to_xyxy(xywh[:12]), scores=scores[:12]) for _, xywh, scores in images]
    expected = [compute_reference_ap(ground_truth, detections, iou, protocol_name) for iou in IOU_THRESHOLDS]
    metrics = evaluate_detections(ground_truth, detections, ["car"], protocol=PROTOCOLS[protocol_name])
    assert (metrics["mAP50"], metrics["mAP"]) == pytest.approx((expected[0], np.mean(expected)))
