"""Packed BERT against padded `transformers`, and the parallel layers against `megatron-core`."""

import os
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.models import BertModel, ModelConfig
from megatron_ext.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    vocab_parallel_cross_entropy,
)
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import to_local
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import assert_tensors_match

HEAD_COUNT = 4
HIDDEN_SIZE = 128
VOCAB_SIZE = 211
CONFIG = ModelConfig(
    num_layers=2,
    hidden_size=HIDDEN_SIZE,
    num_attention_heads=HEAD_COUNT,
    max_position_embeddings=64,
    vocab_size=VOCAB_SIZE,
)
REFERENCE_NAMES = {
    r"words\.": "bert.embeddings.word_embeddings.",
    r"embeddings.positions": "bert.embeddings.position_embeddings",
    r"embeddings.types": "bert.embeddings.token_type_embeddings",
    r"encoder.blocks.(\d).attention_norm": r"bert.encoder.layer.\1.attention.ln",
    r"encoder.blocks.(\d).qkv": r"bert.encoder.layer.\1.attention.self.{}",
    r"encoder.blocks.(\d).attention_output": r"bert.encoder.layer.\1.attention.output.dense",
    r"encoder.blocks.(\d).mlp_norm": r"bert.encoder.layer.\1.ln",
    r"encoder.blocks.(\d).mlp_up": r"bert.encoder.layer.\1.intermediate.dense",
    r"encoder.blocks.(\d).mlp_down": r"bert.encoder.layer.\1.output.dense",
    r"encoder.final_norm": "bert.encoder.ln",
    r"lm_head.dense": "cls.predictions.transform.dense",
    r"lm_head.norm": "cls.predictions.transform.LayerNorm",
    r"lm_head.bias": "cls.predictions.bias",
    r"pooler": "bert.pooler.dense",
    r"sentence_head": "cls.seq_relationship",
}


def get_reference_tensor(name, lookup):
    """Return the reference tensor for the native parameter `name`, in the native row order."""
    (reference_name,) = (
        re.sub(pattern, replacement, name)
        for pattern, replacement in REFERENCE_NAMES.items()
        if re.match(pattern, name)
    )
    if "{}" not in reference_name:
        return lookup(reference_name)
    parts = [
        lookup(reference_name.format(part)).unflatten(0, (HEAD_COUNT, -1))
        for part in ("query", "key", "value")
    ]
    return torch.stack(parts, 1).flatten(0, 2)


def generate_samples(seed):
    rng = np.random.default_rng(seed)
    samples = []
    for length in [64, 5, *rng.integers(5, 64, 8)]:
        masked = np.sort(rng.choice(np.arange(1, length), length // 6, replace=False))
        samples.append(
            {
                "tokens": rng.integers(1, VOCAB_SIZE, length),
                "types": (np.arange(length) > length // 3).astype(int),
                "masked_positions": masked,
                "masked_labels": rng.integers(1, VOCAB_SIZE, len(masked)),
                "is_random": rng.integers(2),
            }
        )
    return samples


@pytest.mark.parametrize("scored_rows_only", [True, False])
def test_loss_and_every_gradient_equal_transformers(scored_rows_only):
    from transformers import MegatronBertConfig, MegatronBertForPreTraining

    from benchmarks.peers import create_padded_batch

    torch.manual_seed(0)
    reference = MegatronBertForPreTraining(
        MegatronBertConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=HIDDEN_SIZE,
            num_hidden_layers=2,
            num_attention_heads=HEAD_COUNT,
            intermediate_size=4 * HIDDEN_SIZE,
            max_position_embeddings=64,
            layer_norm_eps=CONFIG.norm_epsilon,
        )
    ).eval()
    native = BertModel(CONFIG).eval()
    with torch.no_grad():
        # Biases of 0 and norm weights of 1 would hide mistakes.
        for parameter in reference.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        for name, parameter in native.named_parameters():
            parameter.copy_(get_reference_tensor(name, reference.get_parameter))
    assert sum(p.numel() for p in native.parameters()) == sum(
        p.numel() for p in reference.parameters()
    )

    samples = generate_samples(0)
    tokens, types, attention_mask, labels, sentence_labels = create_padded_batch(samples)
    expected = reference(
        tokens,
        attention_mask=attention_mask,
        token_type_ids=types,
        labels=labels,
        next_sentence_label=sentence_labels,
    ).loss
    batch = pack_bert_batch(
        samples, Packer(64, 8), sentence_order=True, scored_rows_only=scored_rows_only
    )
    loss = sum(
        total / batch.counts[name] for name, total in native.losses(native(batch), batch).items()
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    (loss + expected).backward()
    for name, parameter in native.named_parameters():
        expected_grad = get_reference_tensor(name, lambda key: reference.get_parameter(key).grad)
        assert_tensors_match(parameter.grad, expected_grad, 1e-5, name)


def test_output_is_independent_of_other_packed_samples():
    model = BertModel(CONFIG).eval()
    samples = generate_samples(1)
    packed_output = model(pack_bert_batch(samples, Packer(64, 8)))
    single_output = model(pack_bert_batch(samples[1:2], Packer()))
    assert_tensors_match(packed_output[64:69], single_output, 1e-5)


def create_tensor_group():
    torch.manual_seed(0)  # the same inputs on every rank
    size = int(os.environ["WORLD_SIZE"])
    return Mesh(ParallelConfig(tensor_model_parallel_size=size, device="cpu")).tensor


def compare_with_megatron_core():
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core import tensor_parallel as core

    group = create_tensor_group()
    parallel_state.initialize_model_parallel(2)
    config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
    common = {"config": config, "init_method": torch.nn.init.normal_}
    native = torch.nn.ModuleList(
        [
            VocabParallelEmbedding(20, 8, group),
            ColumnParallelLinear(8, 12, group),
            RowParallelLinear(12, 8, group),
            ColumnParallelLinear(8, 20, group),
        ]
    )
    reference = torch.nn.ModuleList(
        [
            core.VocabParallelEmbedding(20, 8, **common),
            core.ColumnParallelLinear(8, 12, **common),
            core.RowParallelLinear(
                12, 8, bias=True, input_is_parallel=True, skip_bias_add=False, **common
            ),
            core.ColumnParallelLinear(8, 20, **common),
        ]
    )
    pairs = list(zip(native.parameters(), reference.parameters(), strict=True))
    with torch.no_grad():
        for parameter, reference_parameter in pairs:
            to_local(parameter).copy_(reference_parameter.add_(0.1))
    tokens, targets = torch.randint(20, (2, 30))
    actual = native[0](tokens)
    expected = reference[0](tokens)
    for layer, reference_layer in zip(native[1:], reference[1:], strict=True):
        actual = layer(actual.tanh())
        expected = reference_layer(expected.tanh())[0]
        assert_tensors_match(actual, expected, 1e-6)
    actual = vocab_parallel_cross_entropy(actual, targets, group)
    expected = core.vocab_parallel_cross_entropy(expected, targets)
    assert_tensors_match(actual, expected, 1e-6)
    ((actual + expected) * torch.rand(30)).sum().backward()
    for parameter, reference_parameter in pairs:
        assert_tensors_match(to_local(parameter.grad), reference_parameter.grad, 1e-5)


def test_parallel_layers_and_cross_entropy_equal_megatron_core():
    run_on_ranks(2, compare_with_megatron_core)


def compare_smoothed_loss():
    group = create_tensor_group()
    logits = (3 * torch.randn(4, 6, 23)).requires_grad_()
    targets = torch.randint(23, (4, 6))
    local_columns = slice(group.get_local_range(23).start, group.get_local_range(23).stop)
    local_logits = logits.detach()[..., local_columns].requires_grad_()
    losses = vocab_parallel_cross_entropy(
        local_logits, targets, group, label_smoothing=0.1, vocab_size=23
    )
    expected = F.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=0.1)
    assert_tensors_match(losses, expected, 1e-6)
    ((losses + expected) * torch.rand(4, 6)).sum().backward()
    assert_tensors_match(local_logits.grad, logits.grad[..., local_columns], 1e-5)


@pytest.mark.parametrize("world_size", [2, 4])
def test_label_smoothing_uses_the_unsharded_vocabulary(world_size):
    run_on_ranks(world_size, compare_smoothed_loss)
