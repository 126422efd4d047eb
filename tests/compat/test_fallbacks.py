"""The replacements for compiled or defective kernels."""

import numpy as np
import pytest
import torch

from helpers import build_named_model
from mmtiny.compat import mmdet_patches
from mmtiny.models.fusion import to_channels_last


def test_focal_loss_fallback_matches_hand_computed_values():
    loss = mmdet_patches._focal_loss(
        torch.zeros(2, 1), torch.tensor([0, 1]), None, gamma=2, alpha=0.25, reduction="none"
    )
    assert loss.flatten().tolist() == pytest.approx(np.log(2) / 4 * np.array([0.25, 0.75]))


def test_strided_pointwise_convolution_has_correct_gradient():
    """torch's kernel for this layer writes out of bounds."""
    layer = to_channels_last(build_named_model("yolov6_n")).backbone.stem.rbr_1x1.conv
    images = torch.rand(4, 192, 192, 3).permute(0, 3, 1, 2)
    for _ in range(30):
        (gradient,) = torch.autograd.grad(layer(images).mean(), layer.weight)
        torch.testing.assert_close(
            gradient[0].flatten(), images[..., ::2, ::2].mean((0, 2, 3)) / 16, atol=1e-4, rtol=0
        )
