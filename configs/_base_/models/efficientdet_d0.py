"""EfficientDet-D0."""

_base_ = ["retinanet.py"]
preset = "efficientdet"
for key in ("stacked_convs", "feat_channels"):
    del _base_.model.bbox_head[key]
del key
model = dict(
    backbone=dict(name="efficientnet_b0", out_indices=(2, 3, 4)),
    neck=dict(_delete_=True, type="mmtiny.BiFPN", in_channels=[40, 112, 320], out_channels=64, depth=3),
    bbox_head=dict(
        type="mmtiny.EfficientDetHead",
        in_channels=64,
        loss_cls=dict(gamma=1.5),
        loss_bbox=dict(type="SmoothL1Loss", beta=0.1, loss_weight=1.25),
    ),
    train_cfg=dict(assigner=dict(neg_iou_thr=0.5)),
)
