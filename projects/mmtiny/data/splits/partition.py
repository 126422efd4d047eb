"""A deterministic, platform-independent assignment of groups to splits."""

import hashlib
from collections.abc import Mapping


def partition_groups(
    group_sizes: Mapping[str, int], fractions: Mapping[str, float], seed: int
) -> dict[str, str]:
    """Return the split of each group.

    Groups are visited by descending size, in a seeded order among similar sizes. Each is assigned to the split
    that would be smallest relative to its fraction. No split is empty if there are at least as many groups.

    Args:
        group_sizes: The image count of each group.
        fractions: The target fraction of each split. With too few groups, earlier splits have priority.
    """
    split_sizes = dict.fromkeys(fractions, 0)

    def compute_sort_key(group: str) -> tuple[int, bytes]:
        # Sizes are binned by powers of 4. Otherwise the seed would have no effect on groups of distinct sizes.
        size_bin = group_sizes[group].bit_length() // 2
        return -size_bin, hashlib.sha256(f"{seed}/{group}".encode()).digest()

    def select_split(group_size: int) -> str:
        relative_sizes = {
            split: (size + group_size) / fractions[split] if size else 0
            for split, size in split_sizes.items()
        }
        return min(relative_sizes, key=relative_sizes.__getitem__)

    split_by_group = {}
    for group in sorted(group_sizes, key=compute_sort_key):
        split = select_split(group_sizes[group])
        split_by_group[group] = split
        split_sizes[split] += group_sizes[group]
    return split_by_group
