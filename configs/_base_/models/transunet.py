"""TransUNet (ResNet-50 and ViT-B/16) as a detector."""

_base_ = ["unet.py"]
preset = "transformer"
min_crop_size = 320
fixed_input = True
model = dict(
    backbone=dict(
        _delete_=True, type="mmtiny.HybridViTEncoder", name="vit_base_r50_s16_224", input_channels=None
    ),
    neck=dict(in_channels=[64, 256, 512, 768], entry=512, widths=[256, 128, 64, 16], transposed=False),
    bbox_head=dict(in_channels=16),
)
