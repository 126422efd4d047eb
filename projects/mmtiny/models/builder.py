"""Model construction from trusted configs, and from the untrusted configs in checkpoints."""

from copy import deepcopy
from typing import Any

from mmengine.config import ConfigDict
from mmengine.registry import MODELS as ROOT_MODELS
from mmengine.registry import TASK_UTILS as ROOT_TASK_UTILS
from torch import nn

from mmtiny.compat import mmdet_patches
from mmtiny.compat.mmdet_patches import keep_geometry_in_float32
from mmtiny.compat.torch_convolutions import guard_convolutions
from mmtiny.errors import UserError
from mmtiny.models.dense_heads.base import is_dense
from mmtiny.models.dense_heads.dfl_head import DFLHead
from mmtiny.registry import MODELS, register_models
from mmtiny.utils.config_tree import iter_nested_dicts

UPSTREAM_PACKAGES = ("mmengine", "mmcv", "mmdet", "mmyolo", "mmrotate")
SINGLE_STAGE_FAMILIES = (
    "atss",
    "ddod",
    "fcos",
    "fovea",
    "fsaf",
    "gfl",
    "paa",
    "rtmdet",
    "yolo",
    "yolof",
    "yolox",
)
# Other upstream modules register types whose constructors execute config files, unpickle or download.
SAFE_UPSTREAM_MODULES = (
    "mmcv.cnn.",
    "mmengine.utils.dl_utils.parrots_wrapper.",
    "mmyolo.models.",
    *(
        f"mmdet.models.{subpackage}."
        for subpackage in ("backbones", "necks", "layers", "losses", "roi_heads")
    ),
    "mmrotate.models.losses.",
    *(
        f"{package}.models.task_modules.{subpackage}."
        for package in ("mmdet", "mmrotate")
        for subpackage in ("assigners", "coders", "prior_generators", "samplers")
    ),
    *(
        f"mmdet.models.detectors.{name}."
        for name in (
            *SINGLE_STAGE_FAMILIES,
            "single_stage",
            "retinanet",
            "faster_rcnn",
            "mask_rcnn",
            "cascade_rcnn",
        )
    ),
    *(f"mmdet.models.dense_heads.{name}_head." for name in (*SINGLE_STAGE_FAMILIES, "retina", "rpn")),
)
# mmcv resolves these names in `mmcv.ops`, not in a registry.
MMCV_OPERATORS = ("nms", "nms_rotated", "RoIAlign")
WEIGHT_LOADING_KEYS = ("init_cfg", "pretrained")


def build_model(config: dict[str, Any]) -> nn.Module:
    """Build a model from a trusted config, which may import and construct anything."""
    _register_required_modules(config)
    try:
        model = MODELS.build(ConfigDict(deepcopy(config)))
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise UserError(f"Cannot build the model from its config: {error}") from error
    keep_geometry_in_float32(model, excluded_type=DFLHead)
    guard_convolutions(model, has_small_feature_maps=not is_dense(model))
    return model


def _register_required_modules(config: dict[str, Any]) -> None:
    register_models()
    mmdet_patches.install_cuda_fallbacks()
    if any(str(node.get("type")).startswith("mmrotate.") for node in iter_nested_dicts(config)):
        mmdet_patches.register_mmrotate_modules()


def build_stored_model(config: dict[str, Any], source: object) -> nn.Module:
    """Build a model from a checkpoint's config, using only allowlisted types and without imports or downloads.

    `source` names the checkpoint in errors.
    """
    _register_required_modules(config)
    config = deepcopy(config)
    allowed_types = _get_allowed_types()
    allowed_scopes = (*UPSTREAM_PACKAGES, "mmtiny")
    for node in iter_nested_dicts(config):
        for key in WEIGHT_LOADING_KEYS:
            node.pop(key, None)
        type_name = node.get("type", "BN")  # A node without a type is checked for its scope only.
        scope = node.get("_scope_", "mmtiny")
        if not isinstance(type_name, str) or type_name not in allowed_types or scope not in allowed_scopes:
            raise UserError(
                f"{source}: module type {type_name!r} (scope {scope!r}) is not in the allowlist for checkpoint "
                "configs. For a custom module, pass its config file as `config`, or run `test CONFIG WEIGHTS`."
            )
    return build_model(config)


def _get_allowed_types() -> set[str]:
    """Reads `module_dict` directly, because `Registry.get` imports any dotted name."""
    allowed_types = set(MMCV_OPERATORS)
    denied_types: set[str] = set()
    for root in (ROOT_MODELS, ROOT_TASK_UTILS):
        for registry in (root, *root.children.values()):
            for name, constructor in registry.module_dict.items():
                type_names = allowed_types if _is_safe_module(constructor.__module__) else denied_types
                type_names.update((name, f"{registry.scope}.{name}"))
    return allowed_types - denied_types


def _is_safe_module(module_name: str) -> bool:
    is_upstream = module_name.partition(".")[0] in UPSTREAM_PACKAGES
    return not is_upstream or f"{module_name}.".startswith(SAFE_UPSTREAM_MODULES)
