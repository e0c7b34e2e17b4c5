"""Extractive question answering: predicting the first and last token of an answer in a context."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.finetune_config import QuestionAnsweringConfig
from megatron_ext.base.model_config import SPAN_LABELS, ModelConfig
from megatron_ext.checkpoint.families.classifiers import TRAINING_INPUTS_KEY
from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.indexed.overlap import report_overlapping_samples
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.data.readers.squad import SquadReader
from megatron_ext.data.samples import Sample
from megatron_ext.models.token_classifier import QuestionAnsweringModel
from megatron_ext.parallel import IGNORE_INDEX, Stage
from megatron_ext.tasks.classification.rows import compute_softmax
from megatron_ext.tasks.encoder_task import (
    EncodedRecord,
    ShardableTask,
    get_encoder_overrides,
    scale_learning_rate,
)
from megatron_ext.tasks.spans.answers import (
    Answer,
    parse_answers,
    score_answer,
    split_answer_objects,
)
from megatron_ext.tasks.spans.windows import WindowLayout, collect_samples, strip_span
from megatron_ext.tokenization.text_encoding import fill_template
from megatron_ext.training.finetune_task import TaskInputs
from megatron_ext.training.task import EvaluationResult, FinetuneSpec, Job, ValidationSet
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_LOSS = "span_loss"
_NO_ANSWER_POSITION = 0  # [CLS]: the start and end target of a window without the answer
_ANSWER_OBJECTS_KEY = "answers"  # as in SQuAD and in Hugging Face's data sets
_FLATTENED_ANSWER_KEYS = ["answers.text", "answers.answer_start"]


class _Question(NamedTuple):
    line: int
    record: dict[str, str]  # the question and the context
    answers: list[Answer]


class _Alignment(NamedTuple):
    offsets: np.ndarray  # [context tokens, 2] character offsets
    windows: list[range]  # the context tokens of each sample
    position: int  # of a window's first token in its sample


class _Span(NamedTuple):
    logit: float  # the sum of the start and the end logit
    probability: float
    start: int = 0  # character offsets
    end: int = 0


class QuestionAnsweringTask(ShardableTask[QuestionAnsweringConfig]):
    """Each sample is a question and one window of its context, with the target positions `span`."""

    name = "qa"
    replayable = True
    output_level = "token"

    def get_input_keys(self) -> Sequence[str]:
        return self.config.question_key, self.config.context_key

    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        training = self._read_labelled_file(inputs, train_data)
        questions, _ = training.references
        unanswerable_count = sum(not question.answers for question in questions)
        if unanswerable_count == len(questions):
            raise UserError(f"No question of {train_data} has an answer. Check --answer-key.")
        if unanswerable_count:
            logger.info(f"{unanswerable_count:,} unanswerable question(s): answers may be empty.")
            self.config = replace(self.config, allow_no_answer=True)
        validation = ValidationSet()
        if inputs.valid_data:
            validation = self.read_validation_set(inputs, inputs.valid_data)
        seq_length = inputs.max_length if inputs.has_explicit_length else None
        settings = serialize_config(self.config) | {"seq_length": seq_length}
        report_overlapping_samples(training.samples, validation.samples, inputs.valid_data)
        return FinetuneSpec(
            training=training.samples,
            validation=validation,
            best_by=self.config.best_by,
            model_overrides=get_encoder_overrides(
                inputs.source, keeps_bart_decoder=True
            ).with_values(labels=SPAN_LABELS, problem_type="question_answering"),
            default_lr=scale_learning_rate(self.config.default_lr, inputs.source.config),
            huggingface_config={TRAINING_INPUTS_KEY: settings},
        )

    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        validation = self._read_labelled_file(inputs, path, inputs.valid_row_count)
        questions, _ = validation.references
        if not (self.config.allow_no_answer or all(question.answers for question in questions)):
            logger.warning(
                f"{path} has unanswerable questions, but every prediction will be a span. Pass "
                "--allow-no-answer if the model was trained on such questions."
            )
        return validation

    def create_model(self, config: ModelConfig, stage: Stage) -> QuestionAnsweringModel:
        return QuestionAnsweringModel(config, stage)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> BertBatch:
        batch = pack_bert_batch(samples, job.packer)
        target_rows = torch.full((len(batch.first_rows), 2), IGNORE_INDEX)
        for index, sample in enumerate(samples):
            if "span" in sample:
                target_rows[index] = batch.first_rows[index] + torch.from_numpy(sample["span"])
        batch.counts = {_LOSS: sum("span" in sample for sample in samples)}
        batch.extras["target_rows"] = target_rows
        return batch

    def apply_head(
        self, model: QuestionAnsweringModel, hidden: Tensor, batch: Any = None
    ) -> Tensor:
        return model.logits(hidden, batch)

    def compute_losses(self, outputs: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        """Return the mean of the start and end cross entropy, each over one sample's tokens."""
        rows = torch.arange(len(outputs), device=outputs.device)
        boundaries = batch.segments.cu_seqlens[:, None]
        is_in_sample = (rows >= boundaries[:-1]) & (rows < boundaries[1:])  # [samples, rows]
        # Not -inf, which would make the softmax of an empty segment NaN.
        logits = torch.where(is_in_sample[:, None], outputs.T, torch.finfo(outputs.dtype).min)
        targets = batch.extras["target_rows"].flatten()
        loss = F.cross_entropy(
            logits.flatten(0, 1), targets, ignore_index=IGNORE_INDEX, reduction="sum"
        )
        return {_LOSS: loss / 2}

    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        questions, encoded_records = validation.references
        losses, outputs = self.gather_record_outputs(trainer, encoded_records)
        if trainer.mesh.rank:
            return None
        predictions = []
        scores = []
        for question, encoded, logits in zip(questions, encoded_records, outputs, strict=True):
            row = self.format_row(trainer.job.model, question.record, encoded, logits)
            references = [answer.text for answer in question.answers]
            scores.append(score_answer(row["answer"], references))
            text = question.record[self.config.question_key]
            predictions.append(
                {"line": question.line, "question": text, "references": references} | row
            )
        table = np.array(scores)
        has_answer = np.array([bool(question.answers) for question in questions])
        class_scores = {
            name: _average_scores(table[mask]) | {"support": int(mask.sum())}
            for name, mask in (("answerable", has_answer), ("unanswerable", ~has_answer))
            if mask.any()
        }
        return EvaluationResult(losses, _average_scores(table), predictions, class_scores)

    def open_input_records(
        self, path: Path, keys: Sequence[str], raw_keys: Collection[str] = ()
    ) -> RecordReader:
        return SquadReader(path, keys, raw_keys=raw_keys)

    def encode_records(
        self, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[EncodedRecord]:
        config = self.config
        tokenizer = inputs.source.tokenizer
        layout = WindowLayout(tokenizer, 2, inputs.max_length, config.window_overlap)
        texts = list({record[config.context_key]: None for record in records})
        contexts = {
            text: (tokens.ids, np.array(tokens.offsets, np.int32).reshape(-1, 2))
            for text, tokens in zip(texts, tokenizer.encode_aligned(texts), strict=True)
        }
        questions = tokenizer.encode([record[config.question_key].strip() for record in records])
        encoded_records = []
        for record, question_ids in zip(records, questions, strict=True):
            context_ids, offsets = contexts[record[config.context_key]]
            # A question may take half of the sample, or all that the context leaves.
            limit = max(layout.text_capacity // 2, layout.text_capacity - max(len(context_ids), 1))
            kept_ids = question_ids[:limit]
            windows = layout.split_text(context_ids, len(kept_ids))
            samples: list[Sample] = [
                fill_template(layout.template, [kept_ids, context_ids[window.start : window.stop]])
                for window in windows
            ]
            alignment = _Alignment(offsets, windows, layout.get_window_position(len(kept_ids)))
            encoded_records.append(EncodedRecord(samples, alignment, len(question_ids) > limit))
        return encoded_records

    def format_row(
        self,
        model_config: ModelConfig,
        record: Mapping[str, Any],
        encoded: EncodedRecord,
        outputs: list[np.ndarray],
    ) -> dict[str, Any]:
        offsets, windows, position = encoded.alignment
        spans = []
        empty_spans = []
        for window, logits in zip(windows, outputs, strict=True):
            # The candidates are the no-answer position, followed by the window's tokens.
            logits = logits[np.r_[_NO_ANSWER_POSITION, position : position + len(window)]].T
            starts, ends = compute_softmax(logits)
            empty_spans.append(_Span(logits[:, 0].sum(), starts[0] * ends[0]))
            if window:
                first, last = _find_best_span(logits[:, 1:], self.config.max_answer_length)
                logit = logits[0, first + 1] + logits[1, last + 1]
                characters = offsets[window[first], 0].item(), offsets[window[last], 1].item()
                spans.append(_Span(logit, starts[first + 1] * ends[last + 1], *characters))
        # A question has no answer only if every window says so.
        if self.config.allow_no_answer or not spans:
            spans.append(min(empty_spans))
        best = max(spans, key=lambda span: span.logit)
        context = record[self.config.context_key]
        start, end = strip_span(context, best.start, best.end)
        score = float(best.probability)
        return {"answer": context[start:end], "start": start, "end": end, "score": score}

    def _read_labelled_file(
        self, inputs: TaskInputs, path: Path, max_count: int | None = None
    ) -> ValidationSet:
        """Return the samples, with targets, and as references the questions and their encodings."""
        reader = self._open_labelled_file(inputs, path)
        input_keys = self.get_input_keys()
        questions = []
        for line, (question, context, *answer_fields) in islice(reader, max_count):
            try:
                if len(answer_fields) == 1:
                    answer_fields[:] = split_answer_objects(*answer_fields)
                answers = parse_answers(context, *answer_fields)
            except ValueError as error:
                reader.reject_record(line, f"for the question {question[:60]!r}, {error}")
                continue
            record = dict(zip(input_keys, (question, context), strict=True))
            questions.append(_Question(line, record, answers))
        if not questions:
            raise UserError(f"{path} holds no questions.")
        records = self.encode_records(inputs, [question.record for question in questions])
        records = list(map(_add_targets, records, questions, strict=True))
        samples = collect_samples(records, reader, inputs)
        if lost_count := sum(
            bool(question.answers) and not any(sample["span"].any() for sample in record.samples)
            for question, record in zip(questions, records, strict=True)
        ):
            logger.warning(
                f"{path}: {lost_count:,} answer(s) are in no single window. Increase --seq-length "
                "or --window-overlap."
            )
        return ValidationSet(samples, (questions, records))

    def _open_labelled_file(self, inputs: TaskInputs, path: Path) -> RecordReader:
        """Open `path` with the keys of the texts and the offsets, or one key that holds both."""
        config = self.config
        defaults = QuestionAnsweringConfig
        answer_keys = [config.answer_key, config.answer_start_key]
        candidates = [answer_keys]
        if config.answer_start_key == defaults.answer_start_key:
            if config.answer_key == defaults.answer_key:
                candidates += [[_ANSWER_OBJECTS_KEY], _FLATTENED_ANSWER_KEYS]
            candidates.append([config.answer_key])
        with suppress(UserError):  # reading the records reports any other error
            present = (k for k in candidates if SquadReader(path, k, raw_keys=k).has_keys())
            found_keys = next(present, answer_keys)
            # Answer texts need a field of offsets, so let the reader report that it is missing.
            if found_keys != [config.answer_key] or _has_answer_objects(path, config.answer_key):
                answer_keys = found_keys
        keys = [*self.get_input_keys(), *answer_keys]
        return SquadReader(path, keys, skip_bad=inputs.skip_bad_records, raw_keys=answer_keys)


def _has_answer_objects(path: Path, key: str) -> bool:
    """Return whether the first answer in the field `key`, if any, includes its offset."""
    for _, (value,) in SquadReader(path, [key], skip_bad=True, raw_keys=[key]):
        try:
            texts, _ = split_answer_objects(value)
        except ValueError:
            return False
        if texts:
            break
    return True


def _add_targets(record: EncodedRecord, question: _Question) -> EncodedRecord:
    """Give each window the positions of the first answer, if it contains all of its tokens."""
    offsets, windows, position = record.alignment
    tokens = np.zeros(0, np.int64)
    if question.answers:
        text, start = question.answers[0]
        first, last = strip_span(text, 0, len(text))
        tokens = np.flatnonzero((offsets[:, 1] > start + first) & (offsets[:, 0] < start + last))
    samples: list[Sample] = []
    for sample, window in zip(record.samples, windows, strict=True):
        span = np.full(2, _NO_ANSWER_POSITION)
        if len(tokens) and window.start <= tokens[0] and tokens[-1] < window.stop:
            span = tokens[[0, -1]] - window.start + position
        samples.append({**sample, "span": span})
    return record._replace(samples=samples)


def _find_best_span(logits: np.ndarray, max_length: int) -> tuple[int, int]:
    """Return the first and last token of the best span of at most `max_length` tokens."""
    start_logits, end_logits = logits
    max_length = min(max_length, len(end_logits))
    padded = np.concatenate([end_logits, np.full(max_length - 1, -np.inf, end_logits.dtype)])
    totals = start_logits[:, None] + sliding_window_view(padded, max_length)
    first, extra_length = divmod(int(totals.argmax()), max_length)
    return first, min(first + extra_length, len(end_logits) - 1)


def _average_scores(table: np.ndarray) -> dict[str, float]:
    return dict(zip(("exact_match", "f1"), table.mean(0).tolist(), strict=True))
