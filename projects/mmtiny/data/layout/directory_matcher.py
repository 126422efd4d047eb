"""Matching a group of annotations to the directories that contain their images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

from mmtiny.data.layout.directory_index import DirectoryIndex, PathParts
from mmtiny.data.layout.image_index import PathSuffixIndex
from mmtiny.data.layout.naming import get_mirror_key, normalize_name
from mmtiny.errors import UserError


class DirectoryMatcher:
    """Finds the image files of annotations.

    File names often repeat in each split or sequence. A group of annotations is therefore matched to whole
    directories, and an image that is missing there never resolves to a file of the same name elsewhere.

    Attributes:
        files: For each directory, the image file names by key.
        directories_by_key: The directories that contain an image with each key.
        matched_directories: The directories that `find_files` has selected so far.
    """

    def __init__(
        self, directory: DirectoryIndex, is_included: Callable[[str], bool], get_key: Callable[[str], str]
    ) -> None:
        """`is_included` filters images by their relative path. Names with equal `get_key(name)` match."""
        self.directory = directory
        self.get_key = get_key
        self.files: dict[PathParts, dict[str, list[str]]] = {}
        self.directories_by_key: dict[str, list[PathParts]] = defaultdict(list)
        self.matched_directories: set[PathParts] = set()
        self._directories_by_mirror_key: dict[frozenset[str], list[PathParts]] = defaultdict(list)
        self._suffix_index: PathSuffixIndex[PathParts] = PathSuffixIndex()
        for parts, names in directory.images.items():
            names_by_key = self.files[parts] = {}
            for name in names:
                if is_included("/".join((*parts, name))):
                    names_by_key.setdefault(get_key(name), []).append(name)
            for key in names_by_key:
                self.directories_by_key[key].append(parts)
            self._directories_by_mirror_key[get_mirror_key(parts)].append(parts)
            self._suffix_index.add_path(parts, parts)
        self._splits = {directory.infer_split(parts) for parts in self.files}

    def find_files(
        self, location: PathParts, declared_directory: PathParts, names: Sequence[str], origin: str
    ) -> list[PathParts | None]:
        """The image path of each of `names`, or None if it is missing. Raises UserError if one is ambiguous.

        Args:
            location: The path of the annotations; see `AnnotationSet.get_location`.
            declared_directory: The directory that the annotations give for these images; may be empty.
            origin: The annotation file or directory, for error messages.
        """
        keys = [self.get_key(name) for name in names]
        selected_directories: dict[str, PathParts] = {}
        similarities = {
            parts: self._compute_similarity(parts, location, declared_directory)
            for parts in self._list_candidates(location, declared_directory, set(keys))
        }
        for parts in sorted(similarities, key=similarities.__getitem__, reverse=True):
            present_keys = self.files[parts].keys() & keys
            conflicts = {
                selected_directories[key]: key for key in sorted(present_keys & selected_directories.keys())
            }
            for other_parts, key in conflicts.items():
                if similarities[other_parts] == similarities[parts]:
                    first_path = (*other_parts, self.files[other_parts][key][0])
                    second_path = (*parts, self.files[parts][key][0])
                    raise self._build_ambiguity_error(origin, first_path, second_path)
            if not conflicts:
                selected_directories.update(dict.fromkeys(present_keys, parts))
                self.matched_directories.add(parts)
        return [
            self._select_file(selected_directories[key], key, name, origin)
            if key in selected_directories
            else None
            for key, name in zip(keys, names, strict=True)
        ]

    def iterate_image_names(self, directories: Iterable[PathParts]) -> Iterator[str]:
        """Yield the relative POSIX path of each included image in `directories`."""
        for parts in sorted(directories):
            for names in self.files[parts].values():
                yield from ("/".join((*parts, name)) for name in names)

    def _list_candidates(
        self, location: PathParts, declared_directory: PathParts, keys: set[str]
    ) -> list[PathParts]:
        """Directories with any of `keys`: those with the same mirror key, or else the same suffix, or else all."""
        full_location = (*location, *declared_directory)
        split = self.directory.infer_split(full_location)
        allows_any_split = split is None or split not in self._splits

        def has_any_key(parts: PathParts) -> bool:
            return not self.files[parts].keys().isdisjoint(keys)

        def is_in_split(parts: PathParts) -> bool:
            return allows_any_split or self.directory.infer_split(parts) in (split, None)

        mirror_directories = self._directories_by_mirror_key.get(get_mirror_key(full_location), ())
        if candidates := list(filter(has_any_key, mirror_directories)):
            return candidates
        for directories in self._suffix_index.iterate_matches(declared_directory or location):
            if candidates := [parts for parts in directories if has_any_key(parts) and is_in_split(parts)]:
                return candidates
        all_directories = {parts for key in keys for parts in self.directories_by_key.get(key, ())}
        return sorted(filter(is_in_split, all_directories))

    def _compute_similarity(
        self, parts: PathParts, location: PathParts, declared_directory: PathParts
    ) -> tuple[int, ...]:
        """A sort key that is highest for the image directory `parts` that best fits the annotations."""
        return (
            _count_common_prefix(parts[::-1], declared_directory[::-1]),
            self.directory.infer_split(parts) == self.directory.infer_split((*location, *declared_directory)),
            _count_common_prefix(parts, location),
            len(get_mirror_key(parts) & get_mirror_key(location)),
            parts == location,
            any(normalize_name(part) in ("images", "jpegimages") for part in parts),
        )

    def _select_file(self, parts: PathParts, key: str, name: str, origin: str) -> PathParts:
        """Among the files with `key`, prefer an exact match of `name`, then a case-insensitive one."""
        candidates = self.files[parts][key]
        if len(candidates) > 1:
            candidates = (
                [candidate for candidate in candidates if candidate == name]
                or [
                    candidate for candidate in candidates if normalize_name(candidate) == normalize_name(name)
                ]
                or candidates
            )
        if len(candidates) > 1:
            raise self._build_ambiguity_error(origin, (*parts, candidates[0]), (*parts, candidates[1]))
        return (*parts, candidates[0])

    def _build_ambiguity_error(self, origin: str, first_path: PathParts, second_path: PathParts) -> UserError:
        return UserError(
            f"An annotation in {origin} could mean {'/'.join(first_path)} or {'/'.join(second_path)}. Move one of "
            f"them out of {self.directory.root}, or set dataset.pair if they are a color and infrared pair."
        )


def _count_common_prefix(first: PathParts, second: PathParts) -> int:
    are_equal = (
        normalize_name(left) == normalize_name(right) for left, right in zip(first, second, strict=False)
    )
    return sum(takewhile(bool, are_equal))
