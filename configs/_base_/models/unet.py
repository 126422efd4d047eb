"""U-Net as a detector: each connected component of its mask is a box."""

preset = "mmdet"
model = dict(
    type="mmdet.SingleStageDetector",
    data_preprocessor=dict(type="mmtiny.PixelPreprocessor", shapes="masks", keep_labels_on_cpu=True),
    backbone=dict(type="mmtiny.UNetEncoder", input_channels=None, widths=[64, 128, 256, 512, 1024]),
    neck=dict(type="mmtiny.UNetDecoder", in_channels=[64, 128, 256, 512, 1024], widths=[512, 256, 128, 64]),
    bbox_head=dict(type="mmtiny.ComponentHead", in_channels=64, num_classes=None),
    test_cfg=dict(mask_thr=0.5, score_thr=0.001, nms=None, max_per_img=1000),
)
