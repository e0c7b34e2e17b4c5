"""Exact nearest neighbours in a corpus of vectors that need not fit in memory."""

from typing import Any, NamedTuple

import numpy as np

from megatron_ext.base.retrieval_config import Similarity

_ELEMENTS_PER_READ = 2**22
_MAX_ROWS_PER_READ = 2**14
_SCORES_PER_TILE = 2**21
_MIN_NORM = 1e-12  # a zero vector has the cosine similarity 0


class Neighbours(NamedTuple):
    """Each query's results, as [queries, results], by descending score and then ascending index."""

    indices: np.ndarray
    scores: np.ndarray


def find_neighbours(
    corpus: Any, queries: np.ndarray, top_k: int, similarity: Similarity = "cosine"
) -> Neighbours:
    """Return the `top_k` rows of `corpus` with the highest scores, in one pass over it.

    Args:
        corpus: [rows, dimension]: an array, or `Embeddings`. It is read in slices.
        queries: [queries, dimension].
        top_k: The number of results per query. A smaller corpus gives all its rows.
        similarity: The score function.
    """
    queries = _prepare_vectors(queries, similarity)
    shape = (len(queries), min(top_k, len(corpus)))
    best = Neighbours(np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32))
    rows_per_read = max(1, min(_MAX_ROWS_PER_READ, _ELEMENTS_PER_READ // queries.shape[1]))
    for first_row in range(0, len(corpus), rows_per_read):
        vectors = _prepare_vectors(corpus[first_row : first_row + rows_per_read], similarity)
        queries_per_tile = max(1, _SCORES_PER_TILE // len(vectors))
        for first_query in range(0, len(queries), queries_per_tile):
            tile = slice(first_query, first_query + queries_per_tile)
            scores = queries[tile] @ vectors.T
            _merge_scores(best.indices[tile], best.scores[tile], scores, first_row)
    return best


def _prepare_vectors(vectors: np.ndarray, similarity: Similarity) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    if similarity == "dot":
        return vectors
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(norms, _MIN_NORM)[:, None]


def _merge_scores(
    best_indices: np.ndarray, best_scores: np.ndarray, scores: np.ndarray, first_row: int
) -> None:
    """Update the sorted results in place with `scores`, [queries, rows from `first_row`]."""
    query_count, top_k = best_scores.shape
    is_candidate = scores > best_scores[:, -1:]  # an earlier row wins a tie
    candidate_count = np.count_nonzero(is_candidate)
    if not candidate_count:
        return
    if candidate_count > 4 * best_scores.size:  # so that only a few are sorted
        is_candidate &= scores >= np.partition(scores, -top_k, axis=1)[:, -top_k, None]
    candidate_queries, columns = np.nonzero(is_candidate)
    query_indices = np.append(np.arange(query_count).repeat(top_k), candidate_queries)
    merged_indices = np.append(best_indices, first_row + columns)
    merged_scores = np.append(best_scores, scores[candidate_queries, columns])
    order = np.lexsort((-merged_scores, query_indices))  # stable, so ties stay in index order
    counts = np.bincount(query_indices)
    selected = order[(counts.cumsum() - counts)[:, None] + np.arange(top_k)]
    best_indices[:] = merged_indices[selected]
    best_scores[:] = merged_scores[selected]
