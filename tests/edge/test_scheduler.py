"""The scheduler against brute force, and the `schedule` command on files in PipeEdge's format."""

import itertools
import math
import random
import subprocess
import sys

import pytest
import yaml

from megatron_ext.cli.main import main
from megatron_ext.edge.partition.scheduler import DeviceType, Workload, find_best_plan
from megatron_ext.utils.errors import UserError


def create_random_problem(rng):
    layer_count = rng.randint(1, 7)
    names = "abc"[: rng.randint(1, 3)]
    draw_number = rng.choice([rng.randint, rng.uniform])  # Integers produce ties.
    activation_bytes = [draw_number(0, 4) for _ in range(layer_count + 1)]
    weight_bytes = [draw_number(0, 9) for _ in range(layer_count)]
    transfer_bytes = [size * draw_number(1, 3) for size in activation_bytes]
    device_types = [
        DeviceType(
            name,
            hosts=[f"{name}{index}" for index in range(1 if name == "a" else rng.randint(0, 2))],
            memory_bytes=draw_number(10, 70),
            layer_seconds=[draw_number(0, 9) for _ in range(layer_count)],
            bandwidths={peer: draw_number(1, 4) / 2 for peer in names},
            overhead_seconds=draw_number(0, 3),
        )
        for name in names
    ]
    workload = Workload(weight_bytes, activation_bytes, transfer_bytes)
    return workload, device_types, rng.choice([None, device_types[0]])


def compute_reference_bottleneck(workload, data_type, stage_types, boundaries):
    durations = []
    for index, device_type in enumerate(stage_types):
        start, stop = boundaries[index : index + 2]
        buffer_bytes = (3 if start else 1) * workload.activation_bytes[start]
        buffer_bytes += 3 * workload.activation_bytes[stop]
        if sum(workload.weight_bytes[start:stop]) + buffer_bytes > device_type.memory_bytes:
            return math.inf
        durations.append(sum(device_type.layer_seconds[start:stop]) + device_type.overhead_seconds)
        if index:
            bandwidth = stage_types[index - 1].bandwidths[device_type.name]
            durations.append(workload.transfer_bytes[start] / bandwidth)
    for end in (0, -1):
        if data_type and stage_types[end] is not data_type:
            bandwidth = data_type.bandwidths[stage_types[end].name]
            durations.append(workload.transfer_bytes[end] / bandwidth)
    return max(durations)


def search_exhaustively(workload, device_types, data_type):
    """Return the smallest bottleneck, and the fewest devices that achieve it."""
    devices = [device_type for device_type in device_types for _ in device_type.hosts]
    layer_count = len(workload.weight_bytes)
    candidates = []
    for device_count in range(1, len(devices) + 1):
        for stage_types, inner_boundaries in itertools.product(
            itertools.permutations(devices, device_count),
            itertools.combinations(range(1, layer_count), device_count - 1),
        ):
            boundaries = [0, *inner_boundaries, layer_count]
            bottleneck = compute_reference_bottleneck(workload, data_type, stage_types, boundaries)
            candidates.append((round(bottleneck, 9), device_count))
    return min(candidates)


def test_plan_matches_brute_force_bottleneck_and_device_count():
    rng = random.Random(0)
    infeasible_count = 0
    stage_counts = set()
    for _ in range(400):
        workload, device_types, data_type = create_random_problem(rng)
        data_type_name = data_type and data_type.name
        expected_bottleneck, expected_count = search_exhaustively(workload, device_types, data_type)
        if expected_bottleneck == math.inf:
            with pytest.raises(UserError, match="No partition fits"):
                find_best_plan(workload, device_types, data_type_name)
            infeasible_count += 1
            continue
        plan = find_best_plan(workload, device_types, data_type_name)
        types_by_host = {host: entry for entry in device_types for host in entry.hosts}
        stage_types = [types_by_host[stage.host] for stage in plan]
        boundaries = [0, *(stage.last_layer for stage in plan)]
        assert [stage.first_layer - 1 for stage in plan] == boundaries[:-1]
        assert boundaries[-1] == len(workload.weight_bytes)
        assert len({stage.host for stage in plan}) == len(plan) == expected_count
        bottleneck = compute_reference_bottleneck(workload, data_type, stage_types, boundaries)
        assert bottleneck == pytest.approx(expected_bottleneck, rel=1e-6)
        stage_counts.add(len(plan))
    assert infeasible_count
    assert stage_counts >= {1, 2, 3, 4}


def test_too_many_device_types_are_rejected_before_searching():
    names = [f"t{index}" for index in range(40)]
    device_types = [DeviceType(n, [n], 1, [1] * 48, dict.fromkeys(names, 1)) for n in names]
    with pytest.raises(UserError, match="40 devices of 40 types"):
        find_best_plan(Workload([0] * 48, [0] * 49, [0] * 49), device_types)


PROFILE_FILES = {
    "models.yml": """
Empty: {layers: 0, mem_MB: [], parameters_in: 0, parameters_out: []}
toy:
  layers: 8
  mem_MB: [10, 10, 10, 10, 10, 10, 10, 10]
  parameters_in: 100
  parameters_out: [8192, 4096, 20480, 4096]
""",
    "device_types.yml": """
Empty:
  bw_Mbps: 0
  mem_MB: 0
  model_profiles:
slow:
  bw_Mbps: 1000
  mem_MB: 2048
  model_profiles:
    toy:
    - {batch_size: 8, dtype: torch.float32, time_s: [3, 3, 3, 3, 3, 3, 3, 3]}
fast:
  bw_Mbps: 1000
  mem_MB: 2048
  model_profiles:
    toy:
    - {batch_size: 8, dtype: torch.float32, time_s: [1, 1, 1, 1, 1, 1, 1, 1e0]}
""",
    "devices.yml": "Empty: []\nslow:\n- no\nfast:\n- 007\n",
}


@pytest.fixture
def run_schedule(tmp_path, monkeypatch):
    """Runs `schedule` on `PROFILE_FILES` after a text replacement; returns layers per host."""
    monkeypatch.chdir(tmp_path)

    def run_command(*flags, replacement=("", "")):
        for name, text in PROFILE_FILES.items():
            (tmp_path / name).write_text(text.replace(*replacement))
        main(["schedule", "--load", "toy", *flags])
        stages = yaml.safe_load((tmp_path / "schedule.yml").read_text())
        return {host: last - first + 1 for stage in stages for host, (first, last) in stage.items()}

    return run_command


def test_slow_device_gets_fewer_layers_and_host_names_stay_strings(run_schedule, capsys):
    assert run_schedule() == {"007": 6, "no": 2}
    assert "Predicted: 1.3 inputs/s" in capsys.readouterr().out


def test_slow_link_is_used_only_with_quantization(run_schedule):
    replacement = ("bw_Mbps: 1000", "bw_Mbps: 0.1")  # The smallest activation then takes 10 s.
    assert run_schedule(replacement=replacement) == {"007": 8}
    assert run_schedule("--quant", "8", replacement=replacement) == {"007": 6, "no": 2}


def test_device_type_without_profile_is_skipped(run_schedule, capsys):
    assert run_schedule(replacement=("fast:\n- ", "quick:\n- ")) == {"no": 8}
    assert "Skipping device type quick" in capsys.readouterr().out


def test_memory_limit_reduces_layers_on_fast_device(run_schedule):
    assert run_schedule(replacement=("2048", "55")) == {"007": 5, "no": 3}


@pytest.mark.parametrize(
    ("flags", "replacement", "message"),
    [
        ([], ("2048", "35"), r"weights take 80.0 MB.*1 x 35.0 MB \(slow\)"),
        ([], ("[3, 3, ", "["), "slow requires .* each of the 8 layers of toy; it has 6"),
        ([], ("[3, 3, ", "[3, -3, "), "slow requires time_s"),
        ([], ("mem_MB: 2048", "mem_MB: 2 GB"), "slow requires mem_MB"),
        ([], ("layers: 8", "layers: 9"), "9 layers, but 8 values"),
        ([], ("slow:\n- ", "slow: "), "slow must be a list"),
        ([], ("toy:\n  layers", "toy:\n\tlayers"), "models.yml is not valid YAML.*line 4"),
        (["--load", "other"], ("", ""), "a model in models.yml: Empty, toy"),
        (["--micro-batch-size", "4"], ("", ""), "Available profiles: float32 at 8"),
        (["--devices-file", "absent.yml"], ("", ""), "Cannot read absent.yml"),
        (["--output", "models.yml"], ("", ""), "would overwrite"),
    ],
)
def test_invalid_files_and_flags_are_rejected(run_schedule, tmp_path, flags, replacement, message):
    with pytest.raises(SystemExit, match=message):
        run_schedule(*flags, replacement=replacement)
    assert not (tmp_path / "schedule.yml").exists()


def test_schedule_command_does_not_import_torch():
    code = "import sys, megatron_ext.cli.commands.schedule; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
