"""The OpenCV video codec: reading video files and cameras, and writing MPEG-4 files."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import OutputError, UserError, format_truncated_list
from mmtiny.io.image_reader import get_suffix, validate_pixel_count
from mmtiny.utils.outputs import stage_output

VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg", "mts", "wmv")
CAMERA_PATTERN = re.compile(r"camera:(\d{1,4})")
DEFAULT_FPS = 25.0
MAX_FPS = 1000
MAX_VIDEO_FRAMES = 1_000_000
# OpenCV reports a corrupt frame and the end of a file alike, so a failed read is retried.
MIN_READ_RETRIES = 100
MAX_READ_RETRIES = 10_000
# Some containers only estimate their frame count.
MIN_DECODED_FRACTION = 0.95


def is_camera(path: Path) -> bool:
    return CAMERA_PATTERN.fullmatch(str(path)) is not None


def is_video(path: Path) -> bool:
    return get_suffix(path.name) in VIDEO_SUFFIXES or is_camera(path)


class VideoReader:
    """Decodes a video file, or the camera `camera:N`, sequentially.

    Args:
        max_frames: The number of frames that the caller will read. If given, `MAX_VIDEO_FRAMES` does not apply.

    Attributes:
        fps: Frames per second.
        frame_count: The declared number of frames, which some containers only estimate; 0 if unknown.
    """

    def __init__(self, path: Path, max_frames: int | None = None) -> None:
        self.path = path
        self.skipped_ranges: list[str] = []
        self.has_frame_limit = max_frames is None and not is_camera(path)
        if camera := CAMERA_PATTERN.fullmatch(str(path)):
            self.capture = cv2.VideoCapture(int(camera[1]))
        else:
            # With a fixed backend and an absolute path, a name is never parsed as a URL or a pattern.
            self.capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        width = int(self.capture.get(cv2.CAP_PROP_FRAME_WIDTH))
        height = int(self.capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        validate_pixel_count(path, (width, height))
        declared_fps = self.capture.get(cv2.CAP_PROP_FPS)
        self.fps = declared_fps if 0 < declared_fps <= MAX_FPS else DEFAULT_FPS
        self.frame_count = max(int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        self._validate_frame_count(self.frame_count)

    def iter_frames(self) -> Iterator[NDArray]:
        """The pixels of `read_indexed_frames`."""
        return (pixels for _, pixels in self.read_indexed_frames())

    def read_indexed_frames(self) -> Iterator[tuple[int, NDArray]]:
        """Yield the index and the oriented (H, W, 3) RGB `uint8` pixels of each decodable frame.

        Raises:
            UserError: After the last frame, if frames were corrupt or the file is truncated.
        """
        index = -1
        position = -1.0
        try:
            while True:
                pixels, failure_count = self._read_next_frame(self.frame_count - index - 1)
                if pixels is None:
                    break
                previous_position = position
                position = self.capture.get(cv2.CAP_PROP_POS_MSEC) * self.fps / 1000
                if failure_count:
                    # One failed read can span several frames, which only the timestamps show.
                    skipped_count = max(failure_count, round(position - previous_position) - 1)
                    range_end = f"-{index + skipped_count}" if skipped_count > 1 else ""
                    self.skipped_ranges.append(f"{index + 1}{range_end}")
                    index += skipped_count
                index += 1
                self._validate_frame_count(index + 1)
                yield index, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        finally:
            self.capture.release()
        if index < 0:
            remedy = "Check the camera index" if is_camera(self.path) else "Replace the file or remove it"
            raise UserError(f"{self.path} gives no frame of video. {remedy}.")
        # With a variable frame rate, the declared count matches the last timestamp and not the last index.
        if max(index, position) + 2 < MIN_DECODED_FRACTION * self.frame_count:
            self.skipped_ranges.append(f"{index + 1}-{self.frame_count - 1}")
        self.validate_no_skipped_frames()

    def validate_no_skipped_frames(self) -> None:
        if self.skipped_ranges:
            raise UserError(
                f"{self.path}: frames {format_truncated_list(self.skipped_ranges)} are corrupt or missing. "
                "Replace the file."
            )

    def _read_next_frame(self, remaining_count: int) -> tuple[NDArray | None, int]:
        """Return the next decodable BGR frame, or None at the end, and the number of failed reads before it."""
        retry_count = min(max(remaining_count, MIN_READ_RETRIES), MAX_READ_RETRIES)
        for failure_count in range(1 if is_camera(self.path) else retry_count + 1):
            is_decoded, pixels = self.capture.read()
            if is_decoded:
                return pixels, failure_count
        return None, 0

    def _validate_frame_count(self, frame_count: int) -> None:
        if self.has_frame_limit and frame_count > MAX_VIDEO_FRAMES:
            raise UserError(
                f"{self.path} has at least {frame_count:,} frames, over the limit of {MAX_VIDEO_FRAMES:,}. "
                "Split the video, or pass `max_frames`."
            )


class VideoWriter:
    """An MPEG-4 file with the size of its first frame. It appears at `path` on a successful `close`."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path = path
        self.fps = fps
        self.writer: cv2.VideoWriter | None = None
        self.cleanup = ExitStack()

    def write(self, pixels: NDArray) -> None:
        """Append an (H, W, 3) RGB uint8 frame."""
        # The codec would crop an odd row or column.
        pixels = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)])
        if self.writer is None:
            self.writer = cv2.VideoWriter()  # If staging fails, it stays closed and ignores later frames.
            staged_path = self.cleanup.enter_context(stage_output(self.path.absolute()))
            self.cleanup.callback(self._validate_complete, staged_path)
            self.cleanup.callback(self.writer.release)
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            size_wh = pixels.shape[1], pixels.shape[0]
            # The MPEG-4 time base has limited precision.
            self.writer.open(str(staged_path), cv2.CAP_FFMPEG, codec, round(self.fps, 2), size_wh)
        if self.writer.isOpened():
            self.writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self.cleanup.close()

    def _validate_complete(self, staged_path: Path) -> None:
        """OpenCV does not report a failed write."""
        if not staged_path.is_file() or not _is_complete_mp4(staged_path):
            raise OutputError(
                f"Cannot write {self.path} completely. "
                "Check free space, size limits and permissions, or pass `pictures=False`."
            )


def _is_complete_mp4(path: Path) -> bool:
    """Whether the file ends with a complete `moov` box, which the muxer writes last."""
    offset = 0
    box_type = b""
    with path.open("rb") as file:
        while header := file.read(16):
            box_type = header[4:8]
            box_size = int.from_bytes(header[:4])
            if box_size == 1:  # A 64-bit size follows the type.
                box_size = int.from_bytes(header[8:])
            if box_size < 8:
                return False
            offset = file.seek(offset + box_size)
    return box_type == b"moov" and offset == path.stat().st_size
