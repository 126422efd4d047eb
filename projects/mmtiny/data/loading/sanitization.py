"""Aligning annotations to their images, and correcting invalid boxes."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.formats.base import AnnotationFormat
from mmtiny.data.loading.plausibility import SizeMismatches, validate_pixel_coordinates
from mmtiny.errors import UserError
from mmtiny.io.codecs.pillow import build_orientation_affine
from mmtiny.io.image_reader import validate_frame_index
from mmtiny.ops.boxes import clip_boxes, compute_box_sizes, points_to_xyxy, transform_boxes, transform_points
from mmtiny.structures.image import ImageMetadata, ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics

# Text formats round their coordinates, so clipping by less than this is not reported.
CLIP_TOLERANCE_PX = 0.01


def align_annotations_to_image(
    image: ImageRecord, metadata: ImageMetadata, reader: AnnotationFormat, size_mismatches: SizeMismatches
) -> None:
    """Convert the boxes to pixels of the image after EXIF rotation, and copy `metadata` into the record."""
    validate_frame_index(image.file, image.frame, metadata)
    diagnostics = reader.diagnostics
    declared_wh = image.size_wh
    actual_wh = metadata.size_wh
    is_transposed = not reader.is_normalized and declared_wh != actual_wh and declared_wh == actual_wh[::-1]
    if reader.is_normalized:
        image.objects = _denormalize_instances(image.objects, actual_wh)
    else:
        validate_pixel_coordinates(image)
        if is_transposed and metadata.orientation > 4:  # EXIF orientations 5 to 8 swap the axes.
            diagnostics.add(DiagnosticCode.EXIF_BOXES_ROTATED, image.name)
            affine = build_orientation_affine(metadata.orientation, actual_wh)
            image.objects = transform_instances(image.objects, affine)
        elif all(declared_wh) and declared_wh != actual_wh:
            mismatch = (
                f"{image.name} is {actual_wh[0]}×{actual_wh[1]}, but {image.origin} declares "
                f"{declared_wh[0]}×{declared_wh[1]}"
            )
            if reader.has_reliable_sizes:
                raise UserError(
                    f"{mismatch}. Use the image that was annotated, or correct its size and boxes."
                )
            size_mismatches.add_image(image, actual_wh)
            diagnostics.add(DiagnosticCode.DECLARED_SIZE_MISMATCH, mismatch)
    if metadata.orientation > 1 and not is_transposed:
        diagnostics.add(DiagnosticCode.EXIF_BOXES_UNCHANGED, image.name)
    if metadata.burned_in_text:
        diagnostics.add(DiagnosticCode.BURNED_IN_TEXT, image.name)
    image.size_wh = actual_wh
    image.band_count = metadata.band_count
    image.dicom_id_hashes = metadata.dicom_id_hashes


def _denormalize_instances(instances: Instances, size_wh: tuple[int, int]) -> Instances:
    polygons = instances.outlines and [
        None if polygon is None else polygon * size_wh for polygon in instances.outlines
    ]
    return replace(instances, boxes=instances.boxes * np.array(size_wh * 2), outlines=polygons)


def transform_instances(instances: Instances, affine: NDArray) -> Instances:
    """Apply a (2, 3) affine matrix to the boxes and polygons."""
    polygons = instances.outlines and [
        None if polygon is None else transform_points(polygon, affine) for polygon in instances.outlines
    ]
    return replace(instances, boxes=transform_boxes(instances.boxes, affine), outlines=polygons)


def sanitize_boxes(image: ImageRecord, diagnostics: Diagnostics) -> None:
    """Reorder corners, clip to the image, and drop empty and duplicate boxes. Each change is reported."""
    instances = image.objects
    if _are_boxes_valid(instances.boxes, image.size_wh):
        return
    ordered_boxes = points_to_xyxy(instances.boxes.reshape(-1, 2, 2))
    clipped_boxes = clip_boxes(ordered_boxes, image.size_wh) if all(image.size_wh) else ordered_boxes
    has_area = (compute_box_sizes(ordered_boxes) > 0).all(1)
    is_visible = (compute_box_sizes(clipped_boxes) > 0).all(1)
    is_clipped = (np.abs(clipped_boxes - ordered_boxes) > CLIP_TOLERANCE_PX).any(1)
    annotation_rows = np.c_[ordered_boxes, instances.labels, instances.ignore_types]
    _, first_indices = np.unique(annotation_rows, axis=0, return_index=True)
    is_first_occurrence = np.zeros(len(instances), bool)
    is_first_occurrence[first_indices] = True
    masks_by_code = {
        DiagnosticCode.SWAPPED_CORNERS: (ordered_boxes != instances.boxes).any(1),
        DiagnosticCode.EMPTY_BOX: ~has_area,
        DiagnosticCode.BOX_OUTSIDE_IMAGE: has_area & ~is_visible,
        DiagnosticCode.CLIPPED_BOX: is_visible & is_clipped,
        DiagnosticCode.DUPLICATE_BOX: is_visible & ~is_first_occurrence,
    }
    for code, mask in masks_by_code.items():
        diagnostics.add(code, image.name, mask.sum())
    image.objects = replace(instances, boxes=clipped_boxes)[is_visible & is_first_occurrence]


def _are_boxes_valid(boxes: NDArray, size_wh: tuple[int, int]) -> bool:
    """The fast path for most images. With few boxes, pure Python is faster than NumPy."""
    width, height = size_wh
    rows = boxes.tolist()
    if len(set(map(tuple, rows))) < len(rows):
        return False
    return all(
        0 <= left < right <= width and 0 <= top < bottom <= height for left, top, right, bottom in rows
    )
