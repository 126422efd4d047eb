"""Both papers' stated settings, and YOLOv8's defaults for the unspecified ones."""

recipe = "paper"
input_size = 640
batch_size = 64  # samples per optimizer step, across all ranks
train_pipeline = [
    dict(type="Mosaic", scale_range=(0.5, 1.5), shift=0.1),
    dict(type="ColourJitter", hue=0.015, saturation=0.7, brightness=0.4),
]
# This batch_size is the maximum micro-batch size per rank; None derives it from the available memory.
train_dataloader = dict(batch_size=None, num_workers=None)
train_cfg = dict(
    time=None, max_iters=None, max_epochs=300, val_interval=None, warmup_epochs=3, close_mosaic_epochs=10
)
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=0.01, momentum=0.937, nesterov=True, weight_decay=0.0005),
    clip_grad=dict(max_norm=10.0),
    loss_scale=64,  # YOLOv8's learning rate assumes a loss summed over 64 images
)
lr_schedule = dict(decay_from=0.0, final_ratio=0.01, warmup_bias_lr=0.1, warmup_momentum=0.8)
auto_scale_lr = dict(enable=False, base_batch_size=64)
