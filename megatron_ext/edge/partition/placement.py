"""The assignment of layer ranges to ranks, from --partition, --schedule or a computed plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from megatron_ext.base.inference_config import PlacementConfig, parse_comma_list, parse_integers
from megatron_ext.edge.partition.schedule_file import read_schedule
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

type LayerRange = tuple[int, int]  # The first and the last layer, counted from 1.


class StagePlacement(NamedTuple):
    """One pipeline stage. Layer numbers start at 1, and are inclusive."""

    rank: int
    first_layer: int
    last_layer: int
    quantization_bits: int  # Bits per value of the stage's output; 0 disables quantization.

    def to_json(self) -> dict[str, int]:
        """Return the representation of this stage in a message header."""
        return {
            "rank": self.rank,
            "first_layer": self.first_layer,
            "last_layer": self.last_layer,
            "bits": self.quantization_bits,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Deserialize a record that `to_json` created."""
        return cls(record["rank"], record["first_layer"], record["last_layer"], record["bits"])


def parse_explicit_placement(
    config: PlacementConfig, layer_count: int, rank_hosts: Sequence[str]
) -> list[StagePlacement]:
    """Validate and return the stages that --partition or --schedule specifies.

    Args:
        config: The placement flags.
        layer_count: The model's layer count.
        rank_hosts: The host name of each rank.

    Returns:
        The stages in pipeline order. If neither flag is set, a single-rank job gets one stage with
        all layers. A multi-rank job gets an empty list, and the caller must compute a plan.
    """
    world_size = len(rank_hosts)
    if config.schedule:
        flag_text = f"--schedule {config.schedule}"
        stages = read_schedule(config.schedule)
        stage_hosts = [stage.host for stage in stages]
        layer_ranges = [(stage.first_layer, stage.last_layer) for stage in stages]
        if config.hosts or (config.rank_order is None and set(stage_hosts) & set(rank_hosts)):
            ranks = _match_hosts_to_ranks(config, stage_hosts, rank_hosts)
        else:
            ranks = _parse_rank_order(config, flag_text, len(stages), world_size)
            assignments = ", ".join(
                f"rank {rank} for {host}" for rank, host in zip(ranks, stage_hosts, strict=True)
            )
            logger.info(
                f"Using {assignments}. Pass --hosts or --rank-order to override.", extra=ANY_RANK
            )
    elif config.partition is not None:
        flag_text = f"--partition {config.partition}"
        layer_numbers = parse_integers("--partition", config.partition)
        if len(layer_numbers) % 2:
            raise UserError(f"{flag_text} must list a first and a last layer for each stage.")
        layer_ranges = list(zip(layer_numbers[::2], layer_numbers[1::2], strict=True))
        ranks = _parse_rank_order(config, flag_text, len(layer_ranges), world_size)
    elif world_size == 1:
        return create_placements(config, [0], [(1, layer_count)])
    else:
        return []
    if problem := _find_coverage_error(layer_ranges, layer_count):
        raise UserError(
            f"{flag_text} {problem}. The stages must run layers 1 to {layer_count}, in order."
        )
    return create_placements(config, ranks, layer_ranges)


def create_placements(
    config: PlacementConfig, ranks: Sequence[int], layer_ranges: Sequence[LayerRange]
) -> list[StagePlacement]:
    """Combine each stage's rank and layer range with its bit width from --quant."""
    stage_count = len(layer_ranges)
    stage_bits = config.quantization_bits
    if len(stage_bits) == 1:
        stage_bits = [*stage_bits * (stage_count - 1), 0]
    if len(stage_bits) != stage_count:
        raise UserError(
            f"--quant {config.quant} has {len(stage_bits)} values for {stage_count} stage(s). Pass "
            "one value per stage, or a single value for every stage boundary."
        )
    if any(config.quantization_bits) and not any(stage_bits):
        logger.warning(
            f"--quant {config.quant} has no effect, and the results are exact: only activations "
            "sent between stages are quantized, and this job has one stage. To measure its "
            "effect, start two ranks and pass --partition.",
            extra=ANY_RANK,
        )
    return [
        StagePlacement(rank, *layer_range, bits)
        for rank, layer_range, bits in zip(ranks, layer_ranges, stage_bits, strict=True)
    ]


def _find_coverage_error(layer_ranges: Sequence[LayerRange], layer_count: int) -> str | None:
    """Describe the first invalid range, gap or overlap in `layer_ranges`, or return None."""
    previous_last = 0
    for first, last in layer_ranges:
        if not 1 <= first <= last <= layer_count:
            return f"has an invalid stage from layer {first} to layer {last}"
        if first > previous_last + 1:
            return f"leaves a gap: no stage runs {_format_layers(previous_last + 1, first - 1)}"
        if first <= previous_last:
            overlap = _format_layers(first, min(previous_last, last))
            return f"has an overlap: two stages run {overlap}"
        previous_last = last
    if previous_last < layer_count:
        return f"leaves a gap: no stage runs {_format_layers(previous_last + 1, layer_count)}"
    return None


def _format_layers(first: int, last: int) -> str:
    return f"layer {first}" if first == last else f"layers {first} to {last}"


def _parse_rank_order(
    config: PlacementConfig, flag_text: str, stage_count: int, world_size: int
) -> list[int]:
    if stage_count > world_size:
        raise UserError(
            f"{flag_text} has {stage_count} stages, but the job has {world_size} rank(s). Start "
            f"{stage_count} ranks, with torchrun or with --rank, --world-size and --address."
        )
    if config.rank_order is None:
        return list(range(stage_count))
    ranks = parse_integers("--rank-order", config.rank_order)
    # As in PipeEdge, additional entries are allowed, and name idle ranks.
    if len(ranks) < stage_count or len(set(ranks)) < len(ranks) or max(ranks) >= world_size:
        raise UserError(
            f"--rank-order {config.rank_order} must list a distinct rank, from 0 to "
            f"{world_size - 1}, for each of the {stage_count} stage(s)."
        )
    return ranks[:stage_count]


def _match_hosts_to_ranks(
    config: PlacementConfig, stage_hosts: list[str], rank_hosts: Sequence[str]
) -> list[int]:
    hosts = parse_comma_list(config.hosts) if config.hosts else list(rank_hosts)
    if len(hosts) != len(rank_hosts):
        raise UserError(
            f"--hosts {config.hosts} must list one name for each of the job's {len(rank_hosts)} "
            "rank(s)."
        )
    ranks: list[int] = []
    for stage_host in stage_hosts:
        unassigned_ranks = [
            rank for rank, host in enumerate(hosts) if host == stage_host and rank not in ranks
        ]
        if not unassigned_ranks:
            raise UserError(
                f"--schedule {config.schedule} has {stage_hosts.count(stage_host)} stage(s) on "
                f"{stage_host}, but the ranks are on {', '.join(hosts)}. Start one rank per stage, "
                "or name the ranks with --hosts."
            )
        ranks.append(unassigned_ranks[0])
    return ranks
