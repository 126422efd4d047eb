"""For YOLOX and YOLOv6, whose learning rate assumes a mean loss."""

paper = dict(optim_wrapper=dict(clip_grad=dict(max_norm=35.0), loss_scale=1))
