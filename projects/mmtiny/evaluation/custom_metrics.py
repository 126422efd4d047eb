"""Runs registered MMEngine metrics on ground truth and detections, converted to `DetDataSample`s.

Torch and MMDetection are imported on first use, because evaluating an export does not need them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType, Instances


def build_custom_metrics(configs: Sequence[Mapping[str, Any]] | None, classes: Sequence[str]) -> list[Any]:
    """Build the `BaseMetric`s of a config's `custom_metrics`."""
    if not configs:
        return []
    from mmtiny.registry import METRICS

    metrics = [METRICS.build(dict(config)) for config in configs]
    for metric in metrics:
        metric.dataset_meta = {"classes": tuple(classes)}
    return metrics


def compute_custom_metrics(
    metric_configs: Sequence[Mapping[str, Any]] | None,
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    classes: Sequence[str],
) -> dict[str, float]:
    """Values by "prefix/name". Every rank has all detections, so no results are collected across ranks."""
    values = {}
    for metric in build_custom_metrics(metric_configs, classes):
        for sample in iter_data_samples(images, detections):
            metric.process({"data_samples": [sample]}, [sample.to_dict()])
        prefix = f"{metric.prefix}/" if metric.prefix else ""
        for name, value in metric.compute_metrics(metric.results).items():
            values[prefix + name] = float(value)
    return values


def iter_data_samples(images: Sequence[ImageRecord], detections: Sequence[Instances]) -> Iterator[Any]:
    """Yield each image's `DetDataSample` with `gt_instances` and `pred_instances`."""
    for index, (image, image_detections) in enumerate(zip(images, detections, strict=True)):
        sample = build_data_sample(image, index)
        sample.pred_instances = _to_instance_data(image_detections)
        yield sample


def build_data_sample(image: ImageRecord, image_id: int) -> Any:
    """A `DetDataSample` with the ground truth, in original pixels. Import `mmtiny.registry` first."""
    from mmdet.structures import DetDataSample

    size_hw = image.size_wh[::-1]
    metainfo = {"img_id": image_id, "img_path": str(image.file), "ori_shape": size_hw, "img_shape": size_hw}
    ground_truth = image.objects.filter_by_ignore_type(IgnoreType.NONE)
    return DetDataSample(metainfo=metainfo, gt_instances=_to_instance_data(ground_truth))


def _to_instance_data(instances: Instances) -> Any:
    """`InstanceData` with `bboxes` (N, 4) xyxy, `labels` (N,) and, for detections, `scores` (N,)."""
    import torch
    from mmengine.structures import InstanceData

    data = InstanceData(
        bboxes=torch.tensor(instances.boxes).float(), labels=torch.tensor(instances.labels).long()
    )
    if instances.scores is not None:
        data.scores = torch.tensor(instances.scores).float()
    return data
