"""Scale estimates that persist between single-image calls, so that a loop does not estimate on every image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from mmtiny.inference.scale_selection import MAX_SAMPLE_COUNT, ScaleSelector
from mmtiny.io.sources import ImageSource

MAX_GROUP_COUNT = 1024
MIN_AGREEING_COUNT = 4


@dataclass
class _GroupState:
    factors: list[float] = field(default_factory=list)
    image_count: int = 0
    next_attempt: int = 0


class ScaleCache:
    """Estimates a group's images individually until `MIN_AGREEING_COUNT` of the last `MAX_SAMPLE_COUNT` agree.

    A single image's estimate is too noisy to keep. There is no lock: a race only adds or skips an estimate.
    """

    def __init__(self, create_selector: Callable[[], ScaleSelector]) -> None:
        self._create_selector = create_selector
        self._get_state = lru_cache(MAX_GROUP_COUNT)(lambda group: _GroupState())

    def assign_scale(self, source: ImageSource) -> None:
        """Set the source's `scale_xy`, or its `error`."""
        selector = self._create_selector()
        group = selector.assign_default_scale(source)
        if group is None or source.scale_xy is None:
            return
        state = self._get_state(group)
        state.image_count += 1
        factor = max(state.factors, key=state.factors.count, default=1.0)
        if state.factors.count(factor) < MIN_AGREEING_COUNT and state.image_count >= state.next_attempt:
            selector.estimate_group(group, [source])
            if group in selector.factors:
                factor = selector.factors[group]
                state.factors = [*state.factors, factor][-MAX_SAMPLE_COUNT:]
            else:  # Exponential backoff bounds the cost for images without objects.
                state.next_attempt = 2 * state.image_count
        source.scale_xy = (source.scale_xy[0] * factor, source.scale_xy[1] * factor)
