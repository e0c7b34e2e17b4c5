"""`HeadTask`: fine-tuning an encoder with a custom head, loss and metrics."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.indexed.overlap import report_overlapping_samples
from megatron_ext.data.samples import Sample
from megatron_ext.models import BertModel
from megatron_ext.parallel import Stage
from megatron_ext.tasks.encoder_task import EncodedRecord, ShardableTask, get_encoder_overrides
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_tokens
from megatron_ext.training.finetune_task import RECORD_FLAGS, TaskInputs
from megatron_ext.training.task import EvaluationResult, FinetuneSpec, Job, ValidationSet
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

Record = Mapping[str, str]  # field values, keyed by the task's input and target keys

_LOSS = "task_loss"


class HeadTask[ConfigT: TaskConfig](ShardableTask[ConfigT]):
    """A task whose head maps the hidden state of each sample or token to a vector of outputs.

    Set `output_level = "token"` for a head on every token. The head is replicated on all tensor
    ranks. A subclass implements the abstract methods; docs/extending.md has an example.
    """

    best_by: ClassVar[str] = "loss"  # or a key of `compute_metrics`; selects the best checkpoint

    @abstractmethod
    def get_target_keys(self) -> Sequence[str]:
        """Return the record fields that training and evaluation read besides the inputs."""

    @abstractmethod
    def encode_target(self, record: Record, sample: Sample) -> Any:
        """Return a sample's target: a number or an array, or an array with an entry per token.

        A `ValueError` is reported with the record's file and line.
        """

    @abstractmethod
    def create_head(self, model_config: ModelConfig) -> nn.Module:
        """Return a module that maps [rows, hidden_size] to [rows, outputs]."""

    @abstractmethod
    def compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each row, as [rows]. `outputs` is fp32.

        Rows that are padding have the target 0, and their losses are discarded.
        """

    @abstractmethod
    def compute_metrics(self, outputs: list[Tensor], targets: list[Any]) -> dict[str, float]:
        """Return scores (higher is better) from each validation sample's output and target."""

    @abstractmethod
    def format_prediction(self, record: Record, sample: Sample, output: Tensor) -> dict[str, Any]:
        """Return the JSON row for one record. `output` is [outputs], or [tokens, outputs]."""

    def fit_config(self, records: Sequence[Record]) -> ConfigT:
        """Return the config with the fields derived from `records` set, such as the labels."""
        return self.config

    def encode_inputs(
        self, records: Sequence[Record], tokenizer: Tokenizer, max_length: int
    ) -> list[dict[str, Any]]:
        """Return each record's `tokens` and `types`. The default encodes a text or a text pair.

        A per-token task may add `loss_mask`, which is False for each token that has no target.
        """
        keys = self.get_input_keys()
        if len(keys) not in (1, 2):
            raise UserError(
                f"get_input_keys returns {len(keys)} keys, but the default encode_inputs takes one "
                "or two. Override encode_inputs."
            )
        texts = [[record[key] for key in keys] for record in records]
        samples, _ = encode_texts(tokenizer, texts, max_length)
        return samples

    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        records = self._read_records(inputs, train_data)
        self.config = self.fit_config([record for _, record in records])
        validation = ValidationSet()
        if inputs.valid_data:
            validation = self.read_validation_set(inputs, inputs.valid_data)
        training = self._encode_samples(inputs, train_data, records)
        report_overlapping_samples(training, validation.samples, inputs.valid_data)
        return FinetuneSpec(
            training=training,
            validation=validation,
            best_by=self.best_by,
            model_overrides=get_encoder_overrides(inputs.source),
            resume_settings=serialize_config(self.config),
        )

    def select_weights(self, source: ModelSource) -> ModelSource:
        """Omit a stored head that was trained for other `fit_config` values, such as labels."""
        record = source.architecture.task
        if record is None or record.name != self.name:
            return source
        values = serialize_config(self.config)
        stored_values = record.settings[RECORD_FLAGS]
        changes = [
            f"{field.name} is {stored_values.get(field.name)} there and {values[field.name]} here"
            for field in dataclasses.fields(self.config)
            if "help" not in field.metadata and stored_values.get(field.name) != values[field.name]
        ]
        if not changes:
            return source
        message = f"The head of {source.name} was trained on other data: {'; '.join(changes):.500}."
        if source.run:
            raise UserError(
                f"{message} Resume with the original training data, or pass the checkpoint as "
                "--pretrained-checkpoint, with another --save."
            )
        logger.info(f"{message} The head is reinitialized.")
        prefix = f"{self._head_name}."
        weights = {name: w for name, w in source.weights.items() if not name.startswith(prefix)}
        return dataclasses.replace(source, weights=weights)

    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        records = self._read_records(inputs, path, inputs.valid_row_count)
        return ValidationSet(self._encode_samples(inputs, path, records), records)

    def create_model(self, config: ModelConfig, stage: Stage) -> BertModel:
        model = BertModel(config, stage)
        if stage.is_last:
            model.add_module(self._head_name, self.create_head(config))
        return model

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> BertBatch:
        is_per_token = self.output_level == "token"
        reads_first_token = not is_per_token and job.model.classifier_pooling == "cls"
        batch = pack_bert_batch(samples, job.packer, scored_rows_only=reads_first_token)
        batch.counts = {_LOSS: 0}
        if not samples or "target" not in samples[0]:  # an empty batch, or prediction inputs
            return batch
        targets = [sample["target"] for sample in samples]
        if is_per_token:
            masks = [s.get("loss_mask", np.ones(len(s["tokens"]), bool)) for s in samples]
            packed_targets = job.packer.per_token(targets)
            mask = job.packer.per_token(masks)
        else:
            packed_targets = job.packer.per_sample(targets)
            mask = job.packer.per_sample([1] * len(samples))
        batch.counts = {_LOSS: int(mask.sum())}
        batch.extras |= {"targets": packed_targets, "loss_mask": mask.bool()}
        return batch

    def apply_head(self, model: BertModel, hidden: Tensor, batch: Any = None) -> Tensor:
        return model.get_submodule(self._head_name)(hidden).float()

    def compute_losses(self, outputs: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        if "targets" not in batch.extras:
            # Zero, but part of the graph: every rank must run the same backward pass.
            return {_LOSS: outputs[:0].sum()}
        mask = batch.extras["loss_mask"]
        # A masked row's loss may be NaN, which must not reach the head's gradient either.
        outputs = torch.where(mask[:, None], outputs, outputs.detach())
        row_losses = self.compute_row_losses(outputs, batch.extras["targets"])
        return {_LOSS: torch.where(mask, row_losses, 0).sum()}

    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        losses, outputs = self._compute_sample_outputs(trainer, validation.samples)
        if trainer.mesh.rank:
            return None
        metrics = self.compute_metrics(outputs, [sample["target"] for sample in validation.samples])
        if self.best_by not in ("loss", *metrics):
            raise UserError(f"best_by is {self.best_by!r}, which compute_metrics does not return.")
        predictions = [
            {"line": line} | self.format_prediction(record, sample, output)
            for (line, record), sample, output in zip(
                validation.references, validation.samples, outputs, strict=True
            )
        ]
        scores = {name: float(value) for name, value in metrics.items()}
        return EvaluationResult(losses, scores, predictions)

    def encode_records(self, inputs: TaskInputs, records: Sequence[Record]) -> list[EncodedRecord]:
        samples = self.encode_inputs(records, inputs.source.tokenizer, inputs.max_length)
        return [EncodedRecord([sample]) for sample in samples]

    def format_row(
        self,
        model_config: ModelConfig,
        record: Record,
        encoded: EncodedRecord,
        outputs: list[np.ndarray],
    ) -> dict[str, Any]:
        output = torch.from_numpy(outputs[0])
        is_per_token = self.output_level == "token"
        return self.format_prediction(
            record, encoded.samples[0], output if is_per_token else output[0]
        )

    @property
    def _head_name(self) -> str:
        """The head's module name. It includes the task name, so other tasks do not load it."""
        return f"{self.name.replace('-', '_')}_task_head"

    def _compute_sample_outputs(
        self, trainer: Trainer, samples: Sequence[Sample]
    ) -> tuple[dict[str, float], list[Tensor]]:
        losses, outputs = self.gather_outputs(trainer, samples)
        if self.output_level == "token":
            return losses, list(outputs.split([len(sample["tokens"]) for sample in samples]))
        return losses, list(outputs)

    def _read_records(
        self, inputs: TaskInputs, path: Path, max_row_count: int | None = None
    ) -> list[tuple[int, Record]]:
        """Return the records of `path`, each with its line number."""
        keys = [*self.get_input_keys(), *self.get_target_keys()]
        records: list[tuple[int, Record]] = [
            (line, dict(zip(keys, values, strict=True)))
            for line, values in islice(inputs.open_records(path, keys), max_row_count)
        ]
        if not records:
            raise UserError(f"{path} holds no records.")
        return records

    def _encode_samples(
        self, inputs: TaskInputs, path: Path, records: Sequence[tuple[int, Record]]
    ) -> list[Sample]:
        tokenizer = inputs.source.tokenizer
        encoded = self.encode_inputs(
            [record for _, record in records], tokenizer, inputs.max_length
        )
        sampled_tokens = StrideSampler(sample["tokens"] for sample in encoded).items
        check_unknown_tokens(sampled_tokens, tokenizer, path, warn=None)
        samples: list[Sample] = []
        for (line, record), sample in zip(records, encoded, strict=True):
            try:
                target = self.encode_target(record, sample)
            except ValueError as error:
                raise UserError(f"{path}, line {line}: {str(error).rstrip('.')}.") from None
            if self.output_level == "token" and len(target) != len(sample["tokens"]):
                raise UserError(
                    f"{path}, line {line}: encode_target returned {len(target)} targets for "
                    f"{len(sample['tokens'])} tokens."
                )
            samples.append(sample | {"target": target})
        return samples
