import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from helpers import build_instances
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.ops.boxes import xywh_to_xyxy
from mmtiny.structures.instances import ANY_CLASS, IgnoreType

BOX_A = [0, 0, 10, 10]
BOX_B = [20, 20, 30, 30]
DISTANT_BOX = [60, 60, 70, 70]
LARGE_BOX = [50, 50, 100, 100]  # Contains DISTANT_BOX.


def test_metrics_for_one_true_positive_of_two_objects():
    detections = build_instances([BOX_A], scores=[0.9])
    metrics = evaluate_detections([build_instances([BOX_A, BOX_B])], [detections], ["car"])
    assert metrics["mAP50"] == pytest.approx(51 / 101)
    assert (metrics["precision"], metrics["recall"], metrics["score_threshold"]) == (1, 0.5, 0.9)
    assert metrics["mAP_small"] == pytest.approx(51 / 101)
    assert metrics["mAP_large"] is None


def test_default_score_threshold_maximizes_f1():
    detections = build_instances([BOX_A, DISTANT_BOX, BOX_B, DISTANT_BOX], scores=[0.9, 0.8, 0.7, 0.6])
    metrics = evaluate_detections([build_instances([BOX_A, BOX_B])], [detections], ["car"])
    assert metrics["score_threshold"] == 0.7
    assert metrics["precision"] == pytest.approx(2 / 3)
    assert metrics["recall"] == 1


def test_default_protocol_does_not_limit_detections():
    boxes = [[20 * x, 20 * y, 20 * x + 10, 20 * y + 10] for x in range(40) for y in range(30)]
    detections = build_instances(boxes, scores=np.linspace(1, 0.1, 1200))
    metrics = evaluate_detections([build_instances(boxes)], [detections], ["car"])
    assert metrics["mAP"] == pytest.approx(1)
    assert metrics["recall"] == 1


def test_ap_is_zero_without_detections_and_none_without_ground_truth():
    metrics = evaluate_detections(
        [build_instances([BOX_A])], [build_instances([], scores=[])], ["car", "van"]
    )
    assert (metrics["mAP"], metrics["recall"]) == (0, 0)
    assert metrics["classes"]["van"]["AP"] is None


def test_ap_by_tiny_area_range():
    boxes = [[0, 0, 6, 6], [20, 0, 28, 8], [40, 0, 60, 20]]
    detections = build_instances(boxes[1:], scores=[0.9, 0.8])
    metrics = evaluate_detections([build_instances(boxes)], [detections], ["car"])
    assert [metrics[f"mAP_under_{side}"] for side in (8, 16, 32)] == pytest.approx([0, 51 / 101, 67 / 101])


def test_ignore_region_excludes_detections_of_all_classes():
    ground_truth = build_instances([BOX_A, BOX_A, LARGE_BOX], [0, 1, ANY_CLASS], [0, 0, IgnoreType.REGION])
    detections = build_instances(
        [DISTANT_BOX] * 3 + [BOX_A] * 2, [0, 0, 1, 0, 1], scores=[0.9, 0.9, 0.9, 0.5, 0.5]
    )
    metrics = evaluate_detections([ground_truth], [detections], ["car", "van"])
    assert (metrics["mAP"], metrics["precision"], metrics["boxes"]) == (pytest.approx(1), 1, 2)


@pytest.mark.parametrize(("top_box", "expected_map"), [(LARGE_BOX, 1), (DISTANT_BOX, 0.5)])
def test_difficult_object_ignores_only_its_matched_detection(top_box, expected_map):
    ground_truth = build_instances([BOX_A, LARGE_BOX], [0, 0], [0, IgnoreType.DIFFICULT])
    detections = build_instances([top_box, BOX_A], scores=[0.9, 0.5])
    metrics = evaluate_detections([ground_truth], [detections], ["car"])
    assert metrics["mAP"] == pytest.approx(expected_map)
    assert metrics["recall"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_default_protocol_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    image_ids = range(1, 13)
    ground_truth = []
    detections = []
    annotations = []
    results = []
    for image_id in image_ids:
        box_count = rng.integers(8)
        gt_xywh = rng.uniform(4, 130, (box_count, 4))
        gt_labels = rng.integers(3, size=box_count)
        is_crowd = rng.random(box_count) < 0.15
        predicted_xywh = np.abs(np.repeat(gt_xywh, 2, 0) * rng.normal(1, 0.08, (2 * box_count, 4)))
        predicted_labels = np.where(rng.random(2 * box_count) < 0.8, gt_labels.repeat(2), 0)
        scores = rng.random(2 * box_count).round(1)
        ground_truth.append(build_instances(xywh_to_xyxy(gt_xywh), gt_labels, is_crowd * IgnoreType.REGION))
        detections.append(build_instances(xywh_to_xyxy(predicted_xywh), predicted_labels, scores=scores))
        for box, label, iscrowd in zip(gt_xywh.tolist(), gt_labels.tolist(), is_crowd.tolist(), strict=True):
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
            annotations.append(annotation | {"bbox": box, "area": box[2] * box[3], "iscrowd": iscrowd})
        for box, label, score in zip(
            predicted_xywh.tolist(), predicted_labels.tolist(), scores.tolist(), strict=True
        ):
            results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in image_ids],
        "categories": [{"id": category_id} for category_id in range(3)],
        "annotations": annotations,
    }
    coco.createIndex()
    coco_eval = COCOeval(coco, coco.loadRes(results), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()

    metrics = evaluate_detections(ground_truth, detections, ["a", "b", "c"])
    keys = ("mAP", "mAP50", "mAP75", "mAP_small", "mAP_medium", "mAP_large")
    actual = [-1 if metrics[key] is None else metrics[key] for key in keys]
    assert actual == pytest.approx(coco_eval.stats[:6], abs=1e-9)


def test_out_of_range_label_raises():
    with pytest.raises(ValueError, match="labels 25 to 25"):
        evaluate_detections([build_instances([BOX_A])], [build_instances([BOX_A], [25], scores=[1])], ["a"])
