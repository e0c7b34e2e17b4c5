"""Configs for training an embedder, and for searching an embedding directory."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.base.flags import Config, flag
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_json_lines_name

Similarity = Literal["cosine", "dot"]


@dataclass(frozen=True, kw_only=True)
class ContrastiveConfig(TaskConfig):
    """Settings specific to `finetune-embedder`."""

    default_batch_size = 64
    help_defaults: ClassVar[Mapping[str, str]] = {
        **TaskConfig.help_defaults,
        "seq_length": "the model's limit; it applies to each text of a record",
    }

    query_key: str = flag("query", "Field name or 1-based column number of the query")
    positive_key: str = flag("positive", "Field name or 1-based column number of its passage")
    negative_keys: tuple[str, ...] = flag(
        (), "Fields or columns of hard negatives; each holds a text or a list of texts"
    )
    temperature: float = flag(0.05, "Divisor of the cosine similarities", minimum=1e-6)
    matryoshka_dims: tuple[int, ...] = flag(
        (), "Sum the losses of the vectors' prefixes of these lengths, such as 384 128 64"
    )
    pooling: (
        Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"] | None
    ) = flag(None, "Pooling mode (default: the model's, or mean)")
    query_prompt: str | None = flag(None, "Prefix for every query (default: the model's)")
    passage_prompt: str | None = flag(None, "Prefix for every passage (default: the model's)")
    best_by: Literal["ndcg_at_10", "mrr_at_10", "recall_at_1", "recall_at_10", "loss"] = flag(
        "ndcg_at_10", "Metric that selects the best checkpoint"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # A query may be its own positive, as in SimCSE: the two copies differ by dropout.
        keys = [*{self.query_key.casefold(), self.positive_key.casefold()}]
        keys += map(str.casefold, self.negative_keys)
        if len(set(keys)) < len(keys):
            raise UserError(
                f"--negative-keys {' '.join(self.negative_keys)} must differ from each other, "
                "from --query-key and from --positive-key."
            )
        dimensions = self.matryoshka_dims
        if min(dimensions, default=1) < 1 or len(set(dimensions)) < len(dimensions):
            raise UserError(
                f"--matryoshka-dims {' '.join(map(str, dimensions))} must be distinct and positive."
            )


@dataclass(frozen=True, kw_only=True)
class SearchConfig(Config):
    """The embedding directory to search, and how queries are embedded and results are ranked."""

    embeddings: Path = flag(help="The --output of dump-embeddings")
    load: str | None = flag(
        None, "The model that made --embeddings, if it has moved (default: the recorded one)"
    )
    top_k: int = flag(10, "Number of results per query", minimum=1)
    similarity: Similarity | None = flag(
        None, "Score function (default: dot if the model declares it, and otherwise cosine)"
    )
    prompt: str | None = flag(
        None, "Prefix for every query (default: the model's query prompt, or the corpus's prompt)"
    )
    prompt_name: str | None = flag(None, "Use the model's prompt with this name")
    with_text: bool = flag(False, "Add each result's text, read from the input of dump-embeddings")
    reranker: str | None = flag(None, "A cross-encoder that rescores each query's candidates")
    candidate_count: int | None = flag(
        None,
        "Nearest neighbours per query that --reranker scores (default: 100, or --top-k if larger)",
        minimum=1,
    )
    corpus: tuple[Path, ...] = flag(
        (), "For --reranker and --with-text: the --input of dump-embeddings, if it has moved"
    )
    device: Literal["cpu", "cuda"] | None = flag(
        None, "Device of the models (default: cuda if available)"
    )
    int8: bool = flag(
        False, "Run the models in int8 on a CPU; implied for the embedder of an int8 directory"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.candidate_count and not self.reranker:
            raise UserError(
                "--candidate-count applies only with --reranker. Remove it, or add --reranker."
            )
        if self.corpus and not (self.reranker or self.with_text):
            raise UserError("--corpus applies only with --reranker or --with-text. Add either one.")
        if self.candidate_count and self.candidate_count < self.top_k:
            raise UserError(
                f"--candidate-count {self.candidate_count} must be at least --top-k {self.top_k}."
            )


@dataclass(frozen=True, kw_only=True)
class QueryConfig(Config):
    """The queries and the output file of `search`."""

    query: tuple[str, ...] = flag((), "One or more queries")
    input: Path | None = flag(None, "Record file of queries")
    query_key: str | None = flag(
        None,
        "Field name or 1-based column number of the query in --input (default: query, or text)",
        aliases=("--text-keys", "--json-keys"),
    )
    id_key: str | None = flag(None, "Field of --input to copy to each output row as id")
    output: Path | None = flag(None, "JSON Lines file of results (default: standard output)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.query) == bool(self.input):
            raise UserError("Pass exactly one of --query and --input.")
        if self.query and (self.query_key or self.id_key):
            name = "--query-key" if self.query_key else "--id-key"
            raise UserError(f"{name} applies only to --input. Remove it.")
        if self.output:
            check_json_lines_name(self.output)

    @property
    def output_path(self) -> Path:
        return self.output or Path("/dev/stdout")
