"""The micro-batch size that a run chooses when the flag is omitted."""

import re

import pytest

from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    assert_logs_match,
    create_tiny_flags,
    pretrain_bert,
    pretrain_glm,
    read_rows,
)


def run_without_micro_batch_size(rank_count, argv, entry=pretrain_bert):
    index = argv.index("--micro-batch-size")
    outcome = launch_ranks(rank_count, entry, argv[:index] + argv[index + 2 :])
    assert not any(outcome.exit_codes), outcome.output
    return int(re.search(r"Using --micro-batch-size (\d+)", outcome.output)[1]), outcome.output


@pytest.mark.parametrize(
    ("rank_count", "layout", "expected_size"),
    [(0, "", 8), (2, "", 4), (2, "--pipeline-model-parallel-size 2", 1)],
)
def test_automatic_micro_batch_size_does_not_change_results(
    corpus, one_process, tmp_path, rank_count, layout, expected_size
):
    argv = create_tiny_flags(corpus, f"{layout} --metrics-file {tmp_path}/metrics")
    assert run_without_micro_batch_size(rank_count, argv)[0] == expected_size
    assert_logs_match(read_rows(tmp_path / "metrics"), one_process().rows)


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        (pretrain_bert, ""),
        (pretrain_bert, "--bf16 --tensor-model-parallel-size 2 --gated-mlp"),
        (pretrain_bert, "--recompute-granularity full"),
        (pretrain_glm, "--num-layers 2"),
    ],
)
def test_automatic_micro_batch_size_fits_and_utilizes_device_memory(entry, flags):
    """The oracle is the dry run's trace of the real step."""
    memory_mib = 400
    model = "--hidden-size 256 --seq-length 512 --vocab-size 8192 --global-batch-size 720720"
    argv = create_tiny_flags("", f"{model} {flags} --dry-run --device-memory {memory_mib / 1024}")
    _, output = run_without_micro_batch_size(0, argv, entry)
    peak_mib = float(re.search(r"^\d+-\d+ +\S+ MiB +(\S+) MiB", output, re.MULTILINE)[1])
    assert 0.45 * memory_mib < peak_mib < 0.9 * memory_mib
