"""AID-YOLO's Table 6: DOTA-v1.0, in tiles from `data convert --tile 1024`."""

_base_ = ["aid_yolo_table2.py"]
models = [
    "yolov8_s",
    "retinanet",
    "gfl",
    "faster_rcnn",
    "mobilenetv2",
    "shufflenet",
    "yolov10_s",
    "yolov8_s_ghost",
    "aid_yolo",
]
datasets = [dict(base="dota", root="data/dota_1024")]
convention = "dota"
budget = dict(epochs=100)
cfg_options = {"input_size": 512, "train_dataloader.batch_size": 16}
