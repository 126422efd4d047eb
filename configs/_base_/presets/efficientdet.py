"""EfficientDet's learning rate, 0.16 for 128 images, and its low weight decay."""

paper = dict(
    optim_wrapper=dict(
        optimizer=dict(lr=0.08, momentum=0.9, nesterov=False, weight_decay=0.00004), loss_scale=1
    ),
    lr_schedule=dict(warmup_bias_lr=0),
)
