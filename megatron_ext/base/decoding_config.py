"""Settings for text generation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ext.base.flags import Config, flag
from megatron_ext.base.load_config import LoadConfig
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_json_lines_name


@dataclass(frozen=True, kw_only=True)
class DecodingConfig(Config):
    """Overrides of a model's generation settings.

    A field that is None takes the model's value, or else the default of transformers. A nonzero
    `temperature`, `top_k` or `top_p` selects sampling.
    """

    beam_size: int | None = flag(
        None, "Number of beams; 1 is greedy (default: the model's, or 1)", minimum=1
    )
    max_new_tokens: int | None = flag(
        None,
        "Maximum generated tokens, including the end token (default: the model's, or 384)",
        minimum=1,
    )
    min_new_tokens: int | None = flag(
        None,
        "Minimum generated tokens before the end token (default: the model's, or 0)",
        minimum=0,
    )
    length_penalty: float | None = flag(
        None,
        "Exponent p in score = log-probability / length^p (default: the model's, or 1)",
        minimum=-10,
        maximum=10,
    )
    early_stopping: Literal["true", "false", "never"] | None = flag(
        None,
        "Stopping rule of beam search, as in transformers (default: the model's, or false)",
    )
    no_repeat_ngram_size: int | None = flag(
        None, "Forbid repeated n-grams of this size (default: the model's, or 0 for off)", minimum=0
    )
    repetition_penalty: float | None = flag(
        None,
        "Penalty for tokens already generated (default: the model's, or 1 for off)",
        minimum=1e-6,
    )
    temperature: float | None = flag(
        None, "Sample with this temperature (default: the model's, or 1)", minimum=0
    )
    top_k: int | None = flag(
        None,
        "Sample from this many most probable tokens; 0 is all (default: the model's, or 50)",
        minimum=0,
    )
    top_p: float | None = flag(
        None,
        "Sample from the smallest set of tokens with this total probability "
        "(default: the model's, or 1)",
        minimum=0,
        maximum=1,
    )
    seed: int = 1234  # seeds sampling; not a flag here, because each command defines --seed

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None and self.temperature < 1e-6:  # the logits would overflow
            raise UserError(
                "--temperature must be at least 1e-6. For greedy decoding, pass --beam-size 1."
            )
        if self.is_sampling and (self.beam_size or 1) > 1:
            raise UserError(
                f"--beam-size {self.beam_size} searches with beams, but --temperature, --top-k and "
                "--top-p enable sampling. Beam search and sampling cannot be combined."
            )
        if self.max_new_tokens and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise UserError(
                f"--min-new-tokens {self.min_new_tokens} must not exceed --max-new-tokens "
                f"{self.max_new_tokens}."
            )

    @property
    def is_sampling(self) -> bool:
        """Whether the flags select sampling."""
        return bool(self.temperature or self.top_k or self.top_p)


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig(LoadConfig):
    """Generation options: the model to load, source tokenization and batch size."""

    load: str = flag(
        help="Encoder-decoder: a native checkpoint, or a Hugging Face model name or directory"
    )
    seq_length: int | None = flag(
        None,
        "Maximum tokens per source, including special tokens (default: the model's limit)",
        minimum=3,
    )
    micro_batch_size: int | None = flag(
        None, "Maximum sources per batch (default: chosen for the device)", minimum=1
    )
    parse_special_tokens: bool = flag(
        False, "Encode control tokens in a source, such as <extra_id_0>, as special tokens"
    )


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(Config):
    """The input and output files of the generate command."""

    input: Path = flag(help="Record file with the source texts")
    output: Path = flag(help="JSON Lines file with a text and a score per record, in input order")
    source_key: str | None = flag(
        None,
        "Field or column of the source; a number is a 1-based column index "
        "(default: src_txt, or else text)",
    )
    seed: int = flag(1234, "Random seed for sampling", minimum=0, exclusive_maximum=2**63)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_json_lines_name(self.output)
