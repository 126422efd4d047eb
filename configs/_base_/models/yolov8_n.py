"""YOLOv8n, the baseline of AS-YOLO."""

# None is a placeholder for a value that mmtiny.config derives from the dataset.
model = dict(
    type="mmyolo.YOLODetector",
    use_syncbn=False,
    data_preprocessor=dict(type="mmtiny.PixelPreprocessor", keep_labels_on_cpu=True),
    backbone=dict(type="mmyolo.YOLOv8CSPDarknet", input_channels=None, deepen_factor=0.33, widen_factor=0.25),
    neck=dict(type="mmtiny.PAFPN", in_channels=[64, 128, 256], out_channels=[64, 128, 256]),
    bbox_head=dict(
        type="mmtiny.DFLHead",
        head_module=dict(type="mmyolo.YOLOv8HeadModule", num_classes=None, in_channels=[64, 128, 256]),
        loss_cls=dict(type="mmdet.CrossEntropyLoss", use_sigmoid=True, loss_weight=0.5),
        loss_bbox=dict(type="mmtiny.CIoULoss", loss_weight=7.5),
        loss_dfl=dict(type="mmdet.DistributionFocalLoss", loss_weight=1.5),
    ),
    train_cfg=dict(assigner=dict(type="mmtiny.SparseTaskAlignedAssigner", topk=10, alpha=0.5, beta=6.0)),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, nms=dict(iou_threshold=0.7), max_per_img=1000),
)
