"""RT-DETR on plain ResNet-50."""

preset = "transformer"
min_crop_size = 320
fixed_input = True
model = dict(
    type="mmdet.SingleStageDetector",
    data_preprocessor=dict(type="mmtiny.PixelPreprocessor"),
    backbone=dict(type="mmtiny.TimmBackbone", name="resnet50", input_channels=None, out_indices=(2, 3, 4)),
    neck=dict(type="mmtiny.HybridEncoder", in_channels=[512, 1024, 2048], out_channels=256),
    bbox_head=dict(
        type="mmtiny.RTDETRHead",
        num_classes=None,
        queries=300,
        sync_cls_avg_factor=True,
        decoder=dict(
            num_layers=6,
            return_intermediate=True,
            post_norm_cfg=None,
            layer_cfg=dict(
                self_attn_cfg=dict(embed_dims=256, num_heads=8, dropout=0.0),
                cross_attn_cfg=dict(embed_dims=256, num_levels=3, dropout=0.0),
                ffn_cfg=dict(embed_dims=256, feedforward_channels=1024, ffn_drop=0.0),
            ),
        ),
        denoising=dict(
            label_noise_scale=0.5, box_noise_scale=1.0, group_cfg=dict(dynamic=True, num_dn_queries=100)
        ),
        loss_cls=dict(type="mmtiny.IoUAwareVarifocalLoss"),
        loss_bbox=dict(type="mmdet.L1Loss", loss_weight=5.0),
        loss_iou=dict(type="mmdet.GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(
            type="mmdet.HungarianAssigner",
            match_costs=[
                dict(type="mmdet.FocalLossCost", weight=2.0),
                dict(type="mmdet.BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="mmdet.IoUCost", iou_mode="giou", weight=2.0),
            ],
        )
    ),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, nms=None, max_per_img=1000),
)
