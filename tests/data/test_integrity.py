"""Checksums, fingerprints and format versions of indexed data."""

import json
import random
import shutil
from pathlib import Path

import pytest

from megatron_ext.data.indexed import dataset, preprocess
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.data.indexed.outputs import IndexedDatasetWriter, read_manifest
from megatron_ext.utils.checksums import BLOCK_BYTES
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.locks import get_lock_path, hold_lock
from tests.helpers.data import create_bert_streams, run_preprocessing, write_jsonl
from tests.helpers.faults import flip_bit


@pytest.fixture
def source(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(6, 500)}" for _ in range(100)) for _ in range(300)]
    return write_jsonl(tmp_path / "in.jsonl", [f"{text}. W7 w8." for text in texts])


def read_files(prefix):
    paths = [*prefix.parent.glob(f"{prefix.name}.*"), *Path(f"{prefix}.tokenizer").iterdir()]
    return {path: path.read_bytes() for path in sorted(paths) if path.is_file()}


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_any_flipped_bit_is_rejected_at_start_up(tmp_path, source, suffix):
    prefix = run_preprocessing(tmp_path, [source])
    path = Path(f"{prefix}{suffix}")
    rng = random.Random(0)
    for _ in range(200):
        bit = rng.randrange(rng.choice([40, path.stat().st_size]) * 8)
        flip_bit(path, bit)
        with pytest.raises(UserError, match=prefix.name):
            IndexedCorpus(prefix).check_index()
        flip_bit(path, bit)
    IndexedCorpus(prefix).check_index()


def test_large_file_is_verified_when_a_sample_reads_it(tmp_path, source, monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_EAGERLY_VERIFIED_BYTES", 0)
    prefix = run_preprocessing(tmp_path, [source])
    flip_bit(Path(f"{prefix}.bin"), 8 * BLOCK_BYTES)
    corpus = IndexedCorpus(prefix)
    corpus.check_index()
    assert len(corpus.read_tokens(0, BLOCK_BYTES // 2)) == BLOCK_BYTES // 2
    assert len(corpus.read_tokens(BLOCK_BYTES, BLOCK_BYTES + 9)) == 9
    with pytest.raises(UserError, match=r"\.bin is corrupt: .* offset 16,384"):
        corpus.read_tokens(0, BLOCK_BYTES // 2 + 1)
    with pytest.raises(UserError, match="is corrupt"):
        create_bert_streams([prefix], None)


def test_rerun_repairs_each_corrupt_file(tmp_path, source):
    prefix = run_preprocessing(tmp_path, [source])
    expected = read_files(prefix)
    for path, content in expected.items():
        flip_bit(path, 4 * len(content))
        run_preprocessing(tmp_path, [source])
        assert read_files(prefix) == expected, path


@pytest.mark.parametrize("name", ["0.tokens", "0.lengths", "0.sizes", "progress.json"])
def test_corrupt_temporary_file_is_not_resumed(tmp_path, source, monkeypatch, name):
    expected = IndexedCorpus(run_preprocessing(tmp_path, [source], name="expected")).fingerprint
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr(IndexedDatasetWriter, "_stage_files", raise_disk_full)
        run_preprocessing(tmp_path, [source])
    path = tmp_path / ".out_text_sentence.draft" / name
    flip_bit(path, 8 * max(path.read_bytes().find(b'300, "tallies'), 0))
    assert IndexedCorpus(run_preprocessing(tmp_path, [source])).fingerprint == expected


def raise_disk_full(*_arguments):
    raise OSError(28, "No space left on device")


def test_full_disk_keeps_the_earlier_dataset(tmp_path, source, monkeypatch):
    prefix = run_preprocessing(tmp_path, [source])
    expected = read_files(prefix)
    monkeypatch.setattr(preprocess.Tokenizer, "save", raise_disk_full)
    with pytest.raises(UserError, match="No space"):
        run_preprocessing(tmp_path, [write_jsonl(source, ["w6"])])
    assert read_files(prefix) == expected


def test_second_job_is_rejected(tmp_path, source):
    lock_path = get_lock_path(tmp_path / "out_text_sentence")
    with hold_lock(lock_path), pytest.raises(UserError, match="Another job is writing"):
        run_preprocessing(tmp_path, [source])


def test_fingerprint_depends_only_on_content(tmp_path, source):
    prefix = run_preprocessing(tmp_path, [source])
    for suffix in ".bin", ".idx":
        shutil.copy(f"{prefix}{suffix}", tmp_path / f"copy{suffix}")
    assert IndexedCorpus(tmp_path / "copy").fingerprint == IndexedCorpus(prefix).fingerprint
    flip_bit(tmp_path / "copy.bin", 8 * 40_000)
    assert IndexedCorpus(tmp_path / "copy").fingerprint != IndexedCorpus(prefix).fingerprint


def test_newer_format_is_rejected(tmp_path, source):
    prefix = run_preprocessing(tmp_path, [source])
    Path(f"{prefix}.manifest").write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match=r"has format 3.*Upgrade"):
        read_manifest(prefix)
