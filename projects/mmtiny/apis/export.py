"""`export`, which converts a checkpoint for deployment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtiny.apis.arguments import StrPath, build_overrides


def export(
    weights: StrPath,
    format: str,
    out: StrPath,
    *,
    int8: bool = False,
    data: StrPath | None = None,
    config: StrPath | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **dataset: Any,
) -> dict[str, Any]:
    """Export a model, and verify the export's outputs against the checkpoint's.

    If verification fails, UserError is raised and nothing is written.

    Args:
        weights: A checkpoint, or the name of pretrained weights.
        format: "onnx" writes one file. "openvino" writes a directory or, if `out` ends in .xml, that file and a
            .bin file.
        out: The output path, which other functions accept as `weights`.
        int8: Quantize to INT8.
        data: The dataset for INT8 calibration and verification; by default that of the run that contains `weights`.
        config: The model's config file; needed only for custom modules.
        cfg_options: Config overrides by dotted key.
        overwrite: Replace an earlier export of other weights.
        **dataset: Keys of the config's `dataset`, such as `labels` and `fold`.

    Returns:
        `path` and `box_difference_px`; with `int8`, also `mAP50` and the checkpoint's `source_mAP50`.
    """
    from mmtiny.deploy.exporter import create_export_job, export_model
    from mmtiny.evaluation.data_selection import load_evaluation_data
    from mmtiny.inference.loader import load_predictor

    job = create_export_job(Path(weights), format, Path(out), overwrite)
    overrides = build_overrides(cfg_options, data, dataset)
    predictor = load_predictor(Path(weights), config, overrides)
    loaded_dataset = None
    if int8 or data:
        loaded_dataset, _ = load_evaluation_data(Path(weights), predictor, config, overrides)
        predictor = predictor.with_options(pair=loaded_dataset.pair)
    with job:
        return export_model(predictor, format, Path(out), loaded_dataset, int8)
