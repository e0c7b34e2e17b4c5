"""Retrieval metrics with binary relevance, as trec_eval defines them."""

from collections.abc import Collection, Sequence

import numpy as np

RANKING_DEPTH = 10


def compute_ranking_metrics(
    rankings: np.ndarray, relevant: Sequence[Collection[int]]
) -> dict[str, float]:
    """Return recall, MRR and nDCG, averaged over the queries.

    Args:
        rankings: [queries, up to `RANKING_DEPTH`], passage indices from best to worst.
        relevant: The indices of each query's relevant passages; at least one.
    """
    is_hit = np.array(
        [
            [index in indices for index in ranking]
            for ranking, indices in zip(rankings.tolist(), relevant, strict=True)
        ]
    )
    relevant_counts = np.fromiter(map(len, relevant), np.int64)
    ranks = np.arange(1, is_hit.shape[1] + 1)
    discounts = 1 / np.log2(ranks + 1)
    ideal_gains = discounts.cumsum()[np.minimum(relevant_counts, len(ranks)) - 1]
    values = {
        "recall_at_1": is_hit[:, 0] / relevant_counts,
        "recall_at_10": is_hit.sum(1) / relevant_counts,
        "mrr_at_10": (is_hit / ranks).max(1),
        "ndcg_at_10": is_hit @ discounts / ideal_gains,
    }
    return {name: float(query_values.mean()) for name, query_values in values.items()}
