"""Configuration of the tokenizer, of preprocessing and of the training corpus."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ext.base.flags import Config, flag
from megatron_ext.utils.errors import UserError

TokenizerType = Literal["BertWordPieceLowerCase", "BertWordPieceCase", "HuggingFaceTokenizer"]


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Config):
    """The tokenizer to load or train."""

    tokenizer_model: str | None = flag(
        None, "A Hugging Face hub name, with an optional @REVISION, or a tokenizer directory"
    )
    vocab_file: Path | None = flag(None, "A WordPiece vocabulary file with one token per line")
    tokenizer_type: TokenizerType | None = flag(
        None,
        "Whether WordPiece lower-cases text (default: as the model or the indexed dataset does, "
        "or else only if --vocab-file has no upper-case tokens)",
    )
    vocab_size: int | None = flag(
        None, "Train a WordPiece vocabulary of this size, if no tokenizer is specified", minimum=32
    )
    add_tokens: Path | None = flag(
        None, "A file of tokens, one per line, to add to the tokenizer and the model's embeddings"
    )
    parse_special_tokens: bool = flag(
        False, "Encode control tokens in the input text, such as [MASK], as special tokens"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokenizer_model and self.vocab_file:
            raise UserError(
                "--tokenizer-model and --vocab-file are mutually exclusive. Pass only one."
            )

    @property
    def infers_casing(self) -> bool:
        """Whether --vocab-file is set without a --tokenizer-type that specifies the casing."""
        is_explicit = self.tokenizer_type in ("BertWordPieceLowerCase", "BertWordPieceCase")
        return self.vocab_file is not None and not is_explicit


@dataclass(frozen=True, kw_only=True)
class TextConfig(Config):
    """The format of record files, and the fields that contain text."""

    json_keys: tuple[str, ...] = flag(
        ("text",), "The fields or columns that contain text; a number is a 1-based column index"
    )
    lang: str = flag("en", "The language for sentence splitting, such as de or german")
    lang_key: str | None = flag(None, "The field or column that contains each record's language")
    skip_bad_records: bool = flag(False, "Skip and count malformed records instead of stopping")
    sentence_per_line: bool = flag(
        False, "Each line is a sentence; in plain text, a blank line ends a document"
    )
    input_format: Literal["jsonl", "csv", "tsv", "txt", "parquet"] | None = flag(
        None, "The format of files without a known extension (default: detect JSON)"
    )


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(TextConfig):
    """The inputs and outputs of preprocess-data."""

    input: tuple[Path, ...] = flag(help="JSON Lines, JSON, CSV, TSV, Parquet or text files")
    output_prefix: Path = flag(
        help="The outputs are PREFIX_KEY_sentence.* or PREFIX_KEY_document.*"
    )
    split_sentences: bool = flag(
        False, "Store sentence boundaries, which the sentence-order loss requires"
    )
    append_eod: bool = flag(False, "End each document with the end-of-text or separator token")
    workers: int | None = flag(
        None, "The number of tokenizer processes (default: one per CPU core)", minimum=1
    )
    num_parts: int = flag(1, "The number of jobs among which the input is partitioned", minimum=1)
    part_index: int | None = flag(None, "This job's 0-based index, with --num-parts", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        index = 0 if self.part_index is None and self.num_parts == 1 else self.part_index
        if index is None or index >= self.num_parts:
            raise UserError(
                f"--num-parts {self.num_parts} needs a --part-index from 0 to {self.num_parts - 1}."
            )
        if len(set(self.json_keys)) < len(self.json_keys):
            raise UserError(f"--json-keys {' '.join(self.json_keys)} contains a duplicate key.")


@dataclass(frozen=True, kw_only=True)
class DataConfig(TextConfig):
    """The pretraining corpus, its splits and the sampling options."""

    data_path: tuple[str, ...] = flag(
        (), "Indexed dataset prefixes or record files: PATH... or WEIGHT PATH WEIGHT PATH..."
    )
    train_data_path: tuple[str, ...] = flag((), "Like --data-path, but only for training")
    valid_data_path: tuple[str, ...] = flag((), "Like --data-path, but only for validation")
    test_data_path: tuple[str, ...] = flag((), "Like --data-path, but only for the final test")
    split: str = flag(
        "969,30,1", "The training, validation and test proportions of --data-path's documents"
    )
    data_cache_path: Path | None = flag(
        None, "The cache directory for indexed record files (default: ~/.cache/megatron_ext)"
    )
    mask_prob: float = flag(
        0.15, "The fraction of tokens to mask and predict", minimum=0, maximum=1
    )
    final_mask_prob: float | None = flag(
        None,
        "Move the mask rate linearly from --mask-prob to this value, which validation always uses",
        minimum=0,
        maximum=1,
    )
    mask_prob_decay_samples: int | None = flag(
        None, "The sample count at which --final-mask-prob is reached (default: last)", minimum=1
    )
    short_seq_prob: float = flag(
        0.1, "The probability of shortening a sample to a random length", minimum=0, maximum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.final_mask_prob == 0:
            raise UserError("--final-mask-prob 0 would leave nothing to predict. Pass more than 0.")
        if self.mask_prob_decay_samples and self.final_mask_prob is None:
            raise UserError("--mask-prob-decay-samples requires --final-mask-prob.")
