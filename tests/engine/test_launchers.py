"""The distributed launch scripts, with gloo on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import mmtiny
from helpers import REPOSITORY_ROOT, TINY_RUN_OPTIONS, to_cfg_arguments, write_file, write_vedai
from mmtiny.checkpoints.checkpoint import Checkpoint


def start_script(script, *arguments, **variables):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [REPOSITORY_ROOT / "tools" / script, *map(str, arguments)]
    return subprocess.Popen(
        command,
        cwd=REPOSITORY_ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def wait_for_stdout(process):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return stdout


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_two_process_gradient_matches_single_process(tmp_path, free_port):
    config = REPOSITORY_ROOT / "configs/aid_yolo/vedai1024.py"
    data = write_vedai(tmp_path / "data")
    options = {
        "input_size": 64,
        "batch_size": 8,
        "train_dataloader.batch_size": 2,
        "train_cfg.max_epochs": 1,
        "amp": False,
    }
    arguments = [config, 2, "--data", data, "--work-dir", tmp_path / "two", *to_cfg_arguments(options)]
    assert (
        wait_for_stdout(start_script("dist_train.sh", *arguments, PORT=free_port)).count("val: 2 images") == 1
    )
    mmtiny.train(config, data, tmp_path / "one", cfg_options=options)
    states = (
        Checkpoint.load(tmp_path / name / "last.pth").training_state["optimiser"]["optimizer"]["state"]
        for name in ("one", "two")
    )
    # After one step, the momentum is the gradient of the whole batch.
    gradients = [
        torch.cat([entry["momentum_buffer"].flatten() for entry in state.values()]) for state in states
    ]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()


def test_two_node_metrics_match_single_process(trained_work_dir, free_port):
    arguments = [trained_work_dir / "config.py", trained_work_dir / "best.pth", 1, "--json"]
    nodes = [
        start_script("dist_test.sh", *arguments, PORT=free_port, NNODES="2", NODE_RANK=rank) for rank in "01"
    ]
    rank0_stdout, rank1_stdout = map(wait_for_stdout, nodes)
    actual = json.loads(rank0_stdout)
    expected = mmtiny.test(trained_work_dir / "best.pth")
    assert (actual["images"], actual["boxes"], rank1_stdout) == (7, expected["boxes"], "")
    assert actual["mAP"] == pytest.approx(expected["mAP"], abs=1e-4)
    assert expected["mAP"] > 0.1


def test_slurm_tasks_finish_under_shared_time_budget(synthetic_dataset, tmp_path, free_port):
    """Stubs of srun and scontrol start two tasks on this machine."""
    srun = """#!/bin/bash
        while [[ $1 == --* ]]; do [[ $1 == *=* ]] && shift || shift 2; done
        export SLURM_NTASKS=2 SLURM_NODELIST=here OMP_NUM_THREADS=1
        SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!"""
    for name, text in {"srun": srun, "scontrol": "#!/bin/bash\necho 127.0.0.1"}.items():
        write_file(tmp_path / "bin" / name, text).chmod(0o755)
    arguments = [
        "queue",
        "job",
        "yolov8_n",
        tmp_path / "run",
        "--data",
        synthetic_dataset,
        "--time",
        "18s",
        *to_cfg_arguments(TINY_RUN_OPTIONS),
    ]
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    assert "val: " in wait_for_stdout(
        start_script("slurm_train.sh", *arguments, GPUS="2", MASTER_PORT=free_port, PATH=path)
    )
    assert Checkpoint.load(tmp_path / "run/last.pth").training_state["finished"]
