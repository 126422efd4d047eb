"""The `predict`, `explain` and `export` commands."""

import argparse
from typing import Any

from mmtiny.apis.export import export
from mmtiny.apis.predict import explain, predict
from mmtiny.cli.arguments import (
    CHECKPOINT_HELP,
    CONFIG_HELP,
    WEIGHTS_HELP,
    add_burned_in_text_argument,
    add_config_arguments,
    add_json_argument,
    add_overwrite_argument,
    add_pair_argument,
    add_preprocessing_arguments,
    parse_cfg_options,
)
from mmtiny.cli.output import print_json, print_lines
from mmtiny.data.formats import list_writable_formats
from mmtiny.deploy.formats.table import EXPORT_FORMATS
from mmtiny.inference.jobs.output_formats import JOB_LEVEL_FORMATS


def _add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `predict` and `explain` share."""
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory")
    parser.add_argument(
        "--score-threshold",
        type=float,
        metavar="T",
        help="the confidence threshold (default: the one with the best F1 on the model's val split)",
    )
    add_preprocessing_arguments(parser)
    add_pair_argument(parser)
    parser.add_argument("--config", help=CONFIG_HELP)
    add_overwrite_argument(parser)
    add_burned_in_text_argument(parser)


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help=WEIGHTS_HELP)
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, directories, or a camera as camera:0"
    )
    _add_detector_arguments(parser)
    parser.add_argument(
        "--no-pictures", dest="pictures", action="store_false", help="write no visualizations"
    )
    format_names = sorted({*JOB_LEVEL_FORMATS, *list_writable_formats()})
    parser.add_argument(
        "--formats",
        nargs="+",
        default=(),
        metavar="FORMAT",
        help=f"additional output formats: {', '.join(format_names)} or a plugin's",
    )
    parser.add_argument(
        "--window",
        nargs=2,
        type=float,
        metavar=("CENTER", "WIDTH"),
        help="the DICOM window; overrides the header's",
    )
    parser.add_argument(
        "--subtract",
        action="store_true",
        help="subtract the mask frame from each frame of a multi-frame DICOM file",
    )
    parser.add_argument(
        "--mask-frame",
        type=int,
        metavar="N",
        help="the 0-based frame to subtract (default: the header's, or else 0)",
    )
    parser.add_argument("--max-frames", type=int, metavar="N", help="the frame limit per video or camera")
    parser.add_argument(
        "--keep-names", action="store_true", help="write DICOM file names instead of pseudonyms"
    )
    parser.set_defaults(handler=predict)


def add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help=CHECKPOINT_HELP)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="images or directories")
    _add_detector_arguments(parser)
    parser.add_argument(
        "--beside", nargs="+", default=[], metavar="WEIGHTS", help="additional models, one row each"
    )
    parser.add_argument(
        "--layers",
        nargs="+",
        default=(),
        metavar="NAME",
        help="module names, such as backbone.stage3 (default: the neck)",
    )
    parser.add_argument("--class", dest="class_name", metavar="NAME", help="explain only this class")
    parser.add_argument(
        "--frame",
        type=int,
        metavar="N",
        help="the 0-based frame of a multi-frame file (default: the middle one)",
    )
    parser.add_argument(
        "--pooled", action="store_true", help="weight each channel by its mean gradient, as the papers do"
    )
    parser.set_defaults(handler=_run_explain)


def _run_explain(weights: str, beside: list[str], **arguments: Any) -> None:
    explain([weights, *beside], **arguments)


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--format", required=True, type=str.lower, choices=EXPORT_FORMATS, help="the export format"
    )
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="the output path, which other commands accept as WEIGHTS"
    )
    parser.add_argument(
        "--int8", action="store_true", help="quantize to INT8; calibrate and verify on --data"
    )
    parser.add_argument("--config", help=CONFIG_HELP)
    add_json_argument(parser)
    add_config_arguments(parser)
    add_overwrite_argument(parser)
    parser.set_defaults(handler=_run_export)


def _run_export(cfg_options: list[str], as_json: bool, **arguments: Any) -> None:
    report = export(cfg_options=parse_cfg_options(cfg_options), **arguments)
    if as_json:
        print_json(report)
        return
    print_lines(
        f"Wrote {report['path']}. In FP32 its boxes are within {report['box_difference_px']:.2g} px of the model's."
    )
    if "mAP50" in report:
        print_lines(
            f"In INT8 its mAP50 is {report['mAP50']:.3f}, against the model's {report['source_mAP50']:.3f}, "
            f"over {', '.join(report['classes'])} in {report['images']} images."
        )
