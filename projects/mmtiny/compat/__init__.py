"""In-memory patches that adapt the OpenMMLab releases to current Python, torch and setuptools."""

from mmtiny.utils.process import pause_gc


def install() -> None:
    """Apply the patches that must precede importing mmdet or mmyolo. Idempotent."""
    # Imported here because they import torch, which inference with an export does not need.
    with pause_gc():
        from mmtiny.compat import inference_apis, mmcv_ops, mmengine_patches

    mmcv_ops.install()
    mmengine_patches.patch_config_paths()
    inference_apis.install()
    mmengine_patches.patch_module_loaders()
    mmengine_patches.filter_upstream_warnings()
