"""Resolving each entry of an annotation set to its image file."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mmtiny.data.formats.base import AnnotationFormat
from mmtiny.data.layout.directory_index import PathParts
from mmtiny.data.layout.directory_matcher import DirectoryMatcher
from mmtiny.data.layout.naming import get_image_key
from mmtiny.data.loading.discovery import AnnotationSet
from mmtiny.data.loading.unlabeled import find_sparse_sequence_frames, validate_annotation_names
from mmtiny.errors import UserError
from mmtiny.io.image_reader import read_header, select_codec
from mmtiny.io.input_paths import split_frame_suffix
from mmtiny.io.privacy import PSEUDONYM_STEM, PseudonymResolver
from mmtiny.io.rgb_ir import is_infrared, to_infrared_name
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.manifest import ManifestCache


class ImageResolver:
    """Reads an annotation set, and sets the name, path and split of each record from its image file."""

    def __init__(
        self,
        reader: AnnotationFormat,
        annotation_set: AnnotationSet,
        pair: tuple[str, str] | None,
        modality: str,
    ) -> None:
        self.reader = reader
        self.annotation_set = annotation_set
        self.directory = reader.directory
        self.diagnostics = reader.diagnostics
        self.infrared_pair = pair if modality == "ir" else None
        self._frame_counts: dict[str, int] = {}

        def has_requested_modality(name: str) -> bool:
            return not pair or is_infrared(name, pair) == (modality == "ir")

        self.matcher = DirectoryMatcher(self.directory, has_requested_modality, reader.get_image_key)

    def read_images(self, is_only_set: bool) -> list[ImageRecord]:
        """The annotated images, with `path` None if the file is missing, followed by the implicit negatives.

        With `is_only_set`, image directories that no annotation refers to are reported.
        """
        images: list[ImageRecord] = []
        if self.reader.per_image:
            names_by_directory = defaultdict(list)
            for parts, name in self.annotation_set.files:
                names_by_directory[parts].append(name)
            for parts, names in names_by_directory.items():
                images += self._read_per_image_files(parts, names)
        else:
            for parts, name in self.annotation_set.files:
                images += self._read_dataset_file(parts, name)
        images = self._expand_negative_files(images)
        _validate_unique_images(images)
        if is_only_set and self.directory.input_path == self.directory.root:
            unmatched_directories = self.matcher.files.keys() - self.matcher.matched_directories
            for name in self.matcher.iterate_image_names(unmatched_directories):
                self.diagnostics.add(DiagnosticCode.UNANNOTATED_DIRECTORY, name)
        return images + self._build_negatives(images)

    def _read_per_image_files(self, parts: PathParts, names: Sequence[str]) -> list[ImageRecord]:
        annotation_directory = self.directory.root.joinpath(*parts)
        paths = [annotation_directory / name for name in names]
        references = [self._parse_frame_reference(self.reader.get_image_name(path)) for path in paths]
        image_files = self._find_files(parts, (), [name for name, _ in references], str(annotation_directory))
        split = self.directory.infer_split(parts)
        images = []
        for name, path, (_, frame), image_file in zip(names, paths, references, image_files, strict=True):
            try:
                records = self.reader.read(path)
            except UserError:
                if image_file is not None or not any(image_files):
                    raise
                self.diagnostics.add(DiagnosticCode.UNPARSABLE_FILE, name)
                continue
            for image in records:
                image.frame = frame
                self._set_location(image, image_file, split, "/".join((*parts, name)))
                images.append(image)
        return images

    def _read_dataset_file(self, parts: PathParts, name: str) -> list[ImageRecord]:
        location = self.annotation_set.get_location(parts, name)
        origin = "/".join((*parts, name))
        images = self.reader.read(self.directory.root / origin)
        images_by_directory = defaultdict(list)
        for image in images:
            images_by_directory[image.name.rpartition("/")[0]].append(image)
        split = self.directory.infer_split(location)
        for declared_directory, group in images_by_directory.items():
            declared_parts = tuple(part for part in declared_directory.split("/") if part.strip("."))
            base_names = [image.name.rpartition("/")[2] for image in group]
            image_files = self._find_files(location, declared_parts, base_names, origin)
            for image, image_file in zip(group, image_files, strict=True):
                self._set_location(image, image_file, split, origin)
        return images

    def _parse_frame_reference(self, name: str) -> tuple[str, int | None]:
        """`scan#1` and `scan_1` are frame 1 of `scan`, unless an image has exactly that name."""
        if ("#" not in name and "_" not in name) or get_image_key(name) in self.matcher.directories_by_key:
            return name, None
        stem, _, index = name.rpartition("_")
        if index.isdecimal() and (PSEUDONYM_STEM.fullmatch(stem) or self._is_multi_frame_stem(stem)):
            return stem, int(index)
        return split_frame_suffix(name)

    def _is_multi_frame_stem(self, stem: str) -> bool:
        key = get_image_key(stem)
        return any(
            self._count_frames("/".join((*parts, name))) > 1
            for parts in self.matcher.directories_by_key.get(key, ())
            for name in self.matcher.files[parts][key]
        )

    def _count_frames(self, file_name: str) -> int:
        """1 for an unreadable file, whose error is reported when its annotations are aligned."""
        if file_name not in self._frame_counts:
            path = self.directory.root / file_name
            self._frame_counts[file_name] = 1
            with suppress(UserError):
                if select_codec(path) != "pillow":
                    self._frame_counts[file_name] = read_header(path).frame_count
        return self._frame_counts[file_name]

    def _expand_negative_files(self, images: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Replace a multi-frame file whose annotation names no frame and has no object by all of its frames."""
        expanded_images = []
        for image in images:
            is_negative_file = image.path is not None and image.frame is None and not len(image.objects)
            frame_count = self._count_frames(image.name) if is_negative_file else 1
            if frame_count == 1:
                expanded_images.append(image)
                continue
            self.diagnostics.add(DiagnosticCode.NEGATIVE_FRAMES, image.name, frame_count)
            expanded_images += [
                replace(image, name=f"{image.name}#{frame}", frame=frame) for frame in range(frame_count)
            ]
        return expanded_images

    def _find_files(
        self, location: PathParts, declared_directory: PathParts, names: list[str], origin: str
    ) -> list[PathParts | None]:
        if self.infrared_pair:
            names = [to_infrared_name(name, self.infrared_pair) for name in names]
        files = self.matcher.find_files(location, declared_directory, names, origin)
        return [file or self._resolve_pseudonym(name) for name, file in zip(names, files, strict=True)]

    def _resolve_pseudonym(self, name: str) -> PathParts | None:
        """The DICOM file that `predict` named `name` in its outputs."""
        if not PSEUDONYM_STEM.match(name):
            return None
        resolved_name = self._pseudonym_resolver.resolve_name(name)
        is_in_dataset = resolved_name != name and not Path(resolved_name).is_absolute()
        return tuple(resolved_name.split("/")) if is_in_dataset else None

    @cached_property
    def _pseudonym_resolver(self) -> PseudonymResolver:
        root = self.directory.root
        images = [
            ImageRecord(name, path=root / name)
            for name in self.matcher.iterate_image_names(self.matcher.files)
        ]
        annotation_parts, _ = self.annotation_set.files[0]
        return PseudonymResolver(images, root.joinpath(*annotation_parts))

    def _set_location(
        self, image: ImageRecord, image_file: PathParts | None, split: str | None, origin: str
    ) -> None:
        """Without a `split` from the annotation file's path, infer it from the image's path."""
        image.origin = origin
        image.split = split
        if image_file is not None:
            image.name = "/".join(image_file)
            image.path = self.directory.root / image.name
            image.split = split or self.directory.infer_split(image_file[:-1])
        if image.frame is not None:
            image.name += f"#{image.frame}"

    def _build_negatives(self, annotated_images: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Report the unannotated images in the matched directories, and return records of the negatives."""
        is_single_file_input = self.directory.input_path.is_file() and not self.directory.is_yaml_input
        if is_single_file_input and self.reader.per_image:
            return []
        annotated_names = {image.file_name for image in annotated_images}
        all_names = self.matcher.iterate_image_names(self.matcher.matched_directories)
        unannotated_names = [name for name in all_names if name not in annotated_names]
        unmatched_images = [image for image in annotated_images if image.path is None and len(image.objects)]
        if self.reader.per_image:
            matched_count = sum(image.path is not None for image in annotated_images)
            validate_annotation_names(unmatched_images, unannotated_names, matched_count)
        negative_names = self._select_negatives(unannotated_names, annotated_names, len(unmatched_images))
        negatives = []
        for name in unannotated_names:
            if name not in negative_names:
                self.diagnostics.add(DiagnosticCode.UNANNOTATED_IMAGE_OMITTED, name)
                continue
            self.diagnostics.add(DiagnosticCode.UNANNOTATED_IMAGE_AS_NEGATIVE, name)
            negative = ImageRecord(name)
            self._set_location(negative, tuple(name.split("/")), split=None, origin="")
            negatives.append(negative)
        return negatives

    def _select_negatives(
        self, names: list[str], annotated_names: set[str], unmatched_count: int
    ) -> set[str]:
        """The unannotated images `names` that the format defines as negatives."""
        # With so few images, each could belong to one of the annotation files that match no image.
        if not self.reader.omits_empty_files or len(names) <= unmatched_count:
            return set()
        manifests = ManifestCache()
        return {
            name
            for name in set(names) - find_sparse_sequence_frames(names, annotated_names)
            # `data convert` writes an empty annotation file for each negative.
            if self._count_frames(name) == 1 and not manifests.get_versions(self.directory.root / name)
        }


def _validate_unique_images(images: Sequence[ImageRecord]) -> None:
    """Reject an image that is annotated twice in one split."""
    first_records: dict[tuple[str | None, str], ImageRecord] = {}
    for image in images:
        if image.path is None:
            continue
        first_record = first_records.setdefault((image.split, image.name), image)
        if first_record is not image:
            raise UserError(
                f"{image.name} is annotated both in {first_record.origin} and in {image.origin}. "
                "Remove one of them, or select a file or directory with `labels`."
            )
