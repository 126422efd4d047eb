"""AID-YOLO with oriented boxes."""

_base_ = ["aid_yolo.py"]
model = dict(
    data_preprocessor=dict(shapes="oriented"),
    bbox_head=dict(type="mmtiny.OrientedDFLHead", angle_width=32),
    train_cfg=dict(min_box_cells=1.5),  # candidate anchor points come only from the inscribed square
)
