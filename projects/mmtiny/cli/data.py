"""The `data check`, `data convert`, `data split` and `data browse` commands."""

import argparse
from typing import Any

from mmtiny.apis.data import DEFAULT_BROWSE_DIRECTORY, browse_data, check_data, convert_data, split_data
from mmtiny.cli.arguments import (
    DATA_HELP,
    add_burned_in_text_argument,
    add_cfg_options_argument,
    add_commands,
    add_dataset_arguments,
    add_json_argument,
    add_overwrite_argument,
    parse_cfg_options,
)
from mmtiny.cli.flags import format_message
from mmtiny.cli.output import print_json, print_lines, print_table
from mmtiny.data.formats import list_writable_formats
from mmtiny.errors import UserError


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    commands = {
        "check": (
            _add_check_arguments,
            "Print dataset statistics, and report invalid annotations and data leakage.",
        ),
        "convert": (
            _add_convert_arguments,
            "Convert a dataset to another annotation format, optionally in tiles.",
        ),
        "split": (
            _add_split_arguments,
            "Split a dataset into train, val and test or into folds, grouped by patient or source image.",
        ),
        "browse": (
            _add_browse_arguments,
            "Visualize a dataset's annotations and augmented training samples.",
        ),
    }
    add_commands(parser, commands)


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--model", help="check box sizes against the strides and input size of this model or config"
    )
    add_json_argument(parser)
    add_dataset_arguments(parser)
    parser.set_defaults(handler=_run_check)


def _run_check(as_json: bool, **arguments: Any) -> None:
    report = check_data(**arguments)
    if as_json:
        print_json(report)
    else:
        _print_check_report(report)
    if report["errors"]:
        raise UserError("\n".join(report["errors"]))


def _print_check_report(report: dict[str, Any]) -> None:
    print_lines(
        f"{report['root']}: {report['source']}",
        f"{report['images']} images ({report['images_without_objects']} without objects), {report['boxes']} boxes "
        f"({report['difficult_boxes']} difficult), {report['ignore_regions']} ignore regions",
    )
    if report["listed_images"] != report["images"] or report["listed_boxes"] != report["boxes"]:
        print_lines(
            f"The annotations list {report['listed_images']} images and {report['listed_boxes']} boxes."
        )
    splits = report["splits"].values()
    header = ["", *report["splits"]]
    total_rows = [[key, *(split[key] for split in splits)] for key in ("images", "boxes")]
    class_rows = [[f"  {name}", *(split["classes"][name] for split in splits)] for name in report["classes"]]
    print_table([header, *total_rows, *class_rows])
    histogram = "; ".join(f"{size_range}: {count}" for size_range, count in report["short_sides"].items())
    print_lines(f"Short sides: {histogram}")
    for warning in report["warnings"]:
        print_lines(f"warning: {format_message(warning)}")


def _add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "destination", metavar="DST", help="a new or empty directory, or an earlier conversion"
    )
    parser.add_argument(
        "--to",
        required=True,
        type=str.lower,
        metavar="FORMAT",
        help=f"the annotation format: {', '.join(list_writable_formats())} or a plugin's",
    )
    parser.add_argument("--tile", type=int, metavar="PX", help="the tile size; the papers use 1024 and 640")
    parser.add_argument(
        "--overlap", type=int, metavar="PX", help="the tile overlap (default: 20%% of the tile size)"
    )
    add_dataset_arguments(parser)
    add_overwrite_argument(parser)
    add_burned_in_text_argument(parser)
    parser.set_defaults(handler=convert_data)


def _add_split_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out", default="splits.json", metavar="FILE", help="the split file (default: %(default)s)"
    )
    parser.add_argument(
        "--folds", type=int, metavar="K", help="the number of cross-validation folds, 3 or more"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the random seed (default: %(default)s)"
    )
    add_dataset_arguments(parser, include_splits=False)
    add_overwrite_argument(parser)
    parser.set_defaults(handler=_run_split)


def _run_split(**arguments: Any) -> None:
    folds = split_data(**arguments)
    header = ["fold", *folds[0]]
    rows = [[fold_number, *map(len, fold.values())] for fold_number, fold in enumerate(folds, 1)]
    print_table([header, *rows])


def _add_browse_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out",
        default=DEFAULT_BROWSE_DIRECTORY,
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    parser.add_argument(
        "--model",
        default="aid_yolo",
        help="the model or config with the training pipeline (default: %(default)s)",
    )
    parser.add_argument("--recipe", metavar="NAME", help="the training recipe: fast or paper")
    parser.add_argument("--split", help="the split to sample (default: train, or else the first)")
    parser.add_argument(
        "--count", type=int, default=16, metavar="N", help="the number of images (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: the config's)")
    add_cfg_options_argument(parser)
    add_dataset_arguments(parser)
    add_overwrite_argument(parser)
    add_burned_in_text_argument(parser)
    parser.set_defaults(handler=_run_browse)


def _run_browse(cfg_options: list[str], **arguments: Any) -> None:
    browse_data(cfg_options=parse_cfg_options(cfg_options), **arguments)
