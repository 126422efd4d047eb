"""Loading a dataset in any annotation format, without modifying its directory."""

from collections.abc import Callable, Sequence
from pathlib import Path

from mmtiny.data.dataset import UNSPLIT, Dataset, count_boxes
from mmtiny.data.formats.base import AnnotationFormat
from mmtiny.data.formats.coco import Coco
from mmtiny.data.formats.table import format_supported_titles
from mmtiny.data.layout.directory_index import DirectoryIndex
from mmtiny.data.layout.naming import SPLIT_ORDER
from mmtiny.data.layout.split_lists import assign_listed_splits, find_split_lists, validate_training_list
from mmtiny.data.loading.class_mapping import resolve_classes
from mmtiny.data.loading.discovery import AnnotationSet, AnnotationSetFinder, index_dataset_directory
from mmtiny.data.loading.image_resolver import ImageResolver
from mmtiny.data.loading.metadata_prefetch import open_metadata_reader
from mmtiny.data.loading.plausibility import SizeMismatches, validate_invalid_box_count, validate_size_fields
from mmtiny.data.loading.sanitization import align_annotations_to_image, sanitize_boxes
from mmtiny.data.options import DataOptions
from mmtiny.data.splits.grouping import GROUPS_FILE
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.io.input_paths import build_frame_records
from mmtiny.io.rgb_ir import find_infrared_file
from mmtiny.structures.image import ImageMetadata, ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics


def read_dataset(
    options: DataOptions, load_polygons: bool = False, keep_raw_annotations: bool = False
) -> Dataset:
    """Read the annotations and the image metadata, but no pixels.

    Errors in individual images are collected, so that a check can list them all. Call
    `dataset.diagnostics.raise_errors()` before using the data.

    Args:
        load_polygons: Keep polygons, and declared classes without boxes, as format conversion requires.
        keep_raw_annotations: Neither clip nor filter boxes, as reference evaluation code does not.
    """
    if options.root is None:
        raise UserError("No dataset is specified. Set `data` to a dataset directory or an annotation file.")
    directory = index_dataset_directory(Path(options.root).expanduser())
    diagnostics = Diagnostics()
    finder = AnnotationSetFinder(directory)
    annotation_sets = finder.rank_sets(options.labels, prefer_oriented=options.annotation_type == "oriented")
    if not annotation_sets:
        _report_predictions(finder, diagnostics, has_ground_truth=False)
        return _build_unannotated_dataset(directory, options, diagnostics)
    annotation_set = annotation_sets[0]
    if not annotation_set.is_predictions:
        _report_predictions(finder, diagnostics, has_ground_truth=True)
    other_sets = [other for other in annotation_sets[1:] if other.format.is_supported]

    needs_polygons = load_polygons or keep_raw_annotations or options.annotation_type != "boxes"
    reader = annotation_set.format(directory, diagnostics, needs_polygons)
    reader.allows_scores = annotation_set.is_predictions
    pair = options.pair or reader.pair
    if options.modality != "rgb" and pair is None:
        raise UserError(
            f"dataset.modality is '{options.modality}', but the names of the infrared images in {directory.root} are "
            "unknown. Set dataset.pair to the parts of the paths that differ, such as (visible,infrared)."
        )
    with open_metadata_reader(directory, annotation_set.files) as get_metadata:
        images = ImageResolver(reader, annotation_set, pair, options.modality).read_images(
            is_only_set=not other_sets
        )
        _assign_splits(images, reader, options)
        classes, yolo_ids = resolve_classes(images, reader, options, keep_unused=load_polygons)
        listed_box_count = int(count_boxes(images, len(classes)).sum())
        required_pair = pair if options.modality == "fused" else None
        usable_images = _select_usable_images(images, reader, get_metadata, required_pair)

    if reader.has_size_fields:
        validate_size_fields(usable_images, is_centered=reader.is_normalized)
    if not keep_raw_annotations:
        _sanitize_all_boxes(usable_images, diagnostics)
    if isinstance(reader, Coco) and not listed_box_count:
        _validate_no_crowds(images)
    if isinstance(reader, Coco) and keep_raw_annotations:
        _clear_difficult_flags(images)
    if options.annotation_type == "oriented":
        _report_horizontal_boxes(usable_images, diagnostics)

    groups_file = directory.root / GROUPS_FILE
    return Dataset(
        directory.root,
        annotation_set.format,
        _describe_source(annotation_set, other_sets, options.modality if pair else None),
        classes,
        _group_by_split(usable_images),
        diagnostics,
        # Normalized boxes cannot be converted to pixels without the image.
        missing_images=[] if reader.is_normalized else [image for image in images if image.path is None],
        category_ids=reader.category_ids,
        yolo_ids=yolo_ids,
        pair=pair,
        overhead=reader.overhead,
        group_by=options.group_by or (str(groups_file) if groups_file.is_file() else None),
        listed_image_count=len(images),
        listed_box_count=listed_box_count,
    )


def read_usable_dataset(
    options: DataOptions, load_polygons: bool = False, keep_raw_annotations: bool = False
) -> Dataset:
    """As `read_dataset`, but raises UserError if the dataset has errors or no images."""
    dataset = read_dataset(options, load_polygons, keep_raw_annotations)
    dataset.diagnostics.raise_errors()
    if not dataset.splits:
        raise UserError(
            f"None of the annotated images is found under {dataset.root}. Set `data` to the directory that contains "
            f"both images and annotations. {'; '.join(map(str, dataset.diagnostics.values()))}"
        )
    return dataset


def validate_has_boxes(dataset: Dataset, split: str) -> None:
    if not dataset.classes:
        predictions = dataset.diagnostics.find_first(DiagnosticCode.UNUSED_PREDICTIONS)
        remedy = f"It has only {predictions}." if predictions else _format_data_remedy()
        raise UserError(f"No annotated boxes in {dataset.root}. {remedy}")
    if not count_boxes(dataset.get_split(split), len(dataset.classes)).any():
        raise UserError(
            f"The {split} split of {dataset.root} has no boxes. Check its annotations with `mmtiny data check`."
        )


def _format_data_remedy() -> str:
    return (
        f"The supported formats are {format_supported_titles()}. "
        "Set `data` to the directory that contains the images and their annotations."
    )


def _describe_source(
    annotation_set: AnnotationSet, other_sets: Sequence[AnnotationSet], modality: str | None
) -> str:
    description = f"annotation set {annotation_set}"
    if modality:
        description += f", {modality} images"
    if other_sets:
        description += f"; `labels` selects another: {format_truncated_list(other_sets)}"
    return description


def _report_predictions(
    finder: AnnotationSetFinder, diagnostics: Diagnostics, has_ground_truth: bool
) -> None:
    """Without ground truth, predictions are an error, unless mmtiny wrote them inside the input directory."""
    directory = finder.directory
    for path, parts in finder.list_prediction_paths().items():
        is_nested_output = directory.input_path == directory.root and directory.is_output_directory(parts)
        if not has_ground_truth and not is_nested_output:
            raise UserError(
                f"{directory.root / path} holds predictions, and there is no ground truth. To use the predictions "
                f'as ground truth, pass `labels="{path}"`.'
            )
        diagnostics.add(DiagnosticCode.UNUSED_PREDICTIONS, path)


def _build_unannotated_dataset(
    directory: DirectoryIndex, options: DataOptions, diagnostics: Diagnostics
) -> Dataset:
    """Images without annotations can still be checked, browsed, split and tiled."""
    if not directory.images or directory.input_path != directory.root or options.labels:
        raise UserError(
            f"No annotations in {directory.input_path / (options.labels or '')}. {_format_data_remedy()}"
        )
    images = []
    for name in directory.list_image_names():
        try:
            images += build_frame_records(name, directory.root / name)
        except UserError as error:
            diagnostics.add(DiagnosticCode.INVALID_IMAGE, error)
    diagnostics.add(DiagnosticCode.NO_ANNOTATIONS, count=len(images))
    return Dataset(
        directory.root,
        format=None,
        source="no annotations",
        classes=[],
        splits=_group_by_split(images),
        diagnostics=diagnostics,
        group_by=options.group_by,
        listed_image_count=len(images),
    )


def _assign_splits(images: Sequence[ImageRecord], reader: AnnotationFormat, options: DataOptions) -> None:
    """The format's own rule has precedence, then list files, then the names of directories and files."""
    fold = None if options.splits else options.fold
    if reader.assign_splits(images, options.split_seed, fold):
        return
    has_splits = any(image.split for image in images)
    if (reader.per_image or not has_splits) and (names_by_split := find_split_lists(reader.directory)):
        assign_listed_splits(images, names_by_split, reader.diagnostics)
        validate_training_list(images, names_by_split)
    elif has_splits and not any(image.split == "train" for image in images):
        for image in images:
            if image.split is None:
                reader.diagnostics.add(DiagnosticCode.NO_SPLIT_AS_TRAIN, image.name)
                image.split = "train"


def _select_usable_images(
    images: Sequence[ImageRecord],
    reader: AnnotationFormat,
    get_metadata: Callable[[str], ImageMetadata],
    required_pair: tuple[str, str] | None,
) -> list[ImageRecord]:
    """The images that exist, match their annotations and, if there are splits, are in one. Aligns their boxes."""
    diagnostics = reader.diagnostics
    size_mismatches = SizeMismatches()
    has_splits = any(image.split for image in images)
    usable_images = []
    for image in images:
        if image.path is None:
            diagnostics.add(DiagnosticCode.MISSING_IMAGE, image.name)
        elif has_splits and image.split is None:
            diagnostics.add(DiagnosticCode.NO_SPLIT_OMITTED, image.name)
        elif required_pair and not _has_infrared_file(image.path, required_pair):
            diagnostics.add(DiagnosticCode.MISSING_INFRARED_IMAGE, image.name)
        else:
            try:
                align_annotations_to_image(image, get_metadata(image.file_name), reader, size_mismatches)
            except UserError as error:
                diagnostics.add(DiagnosticCode.INVALID_IMAGE, error)
            else:
                usable_images.append(image)
    size_mismatches.validate_boxes()
    return usable_images


def _has_infrared_file(path: Path, pair: tuple[str, str]) -> bool:
    try:
        find_infrared_file(path, pair)
    except UserError:
        return False
    return True


def _sanitize_all_boxes(images: Sequence[ImageRecord], diagnostics: Diagnostics) -> None:
    """Raises UserError if so many boxes are invalid that their format must be wrong."""
    box_count = sum(len(image.objects) for image in images)
    for image in images:
        sanitize_boxes(image, diagnostics)
    for code in (DiagnosticCode.SWAPPED_CORNERS, DiagnosticCode.BOX_OUTSIDE_IMAGE):
        if diagnostic := diagnostics.find_first(code):
            example = next(image for image in images if image.name == diagnostic.examples[0])
            validate_invalid_box_count(diagnostic.count, box_count, example.origin)


def _validate_no_crowds(images: Sequence[ImageRecord]) -> None:
    """For COCO annotations without objects, in which any box that has a class is a crowd."""
    if any(image.objects.labels.max(initial=-1) >= 0 for image in images):
        raise UserError(
            f"{images[0].origin}: every annotation has iscrowd=1, which marks an ignore region. "
            "Set iscrowd to 0 for objects."
        )


def _clear_difficult_flags(images: Sequence[ImageRecord]) -> None:
    """Match pycocotools, which reads only `iscrowd`."""
    for image in images:
        ignore_types = image.objects.ignore_types
        ignore_types[ignore_types == IgnoreType.DIFFICULT] = IgnoreType.NONE


def _report_horizontal_boxes(images: Sequence[ImageRecord], diagnostics: Diagnostics) -> None:
    for image in images:
        instances = image.objects.filter_by_ignore_type(IgnoreType.NONE)
        count = (
            sum(polygon is None for polygon in instances.outlines) if instances.outlines else len(instances)
        )
        diagnostics.add(DiagnosticCode.NO_ORIENTATION, image.name, count)


def _group_by_split(images: Sequence[ImageRecord]) -> dict[str, list[ImageRecord]]:
    """Images of trainval join train, except those that train or val already contains."""
    splits: dict[str, list[ImageRecord]] = {}
    train_and_val_names = {image.name for image in images if image.split in ("train", "val")}
    for image in sorted(images, key=lambda image: SPLIT_ORDER.index(image.split)):
        if image.split != "trainval":
            splits.setdefault(image.split or UNSPLIT, []).append(image)
        elif image.name not in train_and_val_names:
            splits.setdefault("train", []).append(image)
    return splits
