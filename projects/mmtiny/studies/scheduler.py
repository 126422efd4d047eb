"""Distributes a study's runs over GPUs, CPU cores and the tasks of a Slurm array."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from mmtiny.errors import UserError
from mmtiny.studies.budget import Budget
from mmtiny.studies.run_result import FAILURE_FILE
from mmtiny.studies.schema import Run
from mmtiny.utils.concurrency import get_thread_count
from mmtiny.utils.logging import logger, replace_unprintable
from mmtiny.utils.outputs import remove_output, write_output

LOG_FILE = "log.txt"
POLL_INTERVAL_SECONDS = 0.1
# Removed from a worker's environment: a run is a single process, even if a launcher started the study.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def select_array_task_runs[T](runs: Sequence[T], environment: Mapping[str, str]) -> Sequence[T]:
    """Return this Slurm array task's shard of `runs`, or all of them outside an array."""
    if "SLURM_ARRAY_TASK_ID" not in environment:
        return runs
    task_id = int(environment["SLURM_ARRAY_TASK_ID"])
    task_count = int(environment.get("SLURM_ARRAY_TASK_COUNT", 1))
    first_id = int(environment.get("SLURM_ARRAY_TASK_MIN", 0))
    id_step = int(environment.get("SLURM_ARRAY_TASK_STEP", 1))
    task_index = (task_id - first_id) // id_step
    if task_index >= task_count:
        raise UserError(
            f"Slurm task {task_id} is outside an array of {task_count} tasks from {first_id}. "
            f"Use a range of task ids, such as 0-{task_count - 1}."
        )
    return runs[task_index::task_count]


def plan_worker_environments(
    jobs: int | None, gpu_count: int, environment: Mapping[str, str], budget: Budget
) -> list[dict[str, str]]:
    """Return the extra environment variables of each concurrent worker. The default is one worker per GPU, or one."""
    worker_count = jobs or max(gpu_count, 1)
    max_timed_workers = gpu_count or get_thread_count()
    if budget.time and worker_count > max_timed_workers:
        raise UserError(
            f"`jobs` is {jobs}, so runs would get unequal compute within the time budget. "
            f"Use at most {max_timed_workers}."
        )
    device_ids = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    environments = []
    for worker_index in range(worker_count):
        variables = {}
        if worker_count > 1:
            variables["OMP_NUM_THREADS"] = str(max(get_thread_count() // worker_count, 1))
        if gpu_count:
            variables["CUDA_VISIBLE_DEVICES"] = device_ids[worker_index % gpu_count].strip()
        environments.append(variables)
    return environments


class _WorkerProcess:
    """A subprocess that executes one run. Closing `task_pipe` makes it save a checkpoint and exit."""

    def __init__(self, run: Run, work_dir: Path, extra_environment: dict[str, str]) -> None:
        self.run = run
        self.extra_environment = extra_environment
        self.directory = work_dir / run.directory
        self.directory.mkdir(parents=True, exist_ok=True)
        remove_output(self.directory / FAILURE_FILE)
        logger.info(replace_unprintable(f"Running {run}; its log is {self.directory / LOG_FILE}"))
        environment = {key: value for key, value in os.environ.items() if key not in RANK_VARIABLES}
        with (self.directory / LOG_FILE).open("ab") as log_file:
            # A new session keeps the terminal's SIGINT from the worker, so it is interrupted once, by the pipe.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "mmtiny.studies.worker"],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=environment | extra_environment,
                start_new_session=True,
                bufsize=0,
            )
        assert self.process.stdin
        self.task_pipe = self.process.stdin
        with suppress(BrokenPipeError):  # The worker has already exited, which `handle_exit` reports.
            self.task_pipe.write(msgspec.json.encode(run.to_task(work_dir)) + b"\n")

    def handle_exit(self) -> None:
        self.task_pipe.close()
        exit_status = self.process.returncode
        if not exit_status:
            return
        if exit_status < 0:
            cause = f"killed by signal {-exit_status}, possibly out of memory"
        else:
            log_text = (self.directory / LOG_FILE).read_text("utf-8", "replace")
            cause = log_text.strip().rpartition("\n")[2].removeprefix("error: ")
        write_output(self.directory / FAILURE_FILE, cause)
        logger.warning(replace_unprintable(f"{self.run} failed: {cause}"))


def execute_runs(runs: Sequence[Run], work_dir: Path, environments: Sequence[dict[str, str]]) -> None:
    """Execute `runs` with one concurrent worker for each of `environments`.

    A failed run writes `FAILURE_FILE`, and the others continue. On an interrupt, active runs save and exit.
    """
    pending_runs = deque(runs)
    idle_environments = deque(environments)
    active_workers: list[_WorkerProcess] = []
    try:
        while pending_runs or active_workers:
            while pending_runs and idle_environments:
                active_workers.append(
                    _WorkerProcess(pending_runs.popleft(), work_dir, idle_environments.popleft())
                )
            time.sleep(POLL_INTERVAL_SECONDS)
            exited_workers = [worker for worker in active_workers if worker.process.poll() is not None]
            for worker in exited_workers:
                active_workers.remove(worker)
                idle_environments.append(worker.extra_environment)
                worker.handle_exit()
    finally:
        for worker in active_workers:
            worker.task_pipe.close()
        for worker in active_workers:
            worker.process.wait()
