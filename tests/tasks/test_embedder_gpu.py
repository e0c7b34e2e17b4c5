"""`finetune-embedder` under CUDA graphs matches the CPU results."""

from functools import partial

import pytest

from tests.helpers import gpus
from tests.helpers.embedder import create_embedder_runner

pytestmark = gpus.MARKS

CASES = {
    "single-pass": (0, "", ""),
    "cached": (0, "--micro-batch-size 3", ""),
    "data-parallel": (2, "", ""),
    "pipeline": (2, "--pipeline-model-parallel-size 2", ""),
    "bf16": (0, "--micro-batch-size 4", "--bf16"),
    "fp16": (0, "", "--fp16"),
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return create_embedder_runner(tmp_path_factory)


@pytest.mark.gpu_smoke_case("data-parallel")
@pytest.mark.parametrize(("world_size", "flags", "precision"), CASES.values(), ids=CASES)
def test_replayed_steps_match_the_cpu(runner, world_size, flags, precision):
    # Every text fills --seq-length, so that the shapes repeat.
    common_flags = "--negative-keys negative --seq-length 8 --temperature 0.5 --loss-scale 256"
    expected = runner.run_finetuning_job(0, common_flags)
    run = runner.run_finetuning_job(
        world_size,
        f"{common_flags} {flags} {precision} --device cuda",
        entry=partial(gpus.report_replays, runner.run_command),
        seconds=500,
    )
    assert "rank 0 replayed" in run.output and "without CUDA graphs" not in run.output
    tolerance = gpus.TOLERANCES[precision]
    columns = [("loss", "train"), ("loss", "valid")]
    for column in columns if precision else [*columns, ("grad_norm", "train")]:
        expected_values = pytest.approx(expected.column(*column), abs=tolerance, rel=tolerance)
        assert run.column(*column) == expected_values
