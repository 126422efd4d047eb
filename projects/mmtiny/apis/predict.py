"""`predict` and `explain`, which run inference on files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmtiny.apis.arguments import StrPath, to_names, to_paths, validate_count
from mmtiny.utils.distributed import join_process_group

if TYPE_CHECKING:
    from mmtiny.structures.image import ImageRecord


def predict(
    weights: StrPath,
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    pictures: bool = True,
    formats: Sequence[str] = (),
    subtract: bool = False,
    mask_frame: int | None = None,
    max_frames: int | None = None,
    overwrite: bool = False,
    keep_names: bool = False,
    allow_burned_in_text: bool = False,
    **options: Any,
) -> "list[ImageRecord]":  # noqa: UP037  Without quotes, `inspect.signature` raises NameError.
    """Run inference on files, and write `out/predictions.json` and visualizations.

    An unreadable file raises UserError after the other results are written. Under torchrun, the files are sharded
    across ranks. On SIGINT or SIGTERM, partial results are written to `out/interrupted` and KeyboardInterrupt is
    raised.

    Args:
        weights: A checkpoint, an export, or the name of pretrained weights.
        inputs: Files, directories to search, and cameras as "camera:0".
        out: The output directory.
        pictures: Write visualizations to `out/pictures`.
        formats: Additional output formats: "csv", "yolo", "dota", "voc", "dota_submission" or a registered format.
        subtract: Subtract the mask frame from each frame of a multi-frame DICOM file.
        mask_frame: The 0-based frame to subtract; by default the header's, or else 0. Implies `subtract`.
        max_frames: The frame limit per video or camera.
        overwrite: Remove the output of an earlier job with other inputs from `out`, instead of raising.
        keep_names: Write the file names of DICOM inputs instead of pseudonyms.
        allow_burned_in_text: Also write the pixels of DICOM files flagged with burned-in text.
        **options: Arguments of `Detector`, such as `score_threshold` and `bands`.

    Returns:
        One record per image or frame, with its `name` and its detections in `objects`.
    """
    from mmtiny.inference.detector import Detector
    from mmtiny.inference.jobs.launcher import run_prediction_job
    from mmtiny.inference.jobs.output_layout import list_inputs, validate_output_formats
    from mmtiny.inference.jobs.prediction_job import PredictionJob
    from mmtiny.io.frames import FrameOptions

    formats = [name.lower().replace("-", "_") for name in to_names(formats)]
    validate_output_formats(formats)
    validate_count("max_frames", max_frames)
    frame_options = FrameOptions(subtract or mask_frame is not None, mask_frame, max_frames)
    output_directory = Path(out)
    with join_process_group("none", long_timeout=True):
        job = PredictionJob(
            Detector(weights, **options),
            list_inputs(to_paths(inputs), output_directory),
            output_directory if pictures else None,
            frame_options,
            keep_names=keep_names,
            allow_burned_in_text=allow_burned_in_text,
        )
        results = run_prediction_job(job, Path(weights), output_directory, formats, overwrite)
    return [image for result in results for image in result.images]


def explain(
    weights: StrPath | Sequence[StrPath],
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    layers: Sequence[str] = (),
    class_name: str | None = None,
    frame: int | None = None,
    pooled: bool = False,
    config: StrPath | None = None,
    overwrite: bool = False,
    allow_burned_in_text: bool = False,
    **options: Any,
) -> list[Path]:
    """Write a sheet of Grad-CAM heatmaps for each image, with one row per model.

    An unreadable file raises UserError after the other sheets are written.

    Args:
        weights: One or more checkpoints or names of pretrained weights.
        inputs: Images, and directories to search.
        out: The output directory.
        layers: Module names, such as "backbone.stage3"; by default the neck.
        class_name: Explain only this class.
        frame: The 0-based frame of a multi-frame DICOM file or TIFF stack; by default the middle one.
        pooled: Weight each channel by its mean gradient, as the papers do.
        config: The model's config file; needed only for custom modules.
        overwrite: Replace the output of an earlier job with other inputs.
        allow_burned_in_text: Also write the pixels of DICOM files flagged with burned-in text.
        **options: Arguments of `Detector`, such as `score_threshold` and `bands`.

    Returns:
        The paths of the sheets.
    """
    from mmtiny.inference.detector import Detector
    from mmtiny.inference.explainer import Explainer, validate_not_export, write_explanations

    explainers = []
    for weights_path in to_paths(weights):
        validate_not_export(weights_path)
        detector = Detector(weights_path, config=config, **options)
        explainers.append(Explainer(weights_path, detector, to_names(layers), class_name, config, pooled))
    return write_explanations(explainers, to_paths(inputs), Path(out), frame, overwrite, allow_burned_in_text)
