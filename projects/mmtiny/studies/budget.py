"""The training budget of a study's runs: as configured, and as stored with its hardware."""

from typing import Annotated, Self

import msgspec
import torch

from mmtiny.config.validation import parse_duration

PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
MACHINE_FILE = "machine.json"


class Budget(msgspec.Struct, forbid_unknown_fields=True):
    """A study's `budget` key. Exactly one field is set."""

    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    time: str | float | None = None

    def normalize(self) -> RunBudget:
        # Six significant digits make equal durations compare equal, such as "1.1h" and "66m".
        seconds = float(f"{parse_duration(self.time):g}") if self.time else None
        return RunBudget(self.epochs, self.steps, seconds)


class Machine(msgspec.Struct, frozen=True, omit_defaults=True):
    """The hardware that determines how much training a time budget allows. `cpu_threads` is set without a GPU."""

    processor: str | None = None
    gpu: str | None = None
    cpu_threads: int | None = None

    @classmethod
    def from_current_host(cls) -> Self:
        processor = torch.cpu.get_capabilities()["cpu_name"]
        if torch.cuda.is_available():
            return cls(processor, gpu=torch.cuda.get_device_name())
        return cls(processor, cpu_threads=torch.get_num_threads())

    @property
    def device(self) -> str:
        return self.gpu or f"{self.cpu_threads} CPU thread(s)"

    def __str__(self) -> str:
        return f"{self.processor} with {self.device}"


class RunBudget(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of `epochs`, `steps` and `seconds`. A record adds `batch_size` to steps, and `machine` to seconds."""

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None
    batch_size: int | None = None
    machine: Machine | None = None

    def __str__(self) -> str:
        if self.seconds:
            return f"{self.seconds:g} s on {self.machine.device}" if self.machine else f"{self.seconds:g} s"
        if self.steps:
            return (
                f"{self.steps} steps of {self.batch_size} samples"
                if self.batch_size
                else f"{self.steps} steps"
            )
        return f"{self.epochs} epochs"
