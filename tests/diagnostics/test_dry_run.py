"""Memory per rank, as measured by the allocator and as predicted by `--dry-run`."""

import functools
import platform
import re
import resource

import pytest

from tests.helpers.ranks import launch_ranks, run_on_ranks
from tests.helpers.runs import DROPOUT, create_tiny_flags, get_error_message, pretrain_bert

if platform.libc_ver()[0] != "glibc":
    pytest.skip("measures with glibc's allocator", allow_module_level=True)

from benchmarks.layout_memory import measure, predict_peak_memory

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"
MODEL_FLAGS = (
    f"--num-layers 12 --hidden-size 128 --micro-batch-size 4 --global-batch-size 16 {DROPOUT}"
)
RECOMPUTE = "--recompute-granularity full"
DISTRIBUTED_OPTIMIZER = "--use-distributed-optimizer"


@pytest.fixture(scope="module")
def measure_layout(corpus):
    @functools.cache
    def measure_cached(world_size, layout):
        return run_on_ranks(
            world_size, measure, create_tiny_flags(corpus, f"{MODEL_FLAGS} {layout}")
        )

    return measure_cached


def get_dry_run_output(flags):
    outcome = launch_ranks(0, pretrain_bert, create_tiny_flags("", f"--dry-run {flags}"))
    assert outcome.exit_codes == [0], outcome.output
    return outcome.output


@pytest.mark.parametrize(
    ("layout", "category"),
    [(TENSOR_2, "state"), (PIPELINE_2, "state"), (DISTRIBUTED_OPTIMIZER, "adam")],
)
def test_two_ranks_each_use_half_the_memory(measure_layout, layout, category):
    for rank in measure_layout(2, layout):
        assert rank[category] / measure_layout(1, "")[0][category] == pytest.approx(0.5, abs=0.05)


def test_recomputation_reduces_activation_memory_fourfold(measure_layout):
    assert (
        measure_layout(1, "")[0]["activations"]
        > 4 * measure_layout(1, RECOMPUTE)[0]["activations"]
        > 0
    )


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (1, RECOMPUTE),
        (2, TENSOR_2),
        (2, PIPELINE_2),
        (2, DISTRIBUTED_OPTIMIZER),
        (2, "--use-torch-fsdp2"),
    ],
)
def test_dry_run_predicts_peak_memory_of_each_rank(corpus, measure_layout, world_size, layout):
    predicted = predict_peak_memory(
        world_size, create_tiny_flags(corpus, f"{MODEL_FLAGS} {layout}")
    )
    assert predicted == pytest.approx(
        [rank["peak"] for rank in measure_layout(world_size, layout)], rel=0.15
    )


def test_stage_sizes_communication_volume_and_pipeline_bubble_match_formulas(corpus):
    sizes = "--num-layers 24 --hidden-size 128 --global-batch-size 64 --micro-batch-size 4"
    output = get_dry_run_output(
        f"{sizes} {PIPELINE_2} --world-size 4 --vocab-size 128 --data-path absent"
    )
    stages = re.findall(r"^\d +\d-\d +(\d+) +([\d,]+)$", output, re.MULTILINE)
    layer_count, parameter_count = (int(field.replace(",", "")) for field in stages[0])
    assert layer_count + int(stages[1][0]) == 24
    assert parameter_count == layer_count * (12 * 128**2 + 13 * 128) + (128 + 32 + 2) * 128
    *_, tensor_mib, pipeline_mib, data_mib = re.findall(
        r"([\d.]+) MiB", re.search(r"\n0-1 .*", output)[0]
    )
    # Pipeline: the hidden states of eight micro-batches, plus the tied word embedding's gradient.
    # Data: one all-reduce of the gradients over two ranks.
    expected = [0, 4 * (8 * 4 * 32 * 128 + 128 * 128) / 2**20, 4 * parameter_count / 2**20]
    assert [float(tensor_mib), float(pipeline_mib), float(data_mib)] == pytest.approx(
        expected, abs=0.01
    )
    idle_percent = float(re.search(r"idle share: ([\d.]+)%", output)[1])
    assert 100 / 9 <= idle_percent < 100 / 9 + 4  # a bubble of 1/9, plus stage imbalance


def test_only_layouts_that_fit_in_device_memory_are_ranked():
    output = get_dry_run_output(
        "--hidden-size 1024 --vocab-size 128 --world-size 2 --device-memory 0.6"
    )
    assert "This layout does not fit" in output
    ranked = re.findall(r"^([\d.]+)x +([\d.]+) MiB .* (--tensor.*)$", output, re.MULTILINE)
    times, peaks, layouts = zip(*ranked, strict=True)
    assert list(times) == sorted(times, key=float)
    assert max(map(float, peaks)) < 0.6 * 1024
    assert any(TENSOR_2 in layout for layout in layouts)
    assert any(PIPELINE_2 in layout for layout in layouts)


def test_world_size_not_divisible_by_model_parallel_size_is_rejected():
    assert "--world-size 3 must be" in get_error_message(
        0, "", f"--dry-run {TENSOR_2} --world-size 3"
    )


def simulate_27b_model_on_512_ranks():
    flags = (
        "--num-layers 32 --hidden-size 8448 --num-attention-heads 64 --seq-length 512 --bf16 "
        "--micro-batch-size 2 --global-batch-size 512 --tensor-model-parallel-size 8 --device cuda "
        f"--pipeline-model-parallel-size 2 --sequence-parallel {DISTRIBUTED_OPTIMIZER} "
        "--world-size 512"
    )
    initial_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(SystemExit) as exit_info:
        pretrain_bert(create_tiny_flags("", f"--dry-run {flags}"))
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return exit_info.value.code, (peak_kib - initial_kib) * 1024


def test_27b_model_is_simulated_on_512_fake_ranks_without_allocating():
    outcome = launch_ranks(0, simulate_27b_model_on_512_ranks)
    assert outcome.exit_codes == [0], outcome.output
    exit_code, rss_growth_bytes = outcome.results[0]
    assert not exit_code
    assert rss_growth_bytes < 2**29
    parameter_counts = re.findall(r"^\d +\d+-\d+ +\d+ +([\d,]+)$", outcome.output, re.MULTILINE)
    # Each stage has 256 ranks. The heads' two dense layers are replicated on all 8 tensor ranks.
    total = 256 * sum(int(count.replace(",", "")) for count in parameter_counts)
    assert total == pytest.approx((32 * 12 + 2 * 8) * 8448**2 + 2 * 30522 * 8448, rel=0.01)
