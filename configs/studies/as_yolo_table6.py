"""AS-YOLO's Table 6: against YOLOv8n."""

models = ["yolov8_n", "as_yolo_paper", "as_yolo"]
datasets = ["dsa"]
seeds = [0, 1, 2]
recipe = "paper"
convention = "ultralytics"
budget = dict(epochs=300)
cfg_options = dict(input_channels=3)
