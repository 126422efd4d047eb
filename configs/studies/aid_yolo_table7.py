"""AID-YOLO's Table 7: SODA-A, in tiles from `data convert --tile 640`."""

_base_ = ["aid_yolo_table2.py"]
models = ["yolov8_s", "yolov9_s", "yolov10_s", "yolov8_s_ghost", "yolov8_s_p2", "aid_yolo"]
datasets = [dict(base="soda_a", root="data/soda_a_640")]
convention = "soda"
budget = dict(epochs=100)
cfg_options = {"train_dataloader.batch_size": 32}
