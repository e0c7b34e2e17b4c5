"""Fine-tuning an encoder-decoder on source and target texts, scored on generated text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from megatron_ext.base.finetune_config import T5_LEARNING_RATE, Seq2SeqConfig
from megatron_ext.base.model_config import ModelConfig, ModelOverrides
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.glm_batch import GlmBatch, pack_glm_batch
from megatron_ext.data.indexed.overlap import report_overlapping_rows
from megatron_ext.data.samples import Sample
from megatron_ext.generation import decode_target, encode_sources, generate_ids
from megatron_ext.generation.settings import DecodingSettings, resolve_settings
from megatron_ext.models import GlmModel
from megatron_ext.parallel import Stage
from megatron_ext.tasks.text_metrics import compute_text_metrics
from megatron_ext.tasks.text_pairs import Pair, PairFile, read_pairs
from megatron_ext.training.evaluation import compute_mean_losses
from megatron_ext.training.finetune_task import FinetuneTask, TaskInputs
from megatron_ext.training.task import EvaluationResult, FinetuneSpec, Job, ValidationSet
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_BALANCING_SAMPLE_COUNT = 1000  # number of samples used to estimate the decoder's relative cost
_MIN_DECODER_LENGTH = 3
_LENGTH_LIMIT_KEYS = {"max_new_tokens", "max_length"}  # keys of generation_config.json
_EMPTY_PREDICTION = {"text": "", "score": None}  # for a row without a source


class Seq2SeqTask(FinetuneTask[Seq2SeqConfig]):
    name = "seq2seq"
    replayable = True
    _decoding: DecodingSettings  # set by `_resolve_decoding`

    def get_input_keys(self) -> Sequence[str]:
        return (self.config.source_key,)

    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        source = inputs.source
        stored = source.config
        decoder_layer_count = (
            inputs.model_overrides.get("decoder_num_layers")
            or stored.decoder_num_layers
            or stored.num_layers
        )
        overrides = ModelOverrides(
            no_lm_head=True,
            bert_no_binary_head=True,
            span_positions=False,
            labels=(),
            decoder_num_layers=decoder_layer_count,
        )
        # Reject invalid decoding flags now rather than after the first epoch.
        self._resolve_decoding(inputs, source.apply_overrides(overrides))
        training = self._read_pairs(inputs, train_data)
        validation = PairFile([], [])
        if inputs.valid_data:
            validation = self._read_pairs(inputs, inputs.valid_data, inputs.valid_row_count)
            report_overlapping_rows(
                training.list_sources(), validation.list_sources(), inputs.valid_data
            )
        if not stored.decoder_num_layers:
            logger.info(
                f"{source.name} is an encoder. Adding a randomly initialized decoder of "
                f"{decoder_layer_count} "
                "layer(s), which requires many training pairs."
            )
        self._resolve_max_new_tokens(inputs, [*training.samples, *validation.samples])
        self._resolve_decoding(inputs, source.apply_overrides(overrides))
        return FinetuneSpec(
            training=training.samples,
            validation=ValidationSet(validation.samples, (validation.rows, inputs.max_length)),
            best_by=self.config.best_by,
            model_overrides=overrides,
            default_lr=T5_LEARNING_RATE if stored.unscaled_attention else None,
            resume_settings={"label_smoothing": self.config.label_smoothing},
        )

    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        self._resolve_decoding(inputs, inputs.source.config)
        file = self._read_pairs(inputs, path, inputs.valid_row_count)
        return ValidationSet(file.samples, (file.rows, inputs.max_length))

    def model_provider(self, job: Job, stage: Stage) -> GlmModel:
        if job.finetune_spec is None:
            return GlmModel(job.model, stage)
        samples = job.finetune_spec.training[:_BALANCING_SAMPLE_COUNT]
        source_token_count = sum(len(sample["tokens"]) for sample in samples)
        target_token_count = sum(len(sample["decoder_tokens"]) for sample in samples)
        return GlmModel(job.model, stage, target_token_count / source_token_count)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> GlmBatch:
        max_length = job.settings.batch.decoder_seq_length
        return pack_glm_batch(samples, job.packer, max_decoder_length=max_length)

    def forward_step(
        self, job: Job, model: GlmModel, batch: GlmBatch, received: Tensor | None
    ) -> Tensor | dict[str, Tensor]:
        output = model(batch, received)
        smoothing = self.config.label_smoothing if model.training else 0.0
        return model.losses(output, batch, smoothing) if model.stage.is_last else output

    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        rows: list[Pair]
        rows, max_length = validation.references
        references: dict[str, list[str]] = {row.source: [] for row in rows if row.source}
        for row in rows:
            if row.source and row.target:
                references[row.source].append(row.target)
        losses = compute_mean_losses(
            trainer, EpochSamples(validation.samples), len(validation.samples)
        )
        generated = self._generate_texts(trainer, list(references), max_length)
        if trainer.mesh.rank:
            return None
        scored = {source: targets for source, targets in references.items() if targets}
        hypotheses = [generated[source]["text"] for source in scored]
        # An uncased model cannot generate uppercase characters, so its metrics ignore case.
        capitalized_ids, lowercase_ids = trainer.job.tokenizer.encode(["The", "the"])
        metrics = compute_text_metrics(
            hypotheses, list(scored.values()), ignore_case=capitalized_ids == lowercase_ids
        )
        predictions = [row._asdict() | generated.get(row.source, _EMPTY_PREDICTION) for row in rows]
        return EvaluationResult(losses, metrics, predictions)

    def predict_rows(
        self, trainer: Trainer, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        self._resolve_decoding(inputs, inputs.source.config)
        sources = [record[self.config.source_key].strip() for record in records]
        unique_sources = list(dict.fromkeys(filter(None, sources)))
        generated = self._generate_texts(trainer, unique_sources, inputs.max_length)
        return [dict(generated.get(source, _EMPTY_PREDICTION)) for source in sources]

    def _read_pairs(
        self, inputs: TaskInputs, path: Path, max_row_count: int | None = None
    ) -> PairFile:
        reader = inputs.open_records(path, (self.config.source_key, self.config.target_key))
        max_lengths = (inputs.max_length, inputs.max_decoder_length)
        tokenizer = inputs.source.tokenizer
        prefix = []
        if inputs.source.config.heads_read_decoder and tokenizer.cls_id is not None:
            prefix = [tokenizer.cls_id]  # BART's decoder starts with </s>, and then predicts <s>
        file = read_pairs(reader, tokenizer, max_lengths, max_row_count, prefix)
        # Train on the tokens that generation starts and ends with, such as MADLAD-400's <unk>.
        for sample in file.samples:
            sample["decoder_tokens"][0] = self._decoding.start_id
            sample["decoder_labels"][-1] = self._decoding.end_id
        return file

    def _resolve_decoding(self, inputs: TaskInputs, model: ModelConfig) -> None:
        source = inputs.source
        self._decoding = resolve_settings(
            self.config, model, source.tokenizer, source.inherited_generation_config, source.name
        )

    def _resolve_max_new_tokens(self, inputs: TaskInputs, samples: Sequence[Sample]) -> None:
        """Set the default of --max-new-tokens, which checkpoints store.

        The precedence is the model's limit, --decoder-seq-length, then the longest target length.
        """
        has_model_limit = inputs.source.inherited_generation_config.keys() & _LENGTH_LIMIT_KEYS
        if self.config.max_new_tokens or has_model_limit:
            return
        lengths = [inputs.max_decoder_length]
        if not inputs.has_explicit_decoder_length:
            lengths = [len(sample["decoder_tokens"]) for sample in samples]
        max_new_tokens = max(_MIN_DECODER_LENGTH, self._decoding.min_new_tokens, *lengths)
        self.config = replace(self.config, max_new_tokens=max_new_tokens)

    def _generate_texts(
        self, trainer: Trainer, sources: list[str], max_length: int
    ) -> dict[str, Any]:
        """Shard `sources` over data ranks, and return each `text` and `score` on rank 0."""
        tokenizer = trainer.job.tokenizer
        mesh = trainer.mesh
        indices = range(mesh.data_rank, len(sources), mesh.data_size)
        source_ids, _ = encode_sources([sources[index] for index in indices], tokenizer, max_length)
        with trainer.gather_models() as models:
            stages = cast(list[GlmModel], models)
            best = generate_ids(
                stages, mesh, source_ids, self._decoding, tokenizer, source_indices=indices
            )
        local_results = {}
        if mesh.tensor.rank == mesh.pipeline_rank == 0:
            local_results = {
                sources[index]: {"text": decode_target(ids, tokenizer), "score": score}
                for index, (ids, score) in zip(indices, best, strict=True)
            }
        return dict(chain.from_iterable(map(dict.items, mesh.gather_objects(local_results))))
