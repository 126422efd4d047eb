"""Ultralytics 8.1's automatic optimizer for up to 10,000 steps: AdamW at 0.01 / (4 + classes), here for VEDAI's 8."""

paper = dict(
    optim_wrapper=dict(optimizer=dict(type="AdamW", lr=0.000833, betas=(0.9, 0.999), weight_decay=0.0005)),
    lr_schedule=dict(warmup_bias_lr=0),
)
