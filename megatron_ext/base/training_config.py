"""Configs for a training run: batches, optimizer, precision, logging and stop conditions."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ext.base.batch_schedule import BatchSizeStage, parse_batch_size_stages
from megatron_ext.base.flags import Config, flag, format_flag_name
from megatron_ext.base.load_config import DtypeConfig
from megatron_ext.utils.errors import UserError

DEFAULT_WSD_DECAY_STYLE = "exponential"


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Config):
    """Sequence lengths, batch sizes, run length and data loading."""

    seq_length: int = flag(
        help="Maximum tokens per sample", aliases=("--encoder-seq-length",), minimum=5
    )
    decoder_seq_length: int | None = flag(
        None,
        "Maximum decoder tokens per sample (default: derived from --objective or the data)",
        minimum=3,
    )
    micro_batch_size: int = flag(
        help="Micro-batch capacity, in multiples of --seq-length tokens "
        "(default: with --global-batch-size, the largest that fits)",
        aliases=("--batch-size",),
        minimum=1,
    )
    global_batch_size: int | None = flag(
        None, "Samples per step (default: micro-batch size x data ranks)", minimum=1
    )
    rampup_batch_size: tuple[int, int, int] | None = flag(
        None,
        "START INCREMENT SAMPLES: grow the global batch size from START by INCREMENT over SAMPLES",
    )
    step_batch_size_schedule: str | None = flag(
        None,
        "Global batch sizes by consumed tokens, such as '0:256 2B:512'; replaces "
        "--global-batch-size",
    )
    train_iters: int | None = flag(None, "Number of training steps", minimum=1)
    train_samples: int | None = flag(
        None, "Number of training samples, instead of --train-iters", minimum=1
    )
    iterations_to_skip: tuple[int, ...] = flag(
        (), "1-based iterations whose samples are consumed without training on them"
    )
    seed: int = flag(
        1234,
        "Random seed for initialization, sample order, masking and dropout",
        minimum=0,
        exclusive_maximum=2**63,
    )
    num_workers: int | None = flag(
        None, "Data loader processes per rank (default: 2 on a GPU, 0 on a CPU)", minimum=0
    )
    # Samples per epoch. Set in fine-tuning, where no batch spans two epochs.
    epoch_samples: int | None = None
    # Minimum micro-batches per step. Split fine-tuning needs several to overlap edge and server.
    min_micro_batches: int = 1
    # Maximum encoder sequences per sample, such as a query and its passages. --seq-length is per
    # sequence.
    sequences_per_sample: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.train_iters is None) == (self.train_samples is None):
            raise UserError("Pass exactly one of --train-iters and --train-samples.")
        if min(self.iterations_to_skip, default=1) < 1:
            raise UserError("--iterations-to-skip counts from 1. Pass positive iterations.")
        if self.rampup_batch_size and not (self.train_samples and self.global_batch_size):
            raise UserError("--rampup-batch-size requires --train-samples and --global-batch-size.")
        if stages := self.batch_size_stages:
            final_size = stages[-1].batch_size
            if self.rampup_batch_size or self.global_batch_size not in (None, final_size):
                raise UserError(
                    "--step-batch-size-schedule sets every global batch size. Remove "
                    "--global-batch-size and --rampup-batch-size."
                )
            object.__setattr__(self, "global_batch_size", final_size)

    @property
    def batch_size_stages(self) -> tuple[BatchSizeStage, ...]:
        """The stages of --step-batch-size-schedule; empty without the flag."""
        if self.step_batch_size_schedule is None:
            return ()
        return parse_batch_size_stages(self.step_batch_size_schedule, self.seq_length)

    @property
    def sample_tokens(self) -> int:
        """Maximum tokens per sample, encoder and decoder combined."""
        return self.sequences_per_sample * self.seq_length + (self.decoder_seq_length or 0)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """The optimizer and its learning rate schedule."""

    optimizer: str = flag(
        "adam", "The optimizer: adam (AdamW), muon, or one that a script registers"
    )
    lr: float = flag(help="Peak learning rate", minimum=0)
    min_lr: float = flag(0.0, "Learning rate at the end of the decay", minimum=0)
    lr_decay_style: Literal["linear", "cosine", "constant", "inverse-square-root", "WSD"] = flag(
        "linear", "Learning rate decay function; WSD is constant until a final decay"
    )
    lr_decay_iters: int | None = flag(
        None, "Step at which the decay ends (default: last)", minimum=1
    )
    lr_decay_samples: int | None = flag(None, "Sample count at which the decay ends", minimum=1)
    lr_wsd_decay_iters: int | None = flag(None, "Length of WSD's final decay in steps", minimum=1)
    lr_wsd_decay_samples: int | None = flag(
        None, "Length of WSD's final decay in samples", minimum=1
    )
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] | None = flag(
        None, f"Function of WSD's final decay (default: {DEFAULT_WSD_DECAY_STYLE})"
    )
    lr_warmup_fraction: float | None = flag(
        None,
        "Warm-up length as a fraction of the decay length",
        aliases=("--warmup",),
        minimum=0,
        maximum=1,
    )
    lr_warmup_iters: int = flag(0, "Warm-up length in steps", minimum=0)
    lr_warmup_samples: int = flag(0, "Warm-up length in samples", minimum=0)
    weight_decay: float = flag(0.01, "Decoupled weight decay; excludes biases and norms", minimum=0)
    clip_grad: float = flag(1.0, "Maximum global gradient norm; 0 disables clipping", minimum=0)
    adam_beta1: float = flag(
        0.9, "Decay rate of Adam's first moment", minimum=0, exclusive_maximum=1
    )
    adam_beta2: float = flag(
        0.999, "Decay rate of Adam's second moment", minimum=0, exclusive_maximum=1
    )
    adam_eps: float = flag(1e-8, "Adam's epsilon", minimum=1e-30)
    optimizer_cpu_offload: bool = flag(
        False, "Store and update the fp32 main parameters and optimizer state on the CPU"
    )
    cpu_adam: Literal["torch", "deepspeed"] = flag(
        "torch", "Kernel for the offloaded step: torch's fused AdamW or DeepSpeedCPUAdam"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cpu_adam == "deepspeed" and self.optimizer != "adam":
            raise UserError("--cpu-adam deepspeed requires --optimizer adam.")
        if self.cpu_adam == "deepspeed" and not self.optimizer_cpu_offload:
            raise UserError("--cpu-adam deepspeed needs --optimizer-cpu-offload.")
        if self.min_lr > self.lr:
            raise UserError(f"--min-lr {self.min_lr} must not exceed --lr {self.lr}.")
        if self.lr_decay_iters and self.lr_decay_samples:
            raise UserError("Pass only one of --lr-decay-iters and --lr-decay-samples.")
        warmup_lengths = [self.lr_warmup_fraction, self.lr_warmup_iters, self.lr_warmup_samples]
        if sum(map(bool, warmup_lengths)) > 1:
            raise UserError(
                "Pass only one of --lr-warmup-fraction, --lr-warmup-iters and --lr-warmup-samples."
            )
        self._check_wsd_flags()

    def _check_wsd_flags(self) -> None:
        lengths = [self.lr_wsd_decay_iters, self.lr_wsd_decay_samples]
        if self.lr_decay_style != "WSD" and (any(lengths) or self.lr_wsd_decay_style):
            raise UserError(
                f"The --lr-wsd-decay-* flags have no effect on --lr-decay-style "
                f"{self.lr_decay_style}. Remove them, or pass --lr-decay-style WSD."
            )
        if self.lr_decay_style == "WSD" and sum(map(bool, lengths)) != 1:
            raise UserError(
                "--lr-decay-style WSD requires exactly one of --lr-wsd-decay-iters and "
                "--lr-wsd-decay-samples."
            )


@dataclass(frozen=True, kw_only=True)
class MuonConfig(Config):
    """The options of --optimizer muon."""

    muon_momentum: float = flag(
        0.9, "Decay rate of Muon's momentum", minimum=0, exclusive_maximum=1
    )
    muon_nesterov: bool = flag(False, "Use Nesterov momentum")
    muon_num_ns_steps: int = flag(5, "Number of Newton-Schulz iterations", minimum=1, maximum=99)
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = flag(
        "spectral",
        "Factor of an R x C matrix's update: the square root of max(R, C), R / C or max(1, R / C)",
    )
    muon_extra_scale_factor: float | None = flag(
        None,
        "Additional factor of Muon's update (default: 0.2 for spectral, which matches the size of "
        "AdamW's updates; otherwise 1)",
        minimum=1e-30,
    )
    muon_no_split_qkv: bool = flag(False, "Orthogonalize the fused Q, K and V as one matrix")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.muon_nesterov and not self.muon_momentum:
            raise UserError("--muon-nesterov requires a --muon-momentum above 0.")

    @property
    def scale_factor(self) -> float:
        """--muon-extra-scale-factor, with its default resolved."""
        return self.muon_extra_scale_factor or (0.2 if self.muon_scale_mode == "spectral" else 1.0)


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig(DtypeConfig):
    """Mixed precision and fp16 loss scaling."""

    bf16: bool = flag(False, "Compute in bfloat16, with fp32 main parameters")
    fp16: bool = flag(False, "Compute in float16, with fp32 main parameters and loss scaling")
    loss_scale: float | None = flag(None, "Static loss scale for --fp16", minimum=1e-30)
    initial_loss_scale: float = flag(2.0**32, "Initial dynamic loss scale", minimum=1e-30)
    min_loss_scale: float = flag(1.0, "Minimum dynamic loss scale", minimum=1e-30)
    loss_scale_window: int = flag(
        1000, "Steps without overflow before the loss scale doubles", minimum=1
    )
    hysteresis: int = flag(2, "Overflows before the loss scale starts to halve", minimum=1)


@dataclass(frozen=True, kw_only=True)
class LogConfig(Config):
    """Logging and validation intervals, and metrics destinations."""

    log_interval: int = flag(100, "Steps between log lines", minimum=1)
    eval_interval: int = flag(1000, "Steps between validations", minimum=1)
    eval_iters: int = flag(100, "Global batches per validation or test; 0 disables both", minimum=0)
    show_samples: int = flag(
        0, "Number of samples to print with their predictions at each validation", minimum=0
    )
    metrics_file: Path | None = flag(None, "JSON Lines file to write, with one row per log line")
    tensorboard_dir: Path | None = flag(None, "Directory for TensorBoard event files")
    wandb_project: str | None = flag(None, "Weights & Biases project to log to")
    wandb_exp_name: str | None = flag(None, "Name of the W&B run (default: the name of --save)")
    wandb_save_dir: Path | None = flag(None, "Directory for W&B's local files (default: --save)")
    wandb_entity: str | None = flag(None, "W&B user or team that owns the project")
    log_throughput: bool = flag(False, "Log TFLOP/s, MFU, peak memory and time waiting for data")
    log_straggler: bool = flag(False, "Log the rank that is slowest at loading and forward passes")
    profile: bool = flag(False, "Write a Chrome trace of a few steps")
    profile_step_start: int | None = flag(
        None, "The trace starts after this iteration (default: 10 with --profile)", minimum=0
    )
    profile_step_end: int | None = flag(
        None, "The last iteration in the trace (default: 2 after the start)", minimum=1
    )
    profile_ranks: tuple[int, ...] = flag((), "The ranks that write a trace (default: all)")
    profile_dir: Path | None = flag(
        None, "Directory for traces (default: `profile` in --tensorboard-dir, --save or .)"
    )
    skip_train: bool = flag(False, "Only evaluate the loaded model, and save nothing")

    def __post_init__(self) -> None:
        super().__post_init__()
        for prefix, required_name in (("wandb_", "wandb_project"), ("profile_", "profile")):
            for name, value in vars(self).items():
                is_set = name.startswith(prefix) and value not in (None, (), "")
                if is_set and not getattr(self, required_name):
                    raise UserError(
                        f"{format_flag_name(name)} requires {format_flag_name(required_name)}."
                    )
        start_step, end_step = self.profile_steps
        if end_step <= start_step:
            raise UserError(
                f"--profile-step-end {end_step} must exceed --profile-step-start {start_step}."
            )
        if self.profile and self.skip_train:
            raise UserError("--profile traces training steps. Remove it or --skip-train.")
        if self.wandb_project and importlib.util.find_spec("wandb") is None:
            raise UserError(
                "--wandb-project requires the wandb package. Run `pip install wandb`, or remove "
                "the --wandb flags."
            )

    @property
    def profile_steps(self) -> tuple[int, int]:
        """The iteration after which the trace starts, and its last iteration."""
        start_step = 10 if self.profile_step_start is None else self.profile_step_start
        return start_step, self.profile_step_end or start_step + 2


@dataclass(frozen=True, kw_only=True)
class StopConfig(Config):
    """Conditions that end the run early."""

    exit_interval: int | None = flag(
        None, "Save and exit when the iteration is a multiple of this value", minimum=1
    )
    exit_duration_in_mins: float | None = flag(
        None, "Save and exit after this many minutes", minimum=0
    )
    ignore_divergence: bool = flag(False, "Continue when the loss stays non-finite or far too high")
