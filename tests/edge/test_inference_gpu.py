"""`infer` and `profile` on a GPU, against `transformers` on the CPU."""

import os
import shlex

import pytest
import torch
import yaml

from megatron_ext.cli.main import main
from tests.helpers import gpus
from tests.helpers.inference import create_tiny_classifier, read_rows, run_infer
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import assert_tensors_match

pytestmark = gpus.MARKS


def assert_infer_matches_transformers(directory, world_size, flags, flags_by_rank, precision):
    case = create_tiny_classifier()
    output_path = directory / "out.jsonl"
    flags = f"{case.flags} --output {output_path} {flags}"
    run_on_ranks(world_size, run_infer, flags, flags_by_rank, seconds=500)
    logits = torch.tensor([row["logits"] for row in read_rows(output_path)])
    assert_tensors_match(logits, case.expected_logits, gpus.TOLERANCES[precision])


@gpus.parametrize_precision
def test_single_gpu_matches_transformers(tmp_path, precision):
    assert_infer_matches_transformers(tmp_path, 0, f"--device cuda {precision}", (), precision)


@pytest.mark.gpu_smoke_case("fp32")
@gpus.parametrize_precision
def test_gpu_stage_between_cpu_stages_matches_transformers(tmp_path, precision):
    flags = "--partition 1,5,6,15,16,20"
    flags_by_rank = {1: f"--device cuda {precision}"}
    assert_infer_matches_transformers(tmp_path, 3, flags, flags_by_rank, precision)


def test_automatic_plan_on_gpu_ranks_matches_transformers(tmp_path):
    assert_infer_matches_transformers(tmp_path, 2, "--device cuda", (), "")


def profile_and_schedule(directory, flags):
    os.chdir(directory)
    main(shlex.split(f"profile --device cuda {flags}"))
    main(["schedule"])


@gpus.parametrize_precision
def test_gpu_profile_yields_a_schedule(tmp_path, precision):
    flags = f"{create_tiny_classifier().flags} {precision}"
    run_on_ranks(0, profile_and_schedule, tmp_path, flags, seconds=500)
    (stage,) = yaml.safe_load((tmp_path / "schedule.yml").read_text())
    assert list(stage.values()) == [[1, 20]]
