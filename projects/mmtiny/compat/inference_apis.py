"""MMDetection's `inference_detector` and `DetInferencer` read `test_dataloader`, which mmtiny's configs lack."""

from typing import Any

from mmengine.config import Config


def _get_test_dataloader(cfg: Config) -> Any:
    if "test_dataloader" not in cfg and cfg.get("default_scope") == "mmtiny":
        raise MissingTestPipelineError(
            "An mmtiny config has no test_dataloader, so inference_detector and DetInferencer cannot preprocess "
            "its images. Use mmtiny.Detector('best.pth').predict(image)."
        )
    return cfg.__getattr__("test_dataloader")


class MissingTestPipelineError(RuntimeError):
    """Not an AttributeError, whose message `Config.__getattr__` would replace."""


def install() -> None:
    Config.test_dataloader = property(_get_test_dataloader)
