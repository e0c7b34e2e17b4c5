"""The interface between the training loop and a task's data, model and losses."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from megatron_ext.base.model_config import NO_OVERRIDES, ModelConfig, ModelOverrides
from megatron_ext.base.settings import Settings
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.architecture import TaskRecord
from megatron_ext.data.indexed.corpus import PreparedData
from megatron_ext.data.packing import PackedBatch, Packer
from megatron_ext.data.samples import Sample, Samples
from megatron_ext.models import StageModel
from megatron_ext.parallel import Stage
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

NO_DATA_MESSAGE = "Pass --data-path, with indexed prefixes or record files, or try --demo."
PRETRAINING = "pretraining"  # the task name in the checkpoints of all pretraining tasks


class EvaluationResult(NamedTuple):
    losses: dict[str, float]  # each loss's mean, and their weighted sum as "loss"
    scores: dict[str, float]  # higher is better
    predictions: list[dict[str, Any]]  # one for each row of the validation file
    class_scores: dict[str, dict[str, float]] | None = None  # by class name; `evaluate` logs them


class ValidationSet(NamedTuple):
    samples: Sequence[Sample] = ()
    references: Any = None  # additional data for the task's `evaluate_model`, such as the texts


@dataclass(frozen=True, kw_only=True)
class FinetuneSpec:
    """Samples and settings that a fine-tuning task derives from the pretrained model and data.

    Attributes:
        training: The training samples.
        validation: The samples of --valid-data, if any.
        best_by: The score that selects the best checkpoint, or "loss".
        model_overrides: Fields of `ModelConfig` that add or remove heads.
        default_lr: Model-specific default of --lr, or None to use the task's default.
        default_epochs: Data-specific default of --epochs, or None for the usual default.
        resume_settings: The task's flags that change the result. Resuming logs any that differ.
        huggingface_config: Keys to add to the model's config.json.
        declared_files: Files that replace or add to the model's `Architecture.declared`.
    """

    training: Sequence[Sample]
    validation: ValidationSet
    best_by: str
    model_overrides: ModelOverrides = field(default_factory=lambda: NO_OVERRIDES)
    default_lr: float | None = None
    default_epochs: int | None = None
    resume_settings: dict[str, Any] = field(default_factory=dict)
    huggingface_config: dict[str, Any] = field(default_factory=dict)
    declared_files: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """The resolved configuration of a run. Each method of a `Task` takes it as first argument."""

    settings: Settings
    model: ModelConfig
    tokenizer: Tokenizer
    device: torch.device  # the training device, or the target device of a dry run
    corpus: PreparedData | None = None  # None without --data-path or --train-data-path
    flags: Namespace = field(default_factory=Namespace)  # the script's own flags
    finetune_spec: FinetuneSpec | None = None  # None outside a fine-tuning run

    @cached_property
    def packer(self) -> Packer:
        return Packer.for_device(
            self.device,
            self.settings.batch.seq_length,
            self.settings.parallel.tensor_size,
            is_short_run=self.finetune_spec is not None,
        )

    def with_settings(self, **groups: Any) -> Self:
        return replace(self, settings=replace(self.settings, **groups))

    def required_corpus(self) -> PreparedData:
        """Return `corpus`, or raise a `UserError` that asks for --data-path."""
        if self.corpus is None:
            raise UserError(NO_DATA_MESSAGE)
        return self.corpus


Datasets = tuple[Samples, Samples | None, Samples | None]  # training, validation, test
ForwardStep = Callable[[Job, Any, Any, Tensor | None], Tensor | dict[str, Tensor]]
GlobalLosses = Callable[[Job, Tensor, Sequence[Sample]], Iterable[dict[str, Tensor]]]


class Task(ABC):
    """The data, model and losses of one training objective, for any parallel layout."""

    # Whether `forward_step` keeps no Python state between calls, so CUDA graphs can replay it.
    replayable: bool = False
    # Whether the losses couple the samples of a global batch. See `compute_global_losses`.
    has_global_loss: bool = False

    @abstractmethod
    def dataset_provider(self, job: Job) -> Datasets:
        """Return the training, validation and test samples. The last two may be None."""

    @abstractmethod
    def model_provider(self, job: Job, stage: Stage) -> StageModel:
        """Build one pipeline stage of the model. This runs on the meta device."""

    @abstractmethod
    def get_batch(self, job: Job, samples: Sequence[Sample]) -> PackedBatch:
        """Pack a micro-batch, which may be empty, and count each loss's targets."""

    @abstractmethod
    def forward_step(
        self, job: Job, model: Any, batch: Any, received: Tensor | None
    ) -> Tensor | dict[str, Tensor]:
        """Run one pipeline stage on one micro-batch.

        Args:
            job: The run's configuration.
            model: A stage from `model_provider`.
            batch: A batch from `get_batch`, on the device.
            received: The previous stage's output, or None on the first stage.

        Returns:
            The next stage's input or, on the last stage, each loss summed over its targets.
            With `has_global_loss`, the last stage returns a tensor instead, with a row for each
            sample, padded as by `job.packer.per_sample`.
        """

    def compute_global_losses(
        self, job: Job, outputs: Tensor, samples: Sequence[Sample]
    ) -> Iterable[dict[str, Tensor]]:
        """Yield the losses of a task that sets `has_global_loss`. They may read no parameter.

        Args:
            job: The run's configuration.
            outputs: The fp32 rows that `forward_step` returned for the entire global batch.
            samples: The sample of each row. Their order is the same in every layout.

        Yields:
            Each loss, summed over its targets. Several dicts are added, and each is differentiated
            before the next is computed, so a large loss can be computed in chunks.
        """
        raise NotImplementedError("A task that sets has_global_loss must implement this method.")

    def select_weights(self, source: ModelSource) -> ModelSource:
        """Return the initial model `source` without the weights that must not be loaded."""
        return source

    def create_record(self, job: Job) -> TaskRecord:
        """Return the task name and settings that a checkpoint stores."""
        objective = job.settings.objective
        settings: dict[str, Any] = {"objective": objective.objective if objective else "bert"}
        if objective and objective.decoder_start_token_id is not None:
            settings["decoder_start_token_id"] = objective.decoder_start_token_id
        return TaskRecord(PRETRAINING, settings)


class ProviderTask(Task):
    """A task defined by functions, which have the signatures of `Task`'s methods."""

    def __init__(
        self,
        dataset_provider: Callable[[Job], Datasets],
        model_provider: Callable[[Job, Stage], StageModel],
        get_batch: Callable[[Job, Sequence[Sample]], PackedBatch],
        forward_step: ForwardStep,
        replayable: bool = False,
        compute_global_losses: GlobalLosses | None = None,
    ) -> None:
        self._dataset_provider = dataset_provider
        self._model_provider = model_provider
        self._get_batch = get_batch
        self._forward_step = forward_step
        self._compute_global_losses = compute_global_losses
        self.replayable = replayable
        self.has_global_loss = compute_global_losses is not None

    def dataset_provider(self, job: Job) -> Datasets:
        return self._dataset_provider(job)

    def model_provider(self, job: Job, stage: Stage) -> StageModel:
        return self._model_provider(job, stage)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> PackedBatch:
        return self._get_batch(job, samples)

    def forward_step(
        self, job: Job, model: Any, batch: Any, received: Tensor | None
    ) -> Tensor | dict[str, Tensor]:
        return self._forward_step(job, model, batch, received)

    def compute_global_losses(
        self, job: Job, outputs: Tensor, samples: Sequence[Sample]
    ) -> Iterable[dict[str, Tensor]]:
        assert self._compute_global_losses
        return self._compute_global_losses(job, outputs, samples)
