"""The training plan that the edge sends to the server before the first step."""

import secrets
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.split_config import SplitConfig
from megatron_ext.checkpoint import Architecture, ModelSource
from megatron_ext.checkpoint.architecture import SplitMarker
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.checkpoint.source import get_shapes
from megatron_ext.models import ClassifierModel
from megatron_ext.split.model import SplitClassifier
from megatron_ext.training.task import Job
from megatron_ext.transport.channel import Channel
from megatron_ext.utils.errors import UserError

# Batch, optimizer and precision flags that each side sets independently.
_LOCAL_FLAGS = ("optimizer_cpu_offload", "cpu_adam", "num_workers", "decoder_seq_length")


@dataclass(frozen=True)
class SplitPlan:
    """The settings that both sides of a split run share.

    Attributes:
        model: The configuration of the complete model.
        split: The split layer, method, projection rank and quantization bit widths.
        shared_settings: Batch, optimizer, precision and logging settings, keyed by flag name.
    """

    model: ModelConfig
    split: SplitConfig
    shared_settings: dict[str, Any]
    marker: SplitMarker

    @classmethod
    def create_and_send(
        cls, job: Job, split: SplitConfig, source: ModelSource, server: Channel
    ) -> Self:
        """On the edge, create the plan for `job` and send it to `server`.

        Label names are not sent. The server receives only their count, and whether they are the
        labels of `source`, the model that the run starts from.
        """
        settings = job.settings
        flags = asdict(settings.batch) | asdict(settings.optimizer) | asdict(settings.precision)
        flags = {name: value for name, value in flags.items() if name not in _LOCAL_FLAGS}
        flags["log_interval"] = settings.logging.log_interval
        placeholders = tuple(f"edge's label {index}" for index in range(len(job.model.labels)))
        marker = SplitMarker(split.split_layer, secrets.token_hex(8))
        redacted_config = replace(job.model, labels=placeholders)
        header = {
            "architecture": Architecture("classifier", redacted_config, half=marker).to_json(),
            "keeps_labels": job.model.labels == source.config.labels,
            "split": _serialize_split_config(split),
            "flags": flags,
        }
        server.send(header=header)
        return cls(job.model, split, flags, marker)

    @classmethod
    def receive_from_edge(cls, source: ModelSource, edge: Channel) -> Self:
        """On the server, receive the plan for a run that starts from `source`."""
        header = edge.receive().header
        architecture = Architecture.from_json(header["architecture"])
        model = architecture.config
        if header["keeps_labels"]:
            model = replace(model, labels=source.config.labels)
        assert architecture.half
        return cls(model, _parse_split_config(header["split"]), header["flags"], architecture.half)

    def select_side_weights(self, source: ModelSource, side_model: SplitClassifier) -> ModelSource:
        """Return `source` restricted to the weights that `side_model` loads.

        The weights of a new low-rank projection are zeros, until `initialize_projection` runs.
        """
        if saved_marker := source.architecture.half:
            if (saved_marker.layer, source.config.cut) != (self.marker.layer, self.model.cut):
                raise UserError(
                    f"{source.name} was saved with --split-method exact --split-layer "
                    f"{saved_marker.layer}. Resume with those flags, or start a new run in another "
                    "directory."
                )
            return source
        source = source.with_labels(self.model.labels)
        with torch.device("meta"):
            source_model = ClassifierModel(replace(self.model, cut=source.config.cut))
        source_shapes = get_shapes(source_model.named_parameters())
        source.adapt_to_shapes(source_shapes)
        weights = {}
        for name, shape in get_shapes(side_model.named_parameters()).items():
            if name in source_shapes and name not in source.weights:
                continue  # A new head keeps its random initialisation.
            if source_shapes.get(name) == shape:
                weights[name] = source.weights[name]
            else:
                weights[name] = LazyTensor.from_tensor(torch.zeros(shape))
        architecture = replace(source.architecture, config=self.model)
        return replace(source, architecture=architecture, weights=weights)


def _serialize_split_config(split: SplitConfig) -> dict[str, Any]:
    return {
        "layer": split.split_layer,
        "method": split.split_method,
        "rank": split.split_rank,
        "bits": split.split_bits,
        "gradient_bits": split.split_gradient_bits,
    }


def _parse_split_config(record: dict[str, Any]) -> SplitConfig:
    return SplitConfig(
        split_layer=record["layer"],
        split_method=record["method"],
        split_rank=record["rank"],
        split_bits=record["bits"],
        split_gradient_bits=record["gradient_bits"],
    )
