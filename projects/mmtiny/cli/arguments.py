"""Arguments that several commands share. Each `dest` is the parameter of the command's Python function."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmtiny.errors import UserError
from mmtiny.utils.distributed import LAUNCHERS

type CommandTable = Mapping[str, tuple[Callable[[argparse.ArgumentParser], None], str]]

DATA_HELP = "a dataset directory or annotation file"
CONFIG_HELP = "the model's config file; needed only for custom modules"
CHECKPOINT_HELP = "a checkpoint, or the name of pretrained weights"
WEIGHTS_HELP = "a checkpoint, an export, or the name of pretrained weights"


def add_commands(parser: argparse.ArgumentParser, commands: CommandTable) -> None:
    """Add a subcommand for each name in `commands`, from the function that adds its arguments and its summary."""
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_arguments, summary) in commands.items():
        command_parser = subparsers.add_parser(name, help=summary, description=summary)
        command_parser.set_defaults(command_parser=command_parser)
        add_arguments(command_parser)


def add_dataset_arguments(parser: argparse.ArgumentParser, include_splits: bool = True) -> None:
    """Each argument sets the key of the same name in the config's `dataset`."""
    parser.add_argument("--labels", metavar="SET", help="the annotation set to load, if there are several")
    parser.add_argument(
        "--modality", choices=("rgb", "ir", "fused"), help="the input from RGB/infrared pairs"
    )
    add_pair_argument(parser)
    parser.add_argument(
        "--group-by",
        metavar="RULE",
        help="keep each group in one split: patient, study, series, folder, image, "
        "a CSV file of image and group, or a regular expression",
    )
    if include_splits:
        parser.add_argument(
            "--splits", metavar="FILE", help="a split file from `data split` or a training run"
        )
        parser.add_argument("--fold", type=int, metavar="K", help="the 1-based fold of that file or of VEDAI")


def add_pair_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pair", nargs=2, metavar=("RGB", "IR"), help="the substrings in which RGB and infrared paths differ"
    )


def add_preprocessing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bands",
        nargs="+",
        action=_BandsAction,
        metavar="B",
        help="the 1-based bands to read, in order: 3 2 1 or 3,2,1",
    )
    parser.add_argument(
        "--gsd",
        type=float,
        metavar="M",
        help="ground sample distance in meters per pixel; overrides the files'",
    )
    parser.add_argument(
        "--scale", type=float, metavar="S", help="resize by this factor instead of to the training scale"
    )


class _BandsAction(argparse.Action):
    """Parses band numbers separated by spaces or commas."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, _: object = None
    ) -> None:
        text = " ".join(values)
        numbers = text.replace(",", " ").split()
        if not numbers or not all(number.isdecimal() for number in numbers):
            parser.error(f"--bands is '{text}'. Pass band numbers from 1, such as 3,2,1.")
        namespace.bands = list(map(int, numbers))


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DATA", help=DATA_HELP)
    add_cfg_options_argument(parser)
    add_dataset_arguments(parser)


def add_cfg_options_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config values by dotted key",
    )


def add_launcher_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--launcher",
        choices=LAUNCHERS,
        default="none",
        help="the multi-GPU job launcher; torchrun is detected",
    )
    # torch.distributed.launch passes it, but the rank is read from the environment.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the output of an earlier job with other inputs"
    )


def add_burned_in_text_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-burned-in-text",
        action="store_true",
        help="also write the pixels of DICOM files flagged with BurnedInAnnotation=YES",
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", dest="as_json", action="store_true", help="print the result as one JSON object"
    )


def parse_cfg_options(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings as MMEngine does, and also dict literals."""
    if not assignments:
        return {}
    from mmengine.config import DictAction

    from mmtiny.config.literals import parse_config_literal

    namespace = argparse.Namespace(options={})
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        if "dict(" in value or value.lstrip("[( ").startswith("{"):  # DictAction cannot parse dicts.
            namespace.options[key] = parse_config_literal(key, value)
            continue
        try:
            DictAction([], "options")(None, namespace, [assignment])
        except ValueError, AssertionError, RecursionError:
            raise UserError(
                f"--cfg-options has '{assignment}'. Write KEY=VALUE, with balanced brackets."
            ) from None
    return namespace.options
