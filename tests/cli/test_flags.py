import ast
import re

import pytest

import mmtiny
from helpers import REPOSITORY_ROOT
from mmtiny.cli.flags import FlagFormatter, list_arguments, list_command_parsers
from mmtiny.cli.main import build_parser, main

PACKAGE_ROOT = REPOSITORY_ROOT / "projects/mmtiny"


def build_formatter(command):
    root_parser = build_parser()
    parsers = {parser.prog: parser for parser in list_command_parsers(root_parser)}
    return FlagFormatter(root_parser, parsers[f"mmtiny {command}"])


def iter_library_nodes():
    """Yield the location and the AST node of everything outside cli/, except docstrings."""
    for path in PACKAGE_ROOT.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_ROOT)
        if relative_path.parts[0] in ("cli", ".mim"):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {
            node.value
            for node in nodes
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        }
        for node in nodes:
            if isinstance(node, ast.expr) and node not in docstrings:
                yield f"{relative_path}:{node.lineno}", node


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("train", "Choose another `work_dir`.", "Choose another --work-dir."),
        ("train", "`resume=True` or `amp=False`", "--resume or --no-amp"),
        ("train", '`group_by="image"`, `fold=2`, `fold=K`', "--group-by image, --fold 2, --fold K"),
        ("train", '`cfg_options={"levels": [8, 16]}`', "--cfg-options levels=[8,16]"),
        ("train", r'`splits="C:\new dir\a.json"`', r"--splits C:\new dir\a.json"),
        ("train", "`data` and `weights`", "--data and --weights"),
        ("score", "`data`", "DATA"),
        (
            "predict",
            "`weights`, `pictures=False`, `bands=[3, 2, 1]`",
            "WEIGHTS, --no-pictures, --bands 3 2 1",
        ),
        ("explain", "`class_name`", "--class"),
        ("data split", "`fold=1`", "--fold 1"),
    ],
)
def test_parameters_become_command_line_arguments(command, message, expected):
    assert build_formatter(command).replace_parameters(message) == expected


@pytest.mark.parametrize(
    "message",
    ["`batch_size`", "`dataset.labels`", "`mmtiny list`", "`pictures=True`", "`overwrite=False`", "out"],
)
def test_text_without_a_flag_equivalent_is_unchanged(message):
    assert build_formatter("predict").replace_parameters(message) == message


def test_logs_name_flags_in_cli_and_parameters_in_python(synthetic_dataset, tmp_path, capsys):
    assert main(["data", "split", str(synthetic_dataset), "--out", str(tmp_path / "a.json")]) == 0
    assert f"--splits {tmp_path / 'a.json'}" in capsys.readouterr().err
    mmtiny.split_data(synthetic_dataset, tmp_path / "b.json")
    captured = capsys.readouterr()
    assert f'`splits="{tmp_path / "b.json"}"`' in captured.err
    assert captured.out == ""


def test_library_messages_name_no_flags():
    flags = {
        flag
        for parser in list_command_parsers(build_parser())
        for action in list_arguments(parser)
        for flag in action.option_strings
    }
    violations = [
        location
        for location, node in iter_library_nodes()
        if isinstance(node, ast.Constant) and flags.intersection(re.findall(r"--[\w-]+", str(node.value)))
    ]
    assert violations == []


def test_library_does_not_print():
    violations = [
        location
        for location, node in iter_library_nodes()
        if isinstance(node, ast.Name) and node.id == "print"
    ]
    assert violations == []
