"""mmtiny's registries: children of MMEngine's, and siblings of MMDetection's and MMYOLO's.

Importing this module makes mmdet and mmyolo importable, so import it before them.
"""

from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from mmengine import registry as root
from mmengine.registry import Registry

from mmtiny import compat

compat.install()

SCOPE = "mmtiny"


class FallbackRegistry(Registry):
    """Looks up an unprefixed type in mmdet's registry if neither mmtiny nor MMEngine has it."""

    def get(self, key: str) -> Any:
        registered_type = super().get(key)
        if registered_type is not None or "." in key:
            return registered_type
        import_module("mmdet.registry")
        return self.parent.children["mmdet"].get(key)


METRICS = FallbackRegistry("metric", parent=root.METRICS, scope=SCOPE, locations=["mmtiny.registry"])
VISUALIZERS = FallbackRegistry(
    "visualizer", parent=root.VISUALIZERS, scope=SCOPE, locations=["mmtiny.registry"]
)
HOOKS = FallbackRegistry("hook", parent=root.HOOKS, scope=SCOPE, locations=["mmtiny.engine.hooks"])
MODELS = FallbackRegistry("model", parent=root.MODELS, scope=SCOPE, locations=["mmtiny.models"])
OPTIMIZERS = FallbackRegistry(
    "optimizer", parent=root.OPTIMIZERS, scope=SCOPE, locations=["mmtiny.engine.optim.muon"]
)
OPTIM_WRAPPER_CONSTRUCTORS = FallbackRegistry(
    "optimizer wrapper constructor",
    parent=root.OPTIM_WRAPPER_CONSTRUCTORS,
    scope=SCOPE,
    locations=["mmtiny.engine.optim.constructor"],
)
TASK_UTILS = FallbackRegistry("task util", parent=root.TASK_UTILS, scope=SCOPE, locations=["mmtiny.models"])
TRANSFORMS = FallbackRegistry(
    "transform", parent=root.TRANSFORMS, scope=SCOPE, locations=["mmtiny.data.pipeline.transforms"]
)


def register_models() -> None:
    """Register mmtiny's modules and those of every package with an `mmtiny.projects` entry point."""
    import_module("mmtiny.models")
    for project in entry_points(group="mmtiny.projects"):
        project.load()
    root.init_default_scope(SCOPE)
