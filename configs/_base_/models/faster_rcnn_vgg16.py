"""The original Faster R-CNN, on VGG16's last feature map, as in AID-YOLO's Table 5."""

_base_ = ["faster_rcnn.py"]
model = dict(
    backbone=dict(name="vgg16_bn", out_indices=(4,)),
    neck=None,
    rpn_head=dict(
        in_channels=512, feat_channels=512, anchor_generator=dict(scales=[2, 4, 8, 16, 32], strides=[16])
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=512, featmap_strides=[16]),
        bbox_head=dict(in_channels=512, fc_out_channels=4096),
    ),
    train_cfg=dict(rcnn=dict(sampler=dict(num=128))),
    test_cfg=dict(rpn=dict(nms_pre=6000, max_per_img=300)),
)
