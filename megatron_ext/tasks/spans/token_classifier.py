"""Token classification: one tag for each word, which is predicted from the word's first token."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.finetune_config import TokenClassifierConfig
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.classifiers import TRAINING_INPUTS_KEY
from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.indexed.overlap import report_overlapping_samples
from megatron_ext.data.readers.conll import CONLL_EXTENSIONS, ConllReader
from megatron_ext.data.readers.field_values import parse_string_list
from megatron_ext.data.readers.records import RecordReader, get_format_extension
from megatron_ext.data.samples import Sample
from megatron_ext.models.token_classifier import TokenClassifierModel
from megatron_ext.parallel import IGNORE_INDEX, Stage
from megatron_ext.tasks.classification.labels import format_names
from megatron_ext.tasks.classification.rows import compute_softmax
from megatron_ext.tasks.encoder_task import (
    EncodedRecord,
    ShardableTask,
    get_encoder_overrides,
    scale_learning_rate,
)
from megatron_ext.tasks.spans.entities import (
    OUTSIDE_TAG,
    compute_entity_metrics,
    decode_entities,
    parse_tag,
)
from megatron_ext.tasks.spans.windows import WindowLayout, collect_samples
from megatron_ext.tasks.spans.words import TokenizedWords, tokenize_texts, tokenize_words
from megatron_ext.tokenization.text_encoding import fill_template
from megatron_ext.training.finetune_task import TaskInputs
from megatron_ext.training.task import EvaluationResult, FinetuneSpec, Job, ValidationSet
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_LOSS = "tag_loss"
# A record to predict on has exactly one of these keys.
_TEXT = "text"
_TOKENS = "tokens"
_CONLL_ADVICE = "If the file has one word per line, end its name in .conll."


class _Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


class TokenClassifierTask(ShardableTask[TokenClassifierConfig]):
    """A sample's `masked_positions` are its words' first tokens, and `masked_labels` their tags."""

    name = "token-classifier"
    replayable = True
    output_level = "position"

    def get_input_keys(self) -> Sequence[str]:
        return (self.config.tokens_key,)

    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        source = inputs.source
        self.config = replace(self.config, adds_prefix_space=True)
        reader = self._open_labelled_file(inputs, train_data)
        sentences = self._read_sentences(reader)
        tag_counts = Counter(tag for sentence in sentences for tag in sentence.tags)
        if not self.config.tag_names:
            _reject_unprefixed_tags(reader, sentences, tag_counts)
        labels = _choose_labels(tag_counts, self.config.tag_names, source.config, train_data)
        names = format_names(labels, [tag_counts[label] for label in labels])
        logger.info(f"{len(labels)} tags: {names}.")
        if labels == source.config.labels:
            logger.info(f"The head of {source.name} has these tags, and is trained further.")
        validation = ValidationSet()
        if inputs.valid_data:
            validation = self._read_validation_file(inputs, inputs.valid_data, labels)
        encoded = self._encode_sentences(inputs, sentences, labels)
        seq_length = inputs.max_length if inputs.has_explicit_length else None
        settings = serialize_config(self.config) | {"seq_length": seq_length}
        training = collect_samples(encoded, reader, inputs)
        report_overlapping_samples(training, validation.samples, inputs.valid_data)
        return FinetuneSpec(
            training=training,
            validation=validation,
            best_by=self.config.best_by,
            model_overrides=get_encoder_overrides(source).with_values(
                labels=labels, problem_type="token_classification"
            ),
            default_lr=scale_learning_rate(self.config.default_lr, source.config),
            huggingface_config={TRAINING_INPUTS_KEY: settings},
        )

    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        return self._read_validation_file(inputs, path, inputs.source.config.labels)

    def create_model(self, config: ModelConfig, stage: Stage) -> TokenClassifierModel:
        return TokenClassifierModel(config, stage)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> BertBatch:
        batch = pack_bert_batch(samples, job.packer, scored_rows_only=True)
        batch.counts = {_LOSS: int((batch.masked_labels != IGNORE_INDEX).sum())}
        return batch

    def apply_head(self, model: TokenClassifierModel, hidden: Tensor, batch: Any = None) -> Tensor:
        return model.logits(hidden, batch)

    def compute_losses(self, outputs: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        tags = batch.masked_labels
        return {_LOSS: F.cross_entropy(outputs, tags, ignore_index=IGNORE_INDEX, reduction="sum")}

    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        sentences, encoded_records = validation.references
        losses, outputs = self.gather_record_outputs(trainer, encoded_records)
        if trainer.mesh.rank:
            return None
        predicted_tags = [
            self.format_row(trainer.job.model, {}, encoded, record_outputs)["tags"]
            for encoded, record_outputs in zip(encoded_records, outputs, strict=True)
        ]
        expected_tags = [sentence.tags for sentence in sentences]
        scores, class_scores = compute_entity_metrics(expected_tags, predicted_tags)
        predictions = [
            {"line": line, "tokens": words, "tags": tags, "prediction": prediction}
            for (line, words, tags), prediction in zip(sentences, predicted_tags, strict=True)
        ]
        return EvaluationResult(losses, scores, predictions, class_scores)

    def open_input_records(
        self, path: Path, keys: Sequence[str], raw_keys: Collection[str] = ()
    ) -> RecordReader:
        if get_format_extension(path) in CONLL_EXTENSIONS:
            return ConllReader(path, keys, [self.config.tokens_key])
        return RecordReader(path, keys, raw_keys=[self.config.tokens_key, *raw_keys])

    def select_input_keys(self, path: Path, text_keys: Sequence[str]) -> dict[str, str]:
        """Select --text-keys, or else the words if `path` has them, or else the field `text`."""
        if len(text_keys) > 1:
            raise UserError("A token classifier reads one text. Pass one key in --text-keys.")
        tokens_key = self.config.tokens_key
        if tokens_key in text_keys:
            return {_TOKENS: tokens_key}
        if text_keys or get_format_extension(path) == ".txt":
            return {_TEXT: text_keys[0] if text_keys else _TEXT}
        has_tokens = self.open_input_records(path, [tokens_key]).has_keys()
        if not has_tokens and self.open_input_records(path, [_TEXT]).has_keys():
            return {_TEXT: _TEXT}
        return {_TOKENS: tokens_key}

    def parse_input(self, value: Any) -> Mapping[str, Any]:
        """Accept a text, a list of words, or a mapping with either."""
        tokens_key = self.config.tokens_key
        if isinstance(value, Mapping):
            words = value.get(tokens_key, value.get(_TOKENS))
            with suppress(ValueError):
                value = value.get(_TEXT) if words is None else parse_string_list(words, tokens_key)
        if isinstance(value, str):
            return {_TEXT: value}
        if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return {_TOKENS: list(value)}
        raise ValueError(f"must have text in {_TEXT!r}, or a list of words in {tokens_key!r}")

    def encode_records(
        self, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[EncodedRecord]:
        tokenizer = inputs.source.tokenizer
        layout = WindowLayout(tokenizer, 1, inputs.max_length, self.config.window_overlap)
        if self.config.adds_prefix_space:
            tokenizer = tokenizer.space_prefixed
        texts = iter(tokenize_texts(tokenizer, [r[_TEXT] for r in records if _TEXT in r]))
        words = iter(tokenize_words(tokenizer, [r[_TOKENS] for r in records if _TEXT not in r]))
        return [_split_words(next(texts if _TEXT in r else words), layout) for r in records]

    def format_row(
        self,
        model_config: ModelConfig,
        record: Mapping[str, Any],
        encoded: EncodedRecord,
        outputs: list[np.ndarray],
    ) -> dict[str, Any]:
        logits = np.concatenate(outputs)
        tags = [model_config.labels[index] for index in logits.argmax(1).tolist()]
        scores = compute_softmax(logits).max(1)
        if (spans := encoded.alignment) is None:
            return {"tags": tags, "scores": scores.tolist()}
        entities = []
        for label, first_word, end_word in decode_entities(tags):
            start = spans[first_word][0]
            end = spans[end_word - 1][1]
            text = record[_TEXT][start:end]
            score = scores[first_word:end_word].mean().item()
            entities.append(
                {"label": label, "start": start, "end": end, "text": text, "score": score}
            )
        return {"entities": entities}

    def _open_labelled_file(self, inputs: TaskInputs, path: Path) -> RecordReader:
        keys = (self.config.tokens_key, self.config.tags_key)
        if get_format_extension(path) in (*CONLL_EXTENSIONS, ".txt"):
            return ConllReader(path, keys, keys, inputs.skip_bad_records)
        reader = RecordReader(path, keys, skip_bad=inputs.skip_bad_records, raw_keys=keys)
        if reader.extension in (None, ".tsv"):  # as CoNLL files are often named
            try:
                next(iter(reader), None)
            except UserError as error:
                raise UserError(f"{error} {_CONLL_ADVICE}") from None
        return reader

    def _read_sentences(
        self, reader: RecordReader, max_count: int | None = None, labels: Sequence[str] = ()
    ) -> list[_Sentence]:
        """Read a labelled file. Unless `labels` is empty, reject entity types that it lacks."""
        known_types = {parse_tag(label)[1] for label in labels} | {""}
        sentences = []
        for line, values in islice(reader, max_count):
            try:
                words, tags = self._parse_sentence(*values)
            except ValueError as error:
                reader.reject_record(line, str(error))
                continue
            unknown = [i for i, tag in enumerate(tags) if parse_tag(tag)[1] not in known_types]
            if labels and unknown:
                reader.reject_record(
                    _get_word_line(reader, line, unknown[0]),
                    f"the tag {tags[unknown[0]]!r} is not one of the model's: "
                    f"{format_names(labels)}. Correct it or, if it is an index, pass --tag-names",
                )
            else:
                sentences.append(_Sentence(line, words, tags))
        if not any(sentence.words for sentence in sentences):
            raise UserError(f"{reader.path} has no tagged word. Check --tokens-key and --tags-key.")
        is_word_table = reader.extension in (".csv", ".tsv") and len(sentences) > 1
        if is_word_table and all(len(sentence.words) <= 1 for sentence in sentences):
            raise UserError(
                f"Every row of {reader.path} has one word, but a table needs one sentence per row. "
                "For one word per line, use a .conll file: tabs between the columns, no header, "
                "and a blank line after each sentence."
            )
        return sentences

    def _parse_sentence(self, words_value: Any, tags_value: Any) -> tuple[list[str], list[str]]:
        config = self.config
        words = parse_string_list(words_value, config.tokens_key)
        tags = [tag.strip() for tag in parse_string_list(tags_value, config.tags_key)]
        if len(words) != len(tags) or "" in tags:
            raise ValueError(
                f"the record has {len(words)} tokens but {sum(map(bool, tags))} tags; each token "
                "needs one tag"
            )
        if not config.tag_names:
            return words, tags
        names = {str(index): name for index, name in enumerate(config.tag_names)}
        if unknown_tags := set(tags).difference(names, config.tag_names):
            raise ValueError(
                f"the tag {min(unknown_tags)!r} is not in --tag-names, or an index in it"
            )
        return words, [names.get(tag, tag) for tag in tags]

    def _read_validation_file(
        self, inputs: TaskInputs, path: Path, labels: Sequence[str]
    ) -> ValidationSet:
        reader = self._open_labelled_file(inputs, path)
        sentences = self._read_sentences(reader, inputs.valid_row_count, labels)
        encoded = self._encode_sentences(inputs, sentences, labels)
        return ValidationSet(collect_samples(encoded, reader, inputs), (sentences, encoded))

    def _encode_sentences(
        self, inputs: TaskInputs, sentences: Sequence[_Sentence], labels: Sequence[str]
    ) -> list[EncodedRecord]:
        """Encode `sentences` with their targets. A tag that is not in `labels` has no loss."""
        indices = {label: index for index, label in enumerate(labels)}
        records = self.encode_records(inputs, [{_TOKENS: sentence.words} for sentence in sentences])
        for sentence, encoded in zip(sentences, records, strict=True):
            targets = (indices.get(tag, IGNORE_INDEX) for tag in sentence.tags)
            for sample in encoded.samples:
                sample["masked_labels"][:] = list(islice(targets, len(sample["masked_labels"])))
        return records


def _get_word_line(reader: RecordReader, sentence_line: int, word_index: int) -> int:
    """Return the line number of a word of the sentence that starts at `sentence_line`."""
    return sentence_line + (word_index if isinstance(reader, ConllReader) else 0)


def _reject_unprefixed_tags(
    reader: RecordReader, sentences: Sequence[_Sentence], tags: Collection[str]
) -> None:
    """Raise `UserError` for a tag without a prefix among `B-` tags, such as a header or a typo."""
    unprefixed_tags = {tag for tag in tags if parse_tag(tag)[1] == tag}
    if not (unprefixed_tags and any(tag[:2] in ("B-", "B_") for tag in tags)):
        return
    line, tag = next(
        (_get_word_line(reader, sentence.line, index), tag)
        for sentence in sentences
        for index, tag in enumerate(sentence.tags)
        if tag in unprefixed_tags
    )
    raise UserError(
        f"{reader.path}, line {line}: the tag {tag[:60]!r} is not {OUTSIDE_TAG!r}, and lacks a "
        "prefix such as B-. Correct it, delete the line if it is a header, or list all tags in "
        "--tag-names."
    )


def _split_words(words: TokenizedWords, layout: WindowLayout) -> EncodedRecord:
    """Divide a text into windows. Each word is scored once, where it has the most context."""
    windows = layout.split_text(words.token_ids)
    midpoints = [(left.stop + right.start) // 2 for left, right in pairwise(windows)]
    first_tokens = np.array(words.first_tokens, np.int64)
    groups = np.split(first_tokens, first_tokens.searchsorted(midpoints))
    samples: list[Sample] = [
        fill_template(layout.template, [words.token_ids[window.start : window.stop]])
        | {
            "masked_positions": indices - window.start + layout.get_window_position(),
            "masked_labels": np.full(len(indices), IGNORE_INDEX),
        }
        for window, indices in zip(windows, groups, strict=True)
    ]
    return EncodedRecord(samples, words.spans)


def _choose_labels(
    tags: Collection[str], tag_names: tuple[str, ...], stored: ModelConfig, path: Path
) -> tuple[str, ...]:
    """Return the head's outputs: the loaded model's if they include `tags`, or else new ones."""
    if len(tags) < 2:
        raise UserError(f"Every word of {path} has the tag {min(tags)!r}. Check --tags-key.")
    if stored.problem_type == "token_classification" and set(tags) <= set(stored.labels):
        return stored.labels
    if not tag_names and all(map(str.isdecimal, tags)):
        raise UserError(
            f"The tags of {path} are indices, which do not delimit entities. Pass their names in "
            "order, such as --tag-names O B-PER I-PER."
        )
    names = tuple(dict.fromkeys(tag_names))
    return names or tuple(
        sorted(tags, key=lambda tag: (tag != OUTSIDE_TAG, parse_tag(tag)[1], tag))
    )
