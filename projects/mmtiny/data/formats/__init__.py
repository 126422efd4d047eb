"""Annotation formats. Each module holds the reader, the writer and the output layout of one format."""

from mmtiny.data.formats.table import (
    get_per_image_writers,
    get_writer,
    list_writable_formats,
    register_format,
)

__all__ = ["get_per_image_writers", "get_writer", "list_writable_formats", "register_format"]
