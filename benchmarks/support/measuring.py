"""Wall time and peak memory of a command in a subprocess."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).absolute().parents[1]
# The interpreter arguments that run a workload of contenders.py.
RUN_WORKLOAD = ("-m", "support.contenders")


@dataclass
class ResourceUsage:
    seconds: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


def measure_process(*python_arguments: object) -> ResourceUsage:
    """Run Python, with benchmarks/ importable. Measure wall time including start-up, and peak RSS (Linux)."""
    command = [sys.executable, *map(str, python_arguments)]
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BENCHMARK_DIRECTORY)]))
    environment = os.environ | {"PYTHONPATH": python_path}
    # A child inherits its parent's peak RSS, so this small script is the parent.
    result = subprocess.run(
        [sys.executable, __file__, *command], capture_output=True, text=True, env=environment
    )
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return ResourceUsage(*map(float, result.stdout.split()))


def measure_mmtiny(*arguments: object) -> ResourceUsage:
    """`measure_process` for an `mmtiny` command."""
    return measure_process("-m", "mmtiny", *arguments)


def print_table_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    start_time = time.perf_counter()
    with subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    print(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9)
    sys.exit(bool(status))
