"""Collating samples into batches, and converting batches to detector inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmtiny.data.pipeline.gpu_warp import GpuWarper, build_warp_table
from mmtiny.data.pipeline.training_dataset import Sample

# isort: split

from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData


@dataclass
class Batch:
    """A batch as a few flat arrays, because a data loader worker uses one shared-memory file per tensor.

    Attributes:
        boxes: (N, 4) xyxy, in segments: each sample's targets, followed by its ignore regions.
        labels: (N,) class indices.
        segment_lengths: The box count of each of the 2 B segments.
        images: (B, H, W, C) uint8, or None if the samples are warped on the GPU.
        warp_parameters: The warp table and the color matrices, if `images` is None.
        polygons: A (P, 2) polygon for each box, if the samples have them.
    """

    boxes: NDArray
    labels: NDArray
    segment_lengths: list[int]
    size_hw: tuple[int, int]
    images: Tensor | None = None
    warp_parameters: tuple[NDArray, NDArray] | None = None
    polygons: list[NDArray] | None = None

    def to_model_inputs(self, warper: GpuWarper | None = None) -> dict[str, Any]:
        """Return `inputs`, (B, H, W, C) uint8, and `data_samples`, whose tensors are on the CPU."""
        box_segments = torch.from_numpy(self.boxes).split(self.segment_lengths)
        label_segments = torch.from_numpy(self.labels).split(self.segment_lengths)
        segments = [
            InstanceData(bboxes=boxes, labels=labels)
            for boxes, labels in zip(box_segments, label_segments, strict=True)
        ]
        offsets = list(accumulate(self.segment_lengths, initial=0))
        data_samples = []
        for index in range(0, len(segments), 2):
            if self.polygons is not None:
                segments[index].outlines = self.polygons[offsets[index] : offsets[index + 1]]
            data_sample = DetDataSample()
            data_sample.gt_instances = segments[index]
            data_sample.ignored_instances = segments[index + 1]
            for key in ("img_shape", "pad_shape", "batch_input_shape"):
                data_sample.set_field(self.size_hw, key, field_type="metainfo")
            data_samples.append(data_sample)
        inputs = self.images
        if warper and self.warp_parameters:
            inputs = warper.warp_images(*self.warp_parameters, self.size_hw[0])
        return {"inputs": inputs, "data_samples": data_samples}


def collate_samples(samples: Sequence[Sample]) -> Batch:
    """The data loader's `collate_fn` for samples of a `TrainingDataset`."""

    def concatenate_values(key: str) -> NDArray:
        return np.concatenate([np.asarray(sample[key]) for sample in samples])

    box_counts = [len(sample["gt_ignore_flags"]) for sample in samples]
    sample_indices = np.repeat(np.arange(len(samples)), box_counts)
    segment_indices = 2 * sample_indices + concatenate_values("gt_ignore_flags")
    order = segment_indices.argsort(kind="stable")
    has_pixels = "img" in samples[0]
    batch = Batch(
        boxes=concatenate_values("gt_bboxes").astype(np.float32)[order],
        labels=concatenate_values("gt_bboxes_labels")[order],
        segment_lengths=np.bincount(segment_indices, minlength=2 * len(samples)).tolist(),
        size_hw=samples[0]["img"].shape[:2] if has_pixels else samples[0]["img_shape"],
    )
    if "gt_outlines" in samples[0]:
        polygons = [polygon for sample in samples for polygon in sample["gt_outlines"]]
        batch.polygons = [polygons[index] for index in order.tolist()]
    if has_pixels:
        batch.images = torch.from_numpy(np.stack([sample["img"] for sample in samples]))
    else:
        warp_table = build_warp_table([sample["warps"] for sample in samples])
        color_matrices = np.stack([sample["color_matrix"] for sample in samples])
        batch.warp_parameters = (warp_table, color_matrices)
    return batch
