"""The preprocess-data command: output format, errors, resumption and parts."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_ext.data.indexed import preprocess
from megatron_ext.data.indexed.outputs import IndexedDatasetWriter
from megatron_ext.tokenization import wordpiece
from megatron_ext.utils.errors import UserError
from tests.helpers.data import (
    convert_to_lists,
    create_bert_streams,
    create_random_documents,
    format_document,
    read_indexed,
    run_preprocessing,
    write_jsonl,
    write_vocabulary,
)

ROOT = Path(__file__).parents[2]
DOCUMENTS = create_random_documents(200)
TEXTS = [format_document(document) for document in DOCUMENTS]


def read_file_bytes(prefix):
    return [Path(f"{prefix}{extension}").read_bytes() for extension in (".bin", ".idx")]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", TEXTS)


@pytest.mark.parametrize("vocab_size, dtype", [(1000, np.uint16), (70_000, np.int32)])
def test_files_are_interchangeable_with_megatron_core(tmp_path, source, vocab_size, dtype):
    from megatron.core.datasets import indexed_dataset

    builder = indexed_dataset.IndexedDatasetBuilder(str(tmp_path / "megatron.bin"), dtype=dtype)
    for document in DOCUMENTS:
        builder.add_document(np.concatenate(document), list(map(len, document)))
    builder.finalize(str(tmp_path / "megatron.idx"))
    assert read_indexed(tmp_path / "megatron") == DOCUMENTS

    prefix = run_preprocessing(
        tmp_path, [source], "--vocab-file", write_vocabulary(tmp_path, vocab_size)
    )
    dataset = indexed_dataset.IndexedDataset(str(prefix))
    assert [dataset[i].tolist() for i in range(len(dataset))] == [s for d in DOCUMENTS for s in d]
    assert read_file_bytes(prefix) == read_file_bytes(tmp_path / "megatron")


def test_empty_documents_are_skipped_and_counted(tmp_path, capsys):
    source = write_jsonl(tmp_path / "in.jsonl", ["", TEXTS[0], " \n", None, TEXTS[1], "\u200b"])
    assert read_indexed(run_preprocessing(tmp_path, [source])) == DOCUMENTS[:2]
    assert "skipped 4 empty" in capsys.readouterr().out


def test_unknown_token_fraction_is_logged_for_each_input(tmp_path, source, capsys):
    run_preprocessing(tmp_path, [source, write_jsonl(tmp_path / "odd.jsonl", ["w6 w7 w8 what"])])
    assert re.findall(r"(\w+)\.jsonl: .* (\S+) unknown", capsys.readouterr().out) == [
        ("in", "0.00%"),
        ("odd", "25.00%"),
    ]


def test_twenty_gzip_shards_equal_their_concatenation(tmp_path, source):
    lines = source.read_bytes().splitlines(keepends=True)
    shards = [tmp_path / f"{i}.jsonl.gz" for i in range(20)]
    for i, shard in enumerate(shards):
        shard.write_bytes(gzip.compress(b"".join(lines[10 * i : 10 * i + 10])))
    unpartitioned = run_preprocessing(tmp_path, [source], "--workers", 1, name="unpartitioned")
    assert read_file_bytes(run_preprocessing(tmp_path, shards)) == read_file_bytes(unpartitioned)


def test_ids_above_16_bits_round_trip(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["w65535 w65536 w69999"])
    prefix = run_preprocessing(
        tmp_path, [source], "--vocab-file", write_vocabulary(tmp_path, 70_000)
    )
    assert read_indexed(prefix) == [[[65_535, 65_536, 69_999]]]


def test_malformed_line_is_rejected_unless_skip_bad_records_is_set(tmp_path, source, capsys):
    source.write_text(source.read_text() + "{oops\n" + json.dumps({"text": TEXTS[0]}))
    with pytest.raises(UserError, match=r"in\.jsonl, line 201: not valid JSON"):
        run_preprocessing(tmp_path, [source])
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "vocab-1000.txt"]
    prefix = run_preprocessing(tmp_path, [source], "--skip-bad-records")
    assert read_indexed(prefix) == [*DOCUMENTS, DOCUMENTS[0]]
    assert "1 malformed" in capsys.readouterr().out


def test_failed_run_preserves_the_previous_output(tmp_path, source):
    prefix = run_preprocessing(tmp_path, [source])
    source.write_text(json.dumps({"text": "w6"}) + "\n{oops")
    with pytest.raises(UserError):
        run_preprocessing(tmp_path, [source])
    assert read_indexed(prefix) == DOCUMENTS


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--input", "absent.jsonl"], "absent.jsonl does not exist"),
        (["--json-keys", "body"], "expected 'body' but found 'text'"),
        (["--json-keys", "body", "--skip-bad-records"], "has no text under --json-keys body"),
        (["--lang", "klingon"], "--lang 'klingon' is not a known language"),
        (["--num-parts", "4"], "needs a --part-index from 0 to 3"),
        (["--output-prefix", "in.jsonl/out"], "Cannot write"),
    ],
)
def test_invalid_flags_are_rejected_without_creating_files(
    tmp_path, source, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run_preprocessing(tmp_path, [source], *flags)
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "vocab-1000.txt"]


def test_vocabulary_training_samples_every_key(tmp_path, monkeypatch):
    monkeypatch.setattr(wordpiece, "MAX_TRAINING_CHARACTERS", 5000)
    (tmp_path / "in.csv").write_text("title,text\n" + "alpha,omega\n" * 500)
    flags = "--json-keys", "title", "text", "--vocab-size", 99
    prefix = run_preprocessing(tmp_path, [tmp_path / "in.csv"], *flags)
    assert {"alpha", "omega"} <= set(Path(f"{prefix}.tokenizer/vocab.txt").read_text().split())


def test_lang_key_applies_per_record_with_multiple_keys(tmp_path):
    text = "Er kam am 3. Mai bzw. Juni. Dann ging er."
    source = tmp_path / "in.csv"
    source.write_text(f"title,text,lang\nA,{text},de\nB,{text},\n")
    flags = ["--json-keys", "title", "text", "--lang-key", "lang", "--append-eod"]
    german, english = read_indexed(run_preprocessing(tmp_path, [source], *flags))
    assert len(german) == 2 < len(english)
    assert read_indexed(tmp_path / "out_title_sentence") == [[[1, 3]], [[1, 3]]]


@pytest.mark.parametrize("changed", [False, True])
def test_interrupted_run_resumes_unless_its_input_changed(tmp_path, monkeypatch, capsys, changed):
    sources = [write_jsonl(tmp_path / f"{i}.jsonl", TEXTS[100 * i :][:100]) for i in range(2)]
    monkeypatch.setattr(preprocess, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(preprocess, "SAVE_INTERVAL_SECONDS", 0)
    save_progress = IndexedDatasetWriter.save_progress

    def save_or_interrupt(writer):
        if writer.progress.file_index == 1 and writer.progress.record_count > 50:
            raise KeyboardInterrupt  # The last batch is written, but not recorded as complete.
        save_progress(writer)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(IndexedDatasetWriter, "save_progress", save_or_interrupt)
        run_preprocessing(tmp_path, sources)
    assert not list(tmp_path.glob("out*"))
    if changed:
        write_jsonl(sources[0], TEXTS[1:100])
    assert read_indexed(run_preprocessing(tmp_path, sources)) == DOCUMENTS[changed:]
    output = capsys.readouterr().out
    assert ("Resuming after record" in output) != changed
    assert "1.jsonl: 100 documents" in output


def test_killed_run_resumes(tmp_path, capsys):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS * 40)
    script = """
import os, signal, sys
from megatron_ext.cli.commands.preprocess_data import run
from megatron_ext.data.indexed import outputs
from megatron_ext.data.indexed import preprocess

def save_or_kill(writer, save_progress=outputs.IndexedDatasetWriter.save_progress):
    if writer.progress.record_count > 2000:
        os.kill(os.getpid(), signal.SIGKILL)
    save_progress(writer)

preprocess.SAVE_INTERVAL_SECONDS = 0
outputs.IndexedDatasetWriter.save_progress = save_or_kill
run(sys.argv[1:])
"""
    flags = ["--input", source, "--output-prefix", tmp_path / "out", "--split-sentences"]
    flags += ["--vocab-file", write_vocabulary(tmp_path), "--workers", "2"]
    assert subprocess.run([sys.executable, "-c", script, *flags]).returncode == -signal.SIGKILL
    assert read_indexed(run_preprocessing(tmp_path, [source])) == DOCUMENTS * 40
    assert "Resuming" in capsys.readouterr().out
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("documents, parts", [(200, 7), (4, 6)])
def test_parts_yield_the_samples_of_the_unpartitioned_corpus(tmp_path, documents, parts):
    file_texts = (TEXTS[: documents // 3], [], TEXTS[documents // 3 : documents])
    sources = [write_jsonl(tmp_path / f"{i}.jsonl", texts) for i, texts in enumerate(file_texts)]
    for part in range(parts):
        if part == parts - 1:
            with pytest.raises(UserError, match=f"--part-index {part}"):
                create_bert_streams([tmp_path / "out_text_sentence"], None)
        prefix = run_preprocessing(tmp_path, sources, "--num-parts", parts, "--part-index", part)
    unpartitioned = run_preprocessing(tmp_path, sources, name="unpartitioned")
    split_streams = [
        create_bert_streams([path], None, split="8,1,1") for path in (prefix, unpartitioned)
    ]
    for actual, expected in zip(*split_streams, strict=True):
        assert convert_to_lists(actual.take(np.arange(300))) == convert_to_lists(
            expected.take(np.arange(300))
        )

    run_preprocessing(tmp_path, sources[:1], "--num-parts", parts, "--part-index", 0)
    with pytest.raises(UserError, match="different inputs or settings"):
        create_bert_streams([prefix], None)


def test_slurm_script_writes_all_parts(tmp_path, source):
    command = ["bash", ROOT / "examples/preprocess.slurm", "--input", source]
    command += ["--output-prefix", tmp_path / "out", "--vocab-file", write_vocabulary(tmp_path)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for task in "01":
        slurm = {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": "2", "PATH": path}
        subprocess.run(command, env=os.environ | slurm, check=True)
    parts = sorted(tmp_path.glob("*.idx"))
    assert len(parts) == 2
    assert [d for part in parts for d in read_indexed(part.with_suffix(""))] == DOCUMENTS


def test_tools_script_accepts_megatron_flags_and_skips_slow_imports(tmp_path, source):
    command = [sys.executable, "-X", "importtime", ROOT / "tools/preprocess_data.py"]
    command += ["--input", source, "--output-prefix", "out", "--dataset-impl", "mmap"]
    command += ["--vocab-file", write_vocabulary(tmp_path), "--workers", "2", "--lang", "english"]
    command += ["--tokenizer-type", "BertWordPieceLowerCase"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", process.stderr))
    assert "tokenizers" in imported
    assert not imported & {"torch", "transformers", "sentencex", "pyarrow"}
    expected = [[[i for sentence in document for i in sentence]] for document in DOCUMENTS]
    assert read_indexed(tmp_path / "out_text_document") == expected
