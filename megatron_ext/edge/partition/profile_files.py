"""The three YAML files that store profiles, in PipeEdge's format.

The models file maps each model name to:
    layers: The layer count.
    parameters_in: Element count of the model's input, for one sample.
    parameters_out: Element count of each layer's output, for one sample. A list with fewer
        than `layers` values is repeated cyclically.
    mem_MB: Size of each layer's weights in float32.

The device types file maps each device type to:
    mem_MB: Usable memory.
    bw_Mbps: Network bandwidth.
    model_profiles: For each model name, a list of mappings with `dtype`, `batch_size`, and
        `time_s`, which is each layer's time for one micro-batch.

The devices file maps each device type to a list of hosts, with one entry per rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.base.inference_config import ProfileFiles
from megatron_ext.edge.partition.scheduler import MEGABIT, MEGABYTE, Workload
from megatron_ext.edge.partition.yaml_files import read_yaml, write_yaml
from megatron_ext.utils.errors import UserError

_BYTES_PER_ELEMENT = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
_DEFAULT_BANDWIDTH_MBPS = 1000
# Profiles of one model are comparable if their input sizes differ by at most this fraction.
_INPUT_SIZE_TOLERANCE = 0.15


class ProfileKey(NamedTuple):
    """The dtype and micro-batch size that identify a model's profile on one device type."""

    dtype_name: str
    micro_batch_size: int


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model, which do not depend on the device, dtype or micro-batch size.

    Attributes:
        weight_bytes: Size of each layer's weights in float32.
        element_counts: Elements per sample at each boundary, from the input to the output.
    """

    weight_bytes: Sequence[float]
    element_counts: Sequence[float]

    def create_workload(self, key: ProfileKey, quantization_bits: int) -> Workload:
        """Return the sizes scaled to the dtype and micro-batch size of `key`.

        A `quantization_bits` of 0 disables quantization.
        """
        element_bytes = _BYTES_PER_ELEMENT[key.dtype_name]
        weight_bytes = [size * element_bytes / 4 for size in self.weight_bytes]
        batch_counts = [count * key.micro_batch_size for count in self.element_counts]
        activation_bytes = [count * element_bytes for count in batch_counts]
        transfer_bytes = list(activation_bytes)
        if quantization_bits:  # The model's input and output are never quantized.
            transfer_bytes[1:-1] = [count * quantization_bits / 8 for count in batch_counts[1:-1]]
        return Workload(weight_bytes, activation_bytes, transfer_bytes)


@dataclass(frozen=True)
class Profile:
    """A model's sizes, and the time of each layer for one micro-batch on one device."""

    key: ProfileKey
    layer_seconds: list[float]
    sizes: ModelSizes


class ProfileStore:
    """The parsed contents of the models, device types and devices files.

    Entries are validated on access. Entries that are not accessed are preserved.

    Args:
        files: The paths that the constructor reads and `save_files` writes.
        missing_ok: Whether a missing file is treated as empty.
    """

    def __init__(self, files: ProfileFiles, missing_ok: bool = False) -> None:
        self.files = files
        self._models = _read_mapping(files.models_file, missing_ok)
        self._device_types = _read_mapping(files.device_types_file, missing_ok)
        self._devices = _read_mapping(files.devices_file, missing_ok, scalars_as_strings=True)

    @property
    def model_names(self) -> list[str]:
        """The model names in the models file."""
        return list(self._models)

    def get_model_sizes(self, model_name: str) -> ModelSizes:
        """Return the entry of `model_name` in the models file."""
        entry = self._models[model_name]
        location = f"{self.files.models_file}: {model_name}"
        layer_count = _parse_number(entry, "layers", location)
        output_counts = _parse_number_list(entry, "parameters_out", location)
        weight_bytes = [size * MEGABYTE for size in _parse_number_list(entry, "mem_MB", location)]
        if len(weight_bytes) != layer_count or not 0 < len(output_counts) <= layer_count:
            raise UserError(
                f"{location} has {layer_count:g} layers, but {len(weight_bytes)} values of mem_MB "
                f"and {len(output_counts)} of parameters_out. Run `profile` again."
            )
        element_counts = [_parse_number(entry, "parameters_in", location)]
        element_counts += [output_counts[i % len(output_counts)] for i in range(len(weight_bytes))]
        return ModelSizes(weight_bytes, element_counts)

    def get_layer_seconds(self, type_name: str, model_name: str) -> dict[ProfileKey, list[float]]:
        """Return a device type's profiles of a model, oldest first. Unknown dtypes are skipped."""
        location = f"{self.files.device_types_file}: {type_name}"
        layer_seconds = {}
        try:
            model_profiles = self._device_types.get(type_name, {}).get("model_profiles") or {}
            for entry in model_profiles.get(model_name) or []:
                dtype_name = entry["dtype"].removeprefix("torch.")
                if dtype_name not in _BYTES_PER_ELEMENT:
                    continue
                if micro_batch_size := int(_parse_number(entry, "batch_size", location)):
                    key = ProfileKey(dtype_name, micro_batch_size)
                    layer_seconds[key] = _parse_number_list(entry, "time_s", location)
        except AttributeError, KeyError, TypeError:
            raise UserError(
                f"{self.files.device_types_file}: model_profiles of {type_name} must map each "
                "model to a list of entries with dtype, batch_size and time_s."
            ) from None
        return layer_seconds

    def get_memory_bytes(self, type_name: str) -> float:
        """Return the usable memory of the device type `type_name`, in bytes."""
        location = f"{self.files.device_types_file}: {type_name}"
        return MEGABYTE * _parse_number(self._device_types[type_name], "mem_MB", location)

    def get_bandwidth(self, type_name: str) -> float:
        """Return the network bandwidth of a device type, in bytes per second."""
        location = f"{self.files.device_types_file}: {type_name}"
        return MEGABIT * _parse_number(self._device_types[type_name], "bw_Mbps", location)

    def get_hosts_by_type(self) -> dict[str, list[str]]:
        """Return the devices file's hosts for each device type."""
        hosts_by_type = {type_name: hosts or [] for type_name, hosts in self._devices.items()}
        for type_name, hosts in hosts_by_type.items():
            if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
                raise UserError(
                    f"{self.files.devices_file}: {type_name} must be a list of hosts, such as "
                    "[pi1, pi2]."
                )
        return hosts_by_type

    def add_profile(self, type_name: str, model_name: str, profile: Profile) -> None:
        """Record `profile` for a device type, replacing any profile with the same key.

        Raises:
            UserError: If another device type profiled the model on inputs of a different size.
        """
        self._check_comparable(type_name, model_name, profile.sizes)
        self._models[model_name] = {
            "layers": len(profile.layer_seconds),
            "parameters_in": profile.sizes.element_counts[0],
            "parameters_out": list(profile.sizes.element_counts[1:]),
            "mem_MB": [round(size / MEGABYTE, 4) for size in profile.sizes.weight_bytes],
        }
        layer_seconds = self.get_layer_seconds(type_name, model_name)
        layer_seconds[profile.key] = [float(f"{seconds:.4g}") for seconds in profile.layer_seconds]
        entries = [
            {"dtype": f"torch.{key.dtype_name}", "batch_size": key.micro_batch_size, "time_s": row}
            for key, row in layer_seconds.items()
        ]
        type_entry = self._device_types.setdefault(type_name, {})
        model_profiles = type_entry.get("model_profiles") or {}
        type_entry["model_profiles"] = model_profiles | {model_name: entries}

    def set_device_type(
        self, type_name: str, hosts: list[str], memory_bytes: float, bandwidth_mbps: float | None
    ) -> None:
        """Set a device type's memory and bandwidth, and move `hosts` to it from any other type.

        If `bandwidth_mbps` is None, the type keeps its recorded bandwidth or gets the default.
        """
        type_entry = self._device_types.get(type_name, {})
        self._device_types[type_name] = {
            "mem_MB": round(memory_bytes / MEGABYTE, 2),
            "bw_Mbps": bandwidth_mbps or type_entry.get("bw_Mbps", _DEFAULT_BANDWIDTH_MBPS),
            **{key: value for key, value in type_entry.items() if key not in ("mem_MB", "bw_Mbps")},
        }
        self._devices = {
            name: [host for host in recorded_hosts if host not in hosts]
            for name, recorded_hosts in self.get_hosts_by_type().items()
        }
        self._devices[type_name] = self._devices.get(type_name, []) + hosts

    def save_files(self) -> None:
        """Write the models, device types and devices files."""
        write_yaml(self.files.models_file, self._models)
        write_yaml(self.files.device_types_file, self._device_types)
        write_yaml(self.files.devices_file, self._devices)

    def _check_comparable(self, type_name: str, model_name: str, sizes: ModelSizes) -> None:
        other_types = [
            name
            for name in self._device_types
            if name != type_name and self.get_layer_seconds(name, model_name)
        ]
        if not other_types or model_name not in self._models:
            return
        recorded_count = self.get_model_sizes(model_name).element_counts[1]
        count = sizes.element_counts[1]
        if not math.isclose(recorded_count, count, rel_tol=_INPUT_SIZE_TOLERANCE):
            raise UserError(
                f"{', '.join(other_types)} profiled {model_name} on inputs "
                f"{recorded_count / count:.2f} times the size of the current ones, so the layer "
                "times are not comparable. Pass the same --input and --seq-length on every device, "
                f"or delete {self.files.device_types_file}."
            )


def _read_mapping(path: Path, missing_ok: bool, scalars_as_strings: bool = False) -> dict[str, Any]:
    if missing_ok and not path.exists():
        return {}
    content = read_yaml(path, scalars_as_strings=scalars_as_strings) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must be a YAML mapping keyed by name, as `profile` writes.")
    return {str(name): entry for name, entry in content.items()}


def _parse_number(entry: Any, key: str, location: str) -> float:
    wrapped_entry = {key: [entry.get(key)]} if isinstance(entry, dict) else {}
    return _parse_number_list(wrapped_entry, key, location)[0]


def _parse_number_list(entry: Any, key: str, location: str) -> list[float]:
    try:
        values = [float(value) for value in entry[key]]
        if isinstance(entry[key], list) and all(0 <= value < math.inf for value in values):
            return values
    except KeyError, TypeError, ValueError:
        pass
    raise UserError(f"{location} requires {key}, with finite non-negative numbers.")
