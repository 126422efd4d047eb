"""AID-YOLO's box loss: the weight of NWD, and its units."""

_base_ = ["aid_yolo_table2.py"]
models = [
    "aid_yolo_ciou",
    "aid_yolo_nwd20",
    "aid_yolo_nwd50",
    "aid_yolo",
    "aid_yolo_nwd100",
    "aid_yolo_stride_units",
]
