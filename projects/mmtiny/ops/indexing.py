"""Index arithmetic for ragged arrays."""

import numpy as np
from numpy.typing import NDArray


def enumerate_groups(counts: NDArray) -> tuple[NDArray, NDArray]:
    """For consecutive groups of sizes `counts`, each element's group index and its index within the group."""
    group_indices = np.repeat(np.arange(len(counts)), counts)
    group_starts = counts.cumsum() - counts
    return group_indices, np.arange(len(group_indices)) - group_starts[group_indices]
