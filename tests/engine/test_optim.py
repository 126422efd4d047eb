"""The optimizer wrapper and constructor, Muon, EMA and the micro-batch size."""

from types import SimpleNamespace

import pytest
import torch
from mmengine import optim as mmengine_optim

from helpers import build_named_model
from mmtiny.engine.autotune import estimate_max_batch_size
from mmtiny.engine.hooks import ProgressEMAHook
from mmtiny.engine.optim.constructor import build_optim_wrapper
from mmtiny.engine.optim.muon import MuonAdamW, orthogonalize_matrices


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_gradient_accumulation_matches_full_batch_step(accumulation_steps):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight)
    torch.nn.init.ones_(model.bias)
    optimizer = {"type": "SGD", "lr": 0.01, "weight_decay": 0.5}
    wrapper = build_optim_wrapper(
        model, {"optimizer": optimizer, "loss_scale": 8, "accumulative_counts": accumulation_steps}
    )
    for micro_batch in torch.arange(8.0).reshape(accumulation_steps, -1, 1):
        wrapper.update_params(model(micro_batch).mean())
    # The gradients are the mean input, 3.5, and 1. Only the weight decays, and only once.
    assert (model.weight.item(), model.bias.item()) == pytest.approx(
        (1 - 0.01 * (8 * 3.5 + 0.5), 1 - 0.01 * 8)
    )


def test_max_batch_size_is_inversely_proportional_to_pixel_count():
    batch_size_at_640, batch_size_at_160 = (
        estimate_max_batch_size(build_named_model("aid_yolo"), {"img": torch.empty(size, size, 3)}, None)
        for size in (640, 160)
    )
    assert 1 <= batch_size_at_640 < 8
    assert 16 * batch_size_at_640 <= batch_size_at_160 < 16 * (batch_size_at_640 + 1)


def test_ema_matches_hand_computed_values():
    runner = SimpleNamespace(network=torch.nn.Linear(1, 1))
    hook = ProgressEMAHook(window=1, max_steps=3)
    hook.attach_network(runner.network)
    hook.before_train(runner)
    averages = []
    for runner.iter, value in enumerate([3, 5, 10, 12]):
        torch.nn.init.constant_(runner.network.weight, value)
        hook.after_train_iter(runner)
        averages.append(hook.ema_model.weight.item())
    assert averages == pytest.approx([3, 4, 6, 8])


@pytest.mark.parametrize("shape", [(2, 16, 80), (2, 80, 16)])
def test_orthogonalization_approximates_polar_factor(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    singular_value_matrix = left.mT @ orthogonalize_matrices(matrices).float() @ right.mT
    assert (singular_value_matrix - torch.eye(16)).abs().max() < 0.35


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_step_matches_torch_optimizers(layout):
    torch.manual_seed(0)
    shapes = [(16, 8, 3, 3), (16, 8, 3, 3), (32, 1, 7, 7), (4, 32, 1, 1)]
    actual = [torch.zeros(shape).to(memory_format=layout).requires_grad_() for shape in shapes]
    expected = [torch.zeros(shape).flatten(1).requires_grad_() for shape in shapes]
    settings = {"lr": 0.1, "weight_decay": 0.5}
    optimizers = [
        MuonAdamW(actual, momentum=0.9, **settings),
        torch.optim.Muon(expected[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(expected[2:], **settings),
    ]
    for _ in range(3):
        for kernel, matrix in zip(actual, expected, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for kernel, matrix in zip(actual, expected, strict=True):
        assert (kernel.flatten(1) - matrix).norm() < 0.04 * matrix.norm()


def test_registered_constructor_applies_paramwise_cfg():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    config = {
        "constructor": "mmtiny.TinyOptimWrapperConstructor",
        "optimizer": {"type": "SGD", "lr": 1.0, "weight_decay": 0.25},
        "paramwise_cfg": {"bias_lr_mult": 2},
    }
    groups = mmengine_optim.build_optim_wrapper(model, config).optimizer.param_groups
    actual = [(group["kind"], len(group["params"]), group["lr"], group["weight_decay"]) for group in groups]
    assert actual == [("weights", 2, 1, 0.25), ("biases", 2, 2, 0)]
