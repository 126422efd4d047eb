"""The model metadata that inference and evaluation need, shared by checkpoints and exports."""

from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from mmtiny.checkpoints.stored_keys import to_field_names, to_stored_keys
from mmtiny.errors import UserError, validate_format_version
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.ops.nms import PostprocessConfig
from mmtiny.utils.hashing import PerceptualHash

EXPORT_FORMAT_NAME = "mmtiny-export"
EXPORT_VERSION = 1
METADATA_KEY = "mmtiny"
# For weights that were saved before any validation had a true positive.
DEFAULT_SCORE_THRESHOLD = 0.25


@dataclass(frozen=True)
class ModelMetadata:
    """An export stores every field as JSON. A checkpoint stores those that do not follow from its config.

    Attributes:
        classes: The class names, indexed by label.
        postprocess: The NMS settings, from the model's `test_cfg`.
        score_threshold: The default for prediction: the threshold with the best F1 on the val split.
        precision: "fp32" or "int8".
        dataset: The keys of the config's `dataset` that apply to any dataset, such as `modality`.
        train_hashes: Content hashes of the training images.
        inherited_hashes: Content hashes of the training images of the weights that were fine-tuned.
        complexity: For an export, the `params`, `gflops` and `gflops_input_size` of its source model.
        weights_hash: The content hash of the weights file, if that is separate from the metadata.
        oriented: Whether the model predicts oriented boxes.
        model_name: The name in `mmtiny list`, if the model was trained by name.
        perceptual_hashes: Perceptual hashes of all training images, including the inherited ones.
    """

    classes: list[str]
    preprocess: PreprocessConfig
    postprocess: PostprocessConfig = field(default_factory=lambda: PostprocessConfig.from_test_cfg({}))
    score_threshold: float = DEFAULT_SCORE_THRESHOLD
    precision: str = "fp32"
    dataset: dict[str, Any] = field(default_factory=dict)
    train_hashes: list[str] = field(default_factory=list)
    inherited_hashes: list[str] = field(default_factory=list)
    complexity: dict[str, Any] = field(default_factory=dict)
    weights_hash: str | None = None
    oriented: bool = False
    model_name: str | None = None
    perceptual_hashes: list[PerceptualHash] = field(default_factory=list)

    @property
    def all_train_hashes(self) -> set[str]:
        """Content hashes of every image that the weights were trained on."""
        return {*self.train_hashes, *self.inherited_hashes}

    def to_json(self) -> str:
        header = {"format": EXPORT_FORMAT_NAME, "version": EXPORT_VERSION}
        return msgspec.json.encode(header | to_stored_keys(msgspec.to_builtins(self))).decode()

    @classmethod
    def from_json(cls, text: str | None, source: object) -> Self:
        """Parse an export's metadata. `source` names the export in error messages."""
        if text is None:
            raise UserError(
                f"{source} was not written by `mmtiny export`, or its metadata was removed. Export again."
            )
        try:
            content = msgspec.json.decode(text, type=dict)
            validate_format_version(source, content.get("version"), EXPORT_VERSION)
            if "selection" not in content:  # An export has no `test_cfg` to derive it from.
                raise msgspec.ValidationError("Object missing required field `selection`")
            return msgspec.convert(to_field_names(content), cls)
        except msgspec.DecodeError as error:
            raise UserError(f"{source} is corrupt: {error}. Export again.") from None
