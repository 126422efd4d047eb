"""The file that identifies a `weights` argument as the input of a job."""

from pathlib import Path

from mmtiny.inference.backends.table import EXPORT_BACKENDS
from mmtiny.inference.loader import detect_export_format
from mmtiny.zoo.weights import locate_weights


def find_weights_file(weights: Path) -> Path:
    """A checkpoint, or the main file of an export, which contains the hash of a separate weights file."""
    if format_name := detect_export_format(weights):
        return EXPORT_BACKENDS[format_name].get_main_file(weights)
    return locate_weights(weights)
