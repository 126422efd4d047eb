"""Process groups for torchrun, Slurm and MPI. A single process uses this module without importing torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import ModuleType

from mmtiny.errors import UserError

# The environment variables that hold the rank, the world size and the local rank.
LAUNCHER_VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}
LAUNCHERS = ("none", *LAUNCHER_VARIABLES)
LONG_TIMEOUT = timedelta(days=30)
DEFAULT_MASTER_PORT = "29500"

# Results are printed after the process group is destroyed.
_has_joined_group = False


def is_torchrun() -> bool:
    """Whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_main_process() -> bool:
    """Whether this is rank 0 or a single process. Also valid before and after `join_process_group`."""
    if distributed := _get_initialized_distributed():
        return distributed.get_rank() == 0
    is_launched = is_torchrun() or _has_joined_group
    return not is_launched or os.environ.get("RANK", "0") == "0"


@contextmanager
def join_process_group(launcher: str, long_timeout: bool = False) -> Iterator[None]:
    """Initialize torch.distributed with NCCL on GPUs and gloo otherwise. MMEngine's `init_dist` requires a GPU.

    Args:
        launcher: One of `LAUNCHERS`. With "none", torchrun is detected from the environment.
        long_timeout: Use gloo with `LONG_TIMEOUT`, for ranks that synchronize rarely. They may share a GPU.
    """
    global _has_joined_group

    if launcher not in LAUNCHERS:
        raise UserError(f"`launcher` is '{launcher}'. Choose from {', '.join(LAUNCHERS)}.")
    if launcher == "none" and is_torchrun():
        launcher = "pytorch"
    if launcher == "none" or _get_initialized_distributed():
        yield
        return
    import torch
    from torch import distributed

    _export_rank_variables(launcher)
    if torch.cuda.is_available():
        local_rank = int(os.environ["LOCAL_RANK"])
        gpu_count = torch.cuda.device_count()
        if local_rank >= gpu_count and not long_timeout:
            raise UserError(
                f"Local rank {local_rank} has no GPU. Start at most {gpu_count} processes on this node."
            )
        torch.cuda.set_device(local_rank % gpu_count)
    backend = "nccl" if torch.cuda.is_available() and not long_timeout else "gloo"
    distributed.init_process_group(backend, timeout=LONG_TIMEOUT if long_timeout else None)
    _has_joined_group = True
    yield
    distributed.destroy_process_group()


def _export_rank_variables(launcher: str) -> None:
    """Set the environment variables that torch.distributed reads, from those of `launcher`."""
    variable_pairs = zip(LAUNCHER_VARIABLES["pytorch"], LAUNCHER_VARIABLES[launcher], strict=True)
    for torch_variable, launcher_variable in variable_pairs:
        if launcher_variable not in os.environ:
            raise UserError(
                f'`launcher="{launcher}"` needs {launcher_variable} in the environment. '
                "Start the job through that launcher; see tools/."
            )
        os.environ[torch_variable] = os.environ[launcher_variable]
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        import subprocess  # Deferred, as every command imports this module.

        command = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    os.environ.setdefault("MASTER_PORT", DEFAULT_MASTER_PORT)


def _get_initialized_distributed() -> ModuleType | None:
    """Return torch.distributed if it has a process group, without importing it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def get_rank_and_world_size() -> tuple[int, int]:
    """Return (0, 1) outside a process group."""
    if distributed := _get_initialized_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def gather_shards[T](shard: T) -> list[T]:
    """All-gather the picklable `shard` of each process, ordered by rank."""
    _, world_size = get_rank_and_world_size()
    shards = [shard] * world_size
    if distributed := _get_initialized_distributed():
        distributed.all_gather_object(shards, shard)
    return shards


def barrier() -> None:
    """Wait for all ranks. Outside a process group, return immediately."""
    # torch.distributed.barrier would have to infer the NCCL device.
    gather_shards(None)
