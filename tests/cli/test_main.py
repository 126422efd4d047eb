import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import REPOSITORY_ROOT, TINY_RUN_OPTIONS, run_cli, to_cfg_arguments, write_file
from mmtiny.cli.arguments import parse_cfg_options
from mmtiny.cli.main import main
from mmtiny.metrics.protocols import PROTOCOLS


def list_imported_modules(*arguments):
    result = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def run_tool(name, *arguments):
    command = [sys.executable, REPOSITORY_ROOT / "tools" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def run_with_stdout(stdout, command, is_buffered):
    environment = os.environ | {"PYTHONUNBUFFERED": "" if is_buffered else "1"}
    return subprocess.run(
        [sys.executable, "-m", "mmtiny", command],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
    )


@pytest.mark.parametrize(
    "command", ["--help", "list", "export --help", "predict --help", "data convert --help"]
)
def test_help_and_list_import_neither_numpy_nor_torch(command):
    modules = list_imported_modules(*command.split())
    assert "argparse" in modules
    assert not modules & {"numpy", "torch", "mmengine"}


def test_data_check_and_score_do_not_import_torch(synthetic_dataset, tmp_path):
    modules = list_imported_modules("data", "check", synthetic_dataset)
    modules |= list_imported_modules("score", synthetic_dataset, write_file(tmp_path / "empty.json", []))
    assert not modules & {"torch", "mmengine"}


def test_predict_with_checkpoint_skips_unused_imports(synthetic_dataset, tmp_path):
    modules = list_imported_modules(
        "predict", "speck_hit_uav", synthetic_dataset / "val", "--out", tmp_path, "--no-pictures"
    )
    assert "mmdet.models.layers" in modules
    assert not modules & {"matplotlib", "scipy", "sklearn", "torchvision", "torch._dynamo", "triton"}


def test_cfg_options_parse_dicts_and_lists():
    options = parse_cfg_options(["custom_hooks=[dict(type=EmptyCacheHook)]", "levels=[8,16]"])
    assert options == {"custom_hooks": [{"type": "EmptyCacheHook"}], "levels": [8, 16]}


def test_no_arguments_prints_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert "predict" in capsys.readouterr().out


def test_convention_help_lists_all_protocols(capsys):
    with pytest.raises(SystemExit):
        main(["score", "--help"])
    assert set(PROTOCOLS) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_tools_forward_arguments_and_stdout_is_only_json(synthetic_dataset, tmp_path):
    paths = ["--data", synthetic_dataset, "--work-dir", tmp_path]
    flags = ["--amp", "--auto-scale-lr", "--resume", "--launcher", "none"]
    stderr = run_tool("train.py", "yolov8_n", *paths, *flags, *to_cfg_arguments(TINY_RUN_OPTIONS)).stderr
    assert "Traceback" not in stderr
    assert "leaked" not in stderr
    metrics = json.loads(run_tool("test.py", tmp_path / "config.py", tmp_path / "last.pth", "--json").stdout)
    expected_keys = {"mAP", "mAP50", "precision", "recall", "params", "gflops", "fps", "mAP_small", "classes"}
    assert metrics.keys() >= expected_keys


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train aid_yolo", " --data"),
        ("train aid_yolo --data nowhere", "nowhere: no such file"),
        ("train aid_yolo --data .", "No annotations in"),
        ("train yolo99", "The closest names are yolo"),
        ("train aid_yolo --recipe slow", "Choose from fast, paper"),
        ("train aid_yolo --cfg-options lr", "Write KEY=VALUE"),
        ("info aid_yolo --cfg-options model.neck.type=Nope", "Nope is not in"),
        ("test missing.pth", "missing.pth: no such checkpoint"),
        ("predict missing.pth . --out out --score-threshold 25", "from 0 to 1"),
        ("predict missing.pth . --out out --max-frames 0", "error: --max-frames is 0"),
        ("score . missing.json", "missing.json: no such file"),
    ],
)
def test_invalid_input_exits_2_and_writes_nothing(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("command", "is_buffered"), [("list", True), ("list", False), ("--help", True)])
def test_closed_pipe_exits_141_without_message(command, is_buffered):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        result = run_with_stdout(pipe, command, is_buffered)
    assert result.returncode == 141
    assert result.stderr == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("is_buffered", [True, False])
def test_full_stdout_exits_2(is_buffered):
    with Path("/dev/full").open("wb") as device:
        result = run_with_stdout(device, "list", is_buffered)
    assert result.returncode == 2
    assert result.stderr == "error: Cannot write standard output: No space left on device.\n"
