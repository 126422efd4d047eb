"""The built-in augmentations. `TrainingDataset` documents the keys of their samples."""

import math

import numpy as np

from mmtiny.data.pipeline.cpu_warp import apply_color_matrix
from mmtiny.data.pipeline.training_dataset import Sample, TrainingDataset
from mmtiny.data.pipeline.warp_plan import WarpPlan, sample_scale_flip
from mmtiny.registry import TRANSFORMS
from mmtiny.structures.instances import IgnoreType

# (3, 3) RGB matrices: the projection onto the gray axis, and a 90-degree rotation of the chroma about it.
GRAY_PROJECTION = np.full((3, 3), 1 / 3)
HUE_ROTATION_90 = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


@TRANSFORMS.register_module()
class ObjectCrop:
    """A random square crop with scale jitter and flips, usually around an object.

    Args:
        size: The side length of the crop in pixels.
        object_fraction: The probability of cropping around an object instead of at a random position.
        class_balance_power: 1 samples classes uniformly, and 0 samples boxes uniformly.
        scale_range: The bounds of the log-uniform scale factor.
        overhead: Also flip vertically and rotate by multiples of 90 degrees.
    """

    needs_pixels = False

    def __init__(
        self,
        size: int,
        object_fraction: float = 0.8,
        class_balance_power: float = 0.5,
        scale_range: tuple[float, float] = (0.75, 1.3),
        overhead: bool = False,
    ) -> None:
        self.size = size
        self.object_fraction = object_fraction
        self.class_balance_power = class_balance_power
        self.log_scale_range = np.log(scale_range).tolist()
        self.overhead = overhead

    def prepare(self, dataset: TrainingDataset) -> None:
        """Compute the sampling weight of each box in `dataset` that is not ignored."""
        targets = [instances.filter_by_ignore_type(IgnoreType.NONE) for instances in dataset.instances]
        self.boxes = np.concatenate([instances.boxes for instances in targets])
        self.image_indices = np.repeat(np.arange(len(targets)), [len(instances) for instances in targets])
        labels = np.concatenate([instances.labels for instances in targets])
        class_frequencies = np.bincount(labels)[labels].astype(float)
        self.cumulative_weights = np.cumsum(class_frequencies**-self.class_balance_power)

    def __call__(self, sample: Sample) -> Sample:
        dataset = sample["dataset"]
        rng = sample["rng"]
        image_index = sample["index"]
        scale = math.exp(rng.uniform(*self.log_scale_range))
        half_size = self.size / scale / 2
        box = None
        if len(self.boxes) and rng.random() < self.object_fraction:
            box_index = self.cumulative_weights.searchsorted(rng.random() * self.cumulative_weights[-1])
            image_index = int(self.image_indices[box_index])
            box = self.boxes[box_index].tolist()
        size_wh = dataset.image_cache.sizes_wh[image_index]
        center_x = _sample_crop_center(rng, half_size, size_wh[0], box[0::2] if box else None)
        center_y = _sample_crop_center(rng, half_size, size_wh[1], box[1::2] if box else None)
        scale_flip = sample_scale_flip(rng, scale, self.overhead)
        plan = WarpPlan(self.size, min_visible_fraction=0.4, load_polygons=dataset.load_polygons)
        plan.add_image(
            image_index,
            size_wh,
            dataset.instances[image_index],
            scale_flip,
            source_xy=(center_x, center_y),
            target_xy=(self.size / 2, self.size / 2),
        )
        return sample | plan.to_sample()


def _sample_crop_center(
    rng: np.random.Generator, half_size: float, image_length: int, box_bounds: list[float] | None
) -> float:
    """Sample one coordinate of the center, keeping `box_bounds` inside the crop and the crop inside the image."""
    fraction = rng.random()
    if box_bounds:
        max_offset = abs(half_size - (box_bounds[1] - box_bounds[0]) / 2)
        center = sum(box_bounds) / 2 + (2 * fraction - 1) * max_offset
    else:
        center = fraction * image_length
    # The median clamps `center`, also if the crop is larger than the image and the bounds are reversed.
    return sorted((half_size, image_length - half_size, center))[1]


@TRANSFORMS.register_module()
class Mosaic:
    """YOLOv8's mosaic of four images around a random center, with its scale jitter, translation and flip.

    Args:
        size: The side length of the sample in pixels.
        disable_at_progress: The training progress, from 0 to 1, from which a sample contains only one image.
        scale_range: The bounds of the uniform scale factor.
        shift: The maximum translation, as a fraction of `size`.
        overhead: Also flip vertically and rotate by multiples of 90 degrees.
    """

    needs_pixels = False

    def __init__(
        self,
        size: int,
        disable_at_progress: float = 1.0,
        scale_range: tuple[float, float] = (0.5, 1.5),
        shift: float = 0.1,
        overhead: bool = False,
    ) -> None:
        self.size = size
        self.disable_at_progress = disable_at_progress
        self.scale_range = scale_range
        self.shift = shift
        self.overhead = overhead

    def __call__(self, sample: Sample) -> Sample:
        dataset = sample["dataset"]
        rng = sample["rng"]
        scale = rng.uniform(*self.scale_range)
        scale_flip = sample_scale_flip(rng, scale, self.overhead)
        center_xy = self.size * (0.5 + rng.uniform(-self.shift, self.shift, 2))
        image_indices = [sample["index"]]
        anchors = [(0.5, 0.5)]  # The normalized point of each image that maps to `center_xy`.
        if sample["progress"] < self.disable_at_progress:
            image_indices = rng.permutation([*image_indices, *rng.integers(len(dataset), size=3)]).tolist()
            anchors = [(1, 1), (0, 1), (1, 0), (0, 0)]
            center_xy += scale * rng.uniform(-0.5, 0.5, 2) * self.size
        plan = WarpPlan(self.size, min_visible_fraction=0.1, load_polygons=dataset.load_polygons)
        for index, anchor in zip(image_indices, anchors, strict=True):
            size_wh = dataset.image_cache.sizes_wh[index]
            source_xy = (anchor[0] * size_wh[0], anchor[1] * size_wh[1])
            plan.add_image(
                index, size_wh, dataset.instances[index], scale_flip, source_xy, center_xy.tolist()
            )
        return sample | plan.to_sample()


@TRANSFORMS.register_module()
class ColourJitter:
    """Color jitter as one color matrix, which the CPU or GPU applies in a single pass.

    Args:
        hue: The maximum hue rotation, as a fraction of 360 degrees. RGB only.
        saturation: The maximum relative change in saturation. RGB only.
        brightness: The maximum relative change in brightness.
    """

    needs_pixels = False

    def __init__(self, hue: float = 0.015, saturation: float = 0.7, brightness: float = 0.4) -> None:
        self.max_deltas = np.array([hue, saturation, brightness])

    def __call__(self, sample: Sample) -> Sample:
        hue, saturation, brightness = (sample["rng"].uniform(-1, 1, 3) * self.max_deltas).tolist()
        color_matrix = np.eye(sample["dataset"].channels)
        if len(color_matrix) == 3:
            angle = math.tau * hue
            chroma = math.cos(angle) * (color_matrix - GRAY_PROJECTION) + math.sin(angle) * HUE_ROTATION_90
            color_matrix = GRAY_PROJECTION + (1 + saturation) * chroma
        color_matrix *= max(1 + brightness, 0)
        if "img" in sample:
            return sample | {"img": apply_color_matrix(sample["img"], color_matrix)}
        return sample | {"color_matrix": color_matrix @ sample["color_matrix"]}
