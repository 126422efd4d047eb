"""The interface of an export format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.deploy.quantization import find_decoding_nodes, quantize_model


class ExportFormat(ABC):
    """A traced network in one format. To add a format, subclass this and add a row to `table.EXPORT_FORMATS`.

    Attributes:
        suffix: That of the export's main file.
        traced_model: The `onnx.ModelProto` from `trace_network`.
        model: The network in this format's representation.
    """

    suffix: ClassVar[str]
    model: Any

    def __init__(self, traced_model: Any) -> None:
        self.traced_model = traced_model

    @staticmethod
    @abstractmethod
    def list_files(path: Path) -> list[Path]:
        """The files of an export at `path`. The last is the main file, which contains the metadata."""

    @abstractmethod
    def save(self, path: Path, metadata: ModelMetadata) -> None:
        """Write the files of `list_files(path)`."""

    @abstractmethod
    def _get_node_names(self, nodes: Sequence[Any]) -> list[str]:
        """The names in `model` of these nodes of `traced_model`."""

    def quantize(self, samples: Sequence[NDArray]) -> None:
        """Quantize `model` to INT8, calibrating on (1, H, W, C) uint8 `samples`."""
        float_node_names = self._get_node_names(find_decoding_nodes(self.traced_model))
        self.model = quantize_model(self.model, samples, float_node_names)
