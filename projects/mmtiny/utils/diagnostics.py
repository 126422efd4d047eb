"""Counts of what was skipped, changed or found to be invalid while data was processed."""

from dataclasses import dataclass, field, replace
from enum import Enum, unique
from typing import Any, Self, SupportsInt

from mmtiny.errors import UserError

MAX_EXAMPLES = 5


@unique
class DiagnosticCode(Enum):
    """The type of a diagnostic. Its value is the message template: what was counted, and how it was handled."""

    # Parsing annotation files
    HEADER_LINE = "header lines, skipped"
    UNPARSABLE_FILE = "files among the annotations that have no image and cannot be parsed, omitted"
    UNUSED_PREDICTIONS = "predictions, not used as ground truth unless `labels` names them"
    NO_ANNOTATIONS = "images, with no annotations in any supported format"
    COCO_NO_ANNOTATIONS_KEY = "COCO files that list images and have no annotations key, omitted"
    COCO_UNLISTED_IMAGE = "boxes of unlisted images, omitted"
    COCO_DUPLICATE_ID = "duplicate annotation ids; every box is kept"
    COCO_CROWD_MASK = "run-length masks with iscrowd=1, read as objects"
    COCO_ANGLE_UNIT = "oriented boxes read with angles in {unit}"
    COCO_MASK_AS_BOX = "run-length masks and multi-part polygons, kept as boxes"
    VEDAI_NO_CORNERS = "annotation files with objects that have no corners, omitted"
    YOLO_UNNAMED_CLASS = "classes named by their id, as there is no data.yaml or classes.txt"

    # Matching annotations to images
    INVALID_IMAGE = "images that cannot be used"
    MISSING_IMAGE = "annotated images that are missing, omitted"
    MISSING_INFRARED_IMAGE = "images without an infrared counterpart, omitted"
    UNANNOTATED_DIRECTORY = "images in directories that no annotation refers to, omitted"
    UNANNOTATED_IMAGE_OMITTED = "images without annotations, omitted"
    UNANNOTATED_IMAGE_AS_NEGATIVE = "images without annotations, used as negatives"
    NEGATIVE_FRAMES = "frames of files with an empty annotation, used as negatives"
    DECLARED_SIZE_MISMATCH = "stale image sizes; the boxes are read as pixels of the actual image"
    EXIF_BOXES_ROTATED = "images annotated before their EXIF rotation; their boxes are rotated too"
    EXIF_BOXES_UNCHANGED = "images with an EXIF rotation; their boxes are assumed to follow it"
    BURNED_IN_TEXT = "images flagged with burned-in text, which may identify a patient"
    BURNED_IN_TEXT_OMITTED = (
        "files flagged with burned-in text, omitted from visualizations; "
        "`allow_burned_in_text=True` includes them"
    )

    # Boxes and classes
    SWAPPED_CORNERS = "boxes with swapped corners, reordered"
    EMPTY_BOX = "boxes with no width or height, omitted"
    BOX_OUTSIDE_IMAGE = "boxes entirely outside their image, omitted"
    CLIPPED_BOX = "boxes that exceed their image, clipped"
    DUPLICATE_BOX = "exact duplicates of a box, omitted"
    NO_ORIENTATION = "objects with no oriented box or polygon, read as horizontal"
    UNKNOWN_IGNORE_CLASS = "names in dataset.ignore_classes that the data lacks"
    SKIPPED_CLASS = "boxes of skipped classes, counted as background"
    CLASS_MISSING_FROM_SPLIT = "classes with no box in {split}"

    # Splits and data leakage
    YAML_DUPLICATE_SPLIT = "splits that {file_name} defines twice, used once"
    YAML_MISSING_SPLIT = "splits in {file_name} whose path does not exist"
    UNMATCHED_LIST_ENTRY = "names in split lists that match no annotated image"
    IMAGE_IN_TWO_SPLITS = "images listed in both {previous_split} and {split}, kept in {split}"
    NO_SPLIT_AS_TRAIN = "images in no split's directory, assigned to train"
    NO_SPLIT_OMITTED = "images in no split, omitted"
    NOT_IN_SPLITS_FILE = "images that {file_name} does not list, omitted"
    SPLIT_BY_GROUP = "groups of one patient, sequence, scene or duplicate image, each kept in one split"
    SPLIT_BY_IMAGE = (
        "images split individually, as no metadata, path or pixels relate them; `group_by` declares groups"
    )
    DUPLICATE_IMAGE = "duplicates: the same image twice in a split"
    DUPLICATE_REMOVED_FROM_TRAIN = "train images identical to a val or test image, removed from train"
    LEAKED_IDENTICAL = "leakage: {split} images with an identical image in {reference}"
    LEAKED_NEAR_DUPLICATE = "leakage: {split} images with a near-duplicate in {reference}"
    LEAKED_GROUP = "leakage: {split} images whose {group} is also in {reference}"

    # Checking a dataset
    NO_USABLE_IMAGE = "datasets with no usable image; pass the directory that contains the images"
    BAND_COUNT_CONFLICT = "datasets whose images differ in their number of bands"
    RARE_CLASS = "classes with under {min_count} boxes, whose AP is noisy"
    BOX_BELOW_STRIDE = "boxes under {stride} px wide, the finest stride"

    # Writing annotations
    REGION_NOT_WRITTEN = "ignore regions omitted, as YOLO has none"
    DIFFICULT_FLAG_NOT_WRITTEN = "difficult objects written as ordinary ones, as YOLO has no flag"
    CROWD_AS_DIFFICULT = "crowds written as difficult objects"
    POLYGON_AS_BOX = "polygons and oriented boxes written as horizontal boxes"
    NON_QUADRILATERAL_AS_BOX = "polygons written as horizontal boxes"
    VAL_SPLIT_CREATED = "images moved to a new val split, which data.yaml needs"
    VAL_SPLIT_NOT_CREATED = "datasets of a single group, written without a val split"
    SCALED_BEFORE_TILING = "high-bit-depth images scaled to 8 bits before tiling"
    BOX_CLIPPED_TO_TILE = "boxes clipped at a tile boundary"
    TILE_FRAGMENT_IGNORED = "box fragments under 70% on a tile, marked as ignore regions"
    OBJECT_IN_NO_TILE = "objects that no tile contains 70% of; increase `overlap`"

    # Inference and evaluation
    UNKNOWN_TRAINING_SCALE = (
        "images downscaled over 4x, as these older weights do not record their training scale; set `scale`"
    )
    TRUNCATED_VIDEO = "videos with fewer frames than their header declares"
    NO_GEOREFERENCE = "files with no georeference, omitted from the GeoJSON"
    THRESHOLDED_SUBMISSION = "submissions filtered by score, which lowers AP; `score_threshold=0` keeps all"
    THRESHOLDED_PREDICTIONS = (
        "files filtered at score {score_threshold}, which lowers AP; predict with a score threshold of 0"
    )
    IMAGE_WITHOUT_PREDICTIONS = "images that the predictions do not mention, scored as false negatives"
    UNANNOTATED_FRAME = "frames without annotations, used only for the FROC of multi-frame DICOM files"
    UNANNOTATED_CLASS = "detections of classes that have no ground-truth box, omitted"
    INFERRED_CLASS_IDS = "predictions without class names, whose ids are read as listed"


ERROR_CODES = frozenset(
    (DiagnosticCode.INVALID_IMAGE, DiagnosticCode.NO_USABLE_IMAGE, DiagnosticCode.BAND_COUNT_CONFLICT)
)
"""These make a dataset unusable. Every other code is a warning."""


@dataclass
class Diagnostic:
    """The occurrences of one code with one set of `parameters`, which fill its message template."""

    code: DiagnosticCode
    parameters: dict[str, object] = field(default_factory=dict)
    count: int = 0
    examples: list[str] = field(default_factory=list)

    @property
    def is_error(self) -> bool:
        return self.code in ERROR_CODES

    @property
    def message(self) -> str:
        return self.code.value.format_map(self.parameters)

    def __str__(self) -> str:
        ellipsis = ", ..." if self.count > len(self.examples) == MAX_EXAMPLES else ""
        examples = f" ({', '.join(self.examples)}{ellipsis})" if self.examples else ""
        return f"{self.message}: {self.count}{examples}"


class Diagnostics(dict[tuple[Any, ...], Diagnostic]):
    """Diagnostics in the order of their first occurrence, keyed by `(code, *parameter values)`."""

    def add(
        self, code: DiagnosticCode, example: object = "", count: SupportsInt = 1, **parameters: object
    ) -> None:
        """Record `count` occurrences, or nothing if it is 0 or False. `parameters` fill the message template."""
        if not count:
            return
        key = (code, *parameters.values())
        diagnostic = self.get(key)
        if diagnostic is None:
            diagnostic = self[key] = Diagnostic(code, parameters)
        diagnostic.count += int(count)
        examples = diagnostic.examples
        if example and len(examples) < MAX_EXAMPLES and str(example) not in examples:
            examples.append(str(example))

    def find_first(self, code: DiagnosticCode) -> Diagnostic | None:
        return next((diagnostic for diagnostic in self.values() if diagnostic.code is code), None)

    def get_count(self, code: DiagnosticCode) -> int:
        """The number of occurrences of `code`, with any parameters."""
        return sum(diagnostic.count for diagnostic in self.values() if diagnostic.code is code)

    def remove_code(self, code: DiagnosticCode) -> None:
        for key in [key for key, diagnostic in self.items() if diagnostic.code is code]:
            del self[key]

    def copy_without_examples(self) -> Self:
        """A copy for output files that must not contain file names."""
        return type(self)({key: replace(diagnostic, examples=[]) for key, diagnostic in self.items()})

    def format_lines(self) -> list[str]:
        return [
            f"{'error' if diagnostic.is_error else 'warning'}: {diagnostic}" for diagnostic in self.values()
        ]

    def raise_errors(self) -> None:
        """Raise one UserError that lists all errors, if there are any."""
        if errors := [str(diagnostic) for diagnostic in self.values() if diagnostic.is_error]:
            raise UserError("\n".join(errors))
