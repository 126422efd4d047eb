"""Speck, mmtiny's own detector for small objects: the fastest in training and inference."""

# None is a placeholder for a value that mmtiny.config derives from the dataset.
widths = [16, 32, 48, 96, 128]
model = dict(
    type="mmyolo.YOLODetector",
    use_syncbn=False,
    data_preprocessor=dict(type="mmtiny.PixelPreprocessor", keep_labels_on_cpu=True),
    backbone=dict(
        type="mmtiny.SpeckBackbone", input_channels=None, widths=widths, blocks=[0, 0, 1, 2, 2], levels=None
    ),
    neck=dict(type="mmtiny.SpeckNeck", widths=widths, levels=None, depth=2),
    bbox_head=dict(
        type="mmtiny.DFLHead",
        head_module=dict(type="mmtiny.SpeckHeadModule", num_classes=None, widths=widths, levels=None),
        loss_cls=dict(type="mmdet.CrossEntropyLoss", use_sigmoid=True, loss_weight=1.0),
        loss_bbox=dict(type="mmtiny.CIoULoss", loss_weight=5.0),
        loss_dfl=dict(type="mmdet.DistributionFocalLoss", loss_weight=1.0),
    ),
    train_cfg=dict(
        assigner=dict(type="mmtiny.SparseTaskAlignedAssigner", topk=6, alpha=0.5, beta=2.0),
        min_box_cells=1.5,
        min_iou=0.05,
    ),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, nms=dict(iou_threshold=0.5), max_per_img=1000),
)
del widths  # otherwise it would be a config key whose override has no effect
