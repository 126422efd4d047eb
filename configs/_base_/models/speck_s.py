"""A wider and deeper Speck, for longer runs."""

_base_ = ["speck.py"]
widths = [16, 48, 96, 160, 192]
model = dict(
    backbone=dict(widths=widths, blocks=[0, 1, 2, 2, 2]),
    neck=dict(widths=widths),
    bbox_head=dict(head_module=dict(widths=widths)),
)
del widths
