"""Dividing a sample's attention scores into tiles, so that CPU memory is linear in its length.

Shapes: H heads, Q queries, S keys, L the maximum sample length. A position bias is either dense,
[H, L, L], or a table of the relative positions from 1 - L to L - 1, [H, 2 x L - 1].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.ops.segments import AttentionPlan

# Up to this length, [H, Q, S] tensors may be kept for the backward pass.
MAX_UNTILED_LENGTH = 1024
QUERIES_PER_TILE = 128


@dataclass(frozen=True)
class Tile:
    """A range of one sample's query positions, and the key positions that they attend to."""

    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def create_score_bias(
        self, bias: Tensor | None, plan: AttentionPlan, dtype: torch.dtype
    ) -> Tensor | None:
        """Return the [H or 1, Q, S] position bias with -inf outside the window, or None."""
        score_bias = None if bias is None else self._select_bias(bias).to(dtype)
        if plan.window_left is None and plan.window_right is None:
            return score_bias
        diagonal = self.queries.start - self.keys.start
        is_allowed = torch.ones(self.shape, dtype=torch.bool)
        if plan.window_left is not None:
            is_allowed = is_allowed.triu(diagonal - plan.window_left)
        if plan.window_right is not None:
            is_allowed = is_allowed.tril(diagonal + plan.window_right)
        score_bias = torch.zeros(1, 1, 1, dtype=dtype) if score_bias is None else score_bias
        return torch.where(is_allowed, score_bias, -torch.inf)

    def accumulate_bias_gradient(self, grad_bias: Tensor, grad_scores_HQS: Tensor) -> None:
        """Add the gradient of this tile's scores to the gradient of the position bias."""
        if grad_bias.ndim == 3:
            grad_bias[:, self.queries, self.keys] += grad_scores_HQS
            return
        columns = self._select_bias(torch.arange(grad_bias.shape[1])[None]).flatten(1)
        grad_scores = grad_scores_HQS.flatten(1).to(grad_bias.dtype)
        grad_bias.scatter_add_(1, columns.expand_as(grad_scores), grad_scores)

    def _select_bias(self, bias: Tensor) -> Tensor:
        if bias.ndim == 3:
            return bias[:, self.queries, self.keys]
        center = bias.shape[1] // 2
        start = center + self.keys.start - self.queries.stop + 1
        stop = center + self.keys.stop - self.queries.start
        return expand_bias_table(bias[:, start:stop], self.shape[1])


def expand_bias_table(table: Tensor, key_count: int) -> Tensor:
    """Expand [H, Q + S - 1] scores of ascending relative positions to [H, Q, S]."""
    return table.unfold(1, key_count, 1).flip(1).contiguous()


def list_tiles(
    query_count: int, key_count: int, plan: AttentionPlan, max_untiled_length: int
) -> list[Tile]:
    """Return the tiles of a sample: one if it is short, and none if it has no queries or keys."""
    if not query_count or not key_count:
        return []
    if key_count <= max_untiled_length:
        return [Tile(slice(0, query_count), slice(0, key_count))]
    tiles = []
    for start in range(0, query_count, QUERIES_PER_TILE):
        stop = min(start + QUERIES_PER_TILE, query_count)
        key_start = 0 if plan.window_left is None else max(0, start - plan.window_left)
        key_stop = key_count if plan.window_right is None else stop + plan.window_right
        tiles.append(Tile(slice(start, stop), slice(key_start, min(key_stop, key_count))))
    return tiles
