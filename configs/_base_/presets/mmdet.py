"""For MMDetection's detectors and U-Net, whose losses are means and whose heads have no BatchNorm."""

fast = dict(optim_wrapper=dict(optimizer=dict(lr=0.001)))
paper = dict(
    optim_wrapper=dict(
        optimizer=dict(lr=0.02, momentum=0.9, nesterov=False, weight_decay=0.0001),
        clip_grad=dict(max_norm=35.0),
        loss_scale=1,
    ),
    lr_schedule=dict(warmup_bias_lr=0),
)
