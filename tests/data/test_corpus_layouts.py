"""Corpus layouts: one sentence per line, files without extensions, nested fields, many prefixes."""

import bz2
import gzip
import json
import lzma
import os
import resource

import pyarrow
import pyarrow.parquet
import pytest

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.cli.commands import preprocess_data
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.indexed.sentences import split_lines
from megatron_ext.data.readers import record_formats
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.utils.errors import MissingKeyError, UserError
from tests.helpers.data import (
    create_random_documents,
    format_document,
    read_indexed,
    run_preprocessing,
    write_indexed,
    write_jsonl,
    write_vocabulary,
)

DOCUMENTS = create_random_documents(12)
DOCUMENT_LINES = ["\n".join(format_document([sentence]) for sentence in d) for d in DOCUMENTS]
JSON_LINES = b'{"id": "1", "text": "a b"}\n{"id": "2", "text": "c"}\n'


def read_values(path, keys=("text",), **options):
    return [record.values for record in RecordReader(path, keys, **options)]


def prepare_training_ranges(tmp_path, paths, **settings):
    flags = TokenizerConfig(vocab_file=write_vocabulary(tmp_path))
    config = DataConfig(
        train_data_path=tuple(map(str, paths)), data_cache_path=tmp_path / "cache", **settings
    )
    return prepare_data(config, flags, load_tokenizer(flags)).splits[0][0].ranges


@pytest.mark.parametrize("separator", ["\n\n", "\r\n \t\r\n\r\n"])
def test_blank_lines_separate_documents_of_one_sentence_per_line(tmp_path, separator):
    path = tmp_path / "corpus.txt"
    path.write_text("\n" + separator.join(DOCUMENT_LINES), newline="")
    assert read_indexed(run_preprocessing(tmp_path, [path], "--sentence-per-line")) == DOCUMENTS


def test_parts_of_a_sentence_per_line_file_contain_complete_documents(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("\n\n".join(DOCUMENT_LINES))
    documents = []
    for index in range(2):
        flags = "--sentence-per-line", "--num-parts", 2, "--part-index", index
        prefix = run_preprocessing(tmp_path, [path], *flags)
        documents += read_indexed(f"{prefix}.part-{index:05}-of-00002")
    assert documents == DOCUMENTS


def test_sentence_per_line_is_suggested_and_invalidates_the_cache(tmp_path, capsys):
    path = tmp_path / "corpus.txt"
    path.write_text("\n\n".join(DOCUMENT_LINES))
    (by_line,) = prepare_training_ranges(tmp_path, [path])
    assert by_line.stop == sum(map(len, DOCUMENTS))
    assert "add --sentence-per-line" in capsys.readouterr().out
    (grouped,) = prepare_training_ranges(tmp_path, [path], sentence_per_line=True)
    assert read_indexed(grouped.corpus.prefix) == DOCUMENTS
    assert "warning" not in capsys.readouterr().out


def test_lines_keep_a_leading_space_for_byte_level_tokenizers():
    assert split_lines("One. Two \n\n  three\n") == ["One. Two", " three"]


def test_oversized_document_of_lines_is_rejected_or_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(record_formats, "MAX_RECORD_CHARACTERS", 10)
    path = tmp_path / "corpus.txt"
    path.write_text("a\nb\n\nlong\nlong\nlong\nlong\n\nc\n")
    with pytest.raises(UserError, match=r"line 4: .* with blank lines"):
        read_values(path, sentence_per_line=True)
    assert read_values(path, sentence_per_line=True, skip_bad=True) == [("a\nb",), ("c",)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wiki_00", JSON_LINES),
        ("wiki_01", b"\xef\xbb\xbf\r\n" + JSON_LINES),
        ("train.00001-of-01024", b'[\n {"text": "a b"},\n {"text": "c"}]'),
        ("part-00000.gz", gzip.compress(JSON_LINES, mtime=0)),
        ("wiki_00.bz2", bz2.compress(JSON_LINES)),
        ("a.jsonl.xz", lzma.compress(JSON_LINES)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_is_detected_without_a_known_extension(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_values(tmp_path / name) == [("a b",), ("c",)]


def test_other_content_needs_an_extension_or_input_format(tmp_path):
    (path := tmp_path / "train.en").write_text("text\n{a}, b\n")
    with pytest.raises(UserError, match=r"Cannot determine the format.*--input-format"):
        read_values(path)
    assert read_values(path, input_format="txt") == [("text",), ("{a}, b",)]
    assert read_values(path, input_format="csv") == [("{a}, b",)]
    (named := tmp_path / "a.jsonl").write_bytes(JSON_LINES)
    assert read_values(named, input_format="txt") == [("a b",), ("c",)]
    path.write_text('<doc id="1" title="a">\na\n</doc>\n')
    with pytest.raises(UserError, match=r"WikiExtractor.*--json"):
        read_values(path)


def test_indexed_prefix_takes_precedence_over_a_file_without_extension(tmp_path):
    path = write_jsonl(tmp_path / "wiki_00", map(format_document, DOCUMENTS))
    (from_records,) = prepare_training_ranges(tmp_path, [path])
    assert read_indexed(from_records.corpus.prefix) == DOCUMENTS
    write_indexed(path, DOCUMENTS[:2])
    (from_prefix,) = prepare_training_ranges(tmp_path, [path])
    assert from_prefix.corpus.prefix == path


def test_prefix_count_may_exceed_the_open_file_limit(tmp_path):
    spare_count = 32
    limit = max(map(int, os.listdir("/dev/fd"))) + spare_count
    prefixes = [write_indexed(tmp_path / f"s{index}", DOCUMENTS[:1]) for index in range(limit)]
    original = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, original[1]))
    try:
        ranges = prepare_training_ranges(tmp_path, prefixes)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original)
    assert [r.corpus.tokens[0] for r in ranges] == [DOCUMENTS[0][0][0]] * limit


@pytest.fixture(params=["jsonl", "parquet"])
def nested_path(request, tmp_path):
    records = [
        {"a.b": "literal", "a": {"b": "nested"}, "translation": {"en": "cat", "de": "Katze"}},
        {"a.b": "again", "a": {"b": "nested"}, "translation": None},
    ]
    path = tmp_path / f"pairs.{request.param}"
    if request.param == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


def test_dotted_keys_select_nested_fields(nested_path):
    keys = "translation.en", "Translation.DE", "a.b"
    assert read_values(nested_path, keys) == [("cat", "Katze", "literal"), ("", "", "again")]


@pytest.mark.parametrize("key", ["en", "translation.fr", "translation.en.x", "translation."])
def test_missing_nested_key_lists_the_dotted_names(nested_path, key):
    with pytest.raises(MissingKeyError, match=r"found .*'translation\.en', 'translation\.de'"):
        read_values(nested_path, [key])


def test_key_that_selects_an_object_suggests_a_field(nested_path):
    with pytest.raises(UserError, match=r"such as 'translation\.en'"):
        read_values(nested_path, ["translation"])


def test_preprocessing_accepts_megatron_vocab_abbreviation(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", map(format_document, DOCUMENTS))
    flags = f"--input {path} --output-prefix {tmp_path}/out --split-sentences --workers 1"
    preprocess_data.run([*flags.split(), "--vocab", str(write_vocabulary(tmp_path))])
    assert read_indexed(tmp_path / "out_text_sentence") == DOCUMENTS


@pytest.mark.parametrize(
    ("flag", "expected"), [("--vocab=a", "--vocab-file"), ("--seq_length", "--seq-length")]
)
def test_abbreviated_or_misspelled_flag_gets_a_suggestion(flag, expected):
    with pytest.raises(UserError, match=f"Did you mean {expected}"):
        parse_pretraining_flags("pretrain-bert", [flag])
