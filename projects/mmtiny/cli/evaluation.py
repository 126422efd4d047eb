"""The `test` and `score` commands."""

import argparse
from typing import Any

from mmtiny.apis.evaluate import score, test
from mmtiny.cli.arguments import (
    CONFIG_HELP,
    DATA_HELP,
    WEIGHTS_HELP,
    add_burned_in_text_argument,
    add_config_arguments,
    add_dataset_arguments,
    add_json_argument,
    add_launcher_arguments,
    add_overwrite_argument,
    add_preprocessing_arguments,
    parse_cfg_options,
)
from mmtiny.cli.output import print_metrics
from mmtiny.utils.process import configure_malloc


def _add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--convention",
        default="default",
        metavar="NAME",
        help="the evaluation protocol: default (COCO AP without a detection limit), "
        "coco, voc07, dota, soda or ultralytics",
    )
    parser.add_argument(
        "--score-threshold",
        type=float,
        metavar="T",
        help="the confidence threshold for precision and recall (default: the one with the best F1)",
    )
    parser.add_argument(
        "--bootstrap",
        type=int,
        nargs="?",
        const=1000,
        default=0,
        metavar="N",
        help="compute 95%% confidence intervals from N bootstrap samples (%(const)s without N)",
    )
    parser.add_argument(
        "--froc", action="store_true", help="also print the sensitivity at fixed false positive rates"
    )
    parser.add_argument(
        "--report",
        metavar="DIR",
        help="write an HTML report with curves, a confusion matrix and the top errors",
    )
    add_overwrite_argument(parser)
    add_burned_in_text_argument(parser)
    add_json_argument(parser)


def add_test_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("weights", metavar="WEIGHTS", help=WEIGHTS_HELP)
    parser.add_argument(
        "--split", help="train, val, test or all (default: test if mmtiny created it, or else val)"
    )
    parser.add_argument("--work-dir", metavar="DIR", help="also write the metrics to this directory")
    parser.add_argument(
        "--out", metavar="FILE", help="write the detections as COCO .json or MMDetection .pkl"
    )
    parser.add_argument("--show-dir", metavar="DIR", help="write visualizations to this directory")
    parser.add_argument("--show", action="store_true", help="display the visualizations")
    parser.add_argument(
        "--wait-time",
        type=float,
        default=2,
        metavar="S",
        help="seconds to display each image (default: %(default)s)",
    )
    parser.add_argument("--tta", action="store_true", help="test-time augmentation with a horizontal flip")
    _add_evaluation_arguments(parser)
    add_preprocessing_arguments(parser)
    add_config_arguments(parser)
    add_launcher_arguments(parser)
    parser.set_defaults(handler=_run_test)


def _run_test(
    cfg_options: list[str], local_rank: str | None, as_json: bool, froc: bool, **arguments: Any
) -> None:
    configure_malloc()
    metrics = test(cfg_options=parse_cfg_options(cfg_options), **arguments)
    print_metrics(metrics, as_json, froc)


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "predictions",
        metavar="PREDICTIONS",
        help="a COCO results file, predictions.json, or a directory of YOLO text files",
    )
    parser.add_argument("--split", help="train, val, test or all (default: val, or else the only split)")
    parser.add_argument(
        "--oriented",
        action=argparse.BooleanOptionalAction,
        help="match by rotated IoU (default: if the predictions are oriented boxes)",
    )
    _add_evaluation_arguments(parser)
    add_dataset_arguments(parser)
    parser.set_defaults(handler=_run_score)


def _run_score(as_json: bool, froc: bool, **arguments: Any) -> None:
    print_metrics(score(**arguments), as_json, froc)
