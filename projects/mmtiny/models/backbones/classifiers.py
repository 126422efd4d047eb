"""Image classifiers as backbones. They accept any number of input channels, and are randomly initialized."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmtiny.errors import UserError, format_truncated_list
from mmtiny.models.fusion import fuse_conv_bn_pairs
from mmtiny.registry import MODELS

# In these models, each BatchNorm is the only consumer of the convolution registered before it.
FUSABLE_MODEL_PATTERN = re.compile(r"resnet\d+|vgg\d+_bn|mobilenetv2_\d+|efficientnet_b\d|darknet53")


@MODELS.register_module()
class TimmBackbone(nn.Module):
    """Any timm model with feature extraction. Inputs in [0, 1] are normalized with its pretraining statistics.

    Args:
        name: A name in timm's registry. Hub identifiers and paths are rejected.
        out_indices: The feature maps to return; 0 is the finest.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, input_channels: int, out_indices: Sequence[int] = ()) -> None:
        import timm  # Deferred: the import takes most of a second.

        super().__init__()
        if not re.fullmatch(r"\w+(\.\w+)?", name) or not timm.is_model(name):
            raise ValueError(f"timm has no model {name!r}")
        self.name = name
        self.input_channels = input_channels
        self.out_indices = tuple(out_indices)
        self.body = self.create_timm_model()
        for statistic in ("mean", "std"):
            values = torch.tensor(self.body.pretrained_cfg[statistic])
            if input_channels != len(values):
                values = values.mean().repeat(input_channels)
            self.register_buffer(statistic, values[:, None, None], persistent=False)

    def create_timm_model(self, **options: Any) -> Any:
        import timm

        options.setdefault("features_only", True)
        options.setdefault("out_indices", self.out_indices)
        return timm.create_model(self.name, in_chans=self.input_channels, **options)

    def load_pretrained(self, file: Path | None) -> None:
        """Load the weights in `file`, or if it is None, timm's default weights from the Hugging Face Hub."""
        source = file or f"the Hugging Face Hub's {self.body.pretrained_cfg.get('hf_hub_id')}"
        overlay = {"file": str(file), "custom_load": False} if file else None
        try:
            # timm randomly initializes tensors that a file lacks, so those differ between two loads.
            state_dict, second_state_dict = (
                self.create_timm_model(pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
                for _ in range(2)
            )
        except Exception as error:  # The HTTP client, the hub and each file reader raise their own types.
            cause = str(error).strip().partition("\n")[0][:200]
            raise UserError(
                f"Cannot load weights for {self.name} from {source}: {type(error).__name__}: {cause} "
                "Pass that model's .safetensors file as `pretrained`, or omit `pretrained`."
            ) from error
        missing_keys = [key for key in state_dict if not torch.equal(state_dict[key], second_state_dict[key])]
        if missing_keys:
            raise UserError(
                f"{source} lacks {format_truncated_list(missing_keys, 3)} of {self.name}. "
                "Pass timm's weights for that model as `pretrained`."
            )
        self.body.load_state_dict(state_dict)

    def normalize_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.body(self.normalize_images(images)))

    def fuse_layers(self) -> None:
        if FUSABLE_MODEL_PATTERN.fullmatch(self.name.partition(".")[0]):
            fuse_conv_bn_pairs(self)


@MODELS.register_module()
class SSDBackbone(TimmBackbone):
    """VGG's feature maps at strides 8 and 16. The second passes through SSD's convolutional fc6 and fc7."""

    def __init__(self, name: str, input_channels: int) -> None:
        super().__init__(name, input_channels, out_indices=(3, 4))
        self.classifier = nn.Sequential(
            nn.MaxPool2d(3, stride=1, padding=1),
            nn.Conv2d(512, 1024, 3, padding=6, dilation=6, bias=False),
            nn.BatchNorm2d(1024),
            nn.ReLU(inplace=True),
            nn.Conv2d(1024, 1024, 1, bias=False),
            nn.BatchNorm2d(1024),
            nn.ReLU(inplace=True),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        fine_map, coarse_map = super().forward(images)
        return fine_map, self.classifier(coarse_map)


@MODELS.register_module()
class ShuffleNetBackbone(nn.Module):
    """torchvision's ShuffleNetV2 ×1: feature maps of 116, 232 and 464 channels at strides 8, 16 and 32."""

    def __init__(self, input_channels: int) -> None:
        import torchvision  # Deferred: the import takes seconds.

        super().__init__()
        classifier = torchvision.models.shufflenet_v2_x1_0()
        classifier.conv1[0] = nn.Conv2d(input_channels, classifier.conv1[0].out_channels, 3, 2, 1, bias=False)
        self.stem = nn.Sequential(classifier.conv1, classifier.maxpool)
        self.stages = nn.ModuleList([classifier.stage2, classifier.stage3, classifier.stage4])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        feature_maps = [self.stem(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return tuple(feature_maps[1:])

    def fuse_layers(self) -> None:
        fuse_conv_bn_pairs(self)
