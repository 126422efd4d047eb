"""The `train`, `demo` and `compare` commands."""

import argparse
from typing import Any

from mmtiny.apis.compare import raise_on_failed_runs, run_comparison
from mmtiny.apis.train import DEMO_STEPS, demo, train
from mmtiny.cli.arguments import (
    add_cfg_options_argument,
    add_config_arguments,
    add_json_argument,
    add_launcher_arguments,
    parse_cfg_options,
)
from mmtiny.cli.flags import format_message
from mmtiny.cli.output import print_json, print_lines, print_metrics, print_table
from mmtiny.utils.logging import replace_unprintable
from mmtiny.utils.process import configure_malloc

NAME_OR_CONFIG_HELP = "a config file, or a name from `mmtiny list`"
WORK_DIR_HELP = "the output directory (default: a new one in work_dirs)"


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=NAME_OR_CONFIG_HELP)
    parser.add_argument("--work-dir", metavar="DIR", help=WORK_DIR_HELP)
    parser.add_argument(
        "--recipe",
        metavar="NAME",
        help="the training recipe: fast or paper (default: the config's, or else fast)",
    )
    parser.add_argument(
        "--time", metavar="DURATION", help="the wall-clock budget of the whole run, such as 10m"
    )
    parser.add_argument(
        "--weights",
        metavar="WEIGHTS",
        help="fine-tune this checkpoint or these pretrained weights (default: train from scratch)",
    )
    parser.add_argument(
        "--pretrained",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="initialize the backbone with timm's weights, downloaded or read from FILE",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: the config's)")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="resume from last.pth, or from FILE",
    )
    parser.add_argument(
        "--amp",
        action=argparse.BooleanOptionalAction,
        help="automatic mixed precision (default: on devices where it is faster)",
    )
    parser.add_argument("--tensorboard", action="store_true", help="also log to TensorBoard")
    parser.add_argument(
        "--auto-scale-lr", action="store_true", help="scale the learning rate with batch_size"
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--val-fraction",
        type=float,
        metavar="F",
        help="hold out this fraction if there is no val split (default: 0.15); 0 evaluates the last weights on test",
    )
    add_launcher_arguments(parser)
    parser.set_defaults(handler=_run_train)


def _run_train(cfg_options: list[str], local_rank: str | None, **arguments: Any) -> None:
    configure_malloc()
    print_metrics(train(cfg_options=parse_cfg_options(cfg_options), **arguments))


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work-dir", metavar="DIR", help=WORK_DIR_HELP)
    parser.add_argument("--model", default="as_yolo", help=f"{NAME_OR_CONFIG_HELP} (default: %(default)s)")
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the random seed (default: %(default)s)"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=DEMO_STEPS,
        metavar="N",
        help="training iterations (default: %(default)s)",
    )
    parser.set_defaults(handler=_run_demo)


def _run_demo(**arguments: Any) -> None:
    configure_malloc()
    print_metrics(demo(**arguments))


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help=NAME_OR_CONFIG_HELP)
    parser.add_argument(
        "--work-dir",
        metavar="DIR",
        help="the directory for the runs and the report (default: work_dirs/STUDY)",
    )
    parser.add_argument("--data", metavar="DATA", help="the dataset path, for a study with one dataset")
    parser.add_argument(
        "--time", metavar="DURATION", help="the wall-clock budget per run; overrides the study's"
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="concurrent runs (default: one per GPU, or 1)")
    add_json_argument(parser)
    add_cfg_options_argument(parser)
    parser.set_defaults(handler=_run_compare)


def _run_compare(cfg_options: list[str], as_json: bool, **arguments: Any) -> None:
    summary = run_comparison(cfg_options=parse_cfg_options(cfg_options), **arguments)
    if as_json:
        print_json(summary)
    else:
        _print_study_summary(summary)
    raise_on_failed_runs(summary)


def _print_study_summary(summary: dict[str, Any]) -> None:
    for section in summary["sections"]:
        header_lines = [section["dataset"], *section["terms"], *map(format_message, section["problems"])]
        print_lines(*map(replace_unprintable, header_lines))
        for title, rows in section["tables"].items():
            print_lines("", title)
            print_table(rows)
    print_lines("", f"The report is {summary['report']}")
