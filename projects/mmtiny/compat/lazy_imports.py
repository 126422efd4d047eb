"""Defers the libraries that OpenMMLab imports for trackers and plots. They would double the startup time."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

# The pinned releases of these never subclass a name from the libraries, so a proxy is sufficient.
IMPORTERS = ("mmdet", "mmyolo", "mmrotate")
DEFERRED_LIBRARIES = ("matplotlib", "scipy", "seaborn", "sklearn", "torchvision")


class LazyProxy:
    """A module or module attribute that is imported on first use.

    Args:
        path: Its dotted name.
        imported_module: The module named in the import statement. `path` may be a parent package of it.
    """

    def __init__(self, path: str, imported_module: str = "") -> None:
        self.__path = path
        self.__imported_module = imported_module

    def __getattr__(self, name: str) -> Any:
        attribute_path = f"{self.__path}.{name}"
        if f"{self.__imported_module}.".startswith(f"{attribute_path}."):
            return LazyProxy(attribute_path, self.__imported_module)
        return getattr(resolve_name(self.__path), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve_name(self.__path)(*args, **kwargs)


@contextmanager
def defer_imports() -> Iterator[None]:
    """Within the context, import statements in `IMPORTERS` get proxies. Other modules are unaffected."""
    original_import = builtins.__import__
    installed_libraries = set(filter(find_spec, DEFERRED_LIBRARIES))

    def import_lazily(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        library = name.partition(".")[0]
        importer = (globals or {}).get("__name__", "").partition(".")[0]
        if level or library not in installed_libraries or importer not in IMPORTERS:
            return original_import(name, globals, locals, fromlist, level)
        if fromlist:
            return SimpleNamespace(**{attribute: LazyProxy(f"{name}.{attribute}") for attribute in fromlist})
        return LazyProxy(library, name)

    builtins.__import__ = import_lazily
    try:
        yield
    finally:
        builtins.__import__ = original_import
