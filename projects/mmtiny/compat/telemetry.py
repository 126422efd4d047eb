"""Disables the telemetry of OpenVINO, NNCF and ONNX Runtime. It must be disabled before they are imported."""

import os
import sys
from importlib import import_module
from typing import Any

from mmtiny.errors import build_missing_extra_error


def disable_telemetry() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # With this entry the package cannot be imported, and OpenVINO and NNCF fall back on their own stubs.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def import_without_telemetry(name: str) -> Any:
    """Import a library of the export extra with telemetry disabled."""
    disable_telemetry()
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise build_missing_extra_error("This", "export", name) from None
