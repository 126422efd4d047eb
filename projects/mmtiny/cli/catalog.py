"""The `info` and `list` commands."""

import argparse
from typing import Any

from mmtiny.apis.catalog import info, list_models
from mmtiny.cli.arguments import add_config_arguments, add_json_argument, parse_cfg_options
from mmtiny.cli.output import print_json, print_lines


def add_info_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name from `mmtiny list`, a config file or a checkpoint"
    )
    add_json_argument(parser)
    add_config_arguments(parser)
    parser.set_defaults(handler=_run_info)


def _run_info(cfg_options: list[str], as_json: bool, **arguments: Any) -> None:
    summary = info(cfg_options=parse_cfg_options(cfg_options), **arguments)
    if as_json:
        print_json(summary)
        return
    print_lines(
        f"{summary['params']:,} parameters fused, {summary['training_params']:,} in training",
        f"{summary['gflops']:.2f} GFLOPs at {summary['input_size']}×{summary['input_size']}",
        f"with {summary['classes']} classes and {summary['input_channels']} input channel(s)",
    )


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler=_run_list)


def _run_list() -> None:
    for category, descriptions in list_models().items():
        print_lines(f"{category.capitalize()}:")
        name_width = max(map(len, descriptions))
        for name, description in descriptions.items():
            print_lines(f"  {name:{name_width}}  {description}")
