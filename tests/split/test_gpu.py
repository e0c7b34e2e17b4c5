"""Split fine-tuning with a GPU on one side or both, against the same run on CPUs."""

import pytest

from tests.helpers import gpus
from tests.helpers.checkpoints import create_huggingface_model
from tests.helpers.split import create_job_flags, run_job

pytestmark = gpus.MARKS

BOTTLENECK_FLAGS = "--split-method bottleneck --split-rank 16 --split-bits 16"


def assert_losses_match_cpu(corpus, directory, split_flags, edge_flags, server_flags, precision):
    flags = create_job_flags(directory, corpus, create_huggingface_model("BertForPreTraining"))
    flags += f" --split-layer 2 {split_flags} --loss-scale 256"
    run = run_job(f"{flags} {edge_flags}", server_flags, timeout=500)
    cpu_run = run_job(flags)
    for split in ("train", "valid"):
        expected = pytest.approx(cpu_run.column("loss", split), abs=gpus.TOLERANCES[precision])
        assert run.column("loss", split) == expected


@gpus.parametrize_precision
@pytest.mark.parametrize(
    "split_flags", ["", "--split-method svd --split-rank 8"], ids=["exact", "svd"]
)
def test_gpu_on_both_sides_matches_cpu(corpus, tmp_path, split_flags, precision):
    edge_flags = f"--device cuda {precision}"
    assert_losses_match_cpu(corpus, tmp_path, split_flags, edge_flags, None, precision)


@pytest.mark.gpu_smoke_case("fp16-both")
@pytest.mark.parametrize(
    ("edge_flags", "server_flags", "precision"),
    [
        ("", "--device cuda", ""),
        ("", "--device cuda --bf16", "--bf16"),
        ("--device cuda --fp16", None, "--fp16"),
        ("--device cuda", "", ""),
    ],
    ids=["server", "bf16-server", "fp16-both", "edge"],
)
def test_quantized_bottleneck_matches_cpu(corpus, tmp_path, edge_flags, server_flags, precision):
    assert_losses_match_cpu(corpus, tmp_path, BOTTLENECK_FLAGS, edge_flags, server_flags, precision)
