"""Nine detectors on HIT-UAV in ten minutes each: a short schedule, from scratch."""

models = [
    "faster_rcnn",
    "retinanet",
    "gfl",
    "fcos",
    "efficientdet_d0",
    "yolov8_s",
    "aid_yolo",
    "as_yolo",
    "speck",
]
baseline = "yolov8_s"
datasets = ["hit_uav"]
seeds = [0]
budget = dict(time="10m")
