"""The contrastive loss: cross entropy over each query's cosine similarities to all passages.

Shapes: Q queries, P passages, D vector dimension.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ABSENT = -1  # the text id of a hard negative that a record lacks
# The similarity matrix is computed in chunks of rows, so that memory is linear in the batch size.
_SCORES_PER_CHUNK = {"cpu": 2**20, "cuda": 2**26}


class Texts(NamedTuple):
    """Embedded texts. Equal texts have equal ids, whether they are queries or passages."""

    vectors: Tensor  # [texts, D]
    ids: Tensor  # [texts]


def iterate_contrastive_losses(
    queries: Texts, passages: Texts, dimensions: Mapping[str, int | None], temperature: float
) -> Iterator[dict[str, Tensor]]:
    """Yield the summed losses of consecutive chunks of queries.

    Every other passage is a negative, unless it repeats the query or the query's positive, or is
    the positive of an equal query.

    Args:
        queries: The queries.
        passages: The positive of each query, in order, followed by any hard negatives.
        dimensions: For each loss name, the length of the vectors' prefix, or None for all.
        temperature: The divisor of the cosine similarities.
    """
    query_count = len(queries.ids)
    device = queries.vectors.device
    normalized = {
        name: (F.normalize(queries.vectors[:, :size]), F.normalize(passages.vectors[:, :size]))
        for name, size in dimensions.items()
    }
    # The id of the query that each passage answers.
    owner_ids_P = F.pad(queries.ids, (0, len(passages.ids) - query_count), value=ABSENT)
    columns_P = torch.arange(len(passages.ids), device=device)
    chunk_size = max(1, _SCORES_PER_CHUNK[device.type] // len(passages.ids))
    for start in range(0, query_count, chunk_size):
        chunk = slice(start, min(start + chunk_size, query_count))
        query_ids_Q1 = queries.ids[chunk, None]
        targets_Q = columns_P[chunk]
        is_masked_QP = (columns_P != targets_Q[:, None]) & (
            (passages.ids == ABSENT)
            | (passages.ids == passages.ids[chunk, None])
            | (passages.ids == query_ids_Q1)
            | (owner_ids_P == query_ids_Q1)
        )
        yield {
            name: F.cross_entropy(
                (queries_QD[chunk] / temperature @ passages_PD.T).masked_fill(
                    is_masked_QP, -torch.inf
                ),
                targets_Q,
                reduction="sum",
            )
            for name, (queries_QD, passages_PD) in normalized.items()
        }
