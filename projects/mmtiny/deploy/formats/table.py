"""The export formats by name. The CLI reads this table, so it imports only the standard library."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from mmtiny.errors import UserError

if TYPE_CHECKING:
    from mmtiny.deploy.formats.base import ExportFormat

# Each name is also a key of `inference.backends.table.EXPORT_BACKENDS`, whose backend verifies the export.
EXPORT_FORMATS = {
    "onnx": "mmtiny.deploy.formats.onnx:OnnxFormat",
    "openvino": "mmtiny.deploy.formats.openvino:OpenVinoFormat",
}


def get_export_format(name: str) -> type[ExportFormat]:
    if name not in EXPORT_FORMATS:
        raise UserError(f"`format` is '{name}'. Choose from {', '.join(EXPORT_FORMATS)}.")
    format_class: type[ExportFormat] = resolve_name(EXPORT_FORMATS[name])
    return format_class
