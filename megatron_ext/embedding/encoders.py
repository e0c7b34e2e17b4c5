"""The two encoder implementations. Each returns one hidden state per token of a batch."""

import hashlib
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.embedding_config import EmbedderConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.checkpoint import HEADS, open_model
from megatron_ext.checkpoint.architecture import ADJUSTABLE_FIELDS, resolve_config_values
from megatron_ext.checkpoint.formats.huggingface import (
    CONFIG_FILE,
    fetch_weights,
    find_cache_problem,
    get_encoder_location,
    read_model_files,
)
from megatron_ext.checkpoint.formats.sentence_transformers import (
    MODULES_FILE,
    read_sentence_settings,
)
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.embedding.batches import WindowBatch
from megatron_ext.inference import check_int8_support, prepare_for_inference
from megatron_ext.parallel import Stage
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UnknownFamilyError, UserError

_ENCODER_WEIGHT_PREFIXES = ("words", "embeddings", "encoder")
_HUGGINGFACE_HEADS = ("qa_outputs",)  # heads of fine-tuned models that are not in `HEADS`


class PackedEncoder:
    """This rank's pipeline stage of a natively supported model, without its heads or decoder."""

    pads_batches = False

    def __init__(
        self,
        config: EmbedderConfig,
        mesh: Mesh,
        tokenizer: TokenizerConfig,
        overrides: ModelOverrides,
    ) -> None:
        if config.int8:
            check_int8_support(mesh.device, mesh.tensor.size)
        try:
            source = mesh.run_rank_zero_first(lambda: open_model(config.load, tokenizer, overrides))
        except UnknownFamilyError as error:
            hint = "For any other text encoder, add --bert-embedder-type huggingface."
            raise UserError(f"{error} {hint}") from None
        mesh.config.check_model(source.apply_overrides(overrides))
        self._source = source
        self.model_name = source.name
        self.tokenizer = mesh.run_rank_zero_first(lambda: source.tokenizer)
        self.sentence_settings = source.sentence_settings
        self.hidden_size = source.config.hidden_size
        self.max_positions = source.config.max_position_embeddings
        self.position_type: str = source.config.position_embedding_type

        stage = Stage(mesh.pipeline_rank, mesh.config.pipeline_size, mesh.tensor)
        unused_modules = {*HEADS, *_HUGGINGFACE_HEADS, *(() if stage.is_first else ["words"])}
        dtype = getattr(torch, config.dtype_name)
        model = source.build(stage, mesh.device, dtype, unused_modules)
        self.model = prepare_for_inference(model, int8=config.int8)

    def __call__(self, batch: WindowBatch, hidden: Tensor | None) -> Tensor:
        """Return [rows, hidden size]. `hidden` is the previous pipeline stage's output."""
        empty = batch.tokens[:0]
        inputs = BertBatch(
            segments=batch.segments,
            tokens=batch.tokens,
            types=torch.zeros_like(batch.tokens),
            positions=batch.positions,
            kept=None,
            first_rows=empty,
            sentence_labels=empty,
            masked_rows=empty,
            masked_labels=empty,
        )
        return self.model(inputs, hidden)

    def compute_weights_digest(self) -> str:
        """Hash the stored encoder weights, independently of the layout and the model's path."""
        return _hash_tensors(
            weight.read()
            for name, weight in sorted(self._source.weights.items())
            if name.startswith(_ENCODER_WEIGHT_PREFIXES)
        )

    def describe_architecture(self) -> dict[str, Any]:
        """Return the model settings that affect the vectors, by their stored names."""
        config = self._source.config
        defaults = {field.name: field.default for field in fields(config)}
        # Fields at their defaults are omitted, so adding a field does not invalidate stored blocks.
        return {
            name: value
            for name, value in resolve_config_values(config).items()
            if value != defaults[name] and name not in ADJUSTABLE_FIELDS
        }


class HuggingFaceEncoder:
    """Any `transformers` encoder, run on padded batches."""

    pads_batches = True
    position_type = "learned_absolute"  # the type is unknown, so apply the strictest length limit

    def __init__(
        self,
        config: EmbedderConfig,
        mesh: Mesh,
        tokenizer: TokenizerConfig,
        overrides: ModelOverrides,
    ) -> None:
        if mesh.size > mesh.data_size:
            raise UserError(
                "--bert-embedder-type huggingface supports only data parallelism. Remove "
                "--tensor-model-parallel-size and --pipeline-model-parallel-size."
            )
        path = Path(config.load)
        if (
            path.is_dir()
            and not (path / CONFIG_FILE).exists()
            and not (path / MODULES_FILE).exists()
        ):
            raise UserError(
                f"--load {path} has no {CONFIG_FILE}, so transformers cannot open it. For a "
                "native or "
                "Megatron-LM checkpoint, remove --bert-embedder-type huggingface."
            )
        self.model_name = config.load
        directory, self._files = mesh.run_rank_zero_first(lambda: read_model_files(config.load))
        if problem := find_cache_problem(config.load, directory, self._files):
            raise UserError(problem)
        location = get_encoder_location(config.load, directory, self._files)
        self.sentence_settings = read_sentence_settings(self._files)
        self.tokenizer = mesh.run_rank_zero_first(
            lambda: load_tokenizer(tokenizer) or Tokenizer.open(location)
        )
        self.model = mesh.run_rank_zero_first(
            lambda: _load_transformers_model(config, location, directory)
        )
        self.model.to(mesh.device).eval()
        self.hidden_size = self.model.config.hidden_size
        vocab_size = self.model.config.vocab_size
        self.tokenizer = self.tokenizer.without_control_tokens_from(vocab_size)
        self.tokenizer = self.tokenizer.with_special_token_parsing(tokenizer.parse_special_tokens)
        if self.tokenizer.vocab_size > vocab_size:
            raise UserError(
                f"The tokenizer has {self.tokenizer.vocab_size} tokens, but {config.load} has only "
                f"{vocab_size}. Use the tokenizer that the model was trained with."
            )
        tokenizer_limit = self._files.get("tokenizer_config.json", {}).get("model_max_length", 512)
        # RoBERTa-style models number their positions from `padding_idx + 1`.
        position_embedding = dict(self.model.named_modules()).get("embeddings.position_embeddings")
        padding_index = getattr(position_embedding, "padding_idx", None)
        position_offset = 0 if padding_index is None else padding_index + 1
        position_count = getattr(self.model.config, "max_position_embeddings", tokenizer_limit)
        self.max_positions = position_count - position_offset

    def __call__(self, batch: WindowBatch, hidden: Tensor | None) -> Tensor:
        """Return [rows, hidden size]. `hidden` is always None, since there is no pipeline."""
        sequences = list(batch.tokens.split(batch.segments.lengths.tolist()))
        padded = pad_sequence(sequences, batch_first=True, padding_value=-1)
        is_token = padded >= 0
        input_ids = padded.masked_fill(~is_token, self.tokenizer.pad_id or 0)
        output = self.model(input_ids=input_ids, attention_mask=is_token.long())
        return output.last_hidden_state[is_token]

    def compute_weights_digest(self) -> str:
        """Hash the loaded weights, in the compute dtype."""
        # The pooler is unused, and is initialized randomly if the checkpoint has none.
        parameters = sorted(self.model.named_parameters())
        return _hash_tensors(weight for name, weight in parameters if "pooler" not in name)

    def describe_architecture(self) -> dict[str, Any]:
        """Return config.json without the serialization metadata keys."""
        settings = {key: value for key, value in self._files[CONFIG_FILE].items() if key[:1] != "_"}
        return settings | {"transformers_version": None}


def _load_transformers_model(config: EmbedderConfig, location: str, directory: Path) -> Any:
    from transformers import AutoModel

    if not Path(location).is_dir():
        fetch_weights(location)  # downloads into `directory`, at the same commit
    try:
        model, loading_info = AutoModel.from_pretrained(
            directory, dtype=config.dtype_name, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # each weight format raises its own exception types
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"transformers cannot open {config.load}: {reason}. Check --load."
        ) from None
    missing_names = [
        name for name in loading_info["missing_keys"] if not name.startswith(("pooler", "decoder"))
    ]
    if missing_names:
        raise UserError(
            f"{config.load} lacks the weight {min(missing_names)}. Pass a complete model to --load."
        )
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
