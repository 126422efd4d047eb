"""Grad-CAM contact sheets: one row per model, with its detections and each layer's heatmap."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtiny.data.layout.naming import build_label_lookup
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.inference import grad_cam
from mmtiny.inference.backends.pytorch import get_default_device
from mmtiny.inference.detector import Detector
from mmtiny.inference.loader import detect_export_format
from mmtiny.inference.tiling import compute_tiles
from mmtiny.inference.torch_loader import load_network
from mmtiny.io.codecs.video import is_camera, is_video
from mmtiny.io.image_reader import read_header
from mmtiny.io.input_paths import find_images, make_unique_stems
from mmtiny.io.preprocessing import compute_scaled_size, resize_image
from mmtiny.io.privacy import SOURCES_FILE, assign_pseudonyms, write_sources
from mmtiny.io.rgb_ir import is_infrared
from mmtiny.io.sources import ImageSource
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.logging import Progress, logger
from mmtiny.utils.outputs import OutputJob
from mmtiny.visualization.contact_sheet import CELL_SIZE, render_contact_sheet
from mmtiny.visualization.drawing import draw_instances, save_image, to_pil_image
from mmtiny.zoo.weights import locate_weights

# Backpropagation keeps all activations in memory, so a larger input is split into tiles of this size.
MAX_INPUT_SIZE = 1024
HEATMAP_ALPHA = 0.5
MAX_CAPTION_LENGTH = 60
OUTPUT_SUFFIX = ".gradcam.jpg"
SUBTITLE = "Grad-CAM. Each heatmap is normalized to its own maximum (red), so colors are not comparable."
Cell = tuple[Image.Image, list[str]]


class Explainer:
    """Renders the Grad-CAM heatmaps of one model.

    Args:
        layers: Module names; empty for the neck.
        class_name: The class to explain; None for all classes.
        pooled: See `grad_cam.compute_heatmaps`.
    """

    def __init__(
        self,
        weights: Path,
        detector: Detector,
        layers: Sequence[str],
        class_name: str | None,
        config: str | Path | None,
        pooled: bool = False,
    ) -> None:
        self.name = str(weights)
        self.detector = detector
        self.pooled = pooled
        self.weights_file = locate_weights(weights)
        _, model = load_network(weights, config, {})
        self.model = model.to(get_default_device()).requires_grad_(False)
        self.layers = list(layers) or grad_cam.get_default_layers(self.model)
        grad_cam.validate_layers(self.model, self.layers, weights)
        self.label = None if class_name is None else build_label_lookup(detector.classes)(class_name, -1)
        if self.label == -1:
            available = format_truncated_list(detector.classes, 20)
            raise UserError(f"{weights} has no class '{class_name}'. Choose from {available}.")

    def render_row(self, path: Path, frame: int | None) -> list[Cell]:
        """Return a captioned image of the detections, followed by one for each layer's heatmap."""
        detector = self.detector
        source = detector.create_source(path, frame)
        detections = detector.predictor.predict_image(source, detector.score_threshold)
        if self.label is not None:
            detections = detections[detections.labels == self.label]
        image = to_pil_image(source.read_overview(CELL_SIZE))
        size_wh = compute_scaled_size(image.size, CELL_SIZE / max(image.size))
        image = image.resize(size_wh)
        heatmaps, has_detection = self._compute_heatmaps(source, size_wh)
        remarks = [] if has_detection else ["- no detection; highest score shown"]
        annotated = draw_instances(np.asarray(image), detections, detector.classes, source.image.size_wh[0])
        cells = [(annotated, [self.name[-MAX_CAPTION_LENGTH:]])]
        for layer, heatmap in zip(self.layers, heatmaps, strict=True):
            cells.append((_overlay_heatmap(image, heatmap), [layer, *remarks]))
        return cells

    def _compute_heatmaps(self, source: ImageSource, size_wh: tuple[int, int]) -> tuple[NDArray, bool]:
        """Return (layers, H, W) heatmaps of `size_wh`, and whether any score reached the threshold."""
        predictor = self.detector.predictor
        score_threshold = self.detector.score_threshold
        scale_xy = predictor.compute_scale_xy(source)
        image_wh = source.image.size_wh
        is_large = max(compute_scaled_size(image_wh, scale_xy)) > MAX_INPUT_SIZE
        tile_size = predictor.preprocess.fixed_input_size or (MAX_INPUT_SIZE if is_large else None)
        output_scale_xyxy = np.tile(np.divide(size_wh, image_wh), 2)
        heatmaps = np.zeros((size_wh[1], size_wh[0], len(self.layers)), np.float32)
        max_score = -1.0
        for tile in compute_tiles(image_wh, scale_xy, predictor.preprocess.max_object_size, tile_size):
            pixels = predictor.pad_image(source.read_window(tile.window, tile.size_wh))
            tile_heatmaps, tile_score = grad_cam.compute_heatmaps(
                self.model, pixels, self.layers, score_threshold, self.label, self.pooled
            )
            if tile_score < score_threshold and tile_score <= max_score:
                continue
            if max_score < score_threshold:  # Discard the heatmap of a lower score below the threshold.
                heatmaps[:] = 0
            max_score = max(max_score, tile_score)
            left, top, right, bottom = (np.array(tile.window) * output_scale_xyxy).round().astype(int)
            region = heatmaps[top:bottom, left:right]
            if region.size:
                unpadded = tile_heatmaps[:, : tile.size_wh[1], : tile.size_wh[0]].transpose(1, 2, 0)
                resized = resize_image(np.ascontiguousarray(unpadded), (region.shape[1], region.shape[0]))
                np.maximum(region, resized, out=region)
        return heatmaps.transpose(2, 0, 1), max_score >= score_threshold


def validate_not_export(weights: Path) -> None:
    if detect_export_format(weights):
        raise UserError(
            f"{weights} is an export, which has no gradients. Pass the checkpoint that it was exported from."
        )


def render_explanation(
    explainers: Sequence[Explainer], name: str, path: Path, frame: int | None
) -> Image.Image:
    rows = [explainer.render_row(path, frame) for explainer in explainers]
    cells = [cell for row in rows for cell in row]
    return render_contact_sheet([name], SUBTITLE, cells, max_columns=len(rows[0]))


def write_explanations(
    explainers: Sequence[Explainer],
    inputs: Sequence[Path],
    output_directory: Path,
    frame: int | None,
    overwrite: bool,
    allow_burned_in_text: bool,
) -> list[Path]:
    """Write a contact sheet per image, and return the paths. An unreadable file raises after the rest are written.

    Args:
        frame: The frame index in multi-frame files; None for the middle frame.
    """
    files = _list_still_images(inputs, explainers[0].detector.predictor.preprocess.pair)
    pseudonyms = assign_pseudonyms(files)
    files = {pseudonyms.get(name, name): path for name, path in files.items()}
    output_paths = [output_directory / f"{stem}{OUTPUT_SUFFIX}" for stem in make_unique_stems(files)]
    sources_path = output_directory / SOURCES_FILE
    job = OutputJob(
        "explain",
        output_directory,
        [*output_paths, sources_path] if pseudonyms else output_paths,
        inputs=[*files.values(), *(explainer.weights_file for explainer in explainers)],
        overwrite=overwrite,
        is_prediction=True,
    )
    written_paths = []
    failures = []
    diagnostics = Diagnostics()
    with job, Progress("Explaining") as progress:
        if pseudonyms:
            write_sources(sources_path, {name: files[name] for name in pseudonyms.values()})
        for index, ((name, path), output_path) in enumerate(zip(files.items(), output_paths, strict=True)):
            progress.update(index / len(files))
            try:
                header = read_header(path)
                if header.burned_in_text and not allow_burned_in_text:
                    diagnostics.add(DiagnosticCode.BURNED_IN_TEXT_OMITTED, name)
                    continue
                frame_index = _select_frame(header.frame_count, frame)
                title = name if frame_index is None else f"{name}#{frame_index}"
                sheet = render_explanation(explainers, title, path, frame_index)
            except UserError as error:
                failures.append(str(error))
                continue
            save_image(sheet, output_path)
            written_paths.append(output_path)
    for line in diagnostics.format_lines():
        logger.info(line)
    logger.info(f"{len(written_paths)} contact sheet(s) written to {output_directory}")
    if failures:
        raise UserError("\n".join([f"{len(failures)} file(s) were skipped:", *dict.fromkeys(failures)]))
    return written_paths


def _list_still_images(inputs: Sequence[Path], pair: tuple[str, str] | None) -> dict[str, Path]:
    """The files by name, without videos, cameras, earlier contact sheets and the infrared images of pairs."""
    files = {
        name: path
        for name, path in find_images(inputs).items()
        if not (is_video(path) or is_camera(path) or name.endswith(OUTPUT_SUFFIX))
        and not (pair and is_infrared(str(path), pair))
    }
    if not files:
        raise UserError("The inputs contain no image to explain. For a video, save a frame as an image.")
    return files


def _select_frame(frame_count: int, requested_frame: int | None) -> int | None:
    if frame_count == 1:
        return None
    return frame_count // 2 if requested_frame is None else requested_frame


def _overlay_heatmap(image: Image.Image, heatmap: NDArray) -> Image.Image:
    normalized = (255 * heatmap / max(heatmap.max(), 1e-30)).astype(np.uint8)
    colors = cv2.cvtColor(cv2.applyColorMap(normalized, cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB)
    return Image.blend(image, Image.fromarray(colors), HEATMAP_ALPHA)
