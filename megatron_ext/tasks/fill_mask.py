"""Predicting the masked tokens of each text with a masked language model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.base.finetune_config import FillMaskConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.fingerprint import fingerprint_model
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.data.readers.field_values import convert_record_id
from megatron_ext.data.readers.records import Record, RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.models import BertModel
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tasks import bert
from megatron_ext.tasks.encoder_task import check_finite_outputs, get_encoder_overrides
from megatron_ext.tasks.forward_passes import create_frozen_trainer, gather_head_outputs
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_text
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.progress import track_progress
from megatron_ext.utils.row_files import RowFile
from megatron_ext.utils.storage import hash_file

logger = get_logger(__name__)

_CHUNK_SIZE = 256  # records that are tokenized and written together


def fill_masks(source: ModelSource, config: FillMaskConfig) -> None:
    """Write the `config.top_k` most probable tokens for each mask token in `config.input`."""
    if "lm_head.bias" not in source.weights or source.tokenizer.mask_id is None:
        raise UserError(
            f"{source.name} has no masked-LM head or no mask token. Pass a pretrained encoder, "
            "such as a pretrain-bert run or google-bert/bert-base-uncased."
        )
    if config.top_k > source.tokenizer.vocab_size:
        raise UserError(
            f"--top-k {config.top_k} exceeds the vocabulary size, {source.tokenizer.vocab_size}."
        )
    id_keys = [config.id_key] if config.id_key else []
    raw_keys = set(id_keys) - {config.text_key}
    reader = RecordReader(config.input, [config.text_key, *id_keys], raw_keys=raw_keys)
    with RowFile(config.output, [config.input]) as output:
        record_count = _count_records(reader, source.tokenizer)
        identity = {
            "model": fingerprint_model(source),
            "--input": hash_file(config.input),
            "flags": (config.text_key, config.id_key, config.top_k, config.precision_name),
        }
        start = output.resume_job(identity)
        predictor = _MaskedTokenPredictor(source, config)
        with track_progress("Predicting", record_count - start, "texts") as advance_progress:
            for records in batched(islice(reader, start, None), _CHUNK_SIZE, strict=False):
                output.write_rows(predictor.create_rows(records, output.row_count))
                advance_progress(len(records))
    logger.info(f"Wrote {record_count:,} row(s) to {config.output}.")


def _count_records(reader: RecordReader, tokenizer: Tokenizer) -> int:
    """Validate and count the records, and report missing mask tokens and unknown tokens."""
    mask_token = tokenizer.roles["mask_token"]
    sampler = StrideSampler[str]()
    unmasked_count = 0
    for _, (text, *_) in reader:
        sampler.add(text.replace(mask_token, " "))
        unmasked_count += mask_token not in text
    if unmasked_count == sampler.item_count:
        raise UserError(
            f"No text of {reader.path} contains {mask_token}, the model's mask token. Write it in "
            "place of each token to predict."
        )
    if unmasked_count:
        logger.warning(f"{unmasked_count:,} text(s) have no {mask_token}, and so no predictions.")
    check_unknown_text(sampler.items, tokenizer, reader.path)
    return sampler.item_count


class _MaskedTokenPredictor:
    """A loaded masked language model."""

    def __init__(self, source: ModelSource, config: FillMaskConfig) -> None:
        self._config = config
        self._tokenizer = source.tokenizer.with_mask_parsing()
        self._max_length = source.config.max_position_embeddings
        encoder_overrides = get_encoder_overrides(source).with_values(no_lm_head=False)
        architecture = replace(
            source.architecture, kind="bert", config=source.apply_overrides(encoder_overrides)
        )
        self._trainer = create_frozen_trainer(
            bert.TASK,
            replace(source, architecture=architecture),
            config,
            Mesh(ParallelConfig(device=config.device), single_process=True),
            self._max_length,
            unused_heads=source.head_names - {"lm_head"},
        )

    def create_rows(self, records: Sequence[Record], first_index: int) -> list[dict[str, Any]]:
        """Return a row for each of `records`. `first_index` is the number of earlier records."""
        samples = self._encode_records(records)
        _, outputs = gather_head_outputs(self._trainer, samples, "position", self._find_top_tokens)
        masks = iter(outputs.numpy())
        rows = []
        for index, (record, sample) in enumerate(zip(records, samples, strict=True), first_index):
            results = list(islice(masks, len(sample["masked_positions"])))
            check_finite_outputs(results, index + 1)
            row = {"id": convert_record_id(record.values[1])} if self._config.id_key else {}
            rows.append(row | {"predictions": list(map(self._format_tokens, results))})
        return rows

    def _encode_records(self, records: Sequence[Record]) -> list[Sample]:
        tokenizer = self._tokenizer
        texts = [values[:1] for _, values in records]
        samples, truncation_flags = encode_texts(tokenizer, texts, self._max_length)
        for (line, values), sample, is_truncated in zip(
            records, samples, truncation_flags, strict=True
        ):
            positions = np.flatnonzero(sample["tokens"] == tokenizer.mask_id)
            if is_truncated and len(positions) < values[0].count(tokenizer.roles["mask_token"]):
                raise UserError(
                    f"{self._config.input}, line {line}: truncating the text to the model's "
                    f"{self._max_length} tokens removes a mask token. Shorten the text."
                )
            sample |= {"masked_positions": positions, "masked_labels": np.zeros_like(positions)}
        return list(samples)

    def _find_top_tokens(
        self, model: BertModel, hidden: Tensor, batch: BertBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each mask's `top_k` probabilities followed by their token ids, and zero losses."""
        logits = model.compute_lm_logits(hidden.index_select(0, batch.masked_rows))
        # The word embedding may have padding rows, which are not tokens.
        top = logits.float().softmax(1)[:, : self._tokenizer.vocab_size].topk(self._config.top_k)
        outputs = torch.cat([top.values, top.indices.float()], 1)  # exact for ids below 2**24
        return outputs, dict.fromkeys(batch.counts, outputs.new_zeros(()))

    def _format_tokens(self, output: np.ndarray) -> list[dict[str, Any]]:
        scores, token_ids = output.reshape(2, -1).tolist()
        return [
            {"token": self._tokenizer.decode([token_id]), "token_id": token_id, "score": score}
            for token_id, score in zip(map(int, token_ids), scores, strict=True)
        ]
