"""The schema of a study's config, and the runs that it expands to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from mmengine.config import Config

from mmtiny.config.loader import DEFAULT_RECIPE, load_config
from mmtiny.metrics.protocols import PROTOCOLS, EvaluationProtocol, ProtocolName
from mmtiny.studies.budget import Budget, PositiveInt, RunBudget
from mmtiny.utils.hashing import hash_json

Seed = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
NON_EMPTY = msgspec.Meta(min_length=1)


class StrictStruct(msgspec.Struct, forbid_unknown_fields=True):
    pass


class ModelSpec(StrictStruct):
    """`model` is a model name or a config file, and `name` labels it in the report."""

    model: str
    name: str = ""
    cfg_options: dict[str, Any] = {}


class DatasetSpec(StrictStruct):
    """One dataset of a study.

    Attributes:
        options: The `dataset` key of a config.
        folds: The 1-based folds to run, or a fold count. With a count, folds are generated if the data has none.
        synthetic_counts: Replaces a root: the number of synthetic images in each split.
    """

    name: str
    options: dict[str, Any]
    folds: PositiveInt | Annotated[list[PositiveInt], NON_EMPTY] | None = None
    synthetic_counts: dict[str, PositiveInt] | None = msgspec.field(default=None, name="generated")

    @property
    def fold_numbers(self) -> list[int | None]:
        """[None] without cross-validation."""
        if self.folds is None:
            return [None]
        return list(range(1, self.folds + 1) if isinstance(self.folds, int) else self.folds)


class ExternalPredictions(StrictStruct):
    """Another tool's predictions. `{fold}` in the path `predictions` is replaced by the fold number."""

    name: str
    predictions: str
    dataset: str | None = None


class Study(StrictStruct):
    title: str
    models: Annotated[list[ModelSpec], NON_EMPTY]
    datasets: Annotated[list[DatasetSpec], NON_EMPTY]
    budget: Budget
    seeds: Annotated[list[Seed], NON_EMPTY]
    baseline: str = ""
    recipe: str = DEFAULT_RECIPE
    protocol_name: str = msgspec.field(default=ProtocolName.DEFAULT, name="convention")
    cfg_options: dict[str, Any] = {}
    external_predictions: list[ExternalPredictions] = msgspec.field(default_factory=list, name="outside")

    @property
    def protocol(self) -> EvaluationProtocol:
        return PROTOCOLS[self.protocol_name]

    def list_runs(self) -> list[Run]:
        """Order the runs by seed first, so that every model has an early result."""
        return [
            Run(self, model, dataset, fold, seed)
            for seed in self.seeds
            for dataset in self.datasets
            for fold in dataset.fold_numbers
            for model in self.models
        ]

    def get_external_predictions(self, dataset: DatasetSpec) -> list[ExternalPredictions]:
        return [
            external for external in self.external_predictions if external.dataset in (None, dataset.name)
        ]


@dataclass
class Run:
    study: Study
    model: ModelSpec
    dataset: DatasetSpec
    fold: int | None
    seed: int

    def __str__(self) -> str:
        return f"{self.model.name} on {self.dataset.name}, {self.replicate_name}"

    @property
    def replicate_name(self) -> str:
        return f"seed {self.seed}" if self.fold is None else f"fold {self.fold}, seed {self.seed}"

    @property
    def directory(self) -> Path:
        """Relative to the study's work directory."""
        name = f"seed_{self.seed}" if self.fold is None else f"fold_{self.fold}_seed_{self.seed}"
        return Path(
            "runs", make_directory_name(self.dataset.name), make_directory_name(self.model.name), name
        )

    def build_overrides(self) -> dict[str, Any]:
        budget = self.study.budget
        fold_option = {} if self.fold is None else {"fold": self.fold}
        return {
            **self.study.cfg_options,
            **self.model.cfg_options,
            "dataset": {
                "_delete_": True,
                "root": None,
                "classes": None,
                **self.dataset.options,
                **fold_option,
            },
            "randomness.seed": self.seed,
            "train_cfg.time": budget.time,
            "train_cfg.max_iters": budget.steps,
            "train_cfg.max_epochs": budget.epochs,
        }

    def load_config(self) -> Config:
        return load_config(self.model.model, self.study.recipe, self.build_overrides())

    def build_settings(self) -> dict[str, Any]:
        """Return the entries of settings.json that need no data. Paths are omitted: data is identified by hash."""
        options = {key: value for key, value in self.dataset.options.items() if key not in ("root", "splits")}
        return {
            "model": Path(self.model.model).name.lower(),
            "recipe": self.study.recipe,
            "budget": msgspec.to_builtins(self.study.budget.normalize()),
            "cfg_options": hash_json(self.study.cfg_options | self.model.cfg_options),
            "dataset": hash_json(options),
        }

    def to_task(self, work_dir: Path) -> WorkerTask:
        return WorkerTask(
            directory=str(work_dir / self.directory),
            model=self.model.model,
            recipe=self.study.recipe,
            overrides=self.build_overrides(),
            protocol_name=self.study.protocol.name,
            budget=self.study.budget.normalize(),
        )


class WorkerTask(msgspec.Struct):
    """A run, serialized for its worker process."""

    directory: str
    model: str
    recipe: str
    overrides: dict[str, Any]
    protocol_name: ProtocolName
    budget: RunBudget


def get_external_directory(external: ExternalPredictions, dataset: DatasetSpec, fold: int | None) -> Path:
    """Return a path relative to the study's work directory."""
    directory = Path("outside", make_directory_name(dataset.name), make_directory_name(external.name))
    return directory / f"fold_{fold}" if fold else directory


def make_directory_name(name: str) -> str:
    """Return `name` if it is valid and unique on every file system, and otherwise a sanitized form with a hash."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:40]}.{hash_json(name)[:8]}"
