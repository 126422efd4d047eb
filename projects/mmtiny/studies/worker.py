"""The subprocess of one run. It reads a `WorkerTask` as a JSON line from stdin, and stops when stdin closes."""

import os
import signal
import sys
import threading
import time
from copy import replace
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from mmtiny.checkpoints.work_dir import WorkDirectory
from mmtiny.config.loader import load_config
from mmtiny.config.migrations import migrate_machine
from mmtiny.engine.training import train_model
from mmtiny.errors import UserError
from mmtiny.evaluation.dataset_inference import evaluate_predictor
from mmtiny.evaluation.evaluator import EvaluationOptions
from mmtiny.inference.loader import load_predictor
from mmtiny.metrics.protocols import PROTOCOLS
from mmtiny.studies.budget import MACHINE_FILE, Machine
from mmtiny.studies.datasets import FoldData
from mmtiny.studies.examples import write_examples
from mmtiny.studies.run_result import RECORD_FILE, RunResult
from mmtiny.studies.schema import WorkerTask
from mmtiny.utils.files import read_json, write_json
from mmtiny.utils.logging import logger
from mmtiny.utils.process import configure_malloc, skip_gc_at_exit

LOCK_FILE = ".worker.lock"
# The worker of a killed study may still be saving. A lock that is held for longer belongs to an active study.
LOCK_TIMEOUT_SECONDS = 60


def run_task(task: WorkerTask) -> None:
    """Train or resume the run, evaluate it and write its record."""
    start_time = time.monotonic()
    work_directory = WorkDirectory(Path(task.directory))
    protocol = PROTOCOLS[task.protocol_name]
    cfg = load_config(task.model, task.recipe, task.overrides)
    budget = task.budget
    if budget.seconds:
        budget = replace(budget, machine=_resolve_training_machine(work_directory))
    elif budget.steps:
        budget = replace(budget, batch_size=cfg.batch_size)
    training = train_model(
        task.model, work_directory.path, task.recipe, task.overrides, resume=True, start_time=start_time
    )

    fold_data = FoldData.from_config(cfg, protocol, [work_directory.splits_file])
    has_test_split = fold_data.split == "test"
    # best.pth was selected on val, so its metrics there are biased.
    checkpoint = work_directory.best_checkpoint if has_test_split else work_directory.last_checkpoint
    predictor = load_predictor(checkpoint, work_directory.config_file)
    can_reuse_validation = not has_test_split and not protocol.keep_raw_annotations
    predictions = training.last_val_predictions if can_reuse_validation else None
    evaluation = evaluate_predictor(
        predictor, fold_data.dataset, fold_data.split, EvaluationOptions(protocol), predictions
    )
    metrics = evaluation.metrics
    write_examples(
        work_directory.path, evaluation.evaluator, metrics["score_threshold"], predictor.preprocess
    )

    result = RunResult.from_evaluation(evaluation.evaluator, metrics, fold_data)
    result.budget = budget
    result.history = read_json(work_directory.history_file, dict)["val"]
    write_json(work_directory.path / RECORD_FILE, result)


def _resolve_training_machine(work_directory: WorkDirectory) -> Machine:
    """Return the machine that a timed run started on. Only a finished run may be evaluated on another."""
    path = work_directory.path / MACHINE_FILE
    current_machine = Machine.from_current_host()
    if not (work_directory.has_weights() and path.exists()):
        write_json(path, current_machine)
        return current_machine
    original_machine = msgspec.convert(migrate_machine(read_json(path, dict)), Machine)
    if original_machine != current_machine and not (work_directory.path / RECORD_FILE).exists():
        raise UserError(
            f"This run started on {original_machine}, so its time budget cannot continue on {current_machine}. "
            f"Resume it on the original hardware, or delete {work_directory.path}."
        )
    return original_machine


def _terminate_on_stdin_close() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    task = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerTask)
    threading.Thread(target=_terminate_on_stdin_close, daemon=True).start()
    try:
        with FileLock(Path(task.directory) / LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS):
            run_task(task)
    except Timeout:
        logger.info("Another process holds this run's lock.")
    except KeyboardInterrupt:
        return 130
    except (UserError, OSError) as error:
        # On one line, because the scheduler takes the log's last line as the cause.
        logger.error(f"error: {' '.join(str(error).split())}")
        return 2
    return 0


if __name__ == "__main__":
    configure_malloc()
    skip_gc_at_exit()
    sys.exit(main())
