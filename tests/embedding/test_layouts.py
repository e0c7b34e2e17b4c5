"""Vectors are independent of the parallel layout, the batch size and the block size."""

import numpy as np
import pytest
import torch

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.main import main
from megatron_ext.data.readers import record_formats
from megatron_ext.embedding import (
    BertEmbedder,
    DiskDataParallelBertEmbedder,
    EmbedderConfig,
    inputs,
)
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.p2p import connect_adjacent_stages
from tests.helpers.embedding import (
    assert_close,
    build_argv,
    compute_cosine_similarities,
    compute_retro_vectors,
    create_texts,
    run_dump,
    save_model,
    write_corpus,
)
from tests.helpers.ranks import launch_ranks, run_on_ranks
from tests.parallel.test_collectives import find_deadlocked_calls, record_collectives

TEXTS = create_texts(70)
TENSOR_FLAG = "--tensor-model-parallel-size"
PIPELINE_FLAG = "--pipeline-model-parallel-size"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    model = save_model(directory / "model")
    corpus = write_corpus(directory / "texts.jsonl", TEXTS)
    return model, corpus, compute_retro_vectors(model, TEXTS)


@pytest.mark.parametrize(
    "world_size, flags",
    [
        (0, ""),
        (0, "--micro-batch-size 1 --block-size 1000"),
        (0, "--micro-batch-size 7 --block-size 1"),
        (0, "--bert-embedder-type huggingface --micro-batch-size 5"),
        (3, "--block-size 40"),
        (3, f"{PIPELINE_FLAG} 3 --micro-batch-size 3"),
        (8, f"{TENSOR_FLAG} 2 {PIPELINE_FLAG} 2 --micro-batch-size 5"),
    ],
)
def test_every_layout_matches_retro_vectors(job, tmp_path, world_size, flags):
    model, corpus, expected = job
    assert_close(run_dump(model, corpus, tmp_path, flags, world_size), expected)


def test_vectors_are_independent_of_order_and_batch_composition(job):
    model, _, expected = job
    embedder = BertEmbedder(model, ParallelConfig(device="cpu"))
    order = np.random.default_rng(0).integers(len(TEXTS), size=9000)  # several slices
    assert_close(embedder.embed_text_dataset([{"text": TEXTS[i]} for i in order]), expected[order])
    assert_close(embedder.embed_text(f"<|endoftext|>{TEXTS[3]}"), expected[3])
    assert embedder.embed_text_dataset([]).shape == (0, 32)


def test_bf16_has_high_cosine_similarity_to_fp32(job, tmp_path):
    model, corpus, expected = job
    is_nonempty = [bool(text) for text in TEXTS]
    vectors = run_dump(model, corpus, tmp_path, "--bf16")
    assert vectors.dtype == np.float32 and not np.allclose(vectors, expected, atol=1e-4)
    assert compute_cosine_similarities(vectors[is_nonempty], expected[is_nonempty]).min() >= 0.999


def embed_with_pipeline(model):
    layout = ParallelConfig(pipeline_model_parallel_size=3, device="cpu")
    embedder = BertEmbedder(EmbedderConfig(load=str(model), micro_batch_size=9), layout)
    return embedder.embed_text_dataset(TEXTS)


def test_every_pipeline_stage_returns_vectors(job):
    model, _, expected = job
    for vectors in run_on_ranks(3, embed_with_pipeline, model):
        assert_close(vectors, expected)


def list_parsed_rows(argv):
    # The unknown-token check parses up to 256 records, which would be the entire corpus.
    DiskDataParallelBertEmbedder._check_vocabulary_coverage = lambda *_: None
    parse = record_formats.parse_json_line
    parsed = []
    record_formats.parse_json_line = lambda *row: parsed.append(values := parse(*row)) or values
    inputs.parse_json_line = record_formats.parse_json_line
    main(argv)
    return [int(name[1:]) for _, name in parsed]


def test_rank_parses_only_the_blocks_it_computes(job, tmp_path):
    argv = build_argv(*job[:2], tmp_path, "--id-key id")
    # Every rank also parses record 0, in order to report a wrong key early.
    first, second = run_on_ranks(2, list_parsed_rows, argv)
    assert first == [0, *range(16), *range(32, 48), *range(64, 70)]
    assert second == [0, *range(16, 32), *range(48, 64)]
    assert run_on_ranks(2, list_parsed_rows, argv) == [[0], [0]]


@pytest.mark.parametrize(
    "flags, message",
    [
        (f"{TENSOR_FLAG} 2 --bert-embedder-type huggingface", "supports only data parallelism"),
        ("--output /dev/null/blocks", "Cannot use --output"),
    ],
)
def test_distributed_job_reports_error_once(job, tmp_path, flags, message):
    output = launch_ranks(2, main, build_argv(*job[:2], tmp_path, flags)).output
    assert output.count("error: ") == 1 and message in output and "Traceback" not in output


def create_messages(rank):
    return [
        [torch.arange(6.0).view(2, 3).t() + rank, torch.tensor(7 + rank, dtype=torch.int16)],
        [],
        [torch.zeros(0, 4), torch.tensor([True, False]), torch.arange(9)[::9]],
        [torch.full((1000, 300), 1.5 + rank, dtype=torch.bfloat16)],
    ]


def exchange_messages(_argv=None):
    mesh = Mesh(ParallelConfig(pipeline_model_parallel_size=2, device="cpu"))
    (connection,) = filter(None, connect_adjacent_stages(mesh))
    outgoing = create_messages(mesh.rank)
    incoming = create_messages(connection.peer)
    for sent, expected in zip(outgoing, incoming, strict=True):
        if mesh.pipeline_rank == 0:
            connection.send(*sent)
        else:
            torch.testing.assert_close(connection.receive(), expected, rtol=0, atol=0)
    connection.flush()
    return connection.peer


def test_p2p_connection_transfers_any_shape_and_dtype():
    assert run_on_ranks(2, exchange_messages) == [1, 0]


def test_p2p_connection_and_pipeline_follow_nccl_ordering_rules(job, tmp_path):
    argv = build_argv(*job[:2], tmp_path, f"{TENSOR_FLAG} 2 {PIPELINE_FLAG} 3")
    for world_size, entry in [(2, exchange_messages), (6, main)]:
        traces, groups = zip(
            *run_on_ranks(world_size, record_collectives, argv, entry), strict=True
        )
        assert any(call.name == "send" for call in traces[0])
        assert find_deadlocked_calls(traces) == {} and all(
            rank_groups == groups[0] for rank_groups in groups
        )
