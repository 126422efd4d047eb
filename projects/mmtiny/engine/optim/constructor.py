"""Builds the parameter groups, the optimizer and its wrapper."""

from collections import defaultdict
from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from mmtiny.engine.optim.wrapper import MixedPrecisionOptimWrapper
from mmtiny.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIMIZERS

FUSED_OPTIMIZERS = ("Adam", "AdamW", "MuonAdamW", "SGD")
# Fused SGD leaves its momentum uninitialized if float16 overflows in the first step, as it usually does.
FLOAT16_FUSED_OPTIMIZERS = ("Adam", "AdamW")
DEFAULT_PARAMWISE_CFG = {
    "norm_decay_mult": 0,
    "bias_decay_mult": 0,
    "flat_decay_mult": 0,
    "bypass_duplicate": True,
}


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class TinyOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Builds a `MixedPrecisionOptimWrapper` over `build_parameter_groups`, split further by `paramwise_cfg`.

    `optim_wrapper_cfg` holds `optimizer` and the wrapper's arguments.
    """

    def __call__(self, model: nn.Module) -> MixedPrecisionOptimWrapper:
        wrapper_options = {key: value for key, value in self.optim_wrapper_cfg.items() if key != "type"}
        groups = build_parameter_groups(model)
        if self.paramwise_cfg:
            groups = self._split_groups(model, groups)
        is_float16 = wrapper_options.get("dtype") == torch.float16
        fused_types = FLOAT16_FUSED_OPTIMIZERS if is_float16 else FUSED_OPTIMIZERS
        defaults = {"fused": True} if self.optimizer_cfg["type"] in fused_types else {}
        optimizer = OPTIMIZERS.build({**defaults, **self.optimizer_cfg, "params": groups})
        for group in optimizer.param_groups:
            group["lr"] *= group.get("lr_mult", 1)
        return MixedPrecisionOptimWrapper(optimizer, **wrapper_options)

    def _split_groups(self, model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """One group per kind, `lr_mult` and weight decay. MMEngine's one per parameter would be slower."""
        # With a base learning rate of 1, each resulting `lr` is the multiplier.
        base_options = {"lr": 1.0, "weight_decay": self.base_wd or 0.0}
        constructor = DefaultOptimWrapperConstructor(
            {"optimizer": base_options}, DEFAULT_PARAMWISE_CFG | self.paramwise_cfg
        )
        entries: list[dict[str, Any]] = []
        constructor.add_params(entries, model)
        options_by_parameter = {entry["params"][0]: base_options | entry for entry in entries}
        parameters_by_key = defaultdict(list)
        for group in groups:
            for parameter in group["params"]:
                options = options_by_parameter[parameter]
                parameters_by_key[group["kind"], options["lr"], options["weight_decay"]].append(parameter)
        return [
            {"kind": kind, "params": parameters, "lr_mult": lr_mult, "weight_decay": weight_decay}
            for (kind, lr_mult, weight_decay), parameters in parameters_by_key.items()
        ]


def build_optim_wrapper(model: nn.Module, config: dict[str, Any]) -> MixedPrecisionOptimWrapper:
    """Build the wrapper from a config's `optim_wrapper`, which may also have `dtype`."""
    options = dict(config)
    paramwise_cfg = options.pop("paramwise_cfg", None)
    return TinyOptimWrapperConstructor(options, paramwise_cfg)(model)


def build_parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Assign each trainable parameter to "weights", "scales" or "biases". Only "weights" have weight decay.

    MMYOLO's constructor collects only `weight` and `bias`, so layer scales would not be trained.
    """
    weights, scales, biases = [], [], []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim > 1:
            weights.append(parameter)
        elif name.endswith("bias"):
            biases.append(parameter)
        else:
            scales.append(parameter)
    return [
        {"kind": "weights", "params": weights},
        {"kind": "scales", "params": scales, "weight_decay": 0.0},
        {"kind": "biases", "params": biases, "weight_decay": 0.0},
    ]
