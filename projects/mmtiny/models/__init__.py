"""Speck, the baselines, and the modules that several detectors share. Importing this package registers them."""

import mmtiny.registry  # noqa: F401  (must precede mmdet and mmyolo)
from mmtiny.compat.lazy_imports import defer_imports
from mmtiny.utils.process import pause_gc

with defer_imports(), pause_gc():
    from mmtiny.models import baselines
    from mmtiny.models.backbones.classifiers import TimmBackbone
    from mmtiny.models.data_preprocessor import PixelPreprocessor
    from mmtiny.models.dense_heads.dfl_head import DFLHead
    from mmtiny.models.dense_heads.oriented_dfl_head import OrientedDFLHead
    from mmtiny.models.losses.box_losses import CIoULoss, SIoULoss
    from mmtiny.models.necks.pafpn import PAFPN
    from mmtiny.models.speck import SpeckBackbone, SpeckHeadModule, SpeckNeck
    from mmtiny.models.task_modules.assigner import SparseTaskAlignedAssigner

__all__ = [
    "PAFPN",
    "CIoULoss",
    "DFLHead",
    "OrientedDFLHead",
    "PixelPreprocessor",
    "SIoULoss",
    "SparseTaskAlignedAssigner",
    "SpeckBackbone",
    "SpeckHeadModule",
    "SpeckNeck",
    "TimmBackbone",
    "baselines",
]
