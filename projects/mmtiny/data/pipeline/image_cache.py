"""The memory and disk cache of decoded training images."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.io.declared_pixel_sizes import PixelSizeReader
from mmtiny.io.image_reader import compute_decoder_thread_count
from mmtiny.io.preprocessing import PreprocessConfig, compute_axis_scales, compute_scaled_size, resize_image
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.concurrency import map_in_threads
from mmtiny.utils.logging import Progress
from mmtiny.utils.outputs import wrap_write_errors

# Decoding a larger image for one crop would take longer than the training step that uses it.
LARGE_IMAGE_PIXELS = 2_000_000


class ImageCache:
    """The (H, W, C) uint8 pixels of each image, resized to the network's input scale.

    Images are cached in memory up to `memory_bytes`. Of the others, large images are cached in a memory-mapped
    temporary file in `disk_cache_directory`, from which a crop reads only its own rows. The remaining images are
    decoded on each access.

    Attributes:
        sizes_wh: The size of each image after resizing.
        band_counts: The number of bands that each image is stored with.
    """

    def __init__(
        self,
        images: Sequence[ImageRecord],
        preprocess: PreprocessConfig,
        memory_bytes: float,
        disk_cache_directory: Path | None,
    ) -> None:
        self.images = images
        self.preprocess = preprocess
        self._memory_cache: dict[int, NDArray] = {}
        self._disk_cache: dict[int, tuple[int, tuple[int, ...]]] = {}  # File offset and shape.
        pixel_size_reader = PixelSizeReader()
        self.sizes_wh: list[tuple[int, int]] = []
        for image in images:
            scale_xy = compute_axis_scales(
                preprocess.compute_scale(image.size_wh), pixel_size_reader.read(image)
            )
            self.sizes_wh.append(compute_scaled_size(image.size_wh, scale_xy))
        self.band_counts = np.array(
            [1 if image.band_count == 1 and not preprocess.pair else preprocess.channels for image in images]
        )

        byte_counts = np.prod(self.sizes_wh, axis=1) * self.band_counts
        source_pixel_counts = np.prod([image.size_wh for image in images], axis=1)
        in_memory = byte_counts.cumsum() <= memory_bytes
        on_disk = ~in_memory & (source_pixel_counts > LARGE_IMAGE_PIXELS)
        if on_disk.any():
            directory = disk_cache_directory or Path(tempfile.gettempdir())
            self._open_disk_cache(int(byte_counts[on_disk].sum()), directory)
        self._thread_count = 0 if on_disk.any() else compute_decoder_thread_count(images)
        for index, pixels in self.iterate_images(np.flatnonzero(in_memory | on_disk).tolist(), "Decoding"):
            if in_memory[index]:
                self._memory_cache[index] = pixels
            else:
                self._disk_cache[index] = (self._file.tell(), pixels.shape)
                with wrap_write_errors(directory):
                    pixels.tofile(self._file)

    def iterate_images(self, indices: Sequence[int], title: str) -> Iterator[tuple[int, NDArray]]:
        """Yield (index, pixels) in order, with a progress bar. Uncached images are decoded in threads."""
        decoded_images = map_in_threads(self.__getitem__, indices, self._thread_count)
        with Progress(title) as progress:
            for completed_count, (index, pixels) in enumerate(zip(indices, decoded_images, strict=True), 1):
                yield index, pixels
                progress.update(completed_count / len(indices))

    def _open_disk_cache(self, required_bytes: int, directory: Path) -> None:
        free_bytes = shutil.disk_usage(directory).free
        if free_bytes < required_bytes:
            raise UserError(
                f"The disk cache of decoded images requires {required_bytes / 1e9:.1f} GB during training, but "
                f"{directory} has {free_bytes / 1e9:.1f} GB free. Choose another `work_dir`, or increase cache_gb."
            )
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115 (closed with the cache)

    def _decode_image(self, index: int) -> NDArray:
        image = self.images[index]
        return resize_image(self.preprocess.read_image(image.file, image.frame), self.sizes_wh[index])

    def __getitem__(self, index: int) -> NDArray:
        if index in self._memory_cache:
            return self._memory_cache[index]
        if index in self._disk_cache:
            offset, shape = self._disk_cache[index]
            return np.memmap(self._file, np.uint8, "r", offset, shape)
        return self._decode_image(index)
