"""Exact search in an embedding directory, with optional reranking."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import NO_OVERRIDES, ModelOverrides
from megatron_ext.base.retrieval_config import SearchConfig, Similarity
from megatron_ext.checkpoint import SentenceSettings
from megatron_ext.checkpoint.loader import is_path
from megatron_ext.embedding.neighbours import find_neighbours
from megatron_ext.embedding.passages import PassageReader
from megatron_ext.embedding.queries import open_search_embedder
from megatron_ext.embedding.reader import Embeddings
from megatron_ext.embedding.schema import IDS_DATASET
from megatron_ext.utils.errors import UserError

Result = dict[str, Any]

_DEFAULT_CANDIDATE_COUNT = 100
# Each pass over the corpus serves as many queries as both limits allow.
_MAX_QUERIES_PER_PASS = 8192
_MAX_RESULTS_PER_PASS = 2**17


class Searcher:
    """An embedding directory with the model that made it. Create one with `open_searcher`.

    Args:
        config: The directory and the search settings.
        tokenizer: The tokenizer for a checkpoint that stores none.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
    """

    def __init__(
        self,
        config: SearchConfig,
        tokenizer: TokenizerConfig | None = None,
        overrides: ModelOverrides = NO_OVERRIDES,
    ) -> None:
        self.embeddings = Embeddings(config.embeddings)
        model_name = config.load or self.embeddings.model_name
        if not config.load and is_path(model_name) and not Path(model_name).exists():
            raise UserError(
                f"{config.embeddings} was made by {model_name}, which does not exist. Pass the "
                "model's new location as --load."
            )
        self.config = replace(config, load=model_name)
        self.embedder = open_search_embedder(self.config, self.embeddings, tokenizer, overrides)
        self._ids = None
        if self.embeddings.has_ids:
            self._ids = Embeddings(config.embeddings, IDS_DATASET, restores_integers=True)
        settings = self.embedder.encoder.sentence_settings or SentenceSettings()
        model_similarity: Similarity = "dot" if settings.similarity == "dot" else "cosine"
        self._similarity = config.similarity or model_similarity
        self._candidate_count = config.top_k
        self.reranker = None
        if config.reranker:
            from megatron_ext.tasks.predictor import load_predictor  # slow to import

            default_count = max(_DEFAULT_CANDIDATE_COUNT, config.top_k)
            self._candidate_count = config.candidate_count or default_count
            self.reranker = load_predictor(config.reranker, device=config.device, int8=config.int8)
            labels = self.reranker.source.config.labels
            if len(labels) != 1 or self.reranker.task.name != "classifier":
                raise UserError(
                    f"--reranker {config.reranker} must be a cross-encoder with one output, such "
                    "as a run of finetune-classifier --label-type binary."
                )
        if config.reranker or config.with_text:
            flag = "--reranker" if config.reranker else "--with-text"
            embedder_tokenizer = self.embedder.encoder.tokenizer
            self._passages = PassageReader(self.embeddings, config.corpus, embedder_tokenizer, flag)

    def search(self, queries: Iterable[str]) -> list[Result]:
        """Return a row for each query, whose `results` have `index`, `id` and `score`, best first.

        With a reranker, `score` is the reranker's, and `similarity` is the embedder's. With
        `with_text`, each result also has its `text`.
        """
        if isinstance(queries, str):
            raise UserError("search() takes a list of queries. Pass a single query as [query].")
        return [row for rows in self.iterate_batches(queries) for row in rows]

    def iterate_batches(self, queries: Iterable[str]) -> Iterator[list[Result]]:
        """Yield the rows of `search` in batches. Each batch takes one pass over the vectors."""
        result_count = min(self._candidate_count, len(self.embeddings))
        batch_size = min(_MAX_QUERIES_PER_PASS, max(1, _MAX_RESULTS_PER_PASS // result_count))
        for batch in batched(queries, batch_size, strict=False):
            yield self._search_batch(batch)

    def _search_batch(self, queries: Sequence[str]) -> list[Result]:
        vectors = self.embedder.embed_text_dataset(queries)
        nearest = find_neighbours(self.embeddings, vectors, self._candidate_count, self._similarity)
        rankings = [
            [
                {"index": index, "id": None, "score": score}
                for index, score in zip(indices, scores, strict=True)
            ]
            for indices, scores in zip(
                nearest.indices.tolist(), nearest.scores.tolist(), strict=True
            )
        ]
        texts = {}
        if self.reranker or self.config.with_text:
            texts = self._passages.read_texts(nearest.indices.flatten().tolist())
        if self.reranker:
            rankings = self._rerank_results(queries, rankings, texts)
        results = [result for ranking in rankings for result in ranking]
        if self.config.with_text:
            for result in results:
                result["text"] = texts[result["index"]]
        if self._ids is not None:
            ids = self._ids[[result["index"] for result in results]]
            for result, text_id in zip(results, ids, strict=True):
                result["id"] = text_id
        return [
            {"query": query, "results": ranking}
            for query, ranking in zip(queries, rankings, strict=True)
        ]

    def _rerank_results(
        self, queries: Sequence[str], rankings: list[list[Result]], texts: dict[int, str]
    ) -> list[list[Result]]:
        assert self.reranker
        reranked = []
        for query, ranking in zip(queries, rankings, strict=True):
            rows = self.reranker.predict([(query, texts[result["index"]]) for result in ranking])
            # Sort by the logit, since the sigmoid in `score` saturates.
            pairs = sorted(zip(ranking, rows, strict=True), key=lambda pair: -pair[1]["logits"][0])
            reranked.append(
                [
                    result | {"score": _get_score(row), "similarity": result["score"]}
                    for result, row in pairs[: self.config.top_k]
                ]
            )
        return reranked


def open_searcher(embeddings: str | Path, **flags: Any) -> Searcher:
    """Open the directory `embeddings` for searching, with the model that made it.

    Args:
        embeddings: The --output of dump-embeddings.
        **flags: Fields of `SearchConfig`, which are the flags of `search`, such as `top_k`.
    """
    for name in flags.keys() & {"load", "reranker"}:
        if isinstance(flags[name], Path):
            flags[name] = str(flags[name].absolute())
    flags["corpus"] = tuple(map(Path, flags.get("corpus", ())))
    return Searcher(SearchConfig(embeddings=Path(embeddings), **flags))


def _get_score(row: Result) -> float:
    """Return a reranker's score. A regression model has only its output."""
    return row.get("score", row["logits"][0])
