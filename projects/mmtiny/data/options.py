"""The schema of a config's `dataset`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from mmtiny.errors import UserError
from mmtiny.structures.instances import AnnotationType


class DataOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Options for loading and splitting a dataset.

    Attributes:
        root: A dataset directory or an annotation file.
        labels: The annotation set to read if there are several: its name, or a file or directory inside `root`.
            Predictions are read as annotations only if this is their path.
        classes: The classes to train on, in order. None selects every class that has a box.
        skip_classes: Classes whose boxes count as background.
        ignore_classes: Classes that mark ignore regions, in addition to built-in names such as DontCare.
        modality: Which image of an RGB-infrared pair to use, or "fused" for both.
        pair: A substring of the RGB image's path, and its replacement for the infrared image.
        intensity: The values of a high-bit-depth image that map to 0 and 255. None uses each image's own range.
        gsd: The ground sample distance in meters per pixel, for images whose files declare none.
        overhead: Whether the images are nadir views, so that training may flip vertically and rotate by 90 degrees.
            None infers it from the annotation format and the images' georeference.
        annotation_type: The targets that the model requires. All but "boxes" load polygons. Its key is `shapes`.
        splits: A splits file from `data split` or from an earlier run.
        fold: The 1-based fold of that file or of VEDAI's official folds.
        val_fraction: The fraction of images held out for validation if the dataset has no val split. With 0, no
            checkpoint is selected, and the last weights are evaluated on the test split.
        split_seed: The seed of the splits that mmtiny creates.
        group_by: The groups that a split keeps together: "patient", "study", "series", "folder", "image", a CSV
            file of images and groups, or a regular expression over image names. They are merged with the inferred
            groups, except that "study", "series" and "image" replace them.
    """

    root: str | None = None
    labels: str | None = None
    classes: tuple[str, ...] | None = None
    skip_classes: tuple[str, ...] = ()
    ignore_classes: tuple[str, ...] = ()
    modality: Literal["rgb", "ir", "fused"] = "rgb"
    pair: tuple[str, str] | None = None
    intensity: tuple[float, float] | None = None
    gsd: Annotated[float, msgspec.Meta(gt=0)] | None = None
    overhead: bool | None = None
    annotation_type: AnnotationType = msgspec.field(default="boxes", name="shapes")
    splits: str | None = None
    fold: int | None = None
    val_fraction: Annotated[float, msgspec.Meta(ge=0, le=0.5)] = 0.15
    split_seed: int = 0
    group_by: str | None = None

    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        """Merge and validate mappings of config keys. Later layers override earlier ones, except with None."""
        merged = {key: value for layer in layers for key, value in layer.items() if value is not None}
        for key in merged.keys() & {"root", "labels", "splits", "group_by"}:
            merged[key] = str(merged[key])
        for key in merged.keys() & {"classes", "skip_classes", "ignore_classes"}:
            names = merged[key] if isinstance(merged[key], list | tuple) else [merged[key]]
            merged[key] = [str(name) for name in names]
        try:
            return msgspec.convert(merged, cls)
        except msgspec.ValidationError as error:
            raise UserError(
                f"dataset: {error}. Valid keys are {', '.join(cls.__struct_encode_fields__)}."
            ) from None

    def to_dict(self) -> dict[str, Any]:
        """Return the values by their config keys."""
        return dict(zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True))
