"""`infer`, `profile` and `schedule` on real ranks, against `transformers`."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch
import yaml

from megatron_ext.base.inference_config import InputConfig, PlacementConfig, ShardConfig
from megatron_ext.cli.main import main
from megatron_ext.edge import infer
from megatron_ext.edge.partition import profiler
from megatron_ext.edge.partition.measurement import RankMeasurement, create_plan
from megatron_ext.edge.partition.scheduler import Workload
from megatron_ext.edge.results import serialize_row
from megatron_ext.utils import progress
from tests.helpers.inference import (
    LABELS,
    assert_column_matches,
    create_tiny_classifier,
    launch_infer,
    read_rows,
    run_infer,
)
from tests.helpers.ranks import run_on_ranks


def run_infer_logging_progress(flags, flags_by_rank):
    progress._LOG_INTERVAL_SECONDS = 0
    run_infer(flags, flags_by_rank)


@pytest.mark.parametrize(
    ("world_size", "data_rank", "flags"),
    [
        (0, 0, ""),
        (3, 0, "--partition 1,1,2,7,8,20 --micro-batch-size 7"),
        (3, 1, "--partition 1,5,6,17,18,20 --rank-order 2,1,0 --micro-batch-size 1"),
        (2, 0, "--partition 1,19,20,20 --rank-order 1,0"),
        (4, 2, "--partition 1,10,11,20 --rank-order 3,0 --micro-batch-size 16"),
    ],
    ids=["single process", "first stage", "middle stage", "last stage", "no stage, one idle rank"],
)
def test_logits_match_transformers_for_any_data_rank(tmp_path, world_size, data_rank, flags):
    case = create_tiny_classifier()
    output_path = tmp_path / "new" / "out.jsonl"
    output = launch_infer(
        world_size,
        f"--load {case.model_directory} --data-rank {data_rank}",
        {data_rank: f"--input {case.input_path} --output {output_path} {flags}"},
        run_infer_logging_progress,
    )
    rows = read_rows(output_path)
    assert {tuple(row) for row in rows} == {("label", "probabilities", "logits")}
    assert_column_matches(rows, "probabilities", case.expected_logits.softmax(1))
    assert_column_matches(rows, "logits", case.expected_logits)
    assert [row["label"] for row in rows] == [LABELS[i] for i in case.expected_logits.argmax(1)]
    for expected_text in ("Accuracy: 75.00%, 45 of 60", "The bottleneck is", "Running: 100%"):
        assert output.count(expected_text) == 1
    assert list(output_path.parent.iterdir()) == [output_path]


def test_usable_memory_respects_cgroup_limit(tmp_path, monkeypatch):
    limit_file = tmp_path / "memory.max"
    monkeypatch.setattr(profiler, "_CGROUP_MEMORY_LIMIT_FILES", [limit_file, tmp_path / "absent"])
    arguments = ShardConfig(load=""), torch.device("cpu"), 2
    limit_file.write_text(f"{2 * psutil.Process().memory_info().rss + 10**8}\n")
    assert profiler.get_usable_memory(*arguments) == pytest.approx(0.4e8, rel=0.1)
    limit_file.write_text("max\n")
    assert profiler.get_usable_memory(*arguments) > 0.5e8


def test_automatic_plan_respects_each_rank_memory_limit(tmp_path):
    case = create_tiny_classifier()
    output_path = tmp_path / "out.jsonl"
    # The weights take 1 MB, so the plan requires both rank 1 and rank 2.
    flags_by_rank = {0: "--memory-mb 0", 1: "--memory-mb 0.85", 2: "--memory-mb 0.85"}
    flags = f"{case.flags} --output {output_path} --micro-batch-size 1"
    output = launch_infer(3, flags, flags_by_rank)
    assert re.search(r"--partition 1,\d+,\d+,20 --rank-order (1,2|2,1)\n", output), output
    assert_column_matches(read_rows(output_path), "logits", case.expected_logits)


def test_automatic_plan_accounts_for_each_rank_dtype(tmp_path):
    flags = f"{create_tiny_classifier().flags} --output {tmp_path / 'out'} --micro-batch-size 1"
    output = launch_infer(2, flags, {0: "--memory-mb 0", 1: "--memory-mb 0.7 --bf16"})
    assert "--partition 1,20 --rank-order 1" in output


WORKLOAD = Workload([0] * 24, [0] * 25, [1] + [100] * 23 + [1])


def test_plan_avoids_rank_with_slow_links():
    bandwidths = [[1e6, 1e6, 1], [1e6, 1e6, 1], [1, 1, 1]]
    plan = create_plan(WORKLOAD, [RankMeasurement(1, [1] * 24, row) for row in bandwidths], 0)
    assert {stage.host: stage.compute_seconds for stage in plan} == {"0": 12, "1": 12}


def test_plan_divides_layers_evenly_between_ranks_of_similar_speed():
    measurements = [RankMeasurement(1, [seconds] * 24, [1e6] * 2) for seconds in (1.06, 1)]
    plan = create_plan(WORKLOAD, measurements, 0)
    assert [stage.host for stage in plan] == ["0", "1"]
    assert [stage.compute_seconds for stage in plan] == pytest.approx([12 * 1.03] * 2)


def test_plan_groups_sixteen_ranks_by_speed():
    measurements = [RankMeasurement(1, [2 - rank % 2] * 24, [1e6] * 16) for rank in range(16)]
    plan = create_plan(WORKLOAD, measurements, 3)
    assert len({stage.host for stage in plan}) == 16
    assert {stage.compute_seconds for stage in plan} == {2}


def infer_exact_then_quantized(model_directory, texts):
    """Run two jobs in one process; return each one's rows and the bytes between its stages."""
    results = []
    for quant in ["0,0", "8,0"]:
        rows = []
        placement = PlacementConfig(partition="1,10,11,20", quant=quant)
        input_config = InputConfig(micro_batch_size=9)
        report = infer(model_directory, iter(texts), rows.extend, placement, input_config)
        results.append((rows, report and report.statistics.link_bytes[1]))
    return results


def test_callback_receives_rows_and_8_bit_quantization_sends_a_quarter_of_the_bytes():
    case = create_tiny_classifier()
    data_rank_results, worker_results = run_on_ranks(
        2, infer_exact_then_quantized, case.model_directory, case.texts
    )
    (exact_rows, exact_bytes), (quantized_rows, quantized_bytes) = data_rank_results
    assert worker_results == [([], None)] * 2
    assert_column_matches(exact_rows, "logits", case.expected_logits)
    tolerance = 0.05 * case.expected_logits.abs().max()
    assert_column_matches(quantized_rows, "logits", case.expected_logits, tolerance)
    assert quantized_rows != exact_rows
    assert 3.7 < exact_bytes / quantized_bytes < 4


def infer_from_delayed_generator(model_directory, texts):
    """Return the row count, the most inputs read ahead of the results, and the statistics."""
    rows = []
    read_ahead_counts = []

    def generate_texts():
        time.sleep(3)
        for index, text in enumerate(texts * 3):
            read_ahead_counts.append(index - len(rows))
            yield text

    report = infer(
        model_directory,
        generate_texts(),
        rows.extend,
        PlacementConfig(partition="1,4,5,20"),
        InputConfig(micro_batch_size=1),
        timeout=timedelta(seconds=2),
    )
    return len(rows), max(read_ahead_counts, default=0), report and report.statistics


def test_slow_input_causes_no_timeout_and_read_ahead_is_bounded():
    case = create_tiny_classifier()
    results = run_on_ranks(3, infer_from_delayed_generator, case.model_directory, case.texts)
    row_count, max_read_ahead, statistics = results[0]
    assert row_count == 180
    assert max_read_ahead <= 7
    reading = statistics.utilizations[0]
    assert reading.name == "rank 0, reading"
    assert reading.busy_fraction * statistics.seconds > 3


def profile_hosts_and_schedule(directory, flags):
    os.chdir(directory)
    for host_flags in ["old --device-type pi", "old --bandwidth-mbps 1e5", "new"]:
        main(shlex.split(f"profile --device cpu {flags} --hosts {host_flags} --memory-mb 0.85"))
    main(["schedule"])
    with pytest.raises(SystemExit, match="times the size of the current ones"):
        main(shlex.split(f"profile --device cpu {flags} --hosts third --seq-length 5"))


def test_profile_files_yield_a_schedule_that_infer_runs(tmp_path):
    case = create_tiny_classifier()
    flags = f"{case.flags} --micro-batch-size 1"
    run_on_ranks(0, profile_hosts_and_schedule, tmp_path, flags)
    models, device_types, devices = (
        yaml.safe_load((tmp_path / f"{name}.yml").read_text())
        for name in ("models", "device_types", "devices")
    )
    assert devices == {"pi": [], "old": ["old"], "new": ["new"]}
    assert list(device_types["new"]) == ["mem_MB", "bw_Mbps", "model_profiles"]
    assert (device_types["old"]["bw_Mbps"], device_types["new"]["bw_Mbps"]) == (1e5, 1000)
    (profile,) = device_types["new"]["model_profiles"][str(case.model_directory)]
    assert list(profile) == ["dtype", "batch_size", "time_s"]
    assert (profile["dtype"], profile["batch_size"]) == ("torch.float32", 1)
    assert len(profile["time_s"]) == 20
    assert min(profile["time_s"]) > 0
    model = models[str(case.model_directory)]
    assert list(model) == ["layers", "parameters_in", "parameters_out", "mem_MB"]
    mean_token_count = sum(len(text.split()) + 2 for text in case.texts) / 60
    expected_counts = [64 * mean_token_count * multiple for multiple in (2, 1, 5, 1)] * 4
    assert model["parameters_out"][:16] == pytest.approx(expected_counts, rel=0.01)
    file_megabytes = (case.model_directory / "model.safetensors").stat().st_size / 2**20
    assert sum(model["mem_MB"]) == pytest.approx(file_megabytes, rel=0.02)

    output_path = tmp_path / "out.jsonl"
    schedule_flags = f"--schedule {tmp_path / 'schedule.yml'} --hosts new,spare,old"
    output = launch_infer(3, f"{flags} --output {output_path} {schedule_flags}")
    assert set(re.findall(r"^  rank (\d), layers", output, re.MULTILINE)) == {"0", "2"}
    assert_column_matches(read_rows(output_path), "logits", case.expected_logits)


def test_serialized_row_round_trips_float32_values_and_arbitrary_strings():
    rng = random.Random(0)
    values = torch.tensor([rng.gauss(0, 1) * 10 ** rng.randint(-44, 37) for _ in range(2000)])
    row = {"file": 'ü "%s" \udcff]}.png', "label": "[]", "logits": [*values.tolist(), 1.0]}
    parsed_row = json.loads(serialize_row(row).encode())
    assert torch.equal(torch.tensor(parsed_row.pop("logits")), torch.tensor(row.pop("logits")))
    assert parsed_row == row


def test_list_models_prints_layer_counts(capsys):
    run_infer("--list-models")
    assert re.search(r"bert-large-uncased +96 layers", capsys.readouterr().out)


@pytest.mark.parametrize(
    "command", ["infer --help", "infer --list-models", "profile --help", "schedule --help"]
)
def test_informational_commands_do_not_import_torch(command):
    argv = [sys.executable, "-X", "importtime", "-m", "megatron_ext", *command.split()]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert process.stdout
    assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)
