"""AID-YOLO (Electronics 2024, 13(17), 3564). Importing this package registers its modules."""

import mmtiny.registry  # noqa: F401  (must precede mmdet and mmyolo)
from aid_yolo.backbone import RepNCSPELAN4, RepNCSPELANBackbone
from aid_yolo.loss import NWDCIoULoss
from aid_yolo.neck import C2FCBAM, C2FCBAMNeck

__all__ = ["C2FCBAM", "C2FCBAMNeck", "NWDCIoULoss", "RepNCSPELAN4", "RepNCSPELANBackbone"]
