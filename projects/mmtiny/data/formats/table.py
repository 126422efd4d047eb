"""The table of annotation formats. It imports only the standard library, so that `--help` can read it."""

from collections.abc import Callable, Collection
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from mmtiny.errors import UserError

if TYPE_CHECKING:
    from mmtiny.data.formats.base import AnnotationFormat
    from mmtiny.data.formats.base_writer import AnnotationWriter, PerImageWriter

ENTRY_POINT_GROUP = "mmtiny.formats"


class BuiltInFormat(NamedTuple):
    """`class_path` is `module:Class` in this package. `is_writable` says whether the class has a `writer`."""

    class_path: str
    is_writable: bool = False

    def load_class(self) -> type[AnnotationFormat]:
        return resolve_name(f"mmtiny.data.formats.{self.class_path}")


# The first format that matches a file reads it. The order also breaks ties between annotation sets.
BUILT_IN_FORMATS = {
    "soda_a": BuiltInFormat("soda:SodaA"),
    "coco": BuiltInFormat("coco:Coco", is_writable=True),
    "vedai": BuiltInFormat("vedai:VedaiCombined"),
    "vedai_per_image": BuiltInFormat("vedai:VedaiPerImage"),
    "voc": BuiltInFormat("voc:Voc", is_writable=True),
    "dota": BuiltInFormat("dota:Dota", is_writable=True),
    "yolo": BuiltInFormat("yolo:Yolo", is_writable=True),
}
CUSTOM_FORMATS: dict[str, type[AnnotationFormat]] = {}


def register_format[T: type[AnnotationFormat]](name: str) -> Callable[[T], T]:
    """Return a class decorator that registers a custom format, which is matched before the built-in ones.

    Args:
        name: The value that selects the format's writer in `convert_data` and `predict`.
    """
    if not isinstance(name, str) or not name.isidentifier() or name != name.lower():
        raise UserError(
            f'The format name {name!r} is not a lowercase identifier. Write @register_format("my_format").'
        )

    def register_class(format_class: T) -> T:
        if name in BUILT_IN_FORMATS:
            raise UserError(
                f"'{name}' is a built-in format. Register {format_class.__name__} under another name."
            )
        missing = [attribute for attribute in ("title", "suffix") if not hasattr(format_class, attribute)]
        missing += sorted(getattr(format_class, "__abstractmethods__", ()))
        if missing:
            raise UserError(
                f"The annotation format {format_class.__name__} must define {', '.join(missing)}."
            )
        if not format_class.suffix.isalnum() or format_class.suffix != format_class.suffix.lower():
            raise UserError(
                f"{format_class.__name__}.suffix is {format_class.suffix!r}. Use lowercase and no dot, as in 'txt'."
            )
        CUSTOM_FORMATS[name] = format_class
        return format_class

    return register_class


@cache
def load_plugins() -> None:
    """Import the modules of the entry point group `mmtiny.formats`, which register their formats."""
    from importlib.metadata import entry_points  # Slow to import.

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()


def load_formats() -> list[type[AnnotationFormat]]:
    """All formats in matching order: custom, unsupported, then built-in."""
    from mmtiny.data.formats.unsupported import UNSUPPORTED_FORMATS

    load_plugins()
    built_in_formats = [entry.load_class() for entry in BUILT_IN_FORMATS.values()]
    return [*CUSTOM_FORMATS.values(), *UNSUPPORTED_FORMATS, *built_in_formats]


def format_supported_titles() -> str:
    """The titles of the readable formats, for error messages."""
    titles = {format_class.title for format_class in load_formats() if format_class.is_supported}
    return ", ".join(sorted(titles))


def list_writable_formats() -> list[str]:
    """The names of the built-in and already registered formats that have a writer. Imports nothing."""
    names = [name for name, entry in BUILT_IN_FORMATS.items() if entry.is_writable]
    return names + [name for name, format_class in CUSTOM_FORMATS.items() if format_class.writer]


def get_writer(name: str) -> type[AnnotationWriter]:
    """The writer class of the format `name`. Raises UserError if there is none."""
    if name not in list_writable_formats():
        load_plugins()
    if name not in list_writable_formats():
        raise UserError(f"There is no format '{name}'. Choose from {', '.join(list_writable_formats())}.")
    format_class = CUSTOM_FORMATS.get(name) or BUILT_IN_FORMATS[name].load_class()
    assert format_class.writer is not None
    return format_class.writer


def get_per_image_writers(requested_names: Collection[str] = ()) -> dict[str, type[PerImageWriter]]:
    """The writers that can write predictions, by format name.

    Plugins are loaded only if one of `requested_names` is unknown, because finding them delays start-up.
    """
    from mmtiny.data.formats.base_writer import PerImageWriter

    if not set(requested_names) <= set(list_writable_formats()):
        load_plugins()
    writers = {name: get_writer(name) for name in list_writable_formats()}
    return {name: writer for name, writer in writers.items() if issubclass(writer, PerImageWriter)}
