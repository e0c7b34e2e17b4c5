"""Settings for computing and storing text embeddings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ext.base.flags import Config, flag
from megatron_ext.base.load_config import QuantizableLoadConfig
from megatron_ext.utils.errors import UserError

# All except "retro" are modes of sentence-transformers, which include the special tokens.
Pooling = Literal[
    "retro", "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
]


@dataclass(frozen=True, kw_only=True)
class EmbedderConfig(QuantizableLoadConfig):
    """Embedding options: model, truncation, pooling, normalization, prompt and batch size."""

    bert_embedder_type: Literal["megatron", "huggingface"] = flag(
        "megatron",
        "Encoder implementation: megatron (native, packed batches) or huggingface (any encoder)",
    )
    seq_length: int | None = flag(
        None,
        "Maximum tokens per text, including special tokens (default: the model's limit)",
        aliases=("--retro-bert-max-chunk-length",),
        minimum=1,
    )
    long_texts: Literal["cut", "windows"] = flag(
        "cut", "Truncate texts longer than --seq-length, or average the vectors of their windows"
    )
    pooling: Pooling | None = flag(
        None,
        "Pooling mode; retro is the mean without special tokens (default: the model's, or retro)",
    )
    normalize: bool = flag(False, "Scale vectors to unit L2 norm, overriding the model's setting")
    no_normalize: bool = flag(False, "Do not normalize vectors, overriding the model's setting")
    prompt: str | None = flag(None, "Prefix for every text (default: the model's default prompt)")
    prompt_name: str | None = flag(None, "Use the model's prompt with this name")
    micro_batch_size: int | None = flag(
        None,
        "Maximum texts per batch (default: limited only by the device's token budget)",
        aliases=("--retro-bert-batch-size",),
        minimum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize and self.no_normalize:
            raise UserError("--normalize and --no-normalize are mutually exclusive.")
        if self.int8 and self.bert_embedder_type == "huggingface":
            raise UserError("--int8 does not support --bert-embedder-type huggingface. Remove one.")
        if None not in (self.prompt, self.prompt_name):
            raise UserError("--prompt and --prompt-name are mutually exclusive.")


@dataclass(frozen=True, kw_only=True)
class BlockConfig(Config):
    """Storage options of the HDF5 blocks: block size, dtype and overwriting."""

    block_size: int = flag(
        100_000, "Texts per block file", aliases=("--retro-block-size",), minimum=1
    )
    output_dtype: Literal["float32", "float16"] = flag("float32", "Data type of the stored vectors")
    rebuild: bool = flag(False, "Replace blocks computed with another model, setting or corpus")


@dataclass(frozen=True, kw_only=True)
class DumpConfig(Config):
    """The input files and the output directory of dump-embeddings."""

    input: tuple[Path, ...] = flag(help="Record files, or the prefixes of indexed datasets")
    output: Path = flag(help="Output directory for the embedding block files and their index")
    json_keys: tuple[str, ...] = flag(
        ("text",), "Fields or columns to join into the text; a number is a 1-based column index"
    )
    id_key: str | None = flag(None, "Field or column to store as each vector's id")
    chunk_length: int = flag(
        64,
        "Tokens per chunk of an indexed dataset",
        aliases=("--retro-gpt-chunk-length",),
        minimum=1,
    )
    chunk_tokenizer: str | None = flag(
        None, "Tokenizer of an indexed dataset (default: the one saved with it, or the model's)"
    )
