"""The `mmtiny` entry point, and the mapping from exceptions to exit statuses.

Modules in `cli` and `apis` import NumPy and torch only inside functions, so that `--help` starts quickly.
"""

import argparse
import io
import sys
from collections.abc import Sequence

from mmtiny import __version__
from mmtiny.cli import catalog, data, evaluation, inference, training
from mmtiny.cli.arguments import add_commands
from mmtiny.cli.flags import FlagFormatter
from mmtiny.cli.output import ClosedPipeError, flush_stdout, print_error
from mmtiny.errors import UserError
from mmtiny.utils.logging import stderr_handler
from mmtiny.utils.process import skip_gc_at_exit

EXIT_USER_ERROR = 2
# 128 plus the number of SIGINT or SIGPIPE, as shells report them.
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141

COMMANDS = {
    "demo": (training.add_demo_arguments, "Train, evaluate and run inference on a synthetic dataset."),
    "train": (
        training.add_train_arguments,
        "Train a model, and write best.pth, last.pth, training curves and the resolved config.",
    ),
    "test": (evaluation.add_test_arguments, "Evaluate a checkpoint or an export on a dataset."),
    "predict": (
        inference.add_predict_arguments,
        "Run inference on images, GeoTIFF, DICOM or video, and write predictions.json and visualizations.",
    ),
    "export": (inference.add_export_arguments, "Export a model for deployment, and verify its outputs."),
    "score": (evaluation.add_score_arguments, "Evaluate prediction files from any detector."),
    "compare": (
        training.add_compare_arguments,
        "Train and evaluate a study's models, and report their differences with confidence intervals.",
    ),
    "explain": (inference.add_explain_arguments, "Render Grad-CAM heatmaps for one or more models."),
    "data": (data.add_data_arguments, "Check, convert, split or browse a dataset."),
    "info": (catalog.add_info_arguments, "Show a model's parameter count and GFLOPs."),
    "list": (catalog.add_list_arguments, "List the available models, recipes, configs, studies and weights."),
}
# Dependencies that requirements/deploy.txt omits.
FULL_INSTALL_MODULES = ("torch", "mmengine", "jinja2", "scipy", "filelock")
OPENCV_GUI_LIBRARIES = ("libGL", "libxcb", "libgthread")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmtiny", description="Small-object detection in aerial and angiography images."
    )
    parser.add_argument("--version", action="version", version=__version__)
    add_commands(parser, COMMANDS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may not cover all class names.
        sys.stdout.reconfigure(errors="backslashreplace")
    skip_gc_at_exit()
    try:
        try:
            _run_command(sys.argv[1:] if argv is None else argv)
        finally:
            flush_stdout()  # argparse exits after --help without flushing.
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except ClosedPipeError:
        return EXIT_CLOSED_PIPE
    except UserError as error:
        print_error(str(error))
        return EXIT_USER_ERROR
    return 0


def _run_command(argv: Sequence[str]) -> None:
    """Raises every error that the user can fix as a UserError whose message names flags."""
    parser = build_parser()
    arguments = vars(parser.parse_args(argv or ["--help"]))
    handler = arguments.pop("handler")
    formatter = FlagFormatter(parser, arguments.pop("command_parser"))
    previous_formatter = stderr_handler.formatter
    stderr_handler.setFormatter(formatter)
    try:
        handler(**arguments)
    except (UserError, OSError) as error:
        raise UserError(formatter.replace_parameters(str(error))) from error
    except ImportError as error:
        if message := _describe_import_error(error):
            raise UserError(message) from error
        raise
    finally:
        stderr_handler.setFormatter(previous_formatter)


def _describe_import_error(error: ImportError) -> str | None:
    """Return installation instructions if `error` has a known cause."""
    if error.name == "cv2" or any(library in str(error) for library in OPENCV_GUI_LIBRARIES):
        return (
            f"OpenCV cannot load ({error}). On a server, run: pip uninstall -y opencv-python && "
            "pip install --force-reinstall --no-deps opencv-python-headless"
        )
    if error.name in FULL_INSTALL_MODULES:
        return (
            f"This command needs {error.name}, which a deployment installation omits. "
            "Install mmtiny without --no-deps."
        )
    return None
