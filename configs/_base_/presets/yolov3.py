"""MMDetection's settings for YOLOv3, whose learning rate assumes a loss summed over 8 images."""

fast = dict(optim_wrapper=dict(optimizer=dict(lr=0.003)))
paper = dict(
    optim_wrapper=dict(
        optimizer=dict(lr=0.001, momentum=0.9, nesterov=False), clip_grad=dict(max_norm=35.0), loss_scale=8
    ),
    lr_schedule=dict(warmup_bias_lr=0),
)
