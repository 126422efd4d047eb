"""Object-centered crops, with scale and size derived from the box sizes, and Muon."""

recipe = "fast"
image_scale = None  # the resize factor; None derives it from the box sizes
input_size = None  # alternatively, the long side after resizing, in pixels
crop_size = None  # None derives it from the box sizes
batch_size = 16  # samples per optimizer step, across all ranks
train_pipeline = [
    dict(type="ObjectCrop", object_fraction=0.8, class_balance_power=0.5, scale_range=(0.75, 1.3)),
    dict(type="ColourJitter", hue=0.015, saturation=0.4, brightness=0.2),
]
# This batch_size is the maximum micro-batch size per rank; None derives it from the available memory.
train_dataloader = dict(batch_size=None, num_workers=None)
train_cfg = dict(time=None, max_iters=None, max_epochs=None, val_interval=None)
optim_wrapper = dict(
    optimizer=dict(type="MuonAdamW", lr=0.007, betas=(0.9, 0.99), weight_decay=0.05),
    clip_grad=dict(max_norm=10.0),
)
lr_schedule = dict(warmup=0.05, decay_from=0.4, final_ratio=0.01)
auto_scale_lr = dict(enable=False, base_batch_size=16)
