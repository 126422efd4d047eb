"""Inference on files and cameras as one stream, with visualizations drawn concurrently."""

import string
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.layout.naming import VISUALIZATION_DIRECTORY
from mmtiny.errors import UserError
from mmtiny.inference.detector import Detector
from mmtiny.inference.jobs.dicom_report import build_dicom_report, render_dicom_report
from mmtiny.inference.jobs.map_merging import MapLayer
from mmtiny.inference.jobs.output_layout import CONTACT_SHEETS_DIRECTORY, make_output_stems
from mmtiny.inference.jobs.output_writer import FileResult
from mmtiny.inference.predictor import ImagePrediction
from mmtiny.io.codecs.video import MIN_DECODED_FRACTION, VideoWriter, is_camera
from mmtiny.io.frames import FrameOptions, FrameReader
from mmtiny.io.image_reader import MAX_DECODER_THREADS, wrap_decoder_errors
from mmtiny.io.pixel_size import read_georeference
from mmtiny.io.privacy import assign_pseudonyms
from mmtiny.io.rgb_ir import is_infrared
from mmtiny.io.sources import ImageSource
from mmtiny.structures.instances import Instances
from mmtiny.tracking.lesion_linker import link_detections
from mmtiny.utils.concurrency import get_thread_count, map_in_threads
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.logging import Progress
from mmtiny.visualization.drawing import MAX_IMAGE_SIZE, draw_source, save_image

# The low threshold that evaluation needs would fill visualizations and DICOM reports with false positives.
MIN_DRAWN_SCORE = 0.05
# A smaller scale gets a warning if the weights do not record their training image size.
MIN_PLAUSIBLE_SCALE = 0.25


class PredictionJob:
    """Runs inference on files, and writes their visualizations.

    Args:
        files: The inputs of all ranks by name, so that every rank derives the same output names.
        visualization_directory: The output directory; None disables visualizations.
        keep_names: Write the file names of DICOM inputs instead of pseudonyms.
        allow_burned_in_text: Also draw the files whose header flags burned-in text.

    Attributes:
        stems: The unique stem of each input's output files, by name.
        interruption: The KeyboardInterrupt or unexpected exception that ended `run` early, if any.
    """

    def __init__(
        self,
        detector: Detector,
        files: dict[str, Path],
        visualization_directory: Path | None,
        options: FrameOptions,
        *,
        keep_names: bool = False,
        allow_burned_in_text: bool = False,
    ) -> None:
        if pair := detector.predictor.preprocess.pair:
            files = {name: path for name, path in files.items() if not is_infrared(str(path), pair)}
            if not files:
                raise UserError(
                    f"This model takes RGB-infrared pairs. Pass the color images, whose paths contain '{pair[0]}'."
                )
        self.detector = detector
        self.files = files
        self.visualization_directory = visualization_directory
        self.pseudonyms = {} if keep_names else assign_pseudonyms(files)
        self._output_names = {name: self.pseudonyms.get(name, name) for name in files}
        self.stems = dict(zip(files, make_output_stems(self._output_names.values()), strict=True))
        self.interruption: BaseException | None = None
        self._predictor = detector.predictor
        self._frame_options = options
        self._allow_burned_in_text = allow_burned_in_text
        self._stem_prefixes = {stem.rstrip(string.digits).casefold() for stem in self.stems.values()}
        self._min_drawn_score = min(MIN_DRAWN_SCORE, self._predictor.metadata.score_threshold)
        self._results: dict[str, FileResult] = {}
        self._readers: dict[str, FrameReader] = {}
        self._current_name: str | None = None
        self._video_writer: VideoWriter | None = None

    def run(self, rank: int = 0, world_size: int = 1) -> list[FileResult]:
        """Process this rank's shard of the files. KeyboardInterrupt is the normal end of a camera stream."""
        shard = list(self.files)[rank::world_size]
        self._results = {name: FileResult(name, self._output_names[name]) for name in shard}
        file_indices = {name: index for index, name in enumerate(shard)}
        progress = Progress("Predicting")

        def update_progress(source: ImageSource, frame_fraction: float) -> None:
            name = source.image.file_name
            frame = source.image.frame or 0
            file_fraction = min((frame + frame_fraction) / (self._readers[name].frame_count or np.inf), 1)
            progress.update(
                (file_indices[name] + file_fraction) / len(shard), f"frame {frame}" if frame else ""
            )

        predictions = self._predictor.predict_sources(
            self._iter_sources(), self.detector.score_threshold, on_tile=update_progress
        )
        thread_count = min(get_thread_count(), MAX_DECODER_THREADS) if self.visualization_directory else 0
        drawn_predictions = map_in_threads(self._draw_prediction, predictions, thread_count)
        try:
            with progress, closing(predictions), closing(drawn_predictions):
                for prediction, video_frame in drawn_predictions:
                    self._switch_file(prediction.source.image.file_name)
                    self._record_prediction(prediction, video_frame)
            self._switch_file(None)
        except (KeyboardInterrupt, Exception) as error:  # The caller saves the results, then raises it.
            is_recording = self._current_name is not None and is_camera(self.files[self._current_name])
            if not (is_recording and isinstance(error, KeyboardInterrupt)):
                self.interruption = error
            self._switch_file(None)
        return list(self._results.values())

    def _iter_sources(self) -> Iterator[ImageSource]:
        for name in self._results:
            with self._record_failure(name):
                reader = FrameReader(name, self.files[name], self._predictor.preprocess, self._frame_options)
                self._readers[name] = reader
                for source in reader.iter_sources():
                    if self._is_drawn(reader):
                        source.prepare_overview(MAX_IMAGE_SIZE)
                    yield source

    @contextmanager
    def _record_failure(self, name: str) -> Iterator[None]:
        """Store the first error of a file in its result, so that the job continues."""
        result = self._results[name]
        try:
            yield
        except (UserError, OSError) as error:
            result.failure = result.failure or str(error)
        except MemoryError:
            message = f"{self.files[name]} needs more memory than is available. Split it, or free memory."
            result.failure = result.failure or message

    def _is_drawn(self, reader: FrameReader) -> bool:
        if self.visualization_directory is None:
            return False
        return self._allow_burned_in_text or not reader.has_burned_in_text

    def _get_output_stem(self, source: ImageSource) -> str:
        stem = self.stems[source.image.file_name]
        if source.image.frame is None:
            return stem
        stem += "_"
        while stem.casefold() in self._stem_prefixes:  # Frame 7 of run.dcm would collide with run_7.png.
            stem += "_"
        return f"{stem}{source.image.frame}"

    def _draw_prediction(self, prediction: ImagePrediction) -> tuple[ImagePrediction, NDArray | None]:
        """Save the visualization. That of a video frame is returned instead, to be written in order."""
        source = prediction.source
        name = source.image.file_name
        directory = self.visualization_directory
        if directory is None or source.error or not self._is_drawn(self._readers[name]):
            return prediction, None
        with self._record_failure(name):
            detections = prediction.objects.filter_by_score(self._min_drawn_score)
            image = draw_source(source, detections, self._predictor.classes)
            if self._readers[name].video:
                return prediction, np.asarray(image)
            save_image(image, directory / VISUALIZATION_DIRECTORY / f"{self._get_output_stem(source)}.jpg")
        return prediction, None

    def _record_prediction(self, prediction: ImagePrediction, video_frame: NDArray | None) -> None:
        source = prediction.source
        name = source.image.file_name
        result = self._results[name]
        if source.error:
            result.failure = result.failure or str(source.error)
            return
        if not result.images and self._has_implausible_scale(source):
            result.warnings.append(DiagnosticCode.UNKNOWN_TRAINING_SCALE)
        source.image.objects = prediction.objects
        result.images.append(source.image)
        result.stems.append(self._get_output_stem(source))
        video = self._readers[name].video
        if video_frame is not None and self.visualization_directory and video:
            if self._video_writer is None:
                path = self.visualization_directory / VISUALIZATION_DIRECTORY / f"{self.stems[name]}.mp4"
                self._video_writer = VideoWriter(path, video.fps)
            with self._record_failure(name):
                self._video_writer.write(video_frame)

    def _has_implausible_scale(self, source: ImageSource) -> bool:
        preprocess = self._predictor.preprocess
        if self._predictor.options.scale or not preprocess.input_size or preprocess.max_train_image_size:
            return False
        return self._predictor.compute_scale(source) < MIN_PLAUSIBLE_SCALE

    def _switch_file(self, name: str | None) -> None:
        """Make `name` the current file, and finalize the previous one if it differs."""
        previous_name = self._current_name
        self._current_name = name
        if previous_name is not None and previous_name != name:
            self._finalize_file(previous_name)

    def _finalize_file(self, name: str) -> None:
        """Run the steps that need all of a file's detections."""
        result = self._results[name]
        reader = self._readers.pop(name)
        video_writer = self._video_writer
        self._video_writer = None
        with self._record_failure(name):
            if video_writer:
                video_writer.close()
            if not result.images:
                return
            if reader.video:
                reader.video.validate_no_skipped_frames()
                is_truncated = len(result.images) < MIN_DECODED_FRACTION * reader.frame_count
                if is_truncated and reader.video.frame_count and not self.interruption:
                    result.warnings.append(DiagnosticCode.TRUNCATED_VIDEO)
            elif reader.dicom:
                self._report_dicom(result, reader)
            elif georeference := read_georeference(reader.path):
                with wrap_decoder_errors(reader.path):
                    result.layers = [
                        MapLayer.from_image(image, georeference) for image in result.get_output_images()
                    ]

    def _report_dicom(self, result: FileResult, reader: FrameReader) -> None:
        assert reader.dicom is not None
        classes = self._predictor.classes
        is_drawn = self._is_drawn(reader)
        if reader.has_burned_in_text and self.visualization_directory:
            code = DiagnosticCode.BURNED_IN_TEXT if is_drawn else DiagnosticCode.BURNED_IN_TEXT_OMITTED
            result.warnings.append(code)
        detections = {
            image.frame or 0: image.objects.filter_by_score(self._min_drawn_score) for image in result.images
        }
        frames = range(reader.frame_count)
        missing_frames = [frame for frame in frames if frame not in detections]
        tracks = link_detections([detections.get(frame, Instances()) for frame in frames])
        with wrap_decoder_errors(reader.path):
            result.report = build_dicom_report(
                reader, reader.dicom, result.output_name, tracks, missing_frames, classes
            )
        if self.visualization_directory and is_drawn:
            path = self.visualization_directory / CONTACT_SHEETS_DIRECTORY / f"{self.stems[result.name]}.jpg"
            save_image(render_dicom_report(reader, result.report, tracks, classes), path)
