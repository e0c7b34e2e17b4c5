"""Base class of encoder tasks that compute an output vector for each sample or token."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.base.model_config import ModelConfig, ModelOverrides
from megatron_ext.checkpoint import ModelSource
from megatron_ext.data.samples import Sample
from megatron_ext.models import BertModel
from megatron_ext.models.classifier import pool_hidden_states
from megatron_ext.parallel import Stage
from megatron_ext.tasks.forward_passes import OutputLevel, count_output_rows, gather_head_outputs
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.training.finetune_task import FinetuneTask, TaskInputs
from megatron_ext.training.task import Job
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError

PAIR_KEYS = ("text", "text_pair")  # of a record with one or two texts
_BASE_HIDDEN_SIZE = 768
_MAX_LEARNING_RATE_FACTOR = 3


class EncodedRecord(NamedTuple):
    """The model inputs for one record."""

    samples: list[Sample]  # at least one; a long text has one for each window
    alignment: Any = None  # what `format_row` needs to map outputs back to the record's text
    is_truncated: bool = False


def encode_text_rows(
    tokenizer: Tokenizer, rows: Sequence[Sequence[str]], max_length: int
) -> list[EncodedRecord]:
    """Encode each of `rows`, which may mix single texts and pairs, as one truncated sample."""
    return [
        EncodedRecord([sample], is_truncated=is_truncated)
        for _, group in groupby(rows, len)
        for sample, is_truncated in zip(
            *encode_texts(tokenizer, list(group), max_length), strict=True
        )
    ]


def scale_learning_rate(base_rate: float, config: ModelConfig) -> float:
    """Scale BERT-base's `base_rate` inversely with the hidden size, as Adam's optimum does."""
    return base_rate * min(_BASE_HIDDEN_SIZE / config.hidden_size, _MAX_LEARNING_RATE_FACTOR)


def check_finite_outputs(outputs: Sequence[np.ndarray], input_number: int) -> None:
    """Raise a `UserError` unless the `outputs` for the 1-based input number are all finite."""
    if not all(np.isfinite(output).all() for output in outputs):
        raise UserError(
            f"The output for input {input_number} is not finite. Use --bf16 instead of --fp16, or "
            "check the model's weights."
        )


def get_encoder_overrides(source: ModelSource, keeps_bart_decoder: bool = False) -> ModelOverrides:
    """Return the overrides that reduce `source` to an encoder without pretraining heads.

    Args:
        source: The pretrained model.
        keeps_bart_decoder: Whether a decoder stays if the family's heads read it. BART's
            sequence-classification and question-answering heads do.
    """
    keeps_decoder = keeps_bart_decoder and source.config.heads_read_decoder
    config = source.config if keeps_decoder else source.config.without_decoder()
    has_cls_token = source.tokenizer.cls_id is not None  # T5 has none
    return ModelOverrides(
        classifier_pooling=config.classifier_pooling if has_cls_token else "mean",
        no_lm_head=True,
        bert_no_binary_head=True,
        decoder_num_layers=config.decoder_num_layers,
        labels=(),
        problem_type="single_label",
    )


class EncoderTask[ConfigT: TaskConfig](FinetuneTask[ConfigT]):
    """Splits `forward_step` into outputs and losses, so that evaluation can gather the outputs.

    Attributes:
        output_level: Whether there is an output row for each sample, for each token, or for each
            of a sample's `masked_positions`.
    """

    output_level: ClassVar[OutputLevel] = "sample"

    @abstractmethod
    def compute_outputs(self, model: Any, hidden: Tensor, batch: Any) -> Tensor:
        """Return the head's [rows, outputs] tensor for `output_level`, plus padding rows."""

    @abstractmethod
    def compute_losses(self, outputs: Tensor, batch: Any) -> dict[str, Tensor]:
        """Return each loss, summed over its targets."""

    def forward_step(
        self, job: Job, model: Any, batch: Any, received: Tensor | None
    ) -> Tensor | dict[str, Tensor]:
        hidden = model(batch, received)
        if not model.stage.is_last:
            return hidden
        return self.compute_losses(self.compute_outputs(model, hidden, batch), batch)

    def gather_outputs(
        self, trainer: Trainer, samples: Sequence[Sample]
    ) -> tuple[dict[str, float], Tensor]:
        """Run the model on `samples`, which must not be empty. All ranks must call it.

        Returns:
            The mean losses, and the fp32 outputs of all samples or tokens in order, on the CPU.
        """
        return self.gather_reduced_outputs(trainer, samples, lambda outputs, _batch: outputs)

    def gather_reduced_outputs(
        self,
        trainer: Trainer,
        samples: Sequence[Sample],
        reduce_outputs: Callable[[Tensor, Any], Tensor],
    ) -> tuple[dict[str, float], Tensor]:
        """Like `gather_outputs`, but keep only `reduce_outputs(outputs, batch)` of each row."""

        def run_head(model: Any, hidden: Tensor, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
            outputs = self.compute_outputs(model, hidden, batch)
            return reduce_outputs(outputs, batch), self.compute_losses(outputs, batch)

        return gather_head_outputs(trainer, samples, self.output_level, run_head)


class ShardableTask[ConfigT: TaskConfig](EncoderTask[ConfigT]):
    """A task with a head on a `BertModel`, which `infer` can divide across machines.

    Validation, `infer` and the predictor all call `encode_records`, `apply_head` and `format_row`.
    """

    @abstractmethod
    def create_model(self, config: ModelConfig, stage: Stage) -> BertModel:
        """Build one pipeline stage of the encoder and, on the last stage, the head."""

    @abstractmethod
    def apply_head(self, model: Any, hidden: Tensor, batch: Any = None) -> Tensor:
        """Map [rows, hidden] states to fp32 [rows, outputs]. `batch` has the dropout seed."""

    @abstractmethod
    def encode_records(
        self, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[EncodedRecord]:
        """Tokenize `records`, which have no targets."""

    @abstractmethod
    def format_row(
        self,
        model_config: ModelConfig,
        record: Mapping[str, Any],
        encoded: EncodedRecord,
        outputs: list[np.ndarray],
    ) -> dict[str, Any]:
        """Return a record's prediction row. `outputs` has a [rows, outputs] array per sample."""

    def model_provider(self, job: Job, stage: Stage) -> BertModel:
        return self.create_model(job.model, stage)

    def compute_outputs(self, model: Any, hidden: Tensor, batch: Any) -> Tensor:
        if self.output_level == "sample":
            hidden = pool_hidden_states(hidden, batch, model.config)
        elif self.output_level == "position":
            hidden = hidden.index_select(0, batch.masked_rows)
        return self.apply_head(model, hidden, batch)

    def predict_rows(
        self, trainer: Trainer, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        encoded_records = self.encode_records(inputs, records)
        _, outputs = self.gather_record_outputs(trainer, encoded_records)
        for input_number, record_outputs in enumerate(outputs, 1):
            check_finite_outputs(record_outputs, input_number)
        format_row = partial(self.format_row, trainer.job.model)
        return list(map(format_row, records, encoded_records, outputs, strict=True))

    def gather_record_outputs(
        self, trainer: Trainer, encoded_records: Sequence[EncodedRecord]
    ) -> tuple[dict[str, float], list[list[np.ndarray]]]:
        """Like `gather_outputs`, but return each record's outputs, as `format_row` takes them."""
        samples = [sample for encoded in encoded_records for sample in encoded.samples]
        losses, outputs = self.gather_outputs(trainer, samples)
        ends = np.cumsum([count_output_rows(sample, self.output_level) for sample in samples])
        by_sample = iter(np.split(outputs.numpy(), ends[:-1]))
        return losses, [list(islice(by_sample, len(e.samples))) for e in encoded_records]
