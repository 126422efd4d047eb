"""Iteration over the frames of an input: an image, a multi-frame DICOM or TIFF file, a video or a camera."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.io.codecs.video import VideoReader, is_video
from mmtiny.io.image_reader import read_header, select_codec, wrap_decoder_errors
from mmtiny.io.input_paths import build_frame_records
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.sources import ImageSource, build_array_source, build_file_source
from mmtiny.structures.image import ImageRecord

if TYPE_CHECKING:
    from mmtiny.io.codecs.dicom import MultiFrameDicom

MAX_CONSECUTIVE_FAILURES = 100


@dataclass(frozen=True)
class FrameOptions:
    """Options for multi-frame inputs.

    Attributes:
        subtract: Subtract the mask frame from every frame of a DICOM file.
        mask_frame: The zero-based index of the mask frame. None uses the header's Mask module.
        max_frames: The maximum number of frames to read from each video or camera.
    """

    subtract: bool = False
    mask_frame: int | None = None
    max_frames: int | None = None


class FrameReader:
    """Reads the header of a file or camera on construction, and its frames on demand.

    Attributes:
        frame_count: The expected number of frames; 0 if unknown.
    """

    def __init__(
        self, name: str, path: Path, preprocess: PreprocessConfig, options: FrameOptions | None = None
    ) -> None:
        self.name = name
        self.path = path
        self.preprocess = preprocess
        self.options = options or FrameOptions()
        self.video: VideoReader | None = None
        self.dicom: MultiFrameDicom | None = None
        self.has_burned_in_text = False
        is_dicom = not is_video(path) and select_codec(path) == "dicom"
        if self.options.subtract and (not is_dicom or preprocess.pair):
            raise UserError(
                f"{path} is not read as a multi-frame DICOM file, so it has no mask frame. Omit `subtract`."
            )
        if is_video(path):
            if preprocess.pair:
                raise UserError(f"{path} is a video, but the model takes RGB-IR pairs. Pass image files.")
            self.video = VideoReader(path, self.options.max_frames)
            known_limits = [limit for limit in (self.video.frame_count, self.options.max_frames) if limit]
            self.frame_count = min(known_limits, default=0)
            return
        metadata = read_header(path)
        self.images = build_frame_records(name, path, metadata)
        self.has_burned_in_text = metadata.burned_in_text
        self.frame_count = len(self.images)
        for image in self.images:
            image.dicom_id_hashes = None  # The hash of a short ID can be reversed by enumeration.
        if is_dicom:
            with wrap_decoder_errors(path):
                from mmtiny.io.codecs import dicom

                self.dicom = dicom.MultiFrameDicom(path, preprocess.window)

    def iter_sources(self, indices: Sequence[int] | None = None) -> Iterator[ImageSource]:
        """Yield a source for each frame. Decoding is sequential, as seeking each frame takes quadratic time.

        Args:
            indices: The frames to read, or None for all. Ignored for a video or camera.
        """
        if self.video:
            for index, pixels in islice(self.video.read_indexed_frames(), self.options.max_frames):
                image = ImageRecord(f"{self.name}#{index}", path=self.path, frame=index, band_count=3)
                yield build_array_source(pixels, self.preprocess, image)
            return
        if indices is None:
            indices = range(len(self.images))
        if self.dicom is None or self.preprocess.pair:
            yield from (build_file_source(self.images[index], self.preprocess) for index in indices)
        else:
            yield from self._decode_dicom_frames(self.dicom, indices)

    def _decode_dicom_frames(self, dicom: MultiFrameDicom, indices: Sequence[int]) -> Iterator[ImageSource]:
        """A corrupt frame yields a source with `error` set, and decoding continues at the next index."""
        frames: Iterator[NDArray] | None = None
        failure_count = 0
        for position, index in enumerate(indices):
            image = self.images[index]
            try:
                with wrap_decoder_errors(self.path):
                    frames = frames or self._start_decoding(dicom, indices[position:])
                    pixels = next(frames)
            except UserError as error:
                failure_count += 1
                # An error that no decoder raised, such as a missing codec, applies to every frame.
                if error.__cause__ is None or failure_count > MAX_CONSECUTIVE_FAILURES:
                    raise
                frames = None
                source = build_file_source(image, self.preprocess)
                source.error = UserError(f"Frame {index} of {error}") if len(self.images) > 1 else error
                yield source
            else:
                failure_count = 0
                yield build_array_source(pixels, self.preprocess, image)

    def _start_decoding(self, dicom: MultiFrameDicom, indices: Sequence[int]) -> Iterator[NDArray]:
        # Without indices, pydicom reads compressed frames sequentially instead of searching for each.
        selected_indices = None if indices == range(dicom.frame_count) else indices
        if self.options.subtract:
            return dicom.iter_subtracted_frames(selected_indices, self.options.mask_frame)
        return dicom.iter_frames(selected_indices)
