"""`search` equals brute force, uses the settings that made the directory, and reranks."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from megatron_ext import open_searcher
from megatron_ext.cli.main import main
from megatron_ext.embedding import Embeddings, neighbours
from megatron_ext.tasks.embedder import search
from tests.helpers.classifier import write_rows
from tests.helpers.embedder import PROMPTS, generate_pairs, save_sentence_model
from tests.helpers.embedding import assert_close, run_dump, save_model, write_corpus
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import read_rows

PASSAGES = [pair["positive"] for pair in generate_pairs(40, seed=0)]
QUERIES = [pair["query"] for pair in generate_pairs(5, seed=1)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def model(encoder, tmp_path_factory):
    return save_sentence_model(encoder, tmp_path_factory.mktemp("model"), "mean", prompts=PROMPTS)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reranker")
    return save_model(directory, "BertForSequenceClassification", seed=1, num_labels=1)


def dump_passages(model, directory, flags=""):
    corpus = write_corpus(directory / "passages.jsonl", PASSAGES)
    run_dump(model, corpus, directory / "vectors", f"--id-key id {flags}")
    return directory / "vectors"


def run_search(vectors, *flags):
    output = vectors.parent / "results.jsonl"
    main(["search", f"--embeddings={vectors}", f"--output={output}", "--device=cpu", *flags])
    return read_rows(output)


def get_column(rows, key):
    return [[result[key] for result in row["results"]] for row in rows]


@pytest.mark.parametrize("seed", range(20))
def test_neighbours_equal_a_stable_sort(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(neighbours, "_MAX_ROWS_PER_READ", int(rng.integers(1, 90)))
    monkeypatch.setattr(neighbours, "_SCORES_PER_TILE", int(rng.integers(1, 300)))
    # Small integers give exact scores, many ties and some zero vectors.
    corpus = rng.integers(-1, 2, (rng.integers(1, 200), 3)).astype(np.float16)
    queries = rng.integers(-2, 3, (7, 3))
    top_k = int(rng.choice([1, 3, 20, 300]))
    scores = queries @ corpus.T
    expected = np.argsort(-scores, kind="stable")[:, :top_k]
    actual = neighbours.find_neighbours(corpus, queries, top_k, "dot")
    assert actual.indices.tolist() == expected.tolist()
    assert actual.scores.tolist() == np.take_along_axis(scores, expected, 1).tolist()


def test_search_matches_sentence_transformers(model, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MAX_QUERIES_PER_PASS", 2)
    vectors = dump_passages(model, tmp_path, "--prompt-name document")
    records = [{"text": text, "number": index} for index, text in enumerate(QUERIES)]
    path = write_rows(tmp_path / "queries.jsonl", records)
    rows = run_search(vectors, f"--input={path}", "--id-key=number", "--top-k=3")
    library = SentenceTransformer(str(model), device="cpu")
    scores = library.similarity(library.encode_query(QUERIES), library.encode_document(PASSAGES))
    expected = scores.topk(3)
    assert [(row["id"], row["query"]) for row in rows] == list(enumerate(QUERIES))
    assert get_column(rows, "index") == expected.indices.tolist()
    assert get_column(rows, "id") == [[f"é{i}" for i in row] for row in expected.indices.tolist()]
    assert_close(get_column(rows, "score"), expected.values)


@pytest.mark.parametrize(
    "flags",
    [
        "--pooling cls --seq-length 8 --prompt 'w5 '",
        "--seq-length 8 --long-texts windows --parse-special-tokens",
        "--int8",
    ],
)
def test_queries_use_the_settings_of_the_directory(encoder, tmp_path, flags):
    query = PASSAGES[21]
    vectors = dump_passages(encoder, tmp_path, flags)
    searcher = open_searcher(vectors, top_k=100, device="cpu")
    (row,) = searcher.search([query])
    assert len(row["results"]) == len(PASSAGES)
    assert row["results"][0] == {"index": 21, "id": "é21", "score": pytest.approx(1, abs=1e-5)}
    stored = searcher.embeddings.settings
    identity = json.loads(json.dumps(searcher.embedder.identity))
    assert identity == {key: stored[key] for key in identity}


def test_rows_go_to_standard_output_by_default(model, tmp_path):
    argv = ["search", f"--embeddings={dump_passages(model, tmp_path)}", "--query", *QUERIES[:2]]
    outcome = launch_ranks(0, main, argv)
    rows = [json.loads(line) for line in outcome.output.splitlines() if line.startswith("{")]
    assert [len(row["results"]) for row in rows] == [10, 10]
    assert "--prompt-name document" in outcome.output  # the corpus lacks the passage prompt


def test_reranker_matches_cross_encoder(encoder, reranker, tmp_path):
    vectors = dump_passages(encoder, tmp_path)
    candidates = get_column(run_search(vectors, "--top-k=12", "--query", *QUERIES), "index")
    flags = [f"--reranker={reranker}", "--candidate-count=12", "--top-k=4", "--query", *QUERIES]
    rows = run_search(vectors, *flags)
    library = CrossEncoder(str(reranker), device="cpu", max_length=24)
    for row, indices in zip(rows, candidates, strict=True):
        pairs = [(row["query"], PASSAGES[index]) for index in indices]
        expected = torch.tensor(library.predict(pairs)).topk(4)
        assert [r["index"] for r in row["results"]] == [indices[i] for i in expected.indices]
        assert_close([r["score"] for r in row["results"]], expected.values)

    moved = (tmp_path / "passages.jsonl").rename(tmp_path / "moved.jsonl")
    with pytest.raises(SystemExit, match=r"see --corpus.*does not exist"):
        run_search(vectors, *flags)
    assert run_search(vectors, f"--corpus={moved}", *flags) == rows
    write_corpus(moved, PASSAGES[::-1])
    with pytest.raises(SystemExit, match="differ from those of"):
        run_search(vectors, f"--corpus={moved}", *flags)


def test_results_have_their_texts_and_the_types_of_their_ids(encoder, tmp_path):
    ids = [*map(str, range(16)), *range(-3, 18), "007", 2**70, "1.5"]  # the first block has text
    records = [{"id": value, "text": text} for value, text in zip(ids, PASSAGES, strict=True)]
    corpus = write_rows(tmp_path / "passages.jsonl", records)
    vectors = tmp_path / "vectors"
    run_dump(encoder, corpus, vectors, "--id-key id")
    for top_k in (5, 40):
        (row,) = run_search(vectors, "--query=w1", f"--top-k={top_k}", "--with-text")
        actual = [{"id": result["id"], "text": result["text"]} for result in row["results"]]
        assert actual == [records[result["index"]] for result in row["results"]]
        assert len(actual) == top_k
    assert Embeddings(vectors / "embeddings.h5", "ids")[:].tolist() == list(map(str, ids))
    corpus.unlink()
    with pytest.raises(SystemExit, match="--with-text needs the texts; see --corpus"):
        run_search(vectors, "--query=w1", "--with-text")


def test_ids_have_one_type_after_a_format_1_directory_is_extended(encoder, tmp_path):
    records = [{"id": index, "text": text} for index, text in enumerate(PASSAGES)]
    corpus = write_rows(tmp_path / "passages.jsonl", records[:16])
    vectors = tmp_path / "vectors"
    run_dump(encoder, corpus, vectors, "--id-key id")
    (block_path,) = vectors.glob("*.hdf5")
    with h5py.File(block_path) as block, h5py.File(tmp_path / "old.hdf5", "w") as old_block:
        for name in ("data", "ids"):
            block.copy(name, old_block)
        old_block.attrs.update(block.attrs)
        del old_block.attrs["format_version"]
    (tmp_path / "old.hdf5").replace(block_path)
    run_dump(encoder, write_rows(corpus, records), vectors, "--id-key id")
    (row,) = run_search(vectors, "--query=w1", "--top-k=40")
    assert {result["id"] for result in row["results"]} == set(map(str, range(40)))


def test_moved_model_requires_load(encoder, reranker, tmp_path):
    vectors = dump_passages(shutil.copytree(encoder, tmp_path / "model"), tmp_path)
    expected = run_search(vectors, "--query=w1")
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(SystemExit, match="new location as --load"):
        run_search(vectors, "--query=w1")
    assert run_search(vectors, "--query=w1", f"--load={encoder}") == expected
    with pytest.raises(SystemExit, match="is not the model that embedded"):
        run_search(vectors, "--query=w1", f"--load={reranker}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "exactly one of --query and --input"),
        (["--query=w1", "--id-key=id"], "--id-key applies only to --input"),
        (["--query=w1", "--candidate-count=20"], "applies only with --reranker"),
        (["--query=w1", "--reranker=model", "--candidate-count=2"], "at least --top-k 10"),
        (["--query=w1"], "has no valid embeddings.h5"),
    ],
)
def test_invalid_flags_are_rejected(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_search(tmp_path / "vectors", *flags)
