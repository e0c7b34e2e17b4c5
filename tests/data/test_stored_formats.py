"""The stored keys and digests of preprocessing, spelled out as release 6742bf5 computed them."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from megatron_ext.base.data_config import PreprocessConfig, TextConfig, TokenizerConfig
from megatron_ext.data.indexed.outputs import IndexedDatasetWriter, read_manifest
from megatron_ext.data.indexed.stored_formats import compute_job_digest, get_vocabulary_cache_name
from megatron_ext.tokenization.loading import load_tokenizer
from tests.helpers.data import read_indexed, run_preprocessing, write_jsonl, write_vocabulary

COUNTS = {
    "documents": 1,
    "empty": 2,
    "sentences": 3,
    "tokens": 400,
    "unknown": 5,
    "malformed": 6,
    "bytes": 7,
}


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", ["w6 w7", "w8"])


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(TokenizerConfig(vocab_file=write_vocabulary(tmp_path)))


def hash_json(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def describe_file(path):
    return [str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns]


def compute_released_job_digest(path, tokenizer):
    text_options = [["text"], "en", None, False]
    return hash_json([2, [describe_file(path)], text_options, [True, False], tokenizer.fingerprint])


def write_progress(directory, job_digest):
    """Write the state of a job that stopped after one record, whose ids are 98 and 99."""
    directory.mkdir()
    np.array([98, 99, 55], np.uint16).tofile(directory / "0.tokens")  # 55 was not committed
    np.array([2], np.int32).tofile(directory / "0.lengths")
    np.array([1], np.int32).tofile(directory / "0.sizes")
    progress = {"job": job_digest, "file": 0, "records": 1, "tallies": [COUNTS], "bytes": [4, 4, 4]}
    (directory / "progress.json").write_text(json.dumps(progress))
    return progress


def test_manifest_has_the_released_keys_and_job_digest(tmp_path, source, tokenizer):
    prefix = run_preprocessing(tmp_path, [source])
    assert json.loads(Path(f"{prefix}.manifest").read_text()) == {
        "format": 2,
        "tokenizer_files": {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in Path(f"{prefix}.tokenizer").iterdir()
        },
        "job": compute_released_job_digest(source, tokenizer),
        "tokenizer": tokenizer.fingerprint,
        "bytes": [6, Path(f"{prefix}.idx").stat().st_size],
    }


@pytest.mark.parametrize("content", ["", "[]", '{"job": "a"}'])
def test_invalid_manifest_is_treated_as_absent(tmp_path, source, content):
    prefix = run_preprocessing(tmp_path, [source])
    Path(f"{prefix}.manifest").write_text(content)
    assert read_manifest(prefix) is None


def test_progress_file_round_trips_with_the_released_keys(tmp_path):
    directory = tmp_path / ".out.draft"
    expected = write_progress(directory, "digest")
    IndexedDatasetWriter([tmp_path / "out"], "digest").save_progress()
    assert json.loads((directory / "progress.json").read_text()).items() >= expected.items()


def test_job_resumes_from_a_released_progress_file(tmp_path, source, tokenizer, capsys):
    directory = tmp_path / ".out_text_sentence.draft"
    write_progress(directory, compute_released_job_digest(source, tokenizer))
    assert read_indexed(run_preprocessing(tmp_path, [source])) == [[[98, 99]], [[8]]]
    assert "2 documents, 4 sentences, 401 tokens, 1.25% unknown" in capsys.readouterr().out


def test_vocabulary_cache_name_hashes_the_released_values(source):
    digest = hash_json([2, [describe_file(source)], [99, None, ["text"], False]])
    name = get_vocabulary_cache_name([source], TextConfig(), TokenizerConfig(vocab_size=99))
    assert name == f"vocabulary-2-{digest}"


def test_table_that_an_older_parser_indexed_is_indexed_again(tmp_path, tokenizer):
    path = tmp_path / "in.csv"
    path.write_text("text\nw6\n")
    config = PreprocessConfig(input=(path,), output_prefix=path, split_sentences=True)
    assert compute_job_digest(config, tokenizer) != compute_released_job_digest(path, tokenizer)
