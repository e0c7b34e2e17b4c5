"""`finetune-classifier` on a GPU matches the CPU results."""

import pytest

from tests.helpers import gpus
from tests.helpers.classifier import create_finetune_runner
from tests.helpers.runs import read_predictions

pytestmark = gpus.MARKS


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


@pytest.mark.gpu_smoke_case("regression-bf16")
@gpus.parametrize_precision
@pytest.mark.parametrize(
    "task",
    ["", "--label-key score --pretrained-checkpoint {}/modern"],
    ids=["classes", "regression"],
)
def test_losses_and_predictions_follow_the_cpu(runner, tmp_path, task, precision):
    flags = f"{task.format(runner.directory)} --loss-scale 256"
    tolerance = gpus.TOLERANCES[precision]
    expected = runner.run_finetuning_job(0, f"{flags} --save {tmp_path}/cpu")
    run = runner.run_finetuning_job(
        0, f"{flags} --save {tmp_path}/gpu --device cuda {precision}", seconds=500
    )
    assert "without CUDA graphs" not in run.output
    for split in ("train", "valid"):
        expected_losses = pytest.approx(
            expected.column("loss", split), abs=tolerance, rel=tolerance
        )
        assert run.column("loss", split) == expected_losses
    for row, expected_row in zip(
        *(read_predictions(tmp_path / name) for name in ("gpu", "cpu")), strict=True
    ):
        key = "prediction" if task else "probability"  # rounding can flip a near-tied class
        assert row[key] == pytest.approx(expected_row[key], abs=tolerance, rel=tolerance)
