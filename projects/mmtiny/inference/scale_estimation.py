"""Estimating the resize factor of images with unknown pixel size from the network's scores at several scales."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mmtiny.io.sources import ImageSource
from mmtiny.structures.image import Window

PROBE_SCORE_THRESHOLD = 0.05
# Probe window sizes in input pixels. A large image gets several small windows, which bounds the relative cost.
MAX_PROBE_SIZE = 1536
LARGE_IMAGE_PROBE_SIZE = 640
LARGE_IMAGE_SIZE = 3072
LARGE_IMAGE_PROBE_CENTERS = ((0.5, 0.5), (0.3, 0.7), (0.7, 0.3), (0.25, 0.25))
# Probing stops once a factor reaches this quality.
SUFFICIENT_QUALITY = 4.0
# Below this quality, the probes are inconclusive.
MIN_QUALITY = 0.05
# The quality ratio to factor 1 that a factor must reach. Equal field of view is the likelier hypothesis.
# Excess downscaling lowers the quality more than excess upscaling does, so a tie favors the smaller factor.
DOWNSCALE_MARGIN = 0.85
UPSCALE_MARGIN = 1.4
OTHER_MARGINS = {0.5: 1.05, 0.25: 1.2, 2.0: 2.0}
FIELD_OF_VIEW_RANGE = (1 / 8, 4)
# Upscaling is expensive, so it is probed only if factor 0.5 has under this fraction of factor 1's quality.
UPSCALE_PROBE_RATIO = 0.15
# Upscaling also adds false positives, so without a size that suggests it, it needs this quality.
MIN_UPSCALE_QUALITY = 1.5

Probe = tuple[ImageSource, Window, tuple[float, float]]
"""A source, a window in its pixels, and its default (x, y) scale."""
ProbeScorer = Callable[[Probe, float], NDArray]


def compute_quality(scores: NDArray) -> float:
    """A soft count of confident detections, weighted by their mean confidence.

    The count alone grows with upscaling, which adds false positives with moderate scores.
    """
    soft_count = float((scores**4).sum())
    return soft_count * (soft_count / float((scores**2).sum())) ** 3 if soft_count else 0.0


def generate_probes(source: ImageSource, scale_xy: tuple[float, float]) -> Iterator[Probe]:
    size_wh = np.array(source.image.size_wh)
    is_large = (size_wh * scale_xy).max() > LARGE_IMAGE_SIZE
    probe_size = LARGE_IMAGE_PROBE_SIZE if is_large else MAX_PROBE_SIZE
    window_wh = np.minimum(np.ceil(np.divide(probe_size, scale_xy)), size_wh)
    for center in LARGE_IMAGE_PROBE_CENTERS[: None if is_large else 1]:
        origin = ((size_wh - window_wh) * center).round()
        left, top, right, bottom = map(int, (*origin, *(origin + window_wh)))
        yield source, (left, top, right, bottom), scale_xy


def estimate_factor(
    probes: Sequence[Probe], field_of_view_factor: float, score_probe: ProbeScorer
) -> float | None:
    """The factor to apply on top of the default scale, or None if no factor gives confident detections.

    Args:
        field_of_view_factor: The factor that resizes the image to the size of the training images.
        score_probe: Returns the (N,) detection scores of a probe at a factor.
    """
    margins = dict(OTHER_MARGINS)
    if FIELD_OF_VIEW_RANGE[0] <= field_of_view_factor <= FIELD_OF_VIEW_RANGE[1]:
        margins = {key: margins[key] for key in margins if abs(math.log2(key / field_of_view_factor)) > 0.6}
        margins[field_of_view_factor] = DOWNSCALE_MARGIN if field_of_view_factor < 1 else UPSCALE_MARGIN
    margins[1.0] = 1.0
    is_upscale_deferred = 2.0 in margins and field_of_view_factor != 2.0
    scores = {factor: np.zeros(0) for factor in margins if not (is_upscale_deferred and factor == 2.0)}
    qualities = dict.fromkeys(scores, 0.0)
    used_probes = []
    for probe in probes:
        used_probes.append(probe)
        for factor in scores:
            scores[factor] = np.append(scores[factor], score_probe(probe, factor))
            qualities[factor] = compute_quality(scores[factor])
        if max(qualities.values()) >= SUFFICIENT_QUALITY:
            break
    downscaled_quality = max((quality for factor, quality in qualities.items() if factor < 1), default=0)
    if is_upscale_deferred and used_probes and downscaled_quality <= UPSCALE_PROBE_RATIO * qualities[1.0]:
        quality = compute_quality(np.concatenate([score_probe(probe, 2.0) for probe in used_probes]))
        qualities[2.0] = quality if quality >= MIN_UPSCALE_QUALITY else 0.0
    best_factor = max(qualities, key=lambda factor: qualities[factor] / margins[factor])
    return best_factor if qualities[best_factor] >= MIN_QUALITY else None
