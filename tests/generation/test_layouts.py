"""Generation in every parallel layout matches a single process."""

import pytest

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.generation import generate_ids
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tokenization.tokenizer import Tokenizer
from tests.helpers.generation import (
    DECODING_CONFIGS,
    assert_results_match,
    create_model,
    create_sources,
    create_tokenizer,
    scale_logits_from,
)
from tests.helpers.ranks import run_on_ranks


def create_layout(tensor=1, pipeline=1, **settings):
    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    return ParallelConfig(device="cpu", **sizes, **settings)


def generate_with_each_config(parallel, directory):
    """The embedding has 53 rows for 24 tokens, so tensor rank 1 of 2 holds only unassigned ids."""
    mesh = Mesh(parallel, single_process=parallel == create_layout())
    tokenizer = Tokenizer.open(directory)
    stages = [scale_logits_from(create_model(53, stage=stage), 24) for stage in mesh.get_stages(6)]
    assert generate_ids(stages, mesh, [], DECODING_CONFIGS["beam"], tokenizer) == []
    actual = [
        generate_ids(stages, mesh, create_sources(7), config, tokenizer, 4)
        for config in DECODING_CONFIGS.values()
    ]
    assert mesh.tensor.sequence_parallel == parallel.sequence_parallel
    return [hypothesis for part in actual for hypothesis in part]


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param(create_layout(2, 2, sequence_parallel=True), id="tensor x pipeline"),
        pytest.param(
            create_layout(1, 3, pipeline_model_parallel_split_rank=1), id="two decoder stages"
        ),
        pytest.param(
            create_layout(1, 2, num_layers_per_virtual_pipeline_stage=1), id="interleaved 2"
        ),
        pytest.param(
            create_layout(1, 3, num_layers_per_virtual_pipeline_stage=1), id="interleaved 3"
        ),
    ],
)
def test_every_rank_matches_single_process_and_skips_unassigned_ids(tmp_path, parallel):
    create_tokenizer(tmp_path).save(tmp_path)
    expected = generate_with_each_config(create_layout(), tmp_path)
    assert len({len(ids) for ids, _ in expected}) > 2  # some finish early
    assert max(token for ids, _ in expected for token in ids) < 24
    world_size = parallel.tensor_size * parallel.pipeline_size
    for actual in run_on_ranks(world_size, generate_with_each_config, parallel, tmp_path):
        assert_results_match(actual, expected)
