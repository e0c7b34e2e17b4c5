"""Parsing and validation of --partition, --schedule, --rank-order, --hosts and --quant."""

import pytest

from megatron_ext.base.inference_config import PlacementConfig
from megatron_ext.edge.partition.placement import parse_explicit_placement
from megatron_ext.utils.errors import UserError


@pytest.mark.parametrize(
    ("rank_hosts", "settings", "expected_ranks"),
    [
        (["b", "a"], {}, [1, 0]),
        (["x", "x"], {}, [0, 1]),
        (["x", "x"], {"hosts": "b, a"}, [1, 0]),
        (["a", "b", "c"], {"rank_order": "2,0"}, [2, 0]),
    ],
)
def test_schedule_hosts_are_mapped_to_ranks(tmp_path, rank_hosts, settings, expected_ranks):
    (tmp_path / "plan.yml").write_text("- a: [1, 3]\n- b: [4, 8]\n")
    config = PlacementConfig(schedule=tmp_path / "plan.yml", **settings)
    stages = parse_explicit_placement(config, 8, rank_hosts)
    assert stages == [(expected_ranks[0], 1, 3, 0), (expected_ranks[1], 4, 8, 0)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": "1,20,25,48"}, "gap: no stage runs layers 21 to 24"),
        ({"partition": "2,48"}, "gap: no stage runs layer 1"),
        ({"partition": "1,24,25,47"}, "gap: no stage runs layer 48.*1 to 48"),
        ({"partition": "1,24,22,48"}, "overlap: two stages run layers 22 to 24"),
        ({"partition": "0,23,24,47"}, "from layer 0 to layer 23"),
        ({"partition": "1,24,25,96"}, "from layer 25 to layer 96.*1 to 48"),
        ({"partition": "1,24,25"}, "a first and a last layer"),
        ({"partition": "1-24,25-48"}, "comma-separated non-negative integers"),
        ({"partition": "1,1,2,2,3,48"}, "3 stages, but the job has 2"),
        ({"partition": "1,24,25,48", "rank_order": "1,1"}, "a distinct rank, from 0 to 1"),
        ({"partition": "1,24,25,48", "rank_order": "0,2"}, "a distinct rank, from 0 to 1"),
        ({"partition": "1,24,25,48", "quant": "8,8,0"}, "3 values for 2 stage"),
        ({"quant": "32"}, "from 1 to 16 bits"),
        ({"quant": "8,0"}, "requires --partition"),
        ({"rank_order": "1,0"}, "--partition"),
        ({"schedule": "- a: [1, 24]\n- a: [25, 48]"}, "2 stage.* on a, but the ranks are on a, b"),
        ({"schedule": "- a: [1, 24]\n- b: [26, 48]"}, "gap: no stage runs layer 25"),
        ({"schedule": "- a: [1, 24]\n- b: 25"}, "stage 2 must have the form"),
        ({"schedule": "- a: [1, 24]\n- c: [25, 48]"}, "1 stage.* on c"),
        ({"schedule": "- x: [1, 8]\n- y: [9, 9]\n- z: [10, 48]"}, "3 stages, but the job has 2"),
        ({"schedule": "[]"}, "stage 1 must have the form"),
    ],
)
def test_invalid_placement_is_rejected_with_the_offending_values(tmp_path, settings, message):
    if "schedule" in settings:
        (tmp_path / "plan.yml").write_text(settings["schedule"])
        settings = {"schedule": tmp_path / "plan.yml"}
    with pytest.raises(UserError, match=message):
        parse_explicit_placement(PlacementConfig(**settings), 48, ["a", "b"])


@pytest.mark.parametrize(
    ("quant", "partition", "expected_bits", "has_warning"),
    [("2", None, [0], True), ("2", "1,4,5,8", [2, 0], False), ("0", None, [0], False)],
)
def test_quantization_without_a_second_stage_logs_a_warning(
    quant, partition, expected_bits, has_warning, capsys
):
    config = PlacementConfig(quant=quant, partition=partition)
    stages = parse_explicit_placement(config, 8, ["host"] * len(expected_bits))
    assert [stage.quantization_bits for stage in stages] == expected_bits
    assert (f"--quant {quant} has no effect" in capsys.readouterr().out) == has_warning
