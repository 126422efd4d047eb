"""Small-object detection on OpenMMLab. Each command is also a function here, imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmtiny.apis.catalog import info, list_models
    from mmtiny.apis.compare import compare
    from mmtiny.apis.data import browse_data, check_data, convert_data, split_data
    from mmtiny.apis.evaluate import score, test
    from mmtiny.apis.export import export
    from mmtiny.apis.predict import explain, predict
    from mmtiny.apis.train import demo, train
    from mmtiny.inference.detector import Detector

__version__ = "0.1.0"
__all__ = [
    "Detector",
    "browse_data",
    "check_data",
    "compare",
    "convert_data",
    "demo",
    "explain",
    "export",
    "info",
    "list_models",
    "predict",
    "score",
    "split_data",
    "test",
    "train",
]
_MODULE_BY_NAME = {
    "Detector": "mmtiny.inference.detector",
    "browse_data": "mmtiny.apis.data",
    "check_data": "mmtiny.apis.data",
    "compare": "mmtiny.apis.compare",
    "convert_data": "mmtiny.apis.data",
    "demo": "mmtiny.apis.train",
    "explain": "mmtiny.apis.predict",
    "export": "mmtiny.apis.export",
    "info": "mmtiny.apis.catalog",
    "list_models": "mmtiny.apis.catalog",
    "predict": "mmtiny.apis.predict",
    "score": "mmtiny.apis.evaluate",
    "split_data": "mmtiny.apis.data",
    "test": "mmtiny.apis.evaluate",
    "train": "mmtiny.apis.train",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'mmtiny' has no attribute {name!r}")
