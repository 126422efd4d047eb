"""The public Python API for inference."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtiny.errors import UserError
from mmtiny.inference.loader import load_predictor
from mmtiny.inference.predictor import raise_on_source_error
from mmtiny.inference.scale_cache import ScaleCache
from mmtiny.io.codecs.pillow import convert_pil_image
from mmtiny.io.codecs.video import is_video
from mmtiny.io.frames import FrameReader
from mmtiny.io.image_reader import read_header, validate_frame_index
from mmtiny.io.sources import ImageSource, build_array_source, build_file_source
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances

ImageInput = str | Path | NDArray | Image.Image


class Detector:
    """A trained model, loaded once for repeated inference. It is thread-safe.

    Args:
        weights: A checkpoint, an export, or the name of pretrained weights.
        score_threshold: The minimum score; by default the one with the best F1 on the model's val split.
        bands: The 1-based indices of the bands to read, in order.
        gsd: The ground sample distance in meters per pixel, overriding the files'.
        scale: The resize factor of every image, overriding the training scale and the scale estimation.
        window: The DICOM window center and width, overriding the header's.
        pair: For an RGB-infrared model, the substrings in which the two paths differ; by default as in training.
        config: A config file; needed only for a model with custom modules.

    Attributes:
        classes: The class names, indexed by label.
    """

    def __init__(
        self,
        weights: str | Path,
        *,
        score_threshold: float | None = None,
        bands: Sequence[int] | None = None,
        gsd: float | None = None,
        scale: float | None = None,
        window: Sequence[float] | None = None,
        pair: Sequence[str] | None = None,
        config: str | Path | None = None,
    ) -> None:
        if score_threshold is not None and not 0 <= score_threshold <= 1:
            raise UserError(f"`score_threshold` is {score_threshold}. Use a value from 0 to 1.")
        self.predictor = load_predictor(Path(weights), config).with_options(
            bands=bands, gsd=gsd, scale=scale, window=window, pair=pair, estimate_scale=True
        )
        self._scale_cache = ScaleCache(self.predictor.create_scale_selector)
        self.classes = self.predictor.classes
        if score_threshold is None:
            score_threshold = self.predictor.metadata.score_threshold
        self.score_threshold = score_threshold

    def predict(self, image: ImageInput, frame: int | None = None) -> Instances:
        """Return `boxes` (N, 4) as xyxy in image pixels, `scores` (N,) and `labels` (N,), by descending score.

        Args:
            image: A path, a Pillow image, or an (H, W) or (H, W, bands) array of any dtype in RGB order.
            frame: The 0-based frame index in a multi-frame DICOM or TIFF file.
        """
        source = self.create_source(image, frame)
        self._scale_cache.assign_scale(source)
        return self.predictor.predict_image(source, self.score_threshold)

    def predict_all(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[Instances]:
        """Yield the detections of each image, and of each frame of a multi-frame file or video, in order.

        It is faster than calling `predict` in a loop, because decoding overlaps inference.
        It prefetches images, so use `predict` for a live stream with a latency limit.
        """
        inputs = [images] if isinstance(images, str | Path | np.ndarray | Image.Image) else images
        for prediction in self.predictor.predict_sources(self._iter_sources(inputs), self.score_threshold):
            yield raise_on_source_error(prediction).objects

    def create_source(self, image: ImageInput, frame: int | None = None) -> ImageSource:
        """Wrap one image or frame for the predictor."""
        preprocess = self.predictor.preprocess
        if isinstance(image, Image.Image):
            return build_array_source(convert_pil_image(image), preprocess)
        if not isinstance(image, str | Path):
            return build_array_source(np.asanyarray(image), preprocess)
        path = Path(image)
        if is_video(path):
            raise UserError(f"{path} is a video. Use `predict_all`, which yields each frame's detections.")
        header = read_header(path)
        if frame is None and header.frame_count > 1:
            raise UserError(f"{path} has {header.frame_count} frames. Pass `frame`, or use `predict_all`.")
        validate_frame_index(path, frame, header)
        record = ImageRecord(str(path), path=path, frame=frame, size_wh=header.size_wh)
        return build_file_source(record, preprocess)

    def _iter_sources(self, images: Iterable[ImageInput]) -> Iterator[ImageSource]:
        for image in images:
            try:
                if isinstance(image, str | Path):
                    yield from FrameReader(str(image), Path(image), self.predictor.preprocess).iter_sources()
                else:  # The array is read later, and the caller may reuse its buffer for the next frame.
                    yield self.create_source(deepcopy(image))
            except UserError as error:
                failed_source = ImageSource(ImageRecord("", size_wh=(1, 1)), lambda: np.zeros(0))
                failed_source.error = error  # Raised in order, after the preceding results.
                yield failed_source
