"""The effect of CBAM pooling over a crop in training, but over the full image at inference.

Evaluates AID-YOLO's weights twice: unchanged, and with global pooling replaced by a crop-sized window.

    python benchmarks/global_pooling.py WEIGHTS DATA
"""

import argparse
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions
from mmtiny.evaluation.dataset_inference import predict_with_progress
from mmtiny.inference.loader import load_predictor


class WindowedChannelAttention(nn.Module):
    def __init__(self, attention: nn.Module, window_size: int) -> None:
        super().__init__()
        self.mlp = attention.get_submodule("fc")
        self.kernel_size = window_size // 2 * 2 + 1

    def forward(self, x: Tensor) -> Tensor:
        mean = functional.avg_pool2d(x, self.kernel_size, 1, self.kernel_size // 2, count_include_pad=False)
        maximum = functional.max_pool2d(x, self.kernel_size, 1, self.kernel_size // 2)
        return (self.mlp(mean) + self.mlp(maximum)).sigmoid()


def main(weights: Path, data: str) -> None:
    predictor = load_predictor(weights)
    checkpoint = Checkpoint.load(weights)
    backend: Any = predictor.backend
    images = (
        read_usable_dataset(DataOptions(root=data))
        .remap_classes(checkpoint.metadata.classes)
        .get_split("val")
    )

    def print_metrics(title: str) -> None:
        metrics = predict_with_progress(predictor, images).compute_metrics(predictor, images)
        print(f"{title}: mAP50 {metrics['mAP50']:.3f}, mAP {metrics['mAP']:.3f}")

    print_metrics("pooled over the full image")
    neck = backend.model.neck
    crop_size = checkpoint.config["train_pipeline"][0]["size"]
    for block, stride in zip([*neck.top_down_layers, *neck.bottom_up_layers], (16, 8, 16, 32), strict=True):
        for cbam in block.blocks[0].attention:
            cbam.channel_attention = WindowedChannelAttention(cbam.channel_attention, crop_size // stride)
    print_metrics(f"pooled over {crop_size} px windows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data")
    main(**vars(parser.parse_args()))
