"""Configuration of a job's parallel layout, and of the layout diagnostics."""

from dataclasses import dataclass
from typing import Literal

from megatron_ext.base.flags import Config, flag
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Config):
    """Parallelism, recomputation and device settings. Training results are layout-invariant."""

    tensor_model_parallel_size: int = flag(
        1,
        "Number of ranks that each layer's weights are sharded across",
        aliases=("--model-parallel-size",),
        minimum=1,
    )
    pipeline_model_parallel_size: int = flag(
        1, "Number of ranks that the layers are partitioned across", minimum=1
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "Use the interleaved schedule, with this many layers per virtual stage", minimum=1
    )
    pipeline_model_parallel_split_rank: int | None = flag(
        None, "Pipeline rank at which the decoder starts (default: balance the stages)"
    )
    sequence_parallel: bool = flag(False, "Shard norm and dropout activations across tensor ranks")
    use_distributed_optimizer: bool = flag(False, "Shard the optimizer state across data ranks")
    use_torch_fsdp2: bool = flag(
        False, "Shard weights, gradients and optimizer state across data ranks"
    )
    recompute_granularity: Literal["full", "selective"] | None = flag(
        None, "Recompute entire blocks (full) or only attention (selective) in backward"
    )
    recompute_method: Literal["uniform", "block"] = flag(
        "uniform",
        "Recompute all blocks (uniform) or each stage's first --recompute-num-layers (block)",
        aliases=("--activations-checkpoint-method",),
    )
    recompute_num_layers: int = flag(
        1,
        "Number of blocks per stage that --recompute-method block recomputes",
        aliases=("--checkpoint-num-layers", "--activations-checkpoint-num-layers"),
        minimum=1,
    )
    device: Literal["cpu", "cuda"] | None = flag(
        None, "Device type (default: cuda if a GPU is available)"
    )
    distributed_backend: Literal["nccl", "gloo"] | None = flag(
        None, "Backend for collectives (default: nccl on GPUs, gloo on CPUs)"
    )
    distributed_timeout_minutes: float = flag(
        10.0, "Timeout of the rendezvous and of each collective, in minutes", minimum=0.01
    )

    @property
    def tensor_size(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def pipeline_size(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def is_interleaved(self) -> bool:
        return bool(self.num_layers_per_virtual_pipeline_stage) and self.pipeline_size > 1

    @property
    def shards_state(self) -> bool:
        """Whether the optimizer state is sharded across data ranks."""
        return self.use_distributed_optimizer or self.use_torch_fsdp2

    def get_data_size(self, world_size: int) -> int:
        """Return the data-parallel size, or raise `UserError` if `world_size` is incompatible."""
        replica_size = self.tensor_size * self.pipeline_size
        if world_size % replica_size:
            raise UserError(
                f"--tensor-model-parallel-size {self.tensor_size} x --pipeline-model-parallel-size "
                f"{self.pipeline_size} needs a multiple of {replica_size} ranks, but the job has "
                f"{world_size}. Launch it with `torchrun --nproc_per_node {replica_size}`, or "
                "reduce these sizes."
            )
        return world_size // replica_size

    def count_stages(self, num_layers: int) -> int:
        """Return the number of pipeline stages, including the virtual stages of interleaving."""
        layers_per_stage = self.num_layers_per_virtual_pipeline_stage
        return (
            num_layers // layers_per_stage
            if layers_per_stage and self.pipeline_size > 1
            else self.pipeline_size
        )

    def check_model(self, model: ModelConfig) -> None:
        """Raise `UserError` if this layout cannot partition `model`."""
        for description, size in [
            ("attention heads", model.num_attention_heads),
            ("MLP units (--ffn-hidden-size)", model.mlp_size),
        ]:
            if size % self.tensor_size:
                raise UserError(
                    f"--tensor-model-parallel-size {self.tensor_size} cannot split {size} "
                    f"{description} evenly. Choose a divisor of {size}."
                )
        if (self.tensor_size - 1) * -(-model.vocab_size // self.tensor_size) >= model.vocab_size:
            raise UserError(
                f"--tensor-model-parallel-size {self.tensor_size} leaves a rank no part of a "
                f"vocabulary of {model.vocab_size} tokens. Reduce the tensor-parallel size."
            )
        if self.pipeline_size > model.total_layers:
            raise UserError(
                f"--pipeline-model-parallel-size {self.pipeline_size} needs a layer for each "
                f"stage, but the model has {model.total_layers}. Reduce the pipeline size."
            )
        if model.decoder_num_layers and self.pipeline_model_parallel_split_rank is not None:
            self._check_split_rank(self.pipeline_model_parallel_split_rank, model)
        layers_per_stage = self.num_layers_per_virtual_pipeline_stage
        if layers_per_stage and model.total_layers % (layers_per_stage * self.pipeline_size):
            raise UserError(
                f"--num-layers-per-virtual-pipeline-stage {layers_per_stage} x "
                f"--pipeline-model-parallel-size {self.pipeline_size} must divide the model's "
                f"{model.total_layers} layers."
            )

    def _check_split_rank(self, split_rank: int, model: ModelConfig) -> None:
        size = self.pipeline_size
        flag_text = f"--pipeline-model-parallel-split-rank {split_rank}"
        if self.num_layers_per_virtual_pipeline_stage:
            raise UserError(
                f"{flag_text} cannot be combined with --num-layers-per-virtual-pipeline-stage, "
                "whose stages have equal layer counts. Remove one of the flags."
            )
        low = max(1, size - model.decoder_num_layers)
        high = min(size - 1, model.num_layers)
        if not low <= split_rank <= high:
            raise UserError(
                f"{flag_text} must leave at least one stage each for the encoder and the "
                f"decoder, and at least one layer for each of the {size} stage(s). "
                + (f"Choose from {low} to {high}, or omit it." if low <= high else "Omit it.")
            )


GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class LayoutCheckConfig(Config):
    """Settings of --dry-run and --verify-layout."""

    dry_run: bool = flag(
        False, "Estimate the layout's memory use and communication, without data or devices"
    )
    world_size: int | None = flag(
        None,
        "Number of ranks for --dry-run (default: the launcher's, or one model replica)",
        minimum=1,
    )
    device_memory: float | None = flag(
        None,
        "Memory per rank in GiB; --dry-run then lists the layouts that fit, best first",
        minimum=1e-6,
    )
    verify_layout: bool = flag(
        False, "Instead of training, compare --verify-steps steps with a single-process run"
    )
    verify_steps: int = flag(3, "Number of steps that --verify-layout compares", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dry_run and self.verify_layout:
            raise UserError(
                "--dry-run cannot be combined with verify-layout, because it computes no losses. "
                "Remove --dry-run."
            )
