"""BERT pretraining samples: structure, determinism, coverage, blending and masking."""

import pickle
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.data.pretraining.masking import Masker
from megatron_ext.data.shuffling import permute_index
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.utils.errors import UserError
from tests.helpers.data import (
    CHINESE,
    CLS,
    MASK,
    SEP,
    THAI,
    convert_to_lists,
    create_bert_streams,
    create_numbered_documents,
    open_hub_tokenizer,
    restore_masked_tokens,
    write_idx,
    write_indexed,
    write_jsonl,
    write_vocabulary,
)
from tests.helpers.runs import get_error_message, run_pretraining_job

VOCAB_SIZE = 60_000


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = write_vocabulary(tmp_path_factory.mktemp("vocabulary"), VOCAB_SIZE)
    return load_tokenizer(TokenizerConfig(vocab_file=path))


def sample_sentence_lengths(
    documents: int, min_sentences: int, max_sentences: int
) -> list[list[int]]:
    rng = random.Random(0)
    sizes = [rng.randint(min_sentences, max_sentences) for _ in range(documents)]
    return [[rng.randint(5, 55) for _ in range(size)] for size in sizes]


@pytest.fixture
def prefix(tmp_path):
    return write_indexed(
        tmp_path / "corpus", create_numbered_documents(sample_sentence_lengths(100, 2, 20))
    )


def get_segments(sample) -> list[list[int]]:
    tokens = restore_masked_tokens(sample).tolist()
    assert tokens[0] == CLS and tokens[-1] == SEP
    ends = [0, *(i for i, token in enumerate(tokens) if token == SEP)]
    return [tokens[a + 1 : b] for a, b in pairwise(ends)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.lists(st.sampled_from([0, 1, 2, 7, 90]), max_size=5), max_size=20),
    seq_length=st.integers(5, 40),
    pairs=st.booleans(),
)
def test_samples_are_well_formed(tmp_path_factory, tokenizer, lengths, seq_length, pairs):
    documents = create_numbered_documents([*lengths, [1, 1]])
    document_by_id = {i: d for d, document in enumerate(documents) for s in document for i in s}
    prefix = write_indexed(tmp_path_factory.mktemp("any") / "corpus", documents)
    samples = create_bert_streams(
        [prefix], tokenizer, seq_length=seq_length, sentence_order=pairs, short_seq_prob=0.3
    )[0]
    indices = np.arange(80)
    for sample, length in zip(samples.take(indices), samples.lengths(indices), strict=True):
        parts = get_segments(sample)
        assert len(sample["tokens"]) == length <= seq_length
        assert len(parts) == 1 + pairs
        assert all(part == list(range(part[0], part[-1] + 1)) for part in parts)
        assert len({document_by_id[i] for part in parts for i in part}) == 1
        first = len(parts[0]) + 2
        assert sample["types"].tolist() == [0] * first + [1] * (length - first)
        assert (np.diff(sample["masked_positions"]) > 0).all()
        assert sample["masked_labels"].min() > 5
        if pairs:
            assert not set(parts[0]) & set(parts[1])
            assert sample["is_random"] == (parts[0][0] > parts[1][0])


def test_sample_depends_only_on_the_seed_and_its_index(prefix, tokenizer):
    samples = create_bert_streams([prefix], tokenizer)[0]
    indices = np.array([5, 0, 2**40 + 3, 77])
    expected = convert_to_lists(samples.take(indices))
    for other in (create_bert_streams([prefix], tokenizer)[0], pickle.loads(pickle.dumps(samples))):
        assert [convert_to_lists(other.take(i[None]))[0] for i in indices[::-1]] == expected[::-1]
    assert (
        convert_to_lists(create_bert_streams([prefix], tokenizer, seed=2)[0].take(indices))
        != expected
    )
    assert convert_to_lists(samples.take(indices + 2**32)) != expected
    assert samples.take(indices[:0]) == [] and len(samples.lengths(indices[:0])) == 0


def test_each_epoch_covers_every_token_once_with_new_span_boundaries(prefix, tokenizer):
    samples = create_bert_streams([prefix], tokenizer, sentence_order=False, short_seq_prob=0)[0]
    sizes = [sum(document) for document in sample_sentence_lengths(100, 2, 20)]
    epochs = np.arange(2 * sum(-(-size // 62) for size in sizes)).reshape(2, -1)
    first, second = ([get_segments(s)[0] for s in samples.take(epoch)] for epoch in epochs)
    for runs in (first, second):
        assert sorted(i for run in runs for i in run) == list(range(6, 6 + sum(sizes)))
        assert abs(np.corrcoef([run[0] for run in runs], range(len(runs)))[0, 1]) < 0.2
    assert len({run[0] for run in first} & {run[0] for run in second}) < len(first) / 2


def test_short_document_is_divided_at_a_uniformly_random_sentence(tmp_path, tokenizer):
    prefix = write_indexed(tmp_path / "corpus", create_numbered_documents([[3, 4, 5, 6]]))
    samples = create_bert_streams([prefix], tokenizer, short_seq_prob=0)[0].take(np.arange(1200))
    pairs = [sorted(get_segments(sample)) for sample in samples]
    assert all(a + b == list(range(6, 24)) for a, b in pairs)
    expected = dict.fromkeys([3, 7, 12], 400)
    assert Counter(len(a) for a, _ in pairs) == pytest.approx(expected, abs=60)
    assert np.mean([sample["is_random"] for sample in samples]) == pytest.approx(0.5, abs=0.05)


def test_truncation_does_not_leak_the_order_label(tmp_path, tokenizer):
    documents = create_numbered_documents(sample_sentence_lengths(20, 60, 90))
    starts = {sentence[0] for document in documents for sentence in document}
    prefix = write_indexed(tmp_path / "corpus", documents)
    samples = create_bert_streams([prefix], tokenizer, seq_length=128)[0].take(np.arange(4000))
    pairs = [sorted(get_segments(sample)) for sample in samples]
    earlier, later = np.mean([[part[0] in starts for part in pair] for pair in pairs], axis=0)
    assert earlier == pytest.approx(later, abs=0.1)


def compute_megatron_fill_ratio(documents: list[list[int]], seq_length: int) -> float:
    """Simulate Megatron-LM, which takes sentences up to a target length while two remain."""
    rng = random.Random(0)
    max_text_length = seq_length - 3
    lengths = []
    for document in documents * 20:
        remaining = list(document)
        while remaining:
            target = rng.randint(2, max_text_length) if rng.random() < 0.1 else max_text_length
            selected = []
            while remaining and (sum(selected) < target or len(selected) < 2 or len(remaining) < 2):
                selected.append(remaining.pop(0))
            lengths.append(min(sum(selected), target) + 3)
    return np.mean(lengths) / seq_length


@pytest.mark.parametrize(
    "shape, seq_length", [((12, 90, 200), 128), ((12, 90, 200), 512), ((300, 2, 7), 512)]
)
def test_mean_sample_length_matches_megatron(tmp_path, tokenizer, shape, seq_length):
    prefix = write_indexed(
        tmp_path / "corpus", create_numbered_documents(sample_sentence_lengths(*shape))
    )
    lengths = create_bert_streams([prefix], tokenizer, seq_length=seq_length)[0].lengths(
        np.arange(3000)
    )
    expected = compute_megatron_fill_ratio(sample_sentence_lengths(*shape), seq_length)
    assert lengths.mean() / seq_length == pytest.approx(expected, abs=0.025)


def test_long_sentences_are_split_and_not_dropped(tmp_path, tokenizer):
    prefix = write_indexed(tmp_path / "corpus", create_numbered_documents([[10, 3000, 10]]))
    samples = create_bert_streams([prefix], tokenizer)[0].take(np.arange(2000))
    seen = {i for sample in samples for part in get_segments(sample) for i in part}
    assert len(seen) > 0.99 * 3020


def test_one_sentence_documents_yield_no_sentence_pairs(tmp_path, tokenizer, capsys):
    prefix = write_indexed(tmp_path / "single", create_numbered_documents([[9]] * 50))
    with pytest.raises(UserError, match=r"--split-sentences.*--bert-no-binary-head"):
        create_bert_streams([prefix], tokenizer)
    plain = create_bert_streams([prefix], tokenizer, sentence_order=False, short_seq_prob=0)[0]
    assert plain.lengths(np.arange(60)).tolist() == [11] * 60
    mixed = write_indexed(tmp_path / "mixed", create_numbered_documents([[9]] * 7 + [[4, 4]]))
    create_bert_streams([mixed], tokenizer)
    assert "skipped 7 with fewer than two sentences" in capsys.readouterr().out


def test_one_sentence_documents_train_only_without_sentence_pairs(tmp_path):
    prefix = write_indexed(tmp_path / "single", create_numbered_documents([[9]] * 50))
    corpus = f"--data-path {prefix} --vocab-file {write_vocabulary(tmp_path)}"
    assert "--bert-no-binary-head" in get_error_message(0, corpus)
    assert (
        len(run_pretraining_job(0, corpus, "--bert-no-binary-head --num-layers 1").column("loss"))
        == 10
    )


def test_splits_are_disjoint(prefix, tokenizer):
    train, valid, test = (
        {i for sample in stream.take(np.arange(500)) for part in get_segments(sample) for i in part}
        for stream in create_bert_streams([prefix], tokenizer, split="8,1,1")
    )
    assert max(train) < min(valid) and max(valid) < min(test)


@pytest.mark.parametrize("weights, fraction", [((3, 1), 0.75), ((0.1, 0.9), 0.1), (None, 0.2)])
def test_blends_follow_their_weights_or_else_their_sizes(tmp_path, tokenizer, weights, fraction):
    small = write_indexed(tmp_path / "a", create_numbered_documents([[4, 4]] * 20))
    large = write_indexed(tmp_path / "b", create_numbered_documents([[4, 4]] * 80, first_id=1000))
    paths = [weights[0], small, weights[1], large] if weights else [small, large]
    samples = create_bert_streams(paths, tokenizer, short_seq_prob=0)[0]
    for start in (0, 65_500, 10**12):
        first_ids = [min(get_segments(s))[0] for s in samples.take(start + np.arange(400))]
        assert np.mean(np.array(first_ids) < 1000) == pytest.approx(fraction, abs=0.005)
        assert len({first for first in first_ids if first < 1000}) == 20


def test_positions_above_32_bits_are_read(tmp_path, tokenizer):
    """The `.bin` is a sparse file: 8.6 billion zeros, then the only usable document."""
    write_idx(tmp_path / "huge", [2**31 - 1] * 4 + [5, 5], [1, 1, 1, 1, 2])
    with (tmp_path / "huge.bin").open("wb") as file:
        file.seek(4 * 4 * (2**31 - 1))
        file.write(np.arange(6, 16, dtype="<i4").tobytes())
    (sample,) = create_bert_streams([tmp_path / "huge"], tokenizer, short_seq_prob=0)[0].take(
        np.arange(1)
    )
    assert sorted(get_segments(sample)) == [[6, 7, 8, 9, 10], [11, 12, 13, 14, 15]]


def test_permute_index_is_a_bijection_at_every_size():
    for size in (*range(1, 70), 1000, 4097):
        assert sorted(permute_index(i, size, seed=size) for i in range(size)) == list(range(size))
    assert max(permute_index(i, 2**40, seed=1) for i in range(9)) > 2**32


def test_selected_tokens_are_80_percent_masked_10_random_10_unchanged(prefix, tokenizer):
    samples = create_bert_streams([prefix], tokenizer, seq_length=128)[0].take(np.arange(1500))
    inputs = np.concatenate([s["tokens"][s["masked_positions"]] for s in samples])
    labels = np.concatenate([s["masked_labels"] for s in samples])
    assert len(labels) / sum(len(s["tokens"]) - 3 for s in samples) == pytest.approx(
        0.15, abs=0.004
    )
    assert ((inputs == MASK).mean(), (inputs == labels).mean()) == pytest.approx(
        (0.8, 0.1), abs=0.01
    )
    assert VOCAB_SIZE * 0.99 < inputs.max() < VOCAB_SIZE


def test_ngram_lengths_have_ratio_6_3_2(tokenizer):
    masker = Masker(tokenizer, 0.01)
    runs = Counter()
    for seed in range(12):
        positions = np.array(masker.sample_positions(np.arange(6, VOCAB_SIZE), random.Random(seed)))
        runs.update(map(len, np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)))
    fractions = [runs[length] / runs.total() for length in (1, 2, 3)]
    assert fractions == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.025)


def test_masking_covers_all_tokens_of_a_word():
    bert = open_hub_tokenizer("google-bert/bert-base-uncased")
    (ids,) = bert.encode(["Unbelievably, the zoologist rephotographed okapis and quokkas. " * 4])
    masker = Masker(bert, 0.3)
    continuation_positions = {i for i, t in enumerate(ids) if "##" in bert.token(t)}
    for seed in range(50):
        positions = set(masker.sample_positions(np.array(ids), random.Random(seed)))
        assert positions & continuation_positions
        assert all((i in positions) == (i - 1 in positions) for i in continuation_positions)


@pytest.mark.parametrize("text", [CHINESE, THAI + " "], ids=["chinese", "thai"])
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]
)
def test_scripts_without_spaces_reach_the_mask_probability(tmp_path, name, text):
    source = write_jsonl(tmp_path / "in.jsonl", [text * n for n in range(1, 12)])
    stream = create_bert_streams(
        [source], open_hub_tokenizer(name), data_cache_path=tmp_path, seq_length=128
    )[0]
    samples = stream.take(np.arange(300))
    masked = sum(len(sample["masked_labels"]) for sample in samples)
    assert masked / sum(len(s["tokens"]) - 3 for s in samples) == pytest.approx(0.15, abs=0.005)


def test_short_seq_length_and_missing_mask_token_are_rejected(prefix, tmp_path, tokenizer):
    with pytest.raises(UserError, match="--seq-length 4 must be at least 5"):
        create_bert_streams([prefix], tokenizer, seq_length=4)
    small = write_indexed(tmp_path / "small", create_numbered_documents([[4, 4]]))
    with pytest.raises(UserError, match="no mask token"):
        create_bert_streams([small], open_hub_tokenizer("google-t5/t5-small"))
