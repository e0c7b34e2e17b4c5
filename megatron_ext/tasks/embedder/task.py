"""The task of `finetune-embedder`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.embedding_config import EmbedderConfig
from megatron_ext.base.retrieval_config import ContrastiveConfig
from megatron_ext.checkpoint import ModelSource, SentenceSettings
from megatron_ext.checkpoint.formats.sentence_transformers import (
    TRUNCATION,
    OutputLayer,
    build_embedder_files,
    list_output_weights,
)
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.data.indexed.overlap import report_overlapping_rows
from megatron_ext.data.samples import Sample
from megatron_ext.embedding.neighbours import find_neighbours
from megatron_ext.embedding.output_head import OutputHead
from megatron_ext.embedding.vector_config import resolve_vector_config
from megatron_ext.embedding.windows import Windower
from megatron_ext.ops.copies import to_device
from megatron_ext.parallel import Stage
from megatron_ext.tasks.embedder.data import (
    TEXT_IDS,
    UNPOOLED_COUNTS,
    PairFile,
    encode_samples,
    read_pair_file,
)
from megatron_ext.tasks.embedder.loss import ABSENT, Texts, iterate_contrastive_losses
from megatron_ext.tasks.embedder.model import EmbedderModel, pack_embedder_batch
from megatron_ext.tasks.embedder.ranking import RANKING_DEPTH, compute_ranking_metrics
from megatron_ext.tasks.encoder_task import EncoderTask, get_encoder_overrides
from megatron_ext.training.finetune_task import SEQUENCE_LENGTHS, TaskInputs
from megatron_ext.training.task import EvaluationResult, FinetuneSpec, Job, ValidationSet
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_LOSS = "contrastive_loss"
_TEXT_SEGMENTS = "text_segments"  # a key of `PackedBatch.extras`: [samples, texts]


class EmbedderTask(EncoderTask[ContrastiveConfig]):
    """Trains each query's vector to be closer to its positive than to the batch's other passages.

    A training sample holds all texts of a record. Other samples hold one text.
    """

    name = "embedder"
    replayable = True
    has_global_loss = True

    _settings: SentenceSettings | None = None  # the trained model's; set before it is built

    def get_input_keys(self) -> Sequence[str]:
        return ["text"]

    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        config = self.config
        source = self._apply_flags(inputs)
        inputs = replace(inputs, source=source)
        self._settings = source.sentence_settings
        windowers = self._create_windowers(inputs)
        self._check_dimensions(source)
        validation = ValidationSet()
        if inputs.valid_data:  # read first, since it is smaller and may be rejected
            validation = self.read_validation_set(inputs, inputs.valid_data)
        file = read_pair_file(inputs, train_data, config, windowers)
        if len(file.passages) < 2:
            raise UserError(
                f"{train_data} has only one distinct passage, so no query has a negative. Check "
                "--positive-key."
            )
        if config.negative_keys and file.text_ids.shape[1] == 2:
            raise UserError(
                f"--negative-keys {' '.join(config.negative_keys)} is empty in every record of "
                f"{train_data}. Correct or remove the flag."
            )
        if inputs.valid_data:
            validation_pairs = validation.references.list_pairs()
            report_overlapping_rows(file.list_pairs(), validation_pairs, inputs.valid_data)
        query_prompt, passage_prompt = self.settings.get_retrieval_prompts()
        logger.info(
            f"Pooling: {' and '.join(self.settings.pooling)}. Query prompt: {query_prompt!r}. "
            f"Passage prompt: {passage_prompt!r}."
        )
        return FinetuneSpec(
            training=file.create_training_samples(),
            validation=validation,
            best_by=config.best_by,
            model_overrides=get_encoder_overrides(source),
            resume_settings={
                "temperature": config.temperature,
                "matryoshka_dims": config.matryoshka_dims,
                "pooling": self.settings.pooling,
            },
            declared_files=source.architecture.declared,
        )

    @property
    def settings(self) -> SentenceSettings:
        assert self._settings, "`prepare` or `select_weights` must run first."
        return self._settings

    def select_weights(self, source: ModelSource) -> ModelSource:
        """Keep the encoder, and add the weights of the sentence-transformers modules."""
        self._settings = self._settings or source.sentence_settings
        heads = {*source.head_names, *source.foreign_heads}
        weights = {
            name: weight
            for name, weight in source.weights.items()
            if name.partition(".")[0] not in heads
        }
        for name, weight in list_output_weights(self.settings.output_layers).items():
            weights[name] = LazyTensor.from_tensor(weight)
        return replace(source, weights=weights)

    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        windowers = self._create_windowers(inputs)
        file = read_pair_file(inputs, path, self.config, windowers, inputs.valid_row_count)
        return ValidationSet([*file.queries.values(), *file.passages.values()], file)

    def model_provider(self, job: Job, stage: Stage) -> EmbedderModel:
        return EmbedderModel(job.model, stage, self.settings.pooling, self._trained_layers)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> BertBatch:
        sequences: list[np.ndarray] = []
        # An absent hard negative reads segment 0, and the loss masks it.
        text_segments = np.zeros((len(samples), job.settings.batch.sequences_per_sample), np.int64)
        for index, sample in enumerate(samples):
            lengths = sample[SEQUENCE_LENGTHS]
            text_segments[index, : len(lengths)] = len(sequences) + np.arange(len(lengths))
            sequences += np.split(sample["tokens"], lengths.cumsum()[:-1])
        unpooled_counts = np.array([n for s in samples for n in s[UNPOOLED_COUNTS]], np.int64)
        batch = pack_embedder_batch(sequences, job.packer, self.settings, unpooled_counts)
        batch.counts = dict.fromkeys(self._loss_dimensions, len(samples))
        # `per_sample` would drop the second dimension of an empty batch.
        padding = len(job.packer.per_sample(np.zeros(len(samples)))) - len(samples)
        batch.extras[_TEXT_SEGMENTS] = F.pad(torch.from_numpy(text_segments), (0, 0, 0, padding))
        return batch

    def forward_step(
        self, job: Job, model: EmbedderModel, batch: BertBatch, received: Tensor | None
    ) -> Tensor:
        """Return the hidden state or, on the last stage, [samples, texts, dimension]."""
        hidden = model(batch, received)
        if not model.stage.is_last:
            return hidden
        segments = batch.extras[_TEXT_SEGMENTS]
        vectors = model.compute_vectors(hidden, batch)
        return vectors.index_select(0, segments.flatten()).unflatten(0, segments.shape)

    def compute_global_losses(
        self, job: Job, outputs: Tensor, samples: Sequence[Sample]
    ) -> Iterator[dict[str, Tensor]]:
        host_ids = torch.from_numpy(np.stack([sample[TEXT_IDS] for sample in samples]))
        ids = to_device(host_ids, outputs.device)
        passages = Texts(outputs[:, 1:].transpose(0, 1).flatten(0, 1), ids[:, 1:].T.flatten())
        return self._iterate_losses(Texts(outputs[:, 0], ids[:, 0]), passages)

    def compute_outputs(self, model: EmbedderModel, hidden: Tensor, batch: BertBatch) -> Tensor:
        """Return the vectors as sentence-transformers' `encode` does."""
        vectors = model.compute_vectors(hidden, batch)
        for layer in self.settings.output_layers[len(self._trained_layers) :]:
            vectors = vectors[:, : layer.config[TRUNCATION]]
        return F.normalize(vectors) if self.settings.normalize else vectors

    def compute_losses(self, outputs: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        """Return zeros: a micro-batch has no loss of its own."""
        return dict.fromkeys(batch.counts, outputs.new_zeros(()))

    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        _, vectors = self.gather_outputs(trainer, validation.samples)
        if trainer.mesh.rank:
            return None
        file: PairFile = validation.references
        queries, passages = vectors.split([len(file.queries), len(file.passages)])
        query_ids = np.array(list(file.queries))  # ascending, as are `passage_ids`
        passage_ids = np.array(list(file.passages))
        neighbours = find_neighbours(passages.numpy(), queries.numpy(), RANKING_DEPTH)
        rankings = passage_ids[neighbours.indices]
        positives_by_query = defaultdict(set)
        for query_id, positive_id in file.text_ids[:, :2].tolist():
            positives_by_query[query_id].add(positive_id)
        scores = compute_ranking_metrics(rankings, [positives_by_query[i] for i in file.queries])

        query_rows = query_ids.searchsorted(file.text_ids[:, 0])
        predictions = []
        for line, row, text_ids in zip(file.lines, query_rows, file.text_ids, strict=True):
            ranks = np.flatnonzero(rankings[row] == text_ids[1]) + 1
            predictions.append(
                {
                    "line": line,
                    "query": file.texts[text_ids[0]],
                    "positive": file.texts[text_ids[1]],
                    "rank": int(ranks[0]) if len(ranks) else None,
                    "prediction": file.texts[rankings[row, 0]],
                    "score": float(neighbours.scores[row, 0]),
                }
            )

        # The loss treats the file as one batch, so that it does not depend on the batch size.
        column_ids = file.text_ids[:, 1:].T.flatten()
        column_ids = column_ids[column_ids != ABSENT]
        device = trainer.mesh.device
        chunks = self._iterate_losses(
            Texts(queries[query_rows].to(device), torch.tensor(file.text_ids[:, 0]).to(device)),
            Texts(
                passages[passage_ids.searchsorted(column_ids)].to(device),
                torch.tensor(column_ids).to(device),
            ),
        )
        losses = dict.fromkeys(self._loss_dimensions, 0.0)
        for chunk in chunks:
            for name, total in chunk.items():
                losses[name] += total.item() / len(file.lines)
        return EvaluationResult({"loss": sum(losses.values()), **losses}, scores, predictions)

    def predict_rows(
        self, trainer: Trainer, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        windower = self._create_windower(inputs, prompt=None)
        samples, _ = encode_samples(windower, [record["text"] for record in records])
        _, vectors = self.gather_outputs(trainer, samples)
        return [{"embedding": vector} for vector in vectors.tolist()]

    @property
    def _loss_dimensions(self) -> dict[str, int | None]:
        """The length of the vectors' prefix in each loss."""
        return {f"dim_{size}_loss": size for size in self.config.matryoshka_dims} or {_LOSS: None}

    @property
    def _trained_layers(self) -> list[OutputLayer]:
        """The output layers without the final `truncate_dim`, which applies only to inference."""
        return [layer for layer in self.settings.output_layers if layer.name != TRUNCATION]

    def _iterate_losses(self, queries: Texts, passages: Texts) -> Iterator[dict[str, Tensor]]:
        temperature = self.config.temperature
        return iterate_contrastive_losses(queries, passages, self._loss_dimensions, temperature)

    def _apply_flags(self, inputs: TaskInputs) -> ModelSource:
        """Return the source with the sentence-transformers files of the model to be trained."""
        source = inputs.source
        vector_config = resolve_vector_config(
            EmbedderConfig(
                load=source.name,
                pooling=self.config.pooling,
                seq_length=inputs.max_length if inputs.has_explicit_length else None,
            ),
            source.sentence_settings or SentenceSettings(),
            source.config.max_position_embeddings,
            source.config.position_embedding_type,
        )
        files = build_embedder_files(
            source.architecture.declared,
            hidden_size=source.config.hidden_size,
            max_length=vector_config.seq_length,
            pooling=self.config.pooling,
            query_prompt=self.config.query_prompt,
            passage_prompt=self.config.passage_prompt,
        )
        return replace(source, architecture=replace(source.architecture, declared=files))

    def _check_dimensions(self, source: ModelSource) -> None:
        pooled_dimension = source.config.hidden_size * len(self.settings.pooling)
        dimension = OutputHead(self._trained_layers, pooled_dimension, source.name).dimension
        largest = max(self.config.matryoshka_dims, default=dimension)
        if largest > dimension:
            raise UserError(
                f"--matryoshka-dims {largest} exceeds the dimension of {source.name}, {dimension}."
            )
        if largest < dimension:
            logger.warning(
                f"--matryoshka-dims lacks {dimension}, so the loss ignores the vectors' last "
                f"{dimension - largest} values. Add {dimension} to train the full vectors too."
            )

    def _create_windowers(self, inputs: TaskInputs) -> tuple[Windower, Windower]:
        query_prompt, passage_prompt = self.settings.get_retrieval_prompts()
        query_windower = self._create_windower(inputs, query_prompt)
        return query_windower, self._create_windower(inputs, passage_prompt)

    def _create_windower(self, inputs: TaskInputs, prompt: str | None) -> Windower:
        """Return a tokenizer of texts with `prompt`, or with the default prompt if it is None."""
        source = inputs.source
        seq_length = inputs.max_length if inputs.has_explicit_length else None
        vector_config = resolve_vector_config(
            EmbedderConfig(load=source.name, prompt=prompt, seq_length=seq_length),
            self.settings,
            source.config.max_position_embeddings,
            source.config.position_embedding_type,
        )
        return Windower(source.tokenizer, vector_config)
