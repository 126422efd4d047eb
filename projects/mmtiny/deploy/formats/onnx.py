"""The ONNX export format: one file."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmtiny.checkpoints.metadata import METADATA_KEY, ModelMetadata
from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.deploy.formats.base import ExportFormat


class OnnxFormat(ExportFormat):
    suffix = ".onnx"

    def __init__(self, traced_model: Any) -> None:
        super().__init__(traced_model)
        self.model = deepcopy(traced_model)

    @staticmethod
    def list_files(path: Path) -> list[Path]:
        return [path]

    def save(self, path: Path, metadata: ModelMetadata) -> None:
        onnx = import_without_telemetry("onnx")
        onnx.helper.set_model_props(self.model, {METADATA_KEY: metadata.to_json()})
        path.write_bytes(self.model.SerializeToString())

    def _get_node_names(self, nodes: Sequence[Any]) -> list[str]:
        return [node.name for node in nodes]
