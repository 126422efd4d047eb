"""Detecting duplicate images, and data leakage between the training data and the evaluation splits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Protocol, Self

from mmtiny.data.dataset import UNSPLIT, Dataset
from mmtiny.data.splits.grouping import Evidence, collect_evidence, compute_file_hashes, compute_group_keys
from mmtiny.data.splits.near_duplicates import MAX_COPY_DISTANCE, find_nearest_hashes
from mmtiny.data.splits.perceptual_hash import compute_perceptual_hashes
from mmtiny.errors import UserError
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode

IDENTICAL = "identical"
NEAR_DUPLICATE = "near-duplicate"
PIXEL_MATCH_CODES = {
    IDENTICAL: DiagnosticCode.LEAKED_IDENTICAL,
    NEAR_DUPLICATE: DiagnosticCode.LEAKED_NEAR_DUPLICATE,
}
EVALUATION_SPLITS = ("val", "test")

type Matches = dict[str, dict[int, str]]
"""For each kind of evidence, a description of the match for each leaked image's index in the dataset."""


class TrainedModel(Protocol):
    """A checkpoint, or a predictor's metadata."""

    @property
    def train_hashes(self) -> list[str]: ...

    @property
    def inherited_hashes(self) -> list[str]: ...

    @property
    def perceptual_hashes(self) -> list[str]: ...


@dataclass(frozen=True)
class TrainingHashes:
    """The hashes of every image that a model's weights were trained on."""

    file_hashes: Collection[str] = field(default_factory=set)
    perceptual_hashes: Sequence[str] = ()

    @classmethod
    def from_model(cls, model: TrainedModel | None) -> Self:
        if model is None:
            return cls()
        return cls({*model.train_hashes, *model.inherited_hashes}, model.perceptual_hashes)


class LeakFinder:
    """Finds direct links between images, which it addresses by their index in the dataset's iteration order.

    Args:
        content_hashes: Equal for identical images. By default, files are hashed when they are needed.
    """

    def __init__(self, dataset: Dataset, content_hashes: Sequence[str] = ()) -> None:
        self.dataset = dataset
        self.images = list(dataset)
        self._content_hashes = dict(enumerate(content_hashes))

    @cached_property
    def evidence(self) -> list[Evidence]:
        return collect_evidence(self.images, self.dataset.group_by, self.dataset.root)

    def get_indices(self, split: str) -> list[int]:
        image_splits = _list_image_splits(self.dataset)
        return [index for index, image_split in enumerate(image_splits) if split in (image_split, UNSPLIT)]

    def _get_images(self, indices: Iterable[int]) -> list[ImageRecord]:
        return [self.images[index] for index in indices]

    def _compute_content_hashes(self, indices: Sequence[int]) -> list[str]:
        unhashed_indices = [index for index in indices if index not in self._content_hashes]
        file_hashes = compute_file_hashes(self._get_images(unhashed_indices))
        self._content_hashes.update(zip(unhashed_indices, file_hashes, strict=True))
        return [self._content_hashes[index] for index in indices]

    def match_images(self, indices: Sequence[int], reference_indices: Sequence[int]) -> Matches:
        """Match `indices` against the images at `reference_indices`, by pixels and by group."""
        if not indices or not reference_indices:
            return {}
        reference_by_hash = dict(
            zip(self._compute_content_hashes(reference_indices), reference_indices, strict=True)
        )
        identical = {
            index: f"{self.images[reference_by_hash[content_hash]].name} = {self.images[index].name}"
            for index, content_hash in zip(indices, self._compute_content_hashes(indices), strict=True)
            if content_hash in reference_by_hash
        }
        nearest_hashes = find_nearest_hashes(
            compute_perceptual_hashes(self._get_images(indices)),
            compute_perceptual_hashes(self._get_images(reference_indices)),
        )
        near_duplicates = {
            indices[query]: self._describe_pair(indices[query], reference_indices[reference])
            for query, (reference, _) in nearest_hashes.items()
        }
        group_matches = self._match_groups(indices, reference_indices)
        return {IDENTICAL: identical, NEAR_DUPLICATE: near_duplicates} | group_matches

    def match_model(self, indices: Sequence[int], hashes: TrainingHashes) -> tuple[Matches, list[int]]:
        """Match `indices` against a model's training images.

        Checkpoints store no groups, as the hash of a patient ID can be reversed. An image shares a group with
        the training data if another image of its group in this dataset was trained on.

        Returns:
            The matches, and the sorted indices of training images, other frames of their files, and copies.
        """
        if not hashes.file_hashes:
            return {}, []
        candidates = sorted({*indices, *self._find_group_members(indices)})
        content_hashes = dict(zip(candidates, self._compute_content_hashes(candidates), strict=True))
        identical = {index for index in candidates if content_hashes[index] in hashes.file_hashes}
        whole_file_hashes = {file_hash.partition("#")[0] for file_hash in hashes.file_hashes}
        same_file = {
            index for index in candidates if content_hashes[index].partition("#")[0] in whole_file_hashes
        }

        query_indices = []
        if hashes.perceptual_hashes:
            query_indices = [index for index in candidates if index not in identical]
        query_hashes = compute_perceptual_hashes(self._get_images(query_indices))
        nearest_hashes = find_nearest_hashes(query_hashes, hashes.perceptual_hashes)
        distances = {query_indices[query]: distance for query, (_, distance) in nearest_hashes.items()}
        copies = {index for index, distance in distances.items() if distance <= MAX_COPY_DISTANCE}

        trained_indices = same_file | copies
        members_by_kind = {
            IDENTICAL: identical,
            NEAR_DUPLICATE: set(distances),
            "file": same_file - identical,
        }
        matches = {
            kind: {index: self.images[index].name for index in indices if index in members}
            for kind, members in members_by_kind.items()
        }
        matches |= self._match_groups(indices, sorted(trained_indices))
        return matches, sorted(trained_indices.intersection(indices))

    def _find_group_members(self, indices: Sequence[int]) -> Iterable[int]:
        for source in self.evidence:
            keys = {source.keys[index] for index in indices}
            yield from (index for index, key in enumerate(source.keys) if key and key in keys)

    def _match_groups(self, indices: Sequence[int], reference_indices: Sequence[int]) -> Matches:
        matches: Matches = defaultdict(dict)
        for source in self.evidence:
            members = {
                source.keys[index]: index for index in reversed(reference_indices) if source.keys[index]
            }
            for index in indices:
                member = members.get(source.keys[index])
                if member is not None and self.images[member].name != self.images[index].name:
                    matches[source.kind][index] = self._describe_pair(index, member)
        return matches

    def _describe_pair(self, index: int, reference: int) -> str:
        return f"{self.images[index].name} and {self.images[reference].name}"

    def report_matches(
        self, matches: Matches, split: str, reference: str, affects_metrics: bool = True
    ) -> None:
        """Add a warning for each kind of evidence and, if `affects_metrics`, add the images to `dataset.leaks`."""
        leaks = self.dataset.leaks.setdefault(split, {}) if affects_metrics else {}
        for kind, descriptions in matches.items():
            code = PIXEL_MATCH_CODES.get(kind, DiagnosticCode.LEAKED_GROUP)
            for index, description in descriptions.items():
                if kind != IDENTICAL and index in matches[IDENTICAL]:
                    continue
                self.dataset.diagnostics.add(code, description, split=split, group=kind, reference=reference)
                leaks.setdefault(kind, set()).add(self.images[index].name)


def _list_image_splits(dataset: Dataset) -> list[str]:
    """Return each image's split, in the dataset's iteration order."""
    return [split for split, images in dataset.splits.items() for _ in images]


def report_duplicates(dataset: Dataset, content_hashes: Sequence[str]) -> None:
    """Report identical images within each split. `content_hashes` follow the dataset's iteration order."""
    first_names: dict[tuple[str, str], str] = {}
    for image, split, content_hash in zip(dataset, _list_image_splits(dataset), content_hashes, strict=True):
        if first_name := first_names.get((split, content_hash)):
            dataset.diagnostics.add(DiagnosticCode.DUPLICATE_IMAGE, f"{first_name} = {image.name}")
        else:
            first_names[split, content_hash] = image.name


def report_split_leaks(dataset: Dataset, content_hashes: Sequence[str]) -> None:
    """Report leakage between each pair of splits. `content_hashes` follow the dataset's iteration order."""
    compute_group_keys(list(dataset), dataset.group_by)  # Validates `group_by`.
    finder = LeakFinder(dataset, content_hashes)
    splits = [split for split in ("train", *EVALUATION_SPLITS) if split in dataset.splits]
    for reference, split in combinations(splits, 2):
        matches = finder.match_images(finder.get_indices(split), finder.get_indices(reference))
        finder.report_matches(matches, split, reference, affects_metrics=reference == "train")


def report_model_leaks(dataset: Dataset, split: str, hashes: TrainingHashes) -> list[str]:
    """Report leakage from a model's training data into `split`. Returns the names of the images trained on."""
    finder = LeakFinder(dataset)
    matches, trained_indices = finder.match_model(finder.get_indices(split), hashes)
    dataset.leaks[split] = {}
    finder.report_matches(matches, split, "the model's training data")
    return [finder.images[index].name for index in trained_indices]


def find_leaked_names(dataset: Dataset, split: str) -> dict[str, set[str]]:
    """Return `dataset.leaks[split]`. If no model has been checked, the train split is its training data."""
    if split not in dataset.leaks and split in EVALUATION_SPLITS:
        finder = LeakFinder(dataset)
        matches = finder.match_images(finder.get_indices(split), finder.get_indices("train"))
        finder.report_matches(matches, split, "train")
    return dataset.leaks.get(split, {})


def audit_training_data(
    dataset: Dataset, starting_model: TrainedModel | None, is_resumed: bool
) -> tuple[Dataset, list[str], list[str]]:
    """Remove the train files that are identical to an evaluation image, and report the remaining leaks.

    Args:
        starting_model: The checkpoint that the run is fine-tuned or resumed from.
        is_resumed: Keep the images that `starting_model` was trained on.

    Returns:
        The dataset, and the `train_hashes` and `perceptual_hashes` for its checkpoints.
    """
    resumed_hashes = set(starting_model.train_hashes) if starting_model and is_resumed else set()
    hashes = {split: compute_file_hashes(images) for split, images in dataset.splits.items()}
    evaluation_hashes = {file_hash for split in EVALUATION_SPLITS for file_hash in hashes.get(split, ())}
    removed_hashes = evaluation_hashes - resumed_hashes
    train_images = []
    for image, file_hash in zip(dataset.get_split("train"), hashes["train"], strict=True):
        if file_hash in removed_hashes:
            dataset.diagnostics.add(DiagnosticCode.DUPLICATE_REMOVED_FROM_TRAIN, image.name)
        else:
            train_images.append(image)
    if not train_images:
        raise UserError(
            f"All {len(hashes['train'])} train images of {dataset.root} are also in val or test. "
            "Split the data with `mmtiny data split`, and pass the file as `splits`."
        )
    hashes["train"] = [file_hash for file_hash in hashes["train"] if file_hash not in removed_hashes]
    dataset = replace(dataset, splits=dataset.splits | {"train": train_images})
    content_hashes = [file_hash for split_hashes in hashes.values() for file_hash in split_hashes]
    report_duplicates(dataset, content_hashes)
    report_split_leaks(dataset, content_hashes)

    train_perceptual_hashes = set(filter(None, compute_perceptual_hashes(train_images)))
    inherited = TrainingHashes.from_model(starting_model)
    if starting_model and is_resumed:
        inherited_hashes = set(starting_model.perceptual_hashes) - train_perceptual_hashes
        inherited = TrainingHashes(set(starting_model.inherited_hashes), sorted(inherited_hashes))
    finder = LeakFinder(dataset, content_hashes)
    for split in EVALUATION_SPLITS:
        matches, _ = finder.match_model(finder.get_indices(split), inherited)
        finder.report_matches(matches, split, "the training data of the starting weights")
    perceptual_hashes = train_perceptual_hashes.union(inherited.perceptual_hashes)
    return dataset, sorted(set(hashes["train"])), sorted(perceptual_hashes)
