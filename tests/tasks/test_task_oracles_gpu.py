"""The multi-label, binary, token and span tasks on a GPU match the CPU results."""

import pytest

from tests.helpers import gpus
from tests.helpers.tasks import CASES, create_runner

pytestmark = gpus.MARKS


@gpus.parametrize_precision
@pytest.mark.parametrize("case", CASES)
def test_losses_follow_the_cpu(case, precision, corpus, tmp_path):
    runner = create_runner(case, corpus, tmp_path)
    tolerance = gpus.TOLERANCES[precision]
    expected = runner.run_finetuning_job(0, "--loss-scale 256")
    run = runner.run_finetuning_job(0, f"--loss-scale 256 --device cuda {precision}", seconds=500)
    assert "without CUDA graphs" not in run.output
    for split in ("train", "valid"):
        losses = pytest.approx(expected.column("loss", split), abs=tolerance, rel=tolerance)
        assert run.column("loss", split) == losses
