"""The OpenVINO export format: an .xml file with the graph and a .bin file with the weights."""

import io
from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import Any

from mmtiny.checkpoints.metadata import METADATA_KEY, ModelMetadata
from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.deploy.formats.base import ExportFormat
from mmtiny.inference.backends.openvino import get_xml_path
from mmtiny.utils.hashing import hash_file


class OpenVinoFormat(ExportFormat):
    suffix = ".xml"

    def __init__(self, traced_model: Any) -> None:
        super().__init__(traced_model)
        self._openvino = import_without_telemetry("openvino")
        self.model = self._openvino.convert_model(io.BytesIO(traced_model.SerializeToString()))

    @staticmethod
    def list_files(path: Path) -> list[Path]:
        xml_path = get_xml_path(path)
        return [xml_path.with_suffix(".bin"), xml_path]

    def save(self, path: Path, metadata: ModelMetadata) -> None:
        weights_path, xml_path = self.list_files(path)
        # The model is written twice, because the .xml contains the hash of the .bin.
        self._serialize_model(xml_path)
        metadata = replace(metadata, weights_hash=hash_file(weights_path))
        self.model.set_rt_info(metadata.to_json(), METADATA_KEY)
        self._serialize_model(xml_path)

    def _serialize_model(self, xml_path: Path) -> None:
        try:
            self._openvino.save_model(self.model, xml_path, compress_to_fp16=False)
        except RuntimeError as error:  # OpenVINO's exception type for a failed write.
            raise OSError(str(error).strip().rpartition("\n")[2]) from error

    def _get_node_names(self, nodes: Sequence[Any]) -> list[str]:
        tensor_names = {name for node in nodes for name in node.output}
        return [
            node.get_friendly_name()
            for node in self.model.get_ops()
            if any(tensor_names & output.get_names() for output in node.outputs())
        ]
