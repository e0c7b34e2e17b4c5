"""Input and output files: row i holds record i, in HDF5 files that other programs can read."""

import csv
import gzip
import json
import runpy
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.main import main
from megatron_ext.embedding import BertEmbedder, DiskDataParallelBertEmbedder, Embeddings
from megatron_ext.embedding.blocks import format_block_name
from megatron_ext.embedding.corpus import SLICE_CHARACTER_BUDGETS
from megatron_ext.utils.errors import UserError
from tests.helpers.embedding import (
    VOCABULARY,
    assert_close,
    build_argv,
    compute_retro_vectors,
    create_texts,
    read_blocks,
    run_dump,
    save_model,
    write_corpus,
)

ROOT = Path(__file__).parents[2]
TEXTS = ["", *create_texts(38), ""]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model):
    return compute_retro_vectors(model, TEXTS)


@pytest.mark.parametrize(
    "row_count, size, first, last",
    [
        (1, 4, "0-1", "0-1"),
        (10, 4, "00-04", "08-10"),
        (100, 40, "000-040", "080-100"),
        (1001, 400, "00000-00400", "00800-01001"),
        (1_000_000, 100_000, "0000000-0100000", "0900000-1000000"),
    ],
)
def test_block_names_match_retro(row_count, size, first, last):
    blocks = [range(row_count)[start : start + size] for start in range(0, row_count, size)]
    assert [format_block_name(blocks[i], row_count) for i in (0, -1)] == [
        f"{first}.hdf5",
        f"{last}.hdf5",
    ]


def test_row_order_matches_records_across_files_and_formats(model, expected, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{text}\r\n" for text in TEXTS[:10]))
    lines = "\n\n".join(json.dumps({"Text": text or None}) for text in TEXTS[10:20])
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "c.txt").touch()
    (tmp_path / "d.json").write_text(json.dumps([{"text": t} for t in TEXTS[20:30]], indent=1))
    with (tmp_path / "e.csv").open("w", newline="") as file:
        rows = enumerate(text.replace(" ", "\n") for text in TEXTS[30:])
        csv.writer(file).writerows([("n", "text"), *rows])
    flags = "--block-size 7 --input " + " ".join(map(str, sorted(tmp_path.iterdir())))
    assert_close(run_dump(model, "", tmp_path / "out", flags, world_size=2), expected)


def test_json_keys_are_joined_and_ids_are_stored(model, tmp_path):
    records = [{"n": i, "title": "w1" * (i % 2), "body": text} for i, text in enumerate(TEXTS)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    vectors = run_dump(model, tmp_path / "a.jsonl", tmp_path, "--json-keys title body --id-key n")
    assert_close(
        vectors, compute_retro_vectors(model, [f"{r['title']} {r['body']}" for r in records])
    )
    assert read_blocks(tmp_path, "ids").tolist() == [b"%d" % i for i in range(len(TEXTS))]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_virtual_dataset_and_reader_concatenate_blocks(model, expected, tmp_path, dtype):
    corpus = write_corpus(tmp_path / "texts.jsonl", TEXTS)
    vectors = run_dump(model, corpus, tmp_path / "made", f"--id-key id --output-dtype {dtype}")
    assert vectors.dtype == dtype
    np.testing.assert_allclose(vectors, expected, rtol=np.finfo(dtype).eps, atol=1e-5)
    directory = (tmp_path / "made").rename(tmp_path / "moved")
    ids = [f"é{i}" for i in range(40)]
    with h5py.File(directory / "embeddings.h5") as file:
        assert file["data"].is_virtual and np.array_equal(file["data"][:], vectors)
        assert file["ids"].asstr()[:].tolist() == ids
        reader = Embeddings(directory)
        for key in [0, -1, slice(None), slice(35, 3, -4), slice(5, 5), [39, 2, 2, 17, 0], []]:
            assert np.array_equal(reader[key], vectors[key])
    assert np.array_equal(reader, vectors) and Embeddings(directory, "ids")[17] == ids[17]
    with pytest.raises(IndexError):
        reader[40]

    (directory / "016-032.hdf5").unlink()
    with pytest.raises(UserError, match=r"016-032\.hdf5 is missing"):
        reader[:]
    with h5py.File(directory / "embeddings.h5") as file:
        assert np.isnan(file["data"][16:32]).all()


def test_truncated_text_count_is_logged_and_stored(model, tmp_path, capsys):
    corpus = write_corpus(tmp_path / "a.jsonl", TEXTS)
    count = sum(t.count("w") > 22 for t in TEXTS)
    for _ in range(2):  # the second run reads the count from the existing blocks
        run_dump(model, corpus, tmp_path)
        assert f"\n{count} text(s) over 24 tokens were truncated" in capsys.readouterr().out
    with h5py.File(tmp_path / "embeddings.h5") as file:
        assert file.attrs["texts_over_limit"] == count > 0


@pytest.mark.parametrize("order", [1, -1], ids=["same tokenizer", "different tokenizer"])
def test_indexed_dataset_is_split_into_chunks(model, tmp_path, order):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY[:5] + VOCABULARY[5:][::order]))
    documents = [text.split() for text in TEXTS if text]
    corpus = write_corpus(tmp_path / "texts.jsonl", map(" ".join, documents))
    paths = ["--input", corpus, "--output-prefix", tmp_path / "data", "--vocab-file"]
    main(["preprocess-data", "--workers", "1", *map(str, paths), str(tmp_path / "vocab.txt")])
    chunks = [
        (i, d[start : start + 8]) for i, d in enumerate(documents) for start in range(0, len(d), 8)
    ]
    vectors = run_dump(
        model, tmp_path / "data_text_document", tmp_path, "--chunk-length 8", world_size=2
    )
    assert_close(vectors, compute_retro_vectors(model, [" ".join(words) for _, words in chunks]))
    assert Embeddings(tmp_path, "ids")[:].tolist() == [str(i) for i, _ in chunks]
    with pytest.raises(SystemExit, match=r"--chunk-length 8.*--chunk-length 4"):
        run_dump(model, tmp_path / "data_text_document.bin", tmp_path, "--chunk-length 4")


def test_python_api_runs_without_process_group(model, expected, tmp_path):
    disk = DiskDataParallelBertEmbedder(BertEmbedder(model, ParallelConfig(device="cpu")), 25)
    disk.embed_text_dataset("texts", tmp_path / "a" / "b", [{"text": text} for text in TEXTS])
    assert_close(read_blocks(tmp_path / "a" / "b"), expected)
    disk.embed_text_dataset("nothing", tmp_path / "empty", [])
    assert Embeddings(tmp_path / "empty")[:].shape == (0, 32)
    with pytest.raises(UserError, match=r'Item 1 .* "text"'):
        disk.embed_text_dataset("wrong", tmp_path, [{"text": "w1"}, {"body": "w2"}])
    with pytest.raises(UserError, match="Item 1 has no 'n'"):
        disk.embed_text_dataset("wrong", tmp_path, [{"text": "w1", "n": 0}, "w2"], id_key="n")


def test_pandas_column_is_read_by_position(model, expected):
    class Series(dict):  # like a sorted pandas Series, which is indexed by its original labels
        iloc = TEXTS

    column = Series(zip(reversed(range(len(TEXTS))), TEXTS, strict=True))
    embedder = BertEmbedder(model, ParallelConfig(device="cpu"))
    assert_close(embedder.embed_text_dataset(column), expected)


def test_peak_memory_is_independent_of_corpus_and_block_size(model, tmp_path, monkeypatch):
    monkeypatch.setitem(SLICE_CHARACTER_BUDGETS, "cpu", 2**13)

    def measure_peak_memory(count):
        corpus = write_corpus(tmp_path / f"{count}.jsonl", ["w1" + " " * 1000] * count)
        tracemalloc.start()
        main(build_argv(model, corpus, tmp_path / str(count), "--block-size 100000"))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    baseline = measure_peak_memory(100)
    assert measure_peak_memory(1500) < baseline + 300_000  # a fifth of the texts' size


def test_long_run_uses_few_distinct_batch_shapes(model):
    """oneDNN caches a kernel per row count, so many counts would make memory use grow."""
    embedder = BertEmbedder(model, ParallelConfig(device="cpu"))
    rows = set()
    embedder.encoder.model.register_forward_hook(lambda _, __, out: rows.add(len(out)))
    texts = create_texts(1400)
    first = embedder.embed_text_dataset(texts[:40])
    rows.clear()
    for count in range(1250, 1400, 15):
        assert_close(embedder.embed_text_dataset(texts[:count])[:40], first)
    assert rows <= {512, 1024, 1536, 2048}


def test_malformed_record_is_reported_and_complete_blocks_are_kept(
    model, expected, tmp_path, capsys
):
    corpus = write_corpus(tmp_path / "texts.jsonl", TEXTS)
    valid_content = corpus.read_text()
    corpus.write_text(valid_content.replace('35", "text"', '35" "text"'))
    with pytest.raises(SystemExit, match=r"texts\.jsonl, line 36: not valid JSON"):
        run_dump(model, corpus, tmp_path)
    with pytest.raises(UserError, match="Run dump-embeddings to complete"):
        Embeddings(tmp_path)
    corpus.write_text(valid_content)
    assert_close(run_dump(model, corpus, tmp_path), expected)
    assert "1 of 3 block(s) to compute" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--json-keys body", "expected 'body' but found 'id', 'text'"),
        ("--input absent.jsonl", "absent.jsonl does not exist"),
        ("--block-size 0", "--block-size 0 must be at least 1"),
        ("--pipeline-model-parallel-size 2", "needs a multiple of 2 ranks"),
    ],
)
def test_invalid_flag_creates_no_output_directory(model, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_dump(model, write_corpus(tmp_path / "texts.jsonl", TEXTS), tmp_path / "out", flags)
    assert not (tmp_path / "out").exists()


def test_input_without_records_is_rejected(model, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n")
    with pytest.raises(SystemExit, match=r"a\.csv holds no records"):
        run_dump(model, tmp_path / "a.csv", tmp_path / "out")


def test_free_space_is_checked_before_writing(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=40 * 32 * 4 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SystemExit, match="free disk space"):
        run_dump(model, write_corpus(tmp_path / "texts.jsonl", TEXTS), tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())


def test_progress_bar_shows_throughput_on_terminal(model, tmp_path, monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    run_dump(model, write_corpus(tmp_path / "texts.jsonl", TEXTS), tmp_path)
    assert "texts/s, 0:00:00 left" in capsys.readouterr().err


def test_help_and_reader_do_not_import_torch():
    tool = [sys.executable, "-X", "importtime", ROOT / "tools" / "dump_embeddings.py", "--help"]
    reader = [*tool[:3], "-c", "from megatron_ext.embedding import Embeddings"]
    for argv in (tool, reader):
        process = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=True)
        assert "embedding_config" in process.stderr and " torch" not in process.stderr


def test_nearest_neighbours_example_ranks_identical_text_first(
    model, tmp_path, monkeypatch, capsys
):
    run_dump(model, write_corpus(tmp_path / "texts.jsonl", TEXTS), tmp_path, "--id-key id")
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["example", str(model), str(tmp_path), TEXTS[21]])
    runpy.run_path(str(ROOT / "examples" / "nearest_neighbours.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-5].split() == ["1.000", "row", "21", "é21"]
