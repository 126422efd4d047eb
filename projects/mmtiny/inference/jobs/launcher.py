"""Running a `predict` job: output ownership, signals, and gathering the results of all ranks."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from mmtiny.inference.jobs.output_layout import find_existing_outputs, find_unrecorded_job
from mmtiny.inference.jobs.output_writer import FileResult, raise_failures, write_job_outputs
from mmtiny.inference.jobs.prediction_job import PredictionJob
from mmtiny.io.codecs.video import is_camera
from mmtiny.io.privacy import SOURCES_FILE, write_sources
from mmtiny.utils.distributed import barrier, gather_shards, get_rank_and_world_size, is_main_process
from mmtiny.utils.outputs import OutputJob, adopt_outputs
from mmtiny.utils.signals import defer_interrupts, raise_first_interrupt


def run_prediction_job(
    job: PredictionJob,
    weights: Path,
    output_directory: Path,
    formats: Sequence[str],
    overwrite: bool,
) -> list[FileResult]:
    """Run `job` and write its results. An interruption or a failed input is raised only after they are written."""
    # Also a barrier: all ranks list the inputs before the output directory changes.
    start_time = gather_shards(time.time())[0]
    create_output_job = partial(_create_output_job, job, weights, start_time, output_directory, formats)
    with ExitStack() as stack:
        if is_main_process():
            output_job = stack.enter_context(create_output_job(overwrite))
            if job.pseudonyms:
                sources = {pseudonym: job.files[name] for name, pseudonym in job.pseudonyms.items()}
                write_sources(output_directory / SOURCES_FILE, sources)
        barrier()
        if not is_main_process():
            stack.enter_context(create_output_job(overwrite=False))
        barrier()

        stack.enter_context(raise_first_interrupt())
        shard = job.run(*get_rank_and_world_size())
        late_interrupt = stack.enter_context(defer_interrupts())
        shards = gather_shards(shard)
        is_interrupted = any(gather_shards(job.interruption is not None))
        results_by_name = {result.name: result for shard in shards for result in shard}
        results = [results_by_name[name] for name in job.files]
        if is_main_process():
            detector = job.detector
            write_job_outputs(
                output_directory, results, detector.classes, detector.score_threshold, formats, is_interrupted
            )
            if not is_interrupted and not any(result.failure for result in results):
                output_job.remove_earlier_files()
        barrier()  # torchrun stops all ranks once one exits with an error.
    if is_interrupted:
        raise job.interruption or KeyboardInterrupt
    if is_main_process():
        raise_failures(results)
    if late_interrupt.is_set():
        raise KeyboardInterrupt
    return results


def _create_output_job(
    job: PredictionJob,
    weights: Path,
    start_time: float,
    output_directory: Path,
    formats: Sequence[str],
    overwrite: bool,
) -> OutputJob:
    """The inputs and the weights identify a job. Raises OutputError if it may not write to `output_directory`."""
    inputs = list(job.files.values())
    parameters: dict[str, object] = {}
    if weights.exists():
        inputs.append(weights)
    else:
        parameters["weights_name"] = str(weights)
    if any(map(is_camera, inputs)):  # No two recordings are the same input.
        parameters["start_time"] = start_time
    create_job = partial(OutputJob, "predict", output_directory, is_prediction=True)

    earlier_names, earlier_files = find_unrecorded_job(output_directory)
    if earlier_files:
        is_same_job = earlier_names == job.files.keys() and not any(map(is_camera, inputs))
        with create_job(inputs=inputs, parameters=parameters) if is_same_job else create_job():
            adopt_outputs(earlier_files)
    files = find_existing_outputs(
        output_directory, set(job.stems.values()), formats, job.visualization_directory is not None
    )
    if job.pseudonyms:
        files.append(output_directory / SOURCES_FILE)
    return create_job(files, inputs=inputs, parameters=parameters, overwrite=overwrite)
