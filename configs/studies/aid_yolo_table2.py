"""AID-YOLO's Table 2: the YOLOs on VEDAI 1024."""

models = ["yolov8_s", "yolov5_su", "yolov6_s", "yolov8_m", "yolov8_l", "yolov8_x"]
datasets = ["vedai1024"]
seeds = [0, 1, 2]
recipe = "paper"
convention = "ultralytics"
budget = dict(epochs=300)
cfg_options = dict(input_channels=3)
