"""CPU attention on samples that are long enough to be computed in tiles."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_ext.ops.attention import cpu_training, tiles
from megatron_ext.ops.attention.cpu import compute_cpu_attention
from megatron_ext.ops.segments import AttentionPlan, Segments
from tests.helpers.runs import assert_tensors_match
from tests.ops.test_ops import (
    assert_matches_reference,
    compute_packed_attention,
    compute_reference_attention,
    create_random_heads,
)

KEY_LENGTHS = [45, 0, 7, 7, 30, 30, 0]
CASES = {
    "full": (KEY_LENGTHS, {}, False),
    "causal": (KEY_LENGTHS, {"causal": True}, False),
    "window": (KEY_LENGTHS, {"window": 3}, False),
    "bias": (KEY_LENGTHS, {}, True),
    "causal-window-bias": (KEY_LENGTHS, {"causal": True, "window": 5}, True),
    "cross": ([11, 4, 0, 20, 9, 9, 0], {}, False),
}


@pytest.fixture
def small_tiles(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(tiles, "MAX_UNTILED_LENGTH", 10)
    monkeypatch.setattr(tiles, "QUERIES_PER_TILE", 8)
    monkeypatch.setattr(cpu_training, "_SCORES_PER_THREAD", 100)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("case", CASES)
def test_tiled_attention_matches_reference(small_tiles, case, dropout):
    query_lengths, options, has_bias = CASES[case]
    lengths = query_lengths, KEY_LENGTHS
    key_count = sum(KEY_LENGTHS)
    inputs = create_random_heads(*lengths, key_count, "cpu", torch.float32)

    def run_attention(q, k, v, bias_table=None):
        return compute_packed_attention(
            q, k, v, *lengths, bias_table, dropout=dropout, seed=torch.tensor(3), **options
        )

    # With one-hot values, the output is the attention weights after dropout.
    one_hots = torch.eye(key_count)[:, None].expand(-1, 3, -1)
    is_kept = run_attention(*inputs[:2], one_hots).transpose(0, 1) > 0
    weights = compute_reference_attention(
        *(tensor.double() for tensor in (*inputs[:2], one_hots)), *lengths, **options
    )
    is_allowed = weights.transpose(0, 1) > 0
    assert is_kept[is_allowed].float().mean() == pytest.approx(1 - dropout, abs=0.03)

    def compute_reference(q, k, v, bias_table=None):
        keep_mask = is_kept.double() / (1 - dropout)
        return compute_reference_attention(
            q, k, v, *lengths, keep_mask=keep_mask, bias_table=bias_table, **options
        )

    inputs += [torch.randn(3, 81)] * has_bias
    with torch.no_grad():
        expected = compute_reference(*(tensor.double() for tensor in inputs))
        assert_tensors_match(run_attention(*inputs), expected, 1e-5)
    assert_matches_reference(run_attention, compute_reference, inputs, 1e-5)


class LargestAllocation(TorchDispatchMode):
    """Records the size of the largest tensor that any operation returns."""

    byte_count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.byte_count = max(self.byte_count, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    ("options", "has_bias"),
    [
        ({"dropout": 0.1}, False),
        ({"dropout": 0.1, "causal": True}, True),
        ({"window": 64}, False),
        ({"causal": True}, False),
    ],
    ids=["dropout", "dropout-causal-bias", "window", "causal"],
)
def test_attention_memory_is_linear_in_length(options, has_bias):
    def measure_bytes(length):
        lengths = [length]
        inputs = [torch.randn(length, 1, 8, requires_grad=True) for _ in range(3)]
        bias_table = torch.randn(1, 81, requires_grad=True) if has_bias else None
        saved_sizes = []

        def record_size(tensor):
            saved_sizes.append(tensor.nbytes)
            return tensor

        with (
            LargestAllocation() as allocation,
            torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor),
        ):
            compute_packed_attention(
                *inputs, lengths, lengths, bias_table, seed=torch.tensor(1), **options
            ).sum().backward()
        return torch.tensor([sum(saved_sizes), allocation.byte_count])

    assert (measure_bytes(2560) <= 2.1 * measure_bytes(1280)).all()


def test_a_batch_without_queries_accepts_a_bias_table():
    lengths = [0, 0], [3, 4]
    q, k, v = create_random_heads(*lengths, 8, "cpu", torch.float32)
    plan = AttentionPlan(*map(Segments.from_lengths, lengths), None, None, 1.0, 0, None)
    output = compute_cpu_attention(torch.stack([k, v], 2), q, torch.zeros(3, 7), plan)
    assert output.shape == q.shape
