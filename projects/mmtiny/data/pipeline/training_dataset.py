"""The augmented training samples. Each is determined by the seed, its sample index and the training progress."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mmtiny.data.pipeline.cpu_warp import warp_on_cpu
from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.errors import UserError
from mmtiny.registry import TRANSFORMS
from mmtiny.structures.instances import IgnoreType, Instances

type Sample = dict[str, Any]
type Transform = Callable[[Sample], Sample | None]

ANNOTATION_KEYS = ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags")
WARP_PLAN_KEYS = ("warps", "color_matrix", "img_shape")
MAX_SAMPLE_ATTEMPTS = 1000


@lru_cache(maxsize=2)
def _compute_epoch_permutation(seed: int, epoch: int, image_count: int) -> NDArray:
    return np.random.default_rng([seed, epoch, image_count]).permutation(image_count)


class TrainingDataset(torch.utils.data.Dataset):
    """Indexed by (sample index since the start of training, progress in [0, 1]), so resuming needs no state.

    The first transform of `pipeline` receives `dataset`, `index` (an image index from the shuffled epoch), `rng`
    and `progress`. It adds MMDetection's keys, which later transforms can use:

    - `img`: (H, W, C) uint8. It may add `warps` and `img_shape` instead, from which `img` is computed.
    - `gt_bboxes`: (N, 4) xyxy, with `gt_bboxes_labels` and `gt_ignore_flags`.
    - `gt_outlines`: a (P, 2) polygon for each box, if `load_polygons` is set.

    If a transform returns None, the pipeline is retried with a random image. A transform's optional `prepare`
    method receives this dataset once.

    Attributes:
        instances: Each image's annotations, in pixels of the network's input scale.
        needs_pixels: Whether any transform reads `img`. One that does not sets `needs_pixels = False`.
        warp_on_cpu: Set to False, unless `needs_pixels`, to return warp plans for `GpuWarper` instead of `img`.
    """

    def __init__(
        self,
        image_cache: ImageCache,
        pipeline: Sequence[dict[str, Any]],
        seed: int,
        load_polygons: bool = False,
        classes: Sequence[str] = (),
    ) -> None:
        self.image_cache = image_cache
        self.seed = seed
        self.load_polygons = load_polygons
        self.metainfo = {"classes": tuple(classes)}
        self.channels = image_cache.preprocess.channels
        self.instances: list[Instances] = []
        for image, size_wh in zip(image_cache.images, image_cache.sizes_wh, strict=True):
            scale_xy = np.divide(size_wh, image.size_wh)
            boxes = image.objects.boxes * np.tile(scale_xy, 2)
            polygons = None
            if load_polygons:
                polygons = [polygon * scale_xy for polygon in image.objects.get_polygons()]
            self.instances.append(replace(image.objects, boxes=boxes, outlines=polygons))
        self.transforms: list[Transform] = [TRANSFORMS.build(config) for config in pipeline]
        for transform in self.transforms:
            if hasattr(transform, "prepare"):
                transform.prepare(self)
        self.needs_pixels = any(map(_needs_pixels, self.transforms))
        self.warp_on_cpu = True

    def __len__(self) -> int:
        return len(self.instances)

    def get_data_info(self, index: int) -> dict[str, Any]:
        """Return an image's annotations in the format of MMDetection's datasets, in original pixels."""
        image = self.image_cache.images[index]
        annotations = zip(image.objects.boxes, image.objects.labels, image.objects.ignore_types, strict=True)
        instances = [
            {
                "bbox": box.tolist(),
                "bbox_label": int(label),
                "ignore_flag": int(ignore_type != IgnoreType.NONE),
            }
            for box, label, ignore_type in annotations
        ]
        width, height = image.size_wh
        return {
            "img_id": index,
            "img_path": str(image.file),
            "width": width,
            "height": height,
            "instances": instances,
        }

    def __getitem__(self, key: tuple[int, float]) -> Sample:
        sample_index, progress = key
        epoch, index_in_epoch = divmod(sample_index, len(self))
        rng = np.random.default_rng([self.seed, sample_index])
        if self.needs_pixels:  # MMDetection's transforms use NumPy's global generator.
            np.random.seed(rng.integers(2**32))
        image_index = int(_compute_epoch_permutation(self.seed, epoch, len(self))[index_in_epoch])
        for _ in range(MAX_SAMPLE_ATTEMPTS):
            if (sample := self._run_pipeline(image_index, rng, progress)) is not None:
                return sample
            image_index = int(rng.integers(len(self)))
        raise UserError(
            f"train_pipeline returned None for {MAX_SAMPLE_ATTEMPTS} consecutive samples. Relax its filters."
        )

    def _run_pipeline(self, image_index: int, rng: np.random.Generator, progress: float) -> Sample | None:
        sample: Sample = {"dataset": self, "index": image_index, "rng": rng, "progress": progress}
        if not self.warp_on_cpu:
            sample["color_matrix"] = np.eye(self.channels)
        for transform in self.transforms:
            if self.load_polygons and _needs_pixels(transform):
                result = _apply_with_polygon_check(transform, sample)
            else:
                result = transform(sample)
            if result is None:
                return None
            sample = result
            if self.warp_on_cpu and "img" not in sample:
                sample["img"] = warp_on_cpu(sample["warps"], sample["img_shape"], self.image_cache)
        output_keys = list(ANNOTATION_KEYS)
        if self.load_polygons:
            output_keys.append("gt_outlines")
        output_keys += ("img",) if self.warp_on_cpu else WARP_PLAN_KEYS
        return {key: sample[key] for key in output_keys}


def _needs_pixels(transform: Transform) -> bool:
    return getattr(transform, "needs_pixels", True)


def _apply_with_polygon_check(transform: Transform, sample: Sample) -> Sample | None:
    """Reject a transform that updates the boxes but not `gt_outlines`, as MMDetection's geometric ones do."""
    input_boxes = np.array(sample.get("gt_bboxes", ()))
    input_polygons = sample.get("gt_outlines")
    result = transform(sample)
    if result is None:
        return None
    if result.get("gt_outlines") is input_polygons and not np.array_equal(input_boxes, result["gt_bboxes"]):
        raise UserError(
            f"{type(transform).__name__} changes gt_bboxes and not gt_outlines, which this model is trained on. "
            "Remove it from train_pipeline."
        )
    return result
