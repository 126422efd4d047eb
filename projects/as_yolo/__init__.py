"""AS-YOLO (Electronics 2025, 14(8), 1692). Importing this package registers its modules."""

import mmtiny.registry  # noqa: F401  (must precede mmdet and mmyolo)
from as_yolo.backbone import CFNeXt, CFocalNeXt
from as_yolo.head import EDSAHeadModule
from as_yolo.neck import MLFF, MLFFNeck

__all__ = ["MLFF", "CFNeXt", "CFocalNeXt", "EDSAHeadModule", "MLFFNeck"]
