"""Looking up images by partial paths."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mmtiny.data.layout.directory_index import PathParts
from mmtiny.data.layout.naming import get_image_key, normalize_name
from mmtiny.errors import UserError
from mmtiny.io.input_paths import split_frame_suffix
from mmtiny.structures.image import ImageRecord


class PathSuffixIndex[T]:
    """Maps each case-insensitive suffix of a path, such as `b/c` and `c` of `a/b/c`, to the values at that path."""

    def __init__(self) -> None:
        self._values_by_suffix: dict[PathParts, list[T]] = defaultdict(list)

    def add_path(self, parts: Sequence[str], value: T) -> None:
        for suffix in _list_suffixes(parts):
            self._values_by_suffix[suffix].append(value)

    def iterate_matches(self, parts: Sequence[str]) -> Iterator[list[T]]:
        """Yield the values of each suffix of `parts` that is in the index, longest suffix first."""
        for suffix in _list_suffixes(parts):
            if values := self._values_by_suffix.get(suffix):
                yield values


class ImagePathIndex:
    """Finds image records by a name from another file, which may lack directories or the file suffix."""

    def __init__(self, images: Sequence[ImageRecord]) -> None:
        # The index for frame None has every record.
        self._indices_by_frame: dict[int | None, PathSuffixIndex[ImageRecord]] = defaultdict(PathSuffixIndex)
        for image in images:
            parts = get_image_key(image.file_name).split("/")
            for frame in {None, image.frame}:
                self._indices_by_frame[frame].add_path(parts, image)

    def find_images(self, name: str) -> list[ImageRecord]:
        """The image or frame that `name` denotes, all frames of a multi-frame file, or an empty list.

        The longest common path suffix is used. Raises UserError if it matches several files.
        """
        file_name = name
        frame = None
        matches = self._match_longest_suffix(name, None)
        if not matches:
            file_name, frame = split_frame_suffix(name)
            matches = self._match_longest_suffix(file_name, frame)
        if not matches and frame is None and (frame_match := re.fullmatch(r"(.+)_(\d+)", name)):
            return self.find_images(f"{frame_match[1]}#{frame_match[2]}")
        if len(matches) < 2:
            return matches
        base_name = file_name.rpartition("/")[2]
        matches = (
            [image for image in matches if image.file_name == file_name]
            or [image for image in matches if image.file_name.endswith(base_name)]
            or matches
        )
        file_names = sorted({image.file_name for image in matches})
        if len(file_names) > 1:
            raise UserError(
                f"The name '{name}' could mean {file_names[0]} or {file_names[1]}. Add its directory."
            )
        return matches

    def _match_longest_suffix(self, file_name: str, frame: int | None) -> list[ImageRecord]:
        parts = get_image_key(file_name).split("/")
        return next(self._indices_by_frame[frame].iterate_matches(parts), [])


def _list_suffixes(parts: Sequence[str]) -> list[PathParts]:
    normalized_parts = tuple(map(normalize_name, parts))
    return [normalized_parts[start:] for start in range(len(normalized_parts))]
