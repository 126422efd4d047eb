"""Selecting each image's scale: from the options, from its pixel size, or by estimation once per group."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from mmtiny.errors import UserError
from mmtiny.inference.options import InferenceOptions
from mmtiny.inference.scale_estimation import ProbeScorer, estimate_factor, generate_probes
from mmtiny.io.declared_pixel_sizes import PixelSizeReader
from mmtiny.io.pixel_size import PixelSize
from mmtiny.io.preprocessing import PreprocessConfig, compute_axis_scales
from mmtiny.io.sources import ImageSource, build_file_source, compute_training_scale
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.logging import logger

MAX_SAMPLE_COUNT = 6
MAX_PROBE_COUNT = 6
MAX_MESSAGE_COUNT = 10
# An image whose long side is within this ratio of the training images' is assumed to have their scale.
SIZE_TOLERANCE = 1.2
# A model whose GSD range spans this ratio is multi-scale, and DOTA's approximate `gsd:` lines are not applied.
MULTI_SCALE_RATIO = 2


class ScaleLog:
    """Logs each distinct message once, up to `MAX_MESSAGE_COUNT` messages."""

    def __init__(self) -> None:
        self._messages: set[str] = set()

    def log_once(self, message: str) -> None:
        if message not in self._messages and len(self._messages) < MAX_MESSAGE_COUNT:
            self._messages.add(message)
            logger.info(f"Scale: {message}")


class ScaleSelector:
    """The scale selection state of one inference call.

    Images with the same directory or multi-frame file, size and pixel size form a group, which shares an estimate.

    Args:
        score_probe: See `estimate_factor`.
        factors: Estimates to start from.

    Attributes:
        factors: The estimated factor on top of the default scale, by group.
    """

    def __init__(
        self,
        preprocess: PreprocessConfig,
        options: InferenceOptions,
        score_probe: ProbeScorer,
        factors: Mapping[Hashable, float],
        log: ScaleLog,
    ) -> None:
        self.factors = dict(factors)
        self._preprocess = preprocess
        self._options = options
        self._score_probe = score_probe
        self._log = log
        self._reader = PixelSizeReader()
        self._image_counts: Counter[Hashable] = Counter()
        self._next_attempts: Counter[Hashable] = Counter()

    def assign_scales(self, sources: Iterable[ImageSource]) -> Iterator[ImageSource]:
        """Set each source's `scale_xy`, or its `error`. Reads ahead only while a group needs an estimate."""
        grouped = ((source, self.assign_default_scale(source)) for source in sources)
        pending: deque[tuple[ImageSource, Hashable]] = deque()
        while item := pending.popleft() if pending else next(grouped, None):
            source, group = item
            if group is not None and group not in self.factors:
                self._image_counts[group] += 1
                if self._image_counts[group] >= self._next_attempts[group]:
                    pending.extend(islice(grouped, MAX_SAMPLE_COUNT - 1 - len(pending)))
                    self.estimate_group(group, [source, *(other for other, key in pending if key == group)])
            if group is not None and source.scale_xy:
                factor = self.factors.get(group, 1.0)
                source.scale_xy = (source.scale_xy[0] * factor, source.scale_xy[1] * factor)
            yield source

    def estimate_dataset(self, images: Sequence[ImageRecord]) -> None:
        """Estimate each group from evenly spaced images, so that the result is independent of sharding."""
        groups: dict[Hashable, list[ImageRecord]] = {}
        for image in images:
            group = self.assign_default_scale(build_file_source(image, self._preprocess))
            if group is not None and group not in self.factors:
                groups.setdefault(group, []).append(image)
        for group, members in groups.items():
            stride = math.ceil(len(members) / MAX_SAMPLE_COUNT)
            samples = [build_file_source(image, self._preprocess) for image in members[::stride]]
            for source in samples:
                self.assign_default_scale(source)
            self.estimate_group(group, samples)
            self.factors.setdefault(group, 1.0)

    def assign_default_scale(self, source: ImageSource) -> Hashable:
        """Set the scale before estimation. Returns the source's group, or None if it needs no estimate."""
        if source.scale_xy or source.error:
            return None
        preprocess = self._preprocess
        image = source.image
        try:
            pixel_size = self._reader.read(image)
            gsd, is_scale_known = self._find_gsd(image, pixel_size)
            scale = self._options.scale or compute_training_scale(source, preprocess, gsd)
        except UserError as error:
            source.error = error
            return None
        source.scale_xy = compute_axis_scales(scale, pixel_size)
        if self._options.scale:
            return None
        if gsd and scale != preprocess.compute_scale(image.size_wh):
            self._log.log_once(
                f"images with {gsd:.3g} m per pixel are resized by {scale:.3g} to match training."
            )
        if is_scale_known or not self._options.estimate_scale or not preprocess.max_train_image_size:
            return None
        min_size = (preprocess.min_train_image_size or preprocess.max_train_image_size) / SIZE_TOLERANCE
        size = max(image.size_wh[0] * source.scale_xy[0], image.size_wh[1] * source.scale_xy[1]) / scale
        if min_size <= size <= preprocess.max_train_image_size * SIZE_TOLERANCE:
            return None
        container = image.path and (image.path.parent if image.frame is None else image.path)
        return container, image.size_wh, pixel_size and f"{pixel_size.x:.1e} {pixel_size.y:.1e}"

    def _find_gsd(self, image: ImageRecord, pixel_size: PixelSize | None) -> tuple[float | None, bool]:
        """The meters per pixel to match to the training range, and whether the image's scale is known."""
        gsd_range = self._preprocess.gsd_range
        if self._options.gsd or gsd_range is None:
            return self._options.gsd, self._options.gsd is not None
        if pixel_size is None:
            pixel_size = self._reader.read_with_annotations(image)
            if pixel_size and gsd_range[1] > MULTI_SCALE_RATIO * gsd_range[0]:
                return None, True
        if pixel_size is None or pixel_size.plane != self._preprocess.pixel_size_plane:
            return None, False
        return math.sqrt(pixel_size.x * pixel_size.y), True

    def estimate_group(self, group: Hashable, samples: Sequence[ImageSource]) -> None:
        preprocess = self._preprocess
        scale_xy = samples[0].scale_xy
        width, height = samples[0].image.size_wh
        assert scale_xy is not None
        assert preprocess.max_train_image_size is not None
        training_size = preprocess.input_size or preprocess.max_train_image_size * preprocess.scale
        field_of_view_factor = training_size / max(width * scale_xy[0], height * scale_xy[1])
        probes = [probe for source in samples for probe in generate_probes(source, scale_xy)]
        factor = estimate_factor(probes[:MAX_PROBE_COUNT], field_of_view_factor, self._score_probe)
        if factor is None:  # Exponential backoff bounds the cost for images without objects.
            image_count = self._image_counts[group]
            self._next_attempts[group] = image_count + max(len(samples), image_count)
            basis = "the default; too few detections to estimate it"
        else:
            self.factors[group] = factor
            basis = "estimated from detection scores"
        scale = math.sqrt(math.prod(scale_xy)) * (factor or 1)
        self._log.log_once(f"{width}×{height} images use scale {scale:.3g} ({basis}). `scale` overrides it.")
