"""The source and the targets of each objective reconstruct the original passage."""

import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.pretraining.glm_samples import create_glm_samples
from megatron_ext.data.pretraining.objectives import create_objective
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer

CLS = 2
SEP = 3
MASK = 4
FIRST_WORD = 5
with_few_examples = settings(max_examples=25, derandomize=True, deadline=None, database=None)
with_random_lengths = given(st.integers(5, 200), st.integers(3, 200), st.integers(0, 99))


def read_settings(*flags):
    argv = ["--micro-batch-size=1", "--train-iters=1", "--lr=1", *flags]
    return parse_pretraining_flags("test", argv, encoder_decoder=True).settings


@pytest.fixture(scope="module")
def take_samples(tmp_path_factory):
    """Return a function that samples a corpus of consecutive ids, and checks sample lengths."""
    directory = tmp_path_factory.mktemp("corpus")
    rng = random.Random(0)
    sizes = [
        [rng.choice([1, 2, 8, 15, 30, 90]) for _ in range(count)] for count in [1, 2, 2, 3, 40, 70]
    ]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    starts = set()
    lines = []
    for document in sizes:
        sentences = []
        for size in document:
            starts.add(len(vocabulary))
            vocabulary += [f"w{len(vocabulary) + offset}" for offset in range(size)]
            sentences.append(" ".join(vocabulary[-size:]))
        lines.append(json.dumps({"text": "\n\n".join(sentences)}))
    (directory / "vocab.txt").write_text("\n".join(vocabulary))
    (directory / "text.jsonl").write_text("\n".join(lines))
    data_settings = read_settings(
        *("--seq-length=8", f"--train-data-path={directory}/text.jsonl"),
        *(f"--vocab-file={directory}/vocab.txt", f"--data-cache-path={directory}"),
    )
    data = prepare_data(
        data_settings.data, data_settings.tokenizer, load_tokenizer(data_settings.tokenizer)
    )

    def take_samples(objective, source_length, target_length, seed, *flags, count=60):
        run_settings = read_settings(
            *(f"--objective={objective}", f"--seq-length={source_length}", f"--seed={seed}"),
            *(f"--decoder-seq-length={target_length}", *flags),
        )
        stream = create_glm_samples(data, data.tokenizer, run_settings)[0]
        indices = np.arange(count)
        samples = stream.take(indices)
        for sample, length in zip(samples, stream.lengths(indices), strict=True):
            assert len(sample["tokens"]) <= source_length
            assert len(sample["decoder_labels"]) <= target_length
            assert len(sample["tokens"]) + len(sample["decoder_labels"]) == length
            labels = sample["decoder_labels"].tolist()
            assert labels[-1] == SEP
            assert sample["decoder_tokens"].tolist() == [
                CLS if t == SEP else t for t in [SEP, *labels[:-1]]
            ]
        return samples

    take_samples.sentence_boundaries = starts | {len(vocabulary)}
    take_samples.vocab_size = len(vocabulary)
    return take_samples


def split_at_markers(tokens, is_marker):
    return [list(run) for marker, run in itertools.groupby(tokens, is_marker) if not marker]


def assert_is_contiguous(text, vocab_size):
    assert text == list(range(text[0], text[0] + len(text)))
    assert FIRST_WORD <= text[0] <= text[-1] < vocab_size


@with_few_examples
@with_random_lengths
def test_palm_source_and_target_reconstruct_the_passage(
    take_samples, source_length, target_length, seed
):
    for sample in take_samples("palm", source_length, target_length, seed):
        tokens = sample["tokens"].copy()
        tokens[sample["masked_positions"]] = sample["masked_labels"]
        segments = split_at_markers(tokens.tolist(), lambda token: token in (CLS, SEP))
        assert (len(segments) == 2) == ("is_random" in sample)
        if "is_random" in sample:
            assert sample["types"].tolist() == [0] * (len(segments[0]) + 2) + [1] * (
                len(segments[1]) + 1
            )
            assert {
                boundary for s in segments for boundary in (s[0], s[-1] + 1)
            } <= take_samples.sentence_boundaries
        context = itertools.chain(*segments[:: -1 if sample.get("is_random") else 1])
        assert_is_contiguous([*context, *sample["decoder_labels"][:-1]], take_samples.vocab_size)


@with_few_examples
@with_random_lengths
def test_blank_infilling_targets_reconstruct_the_passage(
    take_samples, source_length, target_length, seed
):
    for sample in take_samples("blank-infilling", source_length, target_length, seed):
        pieces = [[token] for token in sample["tokens"].tolist()]
        starts = [*np.flatnonzero(sample["span_positions"] == 0), len(sample["decoder_labels"])]
        for start, stop in itertools.pairwise(starts):
            assert sample["span_positions"][start:stop].tolist() == list(range(stop - start))
            (position,) = set(sample["decoder_positions"][start:stop])
            assert pieces[position][0] in (
                MASK,
                take_samples.vocab_size,
                take_samples.vocab_size + 1,
            )
            pieces[position] = sample["decoder_labels"][start : stop - 1].tolist()
            assert pieces[position]
        assert_is_contiguous(list(itertools.chain(*pieces[1:-1])), take_samples.vocab_size)


@with_few_examples
@with_random_lengths
def test_span_corruption_targets_reconstruct_the_passage(
    take_samples, source_length, target_length, seed
):
    for sample in take_samples("span-corruption", source_length, target_length, seed):
        labels = sample["decoder_labels"][:-1].tolist()
        sentinels = [token for token in labels if token >= take_samples.vocab_size]
        assert sentinels == list(
            range(take_samples.vocab_size, take_samples.vocab_size + len(sentinels))
        )
        spans = dict(zip(sentinels, split_at_markers(labels, sentinels.__contains__), strict=True))
        text = [
            piece
            for token in sample["tokens"][1:-1].tolist()
            for piece in spans.pop(token, [token])
        ]
        assert not spans
        assert_is_contiguous(text, take_samples.vocab_size)


def test_blank_statistics_match_the_glm_paper(take_samples):
    def measure_blanks(*mix):
        flags = ["--short-seq-prob=0", "--blank-mix", *map(str, mix)]
        samples = take_samples("blank-infilling", 256, 256, 0, *flags, count=400)
        samples = [s for s in samples if len(s["tokens"]) + len(s["decoder_labels"]) > 200]
        blanks = np.array([(s["span_positions"] == 0).sum() for s in samples])
        removed_counts = np.array([len(s["decoder_labels"]) for s in samples]) - blanks
        fractions = removed_counts / (
            np.array([len(s["tokens"]) - 2 for s in samples]) - blanks + removed_counts
        )
        return samples, removed_counts.sum() / blanks.sum(), fractions

    samples, mean_length, fractions = measure_blanks(1, 0, 0)
    assert mean_length == pytest.approx(3.16, abs=0.15)  # of a Poisson(3) without its zeros
    assert 0.15 <= fractions.min() <= fractions.mean() < 0.165
    assert not any(((s["tokens"][1:] == MASK) & (s["tokens"][:-1] == MASK)).any() for s in samples)
    assert all((np.diff(s["decoder_positions"]) < 0).any() for s in samples)  # shuffled
    assert measure_blanks(0, 1, 0)[2].min() >= 0.15
    assert np.quantile(measure_blanks(0, 0, 1)[2], [0, 0.5, 1]) == pytest.approx(
        [0.5, 0.75, 1], abs=0.04
    )


def test_t5_tokenizer_gets_t5_lengths_and_no_new_tokens():
    tokenizer = Tokenizer.open("google-t5/t5-small")
    flags = "--objective=span-corruption", "--seq-length=512", "--decoder-seq-length=114"
    objective = create_objective(read_settings(*flags), tokenizer)
    assert (objective.max_passage_length, objective.start_id, objective.end_id) == (568, 0, 1)
    assert objective.tokenizer is tokenizer
