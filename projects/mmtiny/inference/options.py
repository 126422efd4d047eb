"""The user's options for inference."""

import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

from mmtiny.errors import UserError
from mmtiny.io.preprocessing import MAX_SCALE, PreprocessConfig


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """Overrides of a model's stored preprocessing. Sequences are stored as tuples.

    Attributes:
        bands: The 1-based indices of the bands to read, in order.
        gsd: The ground sample distance of every image in meters per pixel, overriding the file's.
        scale: The resize factor of every image, overriding the training scale.
        window: The DICOM window center and width, overriding the header's.
        pair: For an RGB-infrared model, the substrings in which the two paths differ. Other models ignore it.
        flip_tta: Horizontal flip test-time augmentation.
        estimate_scale: Estimate the scale of images whose size differs from that of the training images.
    """

    bands: Sequence[int] | None = None
    gsd: float | None = None
    scale: float | None = None
    window: Sequence[float] | None = None
    pair: Sequence[str] | None = None
    flip_tta: bool = False
    estimate_scale: bool = False

    def __post_init__(self) -> None:
        for name in ("bands", "window", "pair"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))
        if self.gsd is not None and not 0 < self.gsd < math.inf:
            raise UserError(f"`gsd` is {self.gsd}. Use a positive number of meters per pixel, such as 0.3.")
        if self.scale is not None and (self.gsd or not 0 < self.scale <= MAX_SCALE):
            raise UserError(
                f"`scale` is {self.scale}. Use a number above 0 and up to {MAX_SCALE}, and omit `gsd`."
            )
        window = self.window
        if window is not None and (len(window) != 2 or not math.isfinite(sum(window)) or window[1] < 1):
            raise UserError(f"`window` is {list(window)}. Pass a center, and a width of at least 1.")

    def apply_to(self, preprocess: PreprocessConfig) -> PreprocessConfig:
        """Return `preprocess` with these overrides. Raises UserError if the model does not support one."""
        if self.gsd and not (preprocess.gsd_range and preprocess.pixel_size_plane == "ground"):
            raise UserError(
                "These weights do not store their ground resolution (GSD), so `gsd` cannot be applied. "
                "Use `scale`, or train with dataset.gsd."
            )
        if self.bands:
            preprocess = replace(preprocess, bands=tuple(self.bands))
        if self.window:
            preprocess = replace(preprocess, window=(float(self.window[0]), float(self.window[1])))
        if self.pair and preprocess.pair:
            preprocess = replace(preprocess, pair=(self.pair[0], self.pair[1]))
        return preprocess
