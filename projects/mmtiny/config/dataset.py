"""Loads the dataset that a config describes, and resolves its class list."""

from collections.abc import Sequence

from mmengine.config import Config

from mmtiny.config.loader import list_builtin_class_lists
from mmtiny.data.dataset import Dataset
from mmtiny.data.layout.naming import normalize_name
from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions
from mmtiny.errors import UserError, format_truncated_list


def get_annotation_type(cfg: Config) -> str:
    """The annotation type that the model trains on, such as "boxes" or "masks"."""
    return (cfg.model.get("data_preprocessor") or {}).get("shapes", "boxes")


def load_config_dataset(cfg: Config, keep_raw_annotations: bool = False) -> Dataset:
    """Load `cfg.dataset` with its classes resolved, and set `cfg.dataset.skip_classes` to all other classes."""
    annotation_type = get_annotation_type(cfg)
    if cfg.dataset.setdefault("shapes", annotation_type) != annotation_type:
        raise UserError(
            f"dataset.shapes is {cfg.dataset.shapes!r}, but this model trains on {annotation_type!r}. "
            "Omit the key, and choose a model from `mmtiny list`."
        )
    options = DataOptions.from_layers(cfg.dataset)
    dataset = read_usable_dataset(options, keep_raw_annotations=keep_raw_annotations)
    classes = _select_classes(dataset, options)
    cfg.dataset.skip_classes = _subtract_classes(dataset.classes, classes)
    return dataset.remap_classes(classes, cfg.dataset.skip_classes)


def get_input_channels(dataset: Dataset, options: DataOptions) -> int:
    """The images' band count, plus one infrared channel for fused RGB-IR pairs."""
    if name_by_band_count := dataset.find_band_conflicts():
        examples = ", ".join(f"{name} has {count}" for count, name in name_by_band_count.items())
        raise UserError(
            f"The images of {dataset.root} differ in their bands: {examples}. Use one band count."
        )
    return max(image.band_count for image in dataset) + (options.modality == "fused")


def _select_classes(dataset: Dataset, options: DataOptions) -> tuple[str, ...]:
    """Every requested class must be in the dataset, unless the list is that of a built-in dataset config.

    A built-in list is kept for a subset of its dataset, and is replaced by the classes of any other data.
    """
    if unknown_names := _subtract_classes(options.skip_classes, dataset.classes):
        raise _build_unknown_class_error("skip_classes", unknown_names, dataset)
    classes = options.classes
    if classes and (unknown_names := _subtract_classes(classes, dataset.classes)):
        if classes not in list_builtin_class_lists():
            raise _build_unknown_class_error("classes", unknown_names, dataset)
        if _subtract_classes(dataset.classes, [*classes, *options.skip_classes]):
            dataset.source += "; its own classes replace the config's"
            classes = None
    classes = classes or _subtract_classes(dataset.classes, options.skip_classes)
    if len(set(classes)) < len(classes):
        raise UserError(
            f"dataset.classes repeats a name: {format_truncated_list(classes, 20)}. List each class once."
        )
    return classes


def _subtract_classes(names: Sequence[str], excluded_names: Sequence[str]) -> tuple[str, ...]:
    normalized_exclusions = {normalize_name(name) for name in excluded_names}
    return tuple(name for name in names if normalize_name(name) not in normalized_exclusions)


def _build_unknown_class_error(key: str, unknown_names: Sequence[str], dataset: Dataset) -> UserError:
    return UserError(
        f"dataset.{key} names {format_truncated_list(map(repr, unknown_names))}, which {dataset.root} lacks. "
        f"Its classes are {format_truncated_list(dataset.classes, 40)}. Correct the config."
    )
