"""Near-duplicate search over perceptual hashes in O(N log N) time.

Hashes are sorted by several permutations of their bytes, and each is compared only with its neighbors in each
order (Charikar, "Similarity estimation techniques from rounding algorithms", 2002). Unlike hash buckets, this
stays near-linear when most images are similar.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.splits.perceptual_hash import FREQUENCY_COUNT

HASH_BYTES = FREQUENCY_COUNT**2 // 8
# Hamming distances, of 256 bits. Unrelated images differ in about 128.
MAX_COPY_DISTANCE = 6
MAX_NEAR_DUPLICATE_DISTANCE = 40
NEIGHBOR_OFFSETS = (-2, -1, 0, 1)
# The Hamming distance between 64-bit sort keys. It rejects most candidates before their full hashes are read.
MAX_KEY_DISTANCE = 16
KEY_BYTE_INDICES = [
    (start + stride * np.arange(8)) % HASH_BYTES for stride in (5, 11) for start in range(HASH_BYTES)
]

type Hashes = Sequence[str | None]


def find_nearest_hashes(queries: Hashes, references: Hashes) -> dict[int, tuple[int, int]]:
    """Map the index of each query that has a near-duplicate to (index of the nearest reference, distance)."""
    best_distances = np.full(len(queries), MAX_NEAR_DUPLICATE_DISTANCE + 1)
    best_indices = np.full(len(queries), -1)
    for query_indices, reference_indices, distances in _find_pairs(queries, references):
        np.minimum.at(best_distances, query_indices, distances)
        is_best = distances == best_distances[query_indices]
        best_indices[query_indices[is_best]] = reference_indices[is_best]
    return {
        index: (int(best_indices[index]), int(best_distances[index]))
        for index in np.flatnonzero(best_indices >= 0).tolist()
    }


def cluster_hashes(hashes: Hashes) -> list[int]:
    """Return a cluster index for each hash, equal for those that a chain of near-duplicates connects."""
    clusters = np.arange(len(hashes))
    for first_indices, second_indices, _ in _find_pairs(hashes, hashes):
        edges = clusters[np.stack([first_indices, second_indices])]
        edges = edges[:, edges[0] != edges[1]]
        if edges.size:
            from scipy.sparse import coo_array, csgraph  # SciPy is slow to import.

            graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(hashes),) * 2)
            clusters = csgraph.connected_components(graph, directed=False)[1][clusters]
    return clusters.tolist()


def _find_pairs(queries: Hashes, references: Hashes) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Yield batches of (query indices, reference indices, distances) of near-duplicates, with repeats."""
    query_indices, query_bytes = _decode_hashes(queries)
    reference_indices, reference_bytes = _decode_hashes(references)
    if not len(query_indices) or not len(reference_indices):
        return
    query_bytes = _add_flips_and_rotations(query_bytes)
    query_indices = np.tile(query_indices, 8)
    query_words = query_bytes.view(np.uint64)
    reference_words = reference_bytes.view(np.uint64)
    for byte_indices in KEY_BYTE_INDICES:
        query_order, query_keys = _sort_by_key(query_bytes, byte_indices)
        reference_order, reference_keys = _sort_by_key(reference_bytes, byte_indices)
        insertion_points = np.searchsorted(reference_keys, query_keys)
        for offset in NEIGHBOR_OFFSETS:
            neighbors = (insertion_points + offset).clip(0, len(reference_keys) - 1)
            is_candidate = np.bitwise_count(query_keys ^ reference_keys[neighbors]) <= MAX_KEY_DISTANCE
            query_rows = query_order[is_candidate]
            reference_rows = reference_order[neighbors[is_candidate]]
            differing_bits = query_words[query_rows] ^ reference_words[reference_rows]
            distances = np.bitwise_count(differing_bits).sum(axis=1, dtype=int)
            is_near = distances <= MAX_NEAR_DUPLICATE_DISTANCE
            yield (
                query_indices[query_rows[is_near]],
                reference_indices[reference_rows[is_near]],
                distances[is_near],
            )


def _decode_hashes(hashes: Hashes) -> tuple[NDArray, NDArray]:
    """Return the indices of the hashes that are not None, and their (N, HASH_BYTES) bytes."""
    indices = np.flatnonzero([image_hash is not None for image_hash in hashes])
    content = bytes.fromhex("".join(filter(None, hashes)))
    return indices, np.frombuffer(content, np.uint8).reshape(-1, HASH_BYTES)


def _add_flips_and_rotations(hash_bytes: NDArray) -> NDArray:
    """Return (8 N, HASH_BYTES). A flip negates the odd frequencies of its axis; a transpose swaps the axes."""
    bits = np.unpackbits(hash_bytes, axis=1).reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)
    is_odd = np.arange(1, FREQUENCY_COUNT + 1, dtype=np.uint8) % 2
    variants = [
        np.packbits((oriented ^ flip_x ^ flip_y).reshape(len(bits), -1), axis=1)
        for oriented in (bits, bits.transpose(0, 2, 1))
        for flip_x in (0, is_odd)
        for flip_y in (0, is_odd[:, None])
    ]
    return np.concatenate(variants)


def _sort_by_key(hash_bytes: NDArray, byte_indices: NDArray) -> tuple[NDArray, NDArray]:
    """Return the sort order and the sorted 64-bit keys."""
    keys = hash_bytes.take(byte_indices, axis=1).view("<u8").ravel()
    order = np.argsort(keys)
    return order, keys[order]
