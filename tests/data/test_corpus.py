"""Resolution of the data flags: splits, the index cache, tokenizer checks and corrupt files."""

import subprocess
import sys
from pathlib import Path

import pytest

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.data.demo_corpus import prepare_demo_corpus
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.utils.errors import UserError
from tests.helpers.data import (
    create_random_documents,
    format_document,
    read_indexed,
    run_preprocessing,
    write_indexed,
    write_jsonl,
    write_vocabulary,
)

DOCUMENTS = create_random_documents(100)
TEXTS = [format_document(document) for document in DOCUMENTS]


@pytest.fixture
def prepare_corpus(tmp_path):
    def prepare_corpus(*paths, vocabulary=1000, vocab_size=None, **settings):
        vocab_file = write_vocabulary(tmp_path, vocabulary) if vocabulary else None
        flags = TokenizerConfig(vocab_file=vocab_file, vocab_size=vocab_size)
        data_path = tuple(map(str, paths))
        cache = tmp_path / "cache"
        config = DataConfig(data_path=data_path, data_cache_path=cache, **settings)
        return prepare_data(config, flags, load_tokenizer(flags))

    return prepare_corpus


@pytest.fixture
def prefix(tmp_path):
    return write_indexed(tmp_path / "corpus_text_sentence", DOCUMENTS)


def read_documents(split):
    ranges = [r for source in split or () for r in source.ranges]
    return [d for r in ranges for d in read_indexed(r.corpus.prefix)[r.first : r.stop]]


@pytest.mark.parametrize(
    "split, sizes",
    [("80,15,5", [80, 15, 5]), ("949,50,1", [95, 4, 1]), ("9/1", [90, 10, 0]), ("1", [100, 0, 0])],
)
def test_splits_are_contiguous_document_ranges(prepare_corpus, prefix, split, sizes):
    actual = [read_documents(part) for part in prepare_corpus(prefix, split=split).splits]
    assert list(map(len, actual)) == sizes
    assert [document for part in actual for document in part] == DOCUMENTS


def test_validation_path_replaces_the_validation_split(prepare_corpus, prefix, tmp_path):
    valid = (str(write_indexed(tmp_path / "valid", DOCUMENTS[:3])),)
    for data in (
        prepare_corpus(train_data_path=(f"{prefix}.bin",), valid_data_path=valid),
        prepare_corpus(prefix, valid_data_path=valid, split="9,1"),
    ):
        assert [read_documents(part) for part in data.splits] == [DOCUMENTS, DOCUMENTS[:3], []]


def test_record_files_are_indexed_once_until_the_file_or_tokenizer_changes(
    prepare_corpus, tmp_path, monkeypatch
):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    assert read_documents(prepare_corpus(source, split="1").splits[0]) == DOCUMENTS
    trained = prepare_corpus(source, vocabulary=None, vocab_size=100).tokenizer
    with monkeypatch.context() as patch:
        patch.delattr(RecordReader, "__iter__")
        assert read_documents(prepare_corpus(source, split="1").splits[0]) == DOCUMENTS
        cached = prepare_corpus(source, vocabulary=None, vocab_size=100).tokenizer
        assert cached.fingerprint == trained.fingerprint
    write_jsonl(source, TEXTS[::-1])
    assert read_documents(prepare_corpus(source, split="1").splits[0]) == DOCUMENTS[::-1]
    expected = [[[i if i < 500 else 1 for i in s] for s in d] for d in DOCUMENTS[::-1]]
    assert read_documents(prepare_corpus(source, split="1", vocabulary=500).splits[0]) == expected


def test_concurrent_jobs_index_a_cached_file_once(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS * 10)
    script = f"""
from pathlib import Path
from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.data.indexed.corpus import prepare_data
config = DataConfig(data_path=({str(source)!r},), data_cache_path=Path({str(tmp_path)!r}))
prepare_data(config, TokenizerConfig(vocab_size=200), None)
"""
    command = [sys.executable, "-c", script]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    output = "".join(job.communicate()[0] for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0, 0]
    assert output.count("Training a WordPiece") == output.count("1,000 documents") == 1


def test_saved_tokenizer_is_the_default_and_a_mismatch_is_rejected(
    prepare_corpus, prefix, tmp_path
):
    preprocessed = run_preprocessing(tmp_path, [write_jsonl(tmp_path / "in.jsonl", TEXTS)])
    assert prepare_corpus(preprocessed, vocabulary=None).tokenizer.token(999) == "w999"
    with pytest.raises(UserError, match="made with another tokenizer"):
        prepare_corpus(preprocessed, vocabulary=1001)
    with pytest.raises(UserError, match="has no manifest that identifies its tokenizer"):
        prepare_corpus(prefix, vocabulary=None, vocab_size=100)


@pytest.mark.parametrize(
    "extension, corrupt, message",
    [
        (".idx", lambda data: b"", "is truncated"),
        (".idx", lambda data: data[:-8], "bytes where"),
        (".idx", lambda data: b"TNTIDX" + data[6:], "is not a Megatron index"),
        (".idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], "bytes where"),
        (".idx", lambda data: data[:40] + b"\x7f" + data[41:], "offsets that disagree"),
        (".idx", lambda data: data[:-16] + bytes(8) + data[-8:], "boundaries out of order"),
        (".bin", lambda data: data[:-4], "bytes where its .idx expects"),
        (".bin", lambda data: data[:-4] + (1000).to_bytes(4, "little"), "holds token id 1000"),
        (".bin", lambda data: b"\xff" * 4 + data[4:], "holds token id -1"),
    ],
)
def test_corrupt_indexed_files_are_rejected(prepare_corpus, prefix, extension, corrupt, message):
    path = Path(f"{prefix}{extension}")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=f"{path.name} .*{message}"):
        prepare_corpus(prefix)


def test_invalid_data_flags_are_rejected(prepare_corpus, prefix, tmp_path):
    small = write_indexed(tmp_path / "small", DOCUMENTS[:2])
    for paths, settings, message in [
        ([], {}, "--data-path or --train-data-path"),
        ([tmp_path / "absent.jsonl"], {}, "absent.jsonl is neither"),
        ([tmp_path / "corpus"], {}, "Did you mean .*corpus_text_sentence"),
        ([0.5, prefix, prefix], {}, "a positive weight before each"),
        ([-1, prefix], {}, "a positive weight before each"),
        ([prefix], {"split": "0,1,1"}, "--split 0,1,1 must be"),
        ([prefix], {"split": "a,b"}, "--split a,b must be"),
        ([small], {}, r"has 2 document\(s\), which leaves none for test"),
        ([write_jsonl(tmp_path / "a.jsonl", TEXTS)], {"vocabulary": None}, "No tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare_corpus(*paths, **settings)


def test_demo_corpus_is_deduplicated_prose_and_is_cached(tmp_path):
    path = prepare_demo_corpus(tmp_path)
    texts = [record.values[0] for record in RecordReader(path, ["text"])]
    paragraphs = [paragraph for text in texts for paragraph in text.split("\n")]
    assert sum(map(len, texts)) > 500_000
    assert len(set(paragraphs)) == len(paragraphs)
    assert not any(">>>" in text for text in texts)
    assert any("Objects are Python's abstraction for data" in text for text in texts)
    modification_time = path.stat().st_mtime_ns
    assert prepare_demo_corpus(tmp_path).stat().st_mtime_ns == modification_time
