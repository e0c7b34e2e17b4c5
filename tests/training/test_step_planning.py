"""Micro-batch and stage partitioning, weight initialization, and learning rate schedules."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.base.training_config import BatchConfig, OptimizerConfig
from megatron_ext.data.packing import Packer
from megatron_ext.data.step_plan import (
    BatchSizeSchedule,
    partition_by_length,
    partition_into_micro_batches,
)
from megatron_ext.models import BertModel, ModelConfig
from megatron_ext.optim.lr_schedule import LearningRateSchedule
from megatron_ext.parallel import Stage
from megatron_ext.parallel.stages import partition_costs

hypothesis_settings = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@hypothesis_settings
@given(st.lists(st.integers(1, 64), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 3))
def test_partitions_cover_every_sample_once_within_token_limit(
    lengths, micro_batch_size, data_size
):
    lengths = np.array(lengths)
    by_count = partition_by_length(lengths, -(-len(lengths) // micro_batch_size))
    by_tokens = partition_into_micro_batches(lengths, data_size, 64 * micro_batch_size)
    assert len(by_tokens) % data_size == 0
    for partitions in (by_count, by_tokens):
        assert sorted(np.concatenate(partitions)) == list(range(len(lengths)))
        token_counts = [lengths[indices].sum() for indices in partitions]
        assert max(token_counts) <= 64 * micro_batch_size
        assert max(token_counts) - min(token_counts) <= lengths.max()


@hypothesis_settings
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 6, 16, 48]))
def test_row_count_is_rounded_up_with_bounded_padding(token_count, multiple):
    packer = Packer(512, multiple)
    rows = packer.get_padded_length(token_count)
    assert rows % multiple == 0
    assert max(token_count, 1) <= rows <= token_count + max(multiple, token_count / 32)


@pytest.mark.parametrize("multiple", [2, 6, 10, 14, 16, 48, 80])
def test_micro_batch_never_exceeds_pipeline_buffer(multiple):
    packer = Packer(512, multiple)
    rows = np.array([packer.get_padded_length(token_count) for token_count in range(2**16 + 2)])
    max_rows = np.maximum.accumulate(rows)
    for max_tokens in (2**power + offset for power in range(2, 17) for offset in (-1, 0, 1)):
        assert packer.get_max_rows(max_tokens, array_count=1) == max_rows[max_tokens]
        assert (
            packer.get_max_rows(max_tokens, array_count=2)
            >= (max_rows[: max_tokens + 1] + max_rows[max_tokens::-1]).max()
        )


@hypothesis_settings
@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.data())
def test_stage_partition_matches_brute_force_optimum(costs, data):
    stage_count = data.draw(st.integers(1, len(costs)))
    ranges = partition_costs(costs, stage_count)
    assert [block for blocks in ranges for block in blocks] == list(range(len(costs)))
    assert len(ranges) == stage_count
    assert all(ranges)
    optimal_cost = min(
        max(
            sum(costs[start:stop])
            for start, stop in itertools.pairwise([0, *boundaries, len(costs)])
        )
        for boundaries in itertools.combinations(range(1, len(costs)), stage_count - 1)
    )
    assert max(sum(costs[block] for block in blocks) for blocks in ranges) == optimal_cost


def test_stage_builds_only_its_modules_and_large_head_reduces_its_block_count():
    config = ModelConfig(
        num_layers=12,
        hidden_size=256,
        num_attention_heads=4,
        max_position_embeddings=8,
        vocab_size=90000,
    )
    with torch.device("meta"):
        stages = [BertModel(config, Stage(index, 3)) for index in range(3)]
    assert [len(stage.encoder.blocks) for stage in stages] == [5, 5, 2]
    assert [hasattr(stage, "words") for stage in stages] == [True, False, True]


def test_initial_weights_have_megatron_standard_deviation():
    model = BertModel(
        ModelConfig(
            num_layers=8,
            hidden_size=64,
            num_attention_heads=4,
            max_position_embeddings=8,
            vocab_size=40000,
        )
    )
    weights = dict(model.named_parameters())
    for name, parameter in weights.items():
        model.initialize(name, parameter, seed=1)
    assert weights["words.weight"].std().item() == pytest.approx(0.02, rel=0.01)
    assert len(weights["words.weight"].unique(dim=0)) == 40000
    assert weights["encoder.blocks.3.mlp_down.weight"].std().item() == pytest.approx(
        0.005, rel=0.03
    )
    assert not torch.equal(*(weights[f"encoder.blocks.{n}.qkv.weight"] for n in (0, 1)))
    assert weights["encoder.final_norm.weight"].eq(1).all()
    assert weights["lm_head.bias"].eq(0).all()


@pytest.mark.parametrize("style", ["linear", "cosine", "constant", "inverse-square-root"])
def test_learning_rates_match_megatron_core(style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    config = OptimizerConfig(
        lr=1e-3, min_lr=1e-4, lr_decay_style=style, lr_decay_iters=80, lr_warmup_fraction=0.1
    )
    batch_config = BatchConfig(seq_length=8, micro_batch_size=4, train_iters=100)
    schedule = LearningRateSchedule(config, BatchSizeSchedule(batch_config, data_size=1))
    adam = torch.optim.AdamW([torch.zeros(1)])
    megatron_schedule = OptimizerParamScheduler(
        adam, 0, 1e-3, 1e-4, 32, 320, style, 0.01, 0.01, 400, "constant"
    )
    for step in range(100):
        assert schedule.get_learning_rate(4 * step) == pytest.approx(adam.param_groups[0]["lr"])
        megatron_schedule.step(4)
