"""Configuration of sharded inference, device profiling and scheduling."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_ext.base.finetune_config import PredictionOverrides
from megatron_ext.base.flags import Config, flag
from megatron_ext.base.load_config import QuantizableLoadConfig
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_json_lines_name
from megatron_ext.utils.launchers import translate_launcher_environment

MAX_QUANTIZATION_BITS = 16


@dataclass(frozen=True, kw_only=True)
class ShardConfig(QuantizableLoadConfig):
    """Per-rank options: the model, the device and the memory limit."""

    weights_file: Path | None = flag(None, "Local weights file of a torchvision model")
    device: Literal["cpu", "cuda"] | None = flag(
        None, "Device to compute on (default: cuda if available)"
    )
    memory_mb: float | None = flag(
        None, "Memory limit of this rank's stage, in MB (default: 80% of free memory)", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class InputConfig(Config):
    """Input options of the data rank: path, record fields, truncation and micro-batch size."""

    input: Path | None = flag(None, "Record file, or directory of images")
    text_keys: tuple[str, ...] = flag(
        (),
        "Field or column of the text, or two for a text pair; column numbers start at 1 (default: "
        "the classifier's training keys, or text)",
    )
    label_key: str | None = flag(
        None,
        "Field or column of the true label (default: the classifier's training key, or label, if "
        "the file has it)",
    )
    id_key: str | None = flag(None, "Field or column to copy to each output row as id")
    seq_length: int | None = flag(
        None,
        "Truncate texts to this many tokens (default: the classifier's training length, or the "
        "model's maximum)",
        minimum=1,
    )
    micro_batch_size: int | None = flag(
        None, "Inputs per micro-batch (default: chosen by device type)", minimum=1
    )
    task_overrides: PredictionOverrides = field(default_factory=PredictionOverrides)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.text_keys) > 2:
            raise UserError(
                f"--text-keys {' '.join(self.text_keys)} has {len(self.text_keys)} keys. Pass one "
                "key, or two for a text pair."
            )


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Config):
    """Output options of `infer`: the output path and --list-models."""

    output: Path | None = flag(None, "JSON Lines file to write, with one row per input")
    list_models: bool = flag(False, "List PipeEdge's model names and their layer counts, then exit")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output:
            check_json_lines_name(self.output)


@dataclass(frozen=True, kw_only=True)
class PlacementConfig(Config):
    """The assignment of layers to ranks.

    Every rank must set the same `data_rank`. The other fields are read only on the data rank.
    """

    partition: str | None = flag(
        None,
        "First and last layer of each stage, such as 1,24,25,48 (default: profile the ranks and "
        "choose automatically)",
    )
    rank_order: str | None = flag(
        None, "Rank of each stage of --partition or --schedule (default: 0,1,...)"
    )
    schedule: Path | None = flag(None, "File written by `schedule`, instead of --partition")
    hosts: str | None = flag(
        None, "Name of each rank in --schedule, such as pi,nuc (default: the ranks' host names)"
    )
    quant: str | None = flag(
        None,
        "Bits per value of each stage's output, such as 8,0, where 0 disables quantization; a "
        "single number applies to every stage boundary",
    )
    data_rank: int = flag(0, "The rank that reads the input and writes the output", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partition is not None and self.schedule:
            raise UserError("--partition and --schedule are mutually exclusive.")
        has_explicit_stages = self.partition is not None or self.schedule
        if self.rank_order is not None and not has_explicit_stages:
            raise UserError("--rank-order requires --partition or --schedule.")
        if self.hosts is not None and not self.schedule:
            raise UserError("--hosts requires --schedule. Add --schedule, or remove --hosts.")
        if self.hosts is not None and self.rank_order is not None:
            raise UserError("--hosts and --rank-order are mutually exclusive.")
        if len(self.quantization_bits) > 1 and not has_explicit_stages:
            raise UserError(
                f"--quant {self.quant} has one value per stage, so it requires --partition or "
                "--schedule. Pass a single number to quantize every stage boundary."
            )
        if max(self.quantization_bits) > MAX_QUANTIZATION_BITS:
            raise UserError(
                f"--quant {self.quant} is out of range. Choose from 1 to {MAX_QUANTIZATION_BITS} "
                "bits, or 0 to disable quantization."
            )

    @property
    def quantization_bits(self) -> list[int]:
        """The values of --quant."""
        return [0] if self.quant is None else parse_integers("--quant", self.quant)


@dataclass(frozen=True, kw_only=True)
class ProfileFiles(Config):
    """Paths of the three files that `profile` updates and `schedule` reads."""

    models_file: Path = flag(
        Path("models.yml"),
        "YAML file of each model's weight and activation sizes",
        aliases=("--sched-models-file",),
    )
    device_types_file: Path = flag(
        Path("device_types.yml"),
        "YAML file of each device type's memory, bandwidth and layer times",
        aliases=("--sched-dev-types-file",),
    )
    devices_file: Path = flag(
        Path("devices.yml"), "YAML file of each device type's hosts", aliases=("--sched-dev-file",)
    )

    @property
    def paths(self) -> tuple[Path, Path, Path]:
        """The models, device types and devices files, in that order."""
        return self.models_file, self.device_types_file, self.devices_file


@dataclass(frozen=True, kw_only=True)
class ProfileConfig(Config):
    """Options of `profile`: the device type's name, hosts and network bandwidth."""

    hosts: str | None = flag(
        None,
        "Hosts of this device type, listed once per rank, such as pi1,pi2 (default: this host)",
    )
    device_type: str | None = flag(None, "Name of the device type (default: the first host's name)")
    bandwidth_mbps: float | None = flag(
        None,
        "Network bandwidth of these hosts, in Mbit/s (default: the recorded value, or 1000)",
        minimum=0.001,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Config):
    """Options of `schedule`: profile filters, activation quantization and output path."""

    load: str | None = flag(
        None, "The model's name, as passed to `profile` (default: the only profiled model)"
    )
    dtype: str | None = flag(None, "Use only profiles of this dtype, such as bfloat16")
    micro_batch_size: int | None = flag(
        None, "Use only profiles of this micro-batch size", minimum=1
    )
    quant: int = flag(
        0,
        "Assume activations are quantized to this many bits between stages",
        minimum=0,
        maximum=MAX_QUANTIZATION_BITS,
    )
    output: Path = flag(Path("schedule.yml"), "Schedule file to write, for `infer --schedule`")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(Config):
    """Connection options, and the rendezvous of ranks that are started without a launcher."""

    rank: int | None = flag(None, "This process's rank, from 0; omit it under torchrun", minimum=0)
    world_size: int | None = flag(None, "Number of ranks; used with --rank", minimum=1)
    address: str | None = flag(
        None, "Host name or IP address of rank 0; used with --rank", aliases=("--addr",)
    )
    port: int = flag(
        29500, "Port on which rank 0 listens; used with --rank", minimum=1, maximum=65535
    )
    interface: str | None = flag(
        None,
        "Network interface to use (default: the one that routes to the other ranks)",
        aliases=("--socket-ifname",),
    )
    secret_file: Path | None = flag(
        None,
        "File with the key that all ranks share, which is created if it does not exist (default: "
        "~/.config/megatron_ext/secret)",
    )

    def export_environment(self) -> None:
        """Set the environment variables that `torchrun` would set.

        Call this method before the first log message, because the logger reads `RANK`.
        """
        values = {"--rank": self.rank, "--world-size": self.world_size, "--address": self.address}
        missing_flags = [name for name, value in values.items() if value is None]
        if len(missing_flags) == len(values):
            translate_launcher_environment()
            return
        if self.rank is None or self.world_size is None or self.address is None:
            raise UserError(
                f"Missing {' and '.join(missing_flags)}. Pass this process's rank, the number of "
                "ranks and rank 0's address together, or launch with torchrun."
            )
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise UserError(
                "torchrun assigns the ranks. Remove --rank, --world-size and --address."
            )
        if self.rank >= self.world_size:
            raise UserError(f"--rank {self.rank} must be less than --world-size {self.world_size}.")
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.world_size),
            MASTER_ADDR=self.address,
            MASTER_PORT=str(self.port),
        )


def parse_comma_list(text: str) -> list[str]:
    """Split `text` at commas, and strip the whitespace around each item."""
    return [item.strip() for item in text.split(",")]


def parse_integers(flag_name: str, text: str) -> list[int]:
    """Parse `text`, the value of `flag_name`, as comma-separated non-negative integers."""
    items = parse_comma_list(text)
    if not all(item.isdecimal() for item in items):
        raise UserError(f"{flag_name} {text} must be comma-separated non-negative integers.")
    return [int(item) for item in items]
