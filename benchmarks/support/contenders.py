"""Run one workload, of mmtiny or a reference implementation, in its own process so that start-up is timed.

PYTHONPATH=benchmarks python -m support.contenders WORKLOAD WEIGHTS INPUT OUT
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.peers import enable_all_cores, import_ultralytics

SLICE_SIZE = 640
WARMUP_IMAGE_COUNT = 10
TIMED_IMAGE_COUNT = 100


def _load_ultralytics_model(weights: str) -> Any:
    model = import_ultralytics().YOLO(weights, task="detect")
    if weights.endswith(".pt"):
        for event in ("on_predict_start", "on_val_start"):
            model.add_callback(event, enable_all_cores)
    return model


def _list_files(directory: str) -> list[Path]:
    return sorted(Path(directory).iterdir())


def predict_with_ultralytics(args: argparse.Namespace) -> object:
    settings = {"imgsz": args.size, "batch": args.batch, **args.precision}
    results = _load_ultralytics_model(args.weights).predict(
        args.input, stream=True, verbose=False, **settings
    )
    return {result.path: result.boxes.data.tolist() for result in results}


def validate_with_ultralytics(args: argparse.Namespace) -> object:
    settings = {"imgsz": max(args.size), "plots": False, "verbose": False, "project": args.out.parent}
    return _load_ultralytics_model(args.weights).val(data=args.input, **settings).box.map50


def export_with_ultralytics(args: argparse.Namespace) -> object:
    return _load_ultralytics_model(args.weights).export(format="onnx", imgsz=args.size, device="cpu")


def evaluate_with_pycocotools(args: argparse.Namespace) -> object:
    """WEIGHTS is the annotation file, and INPUT the results file."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ground_truth = COCO(args.weights)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(args.input), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats.tolist()


def predict_in_loop(args: argparse.Namespace) -> object:
    from mmtiny import Detector

    detector = Detector(args.weights)
    return [len(detector.predict(path)) for path in _list_files(args.input)]


def predict_all(args: argparse.Namespace) -> object:
    from mmtiny import Detector

    return [len(detections) for detections in Detector(args.weights).predict_all(_list_files(args.input))]


def _predict_sliced(model: Any, image_path: str) -> object:
    from sahi.predict import get_sliced_prediction

    # SAHI's additional pass over the downscaled image would only slow it down.
    result = get_sliced_prediction(
        image_path, model, SLICE_SIZE, SLICE_SIZE, perform_standard_pred=False, verbose=0
    )
    return result.to_coco_predictions()


def predict_with_sahi(args: argparse.Namespace) -> object:
    model = _load_ultralytics_model(args.weights)
    from sahi import AutoDetectionModel

    sahi_model = AutoDetectionModel.from_pretrained("ultralytics", model=model, image_size=SLICE_SIZE)
    return _predict_sliced(sahi_model, args.input)


def predict_with_sahi_and_mmtiny(args: argparse.Namespace) -> object:
    """SAHI's slicing and merging with mmtiny's network."""
    from sahi.models.base import DetectionModel
    from sahi.prediction import ObjectPrediction

    from mmtiny import Detector

    detector = Detector(args.weights)

    class DetectorAdapter(DetectionModel):
        def set_device(self, device: object = None) -> None:
            self.device = "cpu"  # Device detection would import torch.

        def perform_inference(self, image: Any) -> None:
            self.detections = detector.predict(image)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            from sahi.utils.compatibility import fix_full_shape_list, fix_shift_amount_list

            shift = fix_shift_amount_list(shift_amount_list)[0]
            shape = next(iter(fix_full_shape_list(full_shape_list) or ()), None)
            boxes = self.detections.boxes.tolist()
            labels = self.detections.labels.tolist()
            assert self.detections.scores is not None
            scores = self.detections.scores.tolist()
            predictions = [
                ObjectPrediction(
                    box, label, detector.classes[label], score=score, shift_amount=shift, full_shape=shape
                )
                for box, label, score in zip(boxes, labels, scores, strict=True)
            ]
            self._object_prediction_list_per_image = [predictions]

    sahi_model = DetectorAdapter(load_at_init=False, confidence_threshold=detector.score_threshold)
    return _predict_sliced(sahi_model, args.input)


def _measure_latencies(predict: Callable[[str], object], directory: str) -> list[float]:
    """Seconds per image, after the warmup."""
    latencies = []
    for path in _list_files(directory)[: WARMUP_IMAGE_COUNT + TIMED_IMAGE_COUNT]:
        start_time = time.perf_counter()
        predict(str(path))
        latencies.append(time.perf_counter() - start_time)
    return latencies[WARMUP_IMAGE_COUNT:]


def measure_mmtiny_latency(args: argparse.Namespace) -> object:
    from mmtiny import Detector

    return _measure_latencies(Detector(args.weights).predict, args.input)


def measure_ultralytics_latency(args: argparse.Namespace) -> object:
    model = _load_ultralytics_model(args.weights)
    return _measure_latencies(
        lambda path: model.predict(path, imgsz=args.size, verbose=False, **args.precision), args.input
    )


WORKLOADS = {
    "ultralytics_predict": predict_with_ultralytics,
    "ultralytics_val": validate_with_ultralytics,
    "ultralytics_onnx": export_with_ultralytics,
    "ultralytics_latency": measure_ultralytics_latency,
    "pycocotools": evaluate_with_pycocotools,
    "sahi": predict_with_sahi,
    "sahi_mmtiny": predict_with_sahi_and_mmtiny,
    "mmtiny_latency": measure_mmtiny_latency,
    "mmtiny_loop": predict_in_loop,
    "mmtiny_predict_all": predict_all,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("weights")
    parser.add_argument("input")
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", nargs=2, type=int, default=[640, 640], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--half", dest="precision", action="store_const", const={"half": True}, default={})
    args = parser.parse_args()
    args.out.write_text(json.dumps(WORKLOADS[args.workload](args), default=float))


if __name__ == "__main__":
    main()
