"""Compares each kernel with a float64 reference implementation."""

import random

import pytest
import torch
import torch.nn.functional as F

from megatron_ext.ops.activation import apply_activation, apply_linear_with_activation
from megatron_ext.ops.attention import Queries, attention, create_position_bias
from megatron_ext.ops.matmul import linear
from megatron_ext.ops.norms import compute_squared_norm
from megatron_ext.ops.residual import Branch, add_and_norm
from megatron_ext.ops.rotary import apply_rotary_embedding
from megatron_ext.ops.segments import Segments
from megatron_ext.ops.trees import map_tensors
from megatron_ext.parallel import IGNORE_INDEX, vocab_parallel_cross_entropy
from tests.helpers.runs import assert_tensors_match

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES_AND_DTYPES = [
    pytest.param("cpu", torch.float32, id="cpu"),
    # No id contains another, so `-k` can select each one.
    pytest.param("cuda", torch.float32, id="cuda-fp32", marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, id="cuda-bf16", marks=pytest.mark.gpu),
    pytest.param("cuda", torch.float16, id="cuda-fp16", marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def create_segments(device, lengths):
    return map_tensors(Segments.from_lengths(lengths), lambda tensor: tensor.to(device))


def compute_packed_attention(q, k, v, query_lengths, key_lengths, bias_table=None, **options):
    key_segments = create_segments(q.device, key_lengths)
    if bias_table is not None:
        options["bias"] = create_position_bias(
            lambda position: bias_table.float()[:, position.clamp(-40, 40) + 40], key_segments
        )
    if query_lengths is key_lengths:
        return attention(torch.stack([q, k, v], 2), key_segments, **options)
    return attention(
        torch.stack([k, v], 2),
        key_segments,
        Queries(q, create_segments(q.device, query_lengths)),
        **options,
    )


def compute_reference_attention(
    q, k, v, query_lengths, key_lengths, causal=False, window=None, keep_mask=1, bias_table=None
):
    def list_token_indices(lengths):
        return torch.tensor([(s, p) for s, n in enumerate(lengths) for p in range(n)]).t()

    query_sample, query_position = list_token_indices(query_lengths)
    key_sample, key_position = list_token_indices(key_lengths)
    allowed = query_sample[:, None] == key_sample
    relative_position = key_position - query_position[:, None]
    allowed &= (relative_position <= 0) | (not causal)
    allowed &= relative_position.abs() <= (10**6 if window is None else window)
    scores = torch.einsum("qhk,shk->hqs", q, k) / q.shape[-1] ** 0.5
    scores = (
        scores
        if bias_table is None
        else scores + bias_table[:, relative_position.clamp(-40, 40) + 40]
    )
    weights = scores.masked_fill(~allowed, -1e300).softmax(-1) * allowed
    return torch.einsum("hqs,shk->qhk", weights * keep_mask, v)


def assert_matches_reference(function, compute_reference, inputs, tolerance):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    float64_inputs = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    expected = compute_reference(*float64_inputs)
    assert_tensors_match(output, expected, tolerance, "output")
    output_grad = torch.randn_like(output)
    grads = torch.autograd.grad(output, inputs, output_grad)
    for index, expected_grad in enumerate(
        torch.autograd.grad(expected, float64_inputs, output_grad.cpu().double())
    ):
        assert_tensors_match(grads[index], expected_grad, tolerance, f"gradient {index}")


def create_random_heads(query_lengths, key_lengths, size, device, dtype):
    row_counts = sum(query_lengths), sum(key_lengths), sum(key_lengths)
    return [torch.randn(count, 3, size, device=device, dtype=dtype) for count in row_counts]


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize(
    ("is_cross", "size", "options"),
    [
        (False, 64, {}),
        (False, 24, {"causal": True}),
        (False, 64, {"window": 70}),
        (True, 128, {}),
    ],
    ids=["full", "causal", "window", "cross"],
)
def test_attention_matches_reference(device, dtype, is_cross, size, options):
    rng = random.Random(size)
    key_lengths = [1, 0, 300, 64, 0, *(rng.randint(1, 150) for _ in range(4))]
    query_lengths = (
        [3, 5, 0, 200, 0, *(rng.randint(1, 150) for _ in range(4))] if is_cross else key_lengths
    )
    assert_matches_reference(
        lambda *qkv: compute_packed_attention(*qkv, query_lengths, key_lengths, **options),
        lambda *qkv: compute_reference_attention(*qkv, query_lengths, key_lengths, **options),
        create_random_heads(query_lengths, key_lengths, size, device, dtype),
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize(
    ("query_lengths", "options"),
    [(None, {}), (None, {"causal": True, "window": 90}), ([70, 4, 9, 130], {})],
    ids=["full", "banded", "cross"],
)
def test_attention_with_dropout_matches_reference(device, dtype, query_lengths, options):
    key_lengths = [200, 0, 37, 131]
    size = 64
    query_lengths = query_lengths or key_lengths
    dropout_options = {"dropout": 0.25, "seed": torch.tensor(7, device=device), **options}
    inputs = create_random_heads(query_lengths, key_lengths, size, device, dtype)
    # With uniform scores and one-hot values, the output equals the mask, 64 keys per call.
    zeros = [torch.zeros_like(tensor) for tensor in inputs[:2]]
    one_hots = F.pad(torch.eye(sum(key_lengths)), (0, -sum(key_lengths) % size))[:, None].expand(
        -1, 3, -1
    )
    mask_chunks = [
        compute_packed_attention(
            *zeros, v.to(inputs[2]), query_lengths, key_lengths, **dropout_options
        )
        for v in one_hots.split(size, 2)
    ]
    kept = torch.cat(mask_chunks, 2)[..., : sum(key_lengths)].transpose(0, 1).cpu() > 0
    uniform_inputs = [
        tensor.cpu().double() for tensor in (*zeros, one_hots[..., : sum(key_lengths)])
    ]
    allowed = (
        compute_reference_attention(
            *uniform_inputs, query_lengths, key_lengths, **options
        ).transpose(0, 1)
        > 0
    )
    assert kept[allowed].float().mean() == pytest.approx(0.75, abs=0.01)
    for axis in range(3):  # adjacent heads, queries and keys are independent
        both_kept = (kept & kept.roll(1, axis))[allowed & allowed.roll(1, axis)]
        assert both_kept.float().mean() == pytest.approx(0.75**2, abs=0.015)
    assert_matches_reference(
        lambda *qkv: compute_packed_attention(*qkv, query_lengths, key_lengths, **dropout_options),
        lambda *qkv: compute_reference_attention(
            *qkv, query_lengths, key_lengths, keep_mask=kept.double() / 0.75, **options
        ),
        inputs,
        TOLERANCES[dtype],
    )
    if query_lengths is key_lengths:
        assert_matches_reference(
            lambda q, k, v, bias_table: compute_packed_attention(
                q, k, v, key_lengths, key_lengths, bias_table, **dropout_options
            ),
            lambda q, k, v, bias_table: compute_reference_attention(
                q,
                k,
                v,
                key_lengths,
                key_lengths,
                keep_mask=kept.double() / 0.75,
                bias_table=bias_table,
                **options,
            ),
            [*inputs, torch.randn(3, 81).to(inputs[0])],
            TOLERANCES[dtype],
        )


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_position_bias_matches_reference(device, dtype, causal):
    key_lengths = [128, 0, 1, 70]
    assert_matches_reference(
        lambda q, k, v, bias_table: compute_packed_attention(
            q, k, v, key_lengths, key_lengths, bias_table, causal=causal
        ),
        lambda q, k, v, bias_table: compute_reference_attention(
            q, k, v, key_lengths, key_lengths, causal, bias_table=bias_table
        ),
        [
            *create_random_heads(key_lengths, key_lengths, 64, device, dtype),
            torch.randn(3, 81, device=device, dtype=dtype),
        ],
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_mask_depends_only_on_seed(device):
    ones = torch.ones(1001, 333, device=device, requires_grad=True)

    def apply_dropout(seed):
        branch = Branch(ones, None, 0.1, torch.tensor(seed, device=device))
        return add_and_norm(None, branch, None)[0]

    first = apply_dropout(2**40)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert torch.equal(first, apply_dropout(2**40))
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    for other in (
        apply_dropout(2**40 + 1),
        apply_dropout(2**41),
        first.roll(1, 0),
        first.roll(1, 1),
    ):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize(
    ("size", "norm_type", "has_branch"),
    [
        (1024, torch.nn.LayerNorm, True),
        (200, torch.nn.LayerNorm, False),
        (5000, torch.nn.RMSNorm, True),
        (36, None, True),
    ],
)
def test_add_and_norm_matches_reference(device, dtype, size, norm_type, has_branch):
    row_count = 77
    seed = torch.tensor(3, device=device)
    ones = torch.ones(row_count, size, device=device)
    mask = add_and_norm(None, Branch(ones, None, 0.25, seed), None)[0].cpu().double()
    norm = norm_type and norm_type(size, 1e-3)
    names = [name for name, _ in norm.named_parameters()] if norm else []

    def set_norm_parameters(parameters):
        for name, parameter in zip(names, parameters, strict=False):
            delattr(norm, name)
            setattr(norm, name, parameter)

    def compute_fused(x, *rest):
        set_norm_parameters(rest)
        return torch.cat(
            add_and_norm(x, Branch(*rest[-2:], 0.25, seed) if has_branch else None, norm)
        )

    def compute_reference(x, *rest):
        set_norm_parameters(rest)
        total = x + (rest[-2] + rest[-1]) * mask if has_branch else x
        return torch.cat([total, norm(total) if norm else total])

    shapes = [(row_count, size), *[size] * len(names), *[(row_count, size), size] * has_branch]
    inputs = [torch.randn(shape, device=device, dtype=dtype) + 1 for shape in shapes]
    assert_matches_reference(compute_fused, compute_reference, inputs, TOLERANCES[dtype])


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
def test_linear_with_gelu_matches_reference(device, dtype):
    assert_matches_reference(
        lambda *operands: apply_linear_with_activation(*operands, "gelu"),
        lambda *operands: F.gelu(F.linear(*operands)),
        [torch.randn(shape, device=device, dtype=dtype) for shape in [(333, 8), (1100, 8), 1100]],
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_ignores_padding(device, dtype, smoothing):
    targets = torch.randint(1000, (50,))
    targets[::7] = IGNORE_INDEX
    assert_matches_reference(
        lambda x: vocab_parallel_cross_entropy(
            x, targets.to(device), label_smoothing=smoothing, vocab_size=1000
        ),
        lambda x: F.cross_entropy(
            x[:, :1000], targets, reduction="none", label_smoothing=smoothing
        ),
        [5 * torch.randn(50, 1024, device=device, dtype=dtype)],
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize("device", DEVICES)
def test_squared_norm_of_large_tensors_is_accurate(device):
    tensors = [torch.rand(shape, device=device) for shape in [(30000, 256), (30000,), (0, 8), ()]]
    expected = sum(tensor.double().square().sum().item() for tensor in tensors)
    assert compute_squared_norm(tensors, torch.device(device)).item() == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_cpu_linear_matches_reference(dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in [(20, 48), (33, 48), (33,)]]
    assert linear(*inputs).dtype == dtype
    assert_matches_reference(linear, F.linear, inputs, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(7, 3, 3, 8), (1, 1, 3, 2)], ids=str)
def test_cpu_rotary_embedding_matches_complex_multiplication(dtype, shape):
    positions = torch.randint(1, 20, shape[:1])

    def compute_reference(qkv):
        exponents = torch.arange(0, shape[3], 2).double() / shape[3]
        angles = positions[:, None, None, None] * 100.0**-exponents
        rotated = torch.complex(*qkv[:, :, :2].chunk(2, 3)) * torch.exp(1j * angles)
        return torch.cat([torch.cat([rotated.real, rotated.imag], 3), qkv[:, :, 2:]], 2)

    assert_matches_reference(
        lambda qkv: apply_rotary_embedding(qkv, positions, 100.0),
        compute_reference,
        [torch.randn(shape, dtype=dtype)],
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(7, 12), (1, 2)], ids=str)
def test_cpu_gated_activation_matches_reference(dtype, shape):
    assert_matches_reference(
        lambda x: apply_activation(x, "silu", True),
        lambda x: F.silu(x[:, ::2]) * x[:, 1::2],
        [torch.randn(shape, dtype=dtype)],
        TOLERANCES[dtype],
    )


def test_cpu_rotary_embedding_and_gated_activation_accept_zero_rows():
    qkv = torch.empty(0, 2, 3, 4, requires_grad=True)
    rotated = apply_rotary_embedding(qkv, torch.arange(0), 100.0)
    output = apply_activation(rotated.flatten(1), "gelu", True)
    assert output.shape == (0, 12)
    assert torch.autograd.grad(output.sum(), qkv)[0].shape == qkv.shape
