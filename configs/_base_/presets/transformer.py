"""For RT-DETR and TransUNet: low learning rates, strong gradient clipping, and AdamW instead of SGD."""

fast = dict(optim_wrapper=dict(optimizer=dict(lr=0.0007), clip_grad=dict(max_norm=0.1)))
paper = dict(
    optim_wrapper=dict(
        optimizer=dict(type="AdamW", lr=0.0002, weight_decay=0.0001),
        clip_grad=dict(max_norm=0.1),
        loss_scale=1,
    ),
    lr_schedule=dict(warmup_bias_lr=0),
)
