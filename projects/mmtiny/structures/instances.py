"""The in-memory representation of annotations and detections."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from mmtiny.ops.boxes import get_polygons_or_corners

ANY_CLASS = -1
AnnotationType = Literal["boxes", "oriented", "masks"]
ANNOTATION_TYPES = get_args(AnnotationType)


class IgnoreType(IntEnum):
    """How a ground-truth instance is evaluated. The values are hashed into study records."""

    NONE = 0
    DIFFICULT = 1
    """A single object that produces neither a false negative nor a false positive."""
    REGION = 2
    """An area whose detections are ignored: those of its class, or all if its label is `ANY_CLASS`."""


@dataclass(frozen=True, slots=True)
class Instances:
    """The annotations or detections of one image.

    Attributes:
        boxes: (N, 4) xyxy, in image pixels after EXIF orientation.
        labels: (N,) indices into a list of class names.
        ignore_types: (N,) `IgnoreType` values.
        scores: (N,) in [0, 1]; None for annotations.
        outlines: Per instance, a (P, 2) xy polygon, oriented corners or None. None if no instance has one.
        areas: (N,) as declared in a COCO file; loaded only together with the polygons.
    """

    boxes: NDArray = field(default_factory=lambda: np.zeros((0, 4)))
    labels: NDArray = field(default_factory=lambda: np.zeros(0, np.int64))
    ignore_types: NDArray = field(default_factory=lambda: np.zeros(0, np.int8))
    scores: NDArray | None = None
    outlines: list[NDArray | None] | None = None
    areas: NDArray | None = None

    @classmethod
    def from_detections(
        cls, boxes: NDArray, labels: NDArray, scores: NDArray, quads: NDArray | None = None
    ) -> Self:
        """`quads` are the (N, 4, 2) corners of oriented detections."""
        return cls(
            boxes=boxes.astype(np.float64),
            labels=labels,
            ignore_types=np.zeros(len(boxes), np.int8),
            scores=scores.astype(np.float64),
            outlines=None if quads is None else list(quads),
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, selection: NDArray) -> Self:
        """Select instances by a boolean mask or an index array."""
        polygons = self.outlines
        if polygons:
            polygons = [polygons[index] for index in np.arange(len(self))[selection].tolist()]
        return replace(
            self,
            boxes=self.boxes[selection],
            labels=self.labels[selection],
            ignore_types=self.ignore_types[selection],
            scores=None if self.scores is None else self.scores[selection],
            areas=None if self.areas is None else self.areas[selection],
            outlines=polygons,
        )

    def get_polygons(self) -> list[NDArray]:
        """Each instance's polygon, or the corners of its box if it has none."""
        return get_polygons_or_corners(self.boxes, self.outlines)

    def filter_by_ignore_type(self, ignore_type: IgnoreType) -> Self:
        return self[self.ignore_types == ignore_type]

    def filter_by_score(self, score_threshold: float) -> Self:
        return self if self.scores is None else self[self.scores >= score_threshold]
