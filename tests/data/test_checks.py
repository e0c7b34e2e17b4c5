"""Start-up checks of a pretraining corpus: masking, unknown tokens and overlapping splits."""

import random

import numpy as np
import pytest
import tokenizers

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.indexed import overlap
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.pretraining.glm_samples import create_glm_samples
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import (
    StrideSampler,
    check_unknown_text,
    replace_unknown_words,
)
from megatron_ext.utils.errors import UserError
from tests.helpers.data import (
    SPECIAL_TOKENS,
    create_bert_streams,
    create_random_documents,
    run_preprocessing,
    write_indexed,
    write_jsonl,
    write_vocabulary,
)

DOCUMENTS = create_random_documents(40)
UNKNOWN_ID = 1
WORD_START_ID = 5
BASE_IDS = [6, 7, 8, 9]


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(TokenizerConfig(vocab_file=write_vocabulary(tmp_path)))


@pytest.fixture
def dna_tokenizer():
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, "▁w", *"ACGT"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    backend.add_special_tokens(SPECIAL_TOKENS)
    return Tokenizer(backend)


def write_dna(prefix, length):
    rng = random.Random(0)
    return write_indexed(prefix, [[rng.choices(BASE_IDS, k=length)] for _ in range(30)])


def create_glm_stream(prefix, tokenizer, flags):
    common = f"--data-path {prefix} --split 1 --seq-length 64 --micro-batch-size 1 --train-iters 1"
    argv = f"{common} --lr 1 {flags}".split()
    settings = parse_pretraining_flags("pretrain-glm", argv, encoder_decoder=True).settings
    data = prepare_data(settings.data, settings.tokenizer, tokenizer)
    return create_glm_samples(data, tokenizer, settings)[0]


def compute_masked_fraction(samples):
    masked_count = sum(len(sample["masked_labels"]) for sample in samples)
    return masked_count / sum(len(sample["tokens"]) - 2 for sample in samples)


@pytest.mark.parametrize("length", [20, 300])
def test_text_without_spaces_reaches_the_mask_probability(tmp_path, dna_tokenizer, length, capsys):
    prefix = write_dna(tmp_path / "dna", length)
    bert = create_bert_streams([prefix], dna_tokenizer, sentence_order=False)[0]
    assert "masked token by token" in capsys.readouterr().out
    palm = create_glm_stream(prefix, dna_tokenizer, "--sop-loss-weight 0")
    for stream in (bert, palm):
        samples = stream.take(np.arange(100))
        assert all(len(sample["masked_labels"]) for sample in samples)
        assert compute_masked_fraction(samples) == pytest.approx(0.15, abs=0.03)


def test_word_splitting_masks_a_small_unspaced_source_and_keeps_short_words(
    tmp_path, dna_tokenizer
):
    words = write_indexed(tmp_path / "words", [[[WORD_START_ID, 6] * 20]] * 30)
    blend = [0.95, words, 0.05, write_dna(tmp_path / "dna", 60)]
    stream = create_bert_streams(blend, dna_tokenizer, sentence_order=False, short_seq_prob=0)[0]
    samples = stream.take(np.arange(100))
    assert sorted(len(sample["masked_labels"]) for sample in samples) == [6] * 95 + [9] * 5
    for sample in samples:
        if len(sample["tokens"]) == 42:
            assert sample["masked_labels"].tolist() == [WORD_START_ID, 6] * 3


def test_rare_long_word_does_not_switch_to_token_masking(tmp_path, dna_tokenizer):
    documents = [[[WORD_START_ID, 6] * 20]] * 29 + [[[7] * 40]]
    prefix = write_indexed(tmp_path / "words", documents)
    stream = create_bert_streams([prefix], dna_tokenizer, sentence_order=False, short_seq_prob=0)[0]
    assert sorted(len(s["masked_labels"]) for s in stream.take(np.arange(30))) == [0] + [6] * 29


def test_run_without_masked_tokens_is_rejected(tmp_path, tokenizer):
    prefix = write_indexed(tmp_path / "corpus", DOCUMENTS)
    with pytest.raises(UserError, match=r"No token .* would be masked.*--mask-prob"):
        create_bert_streams([prefix], tokenizer, mask_prob=0)
    with pytest.raises(UserError, match="would be masked"):
        create_glm_stream(prefix, tokenizer, "--mask-prob 0")
    padding = write_indexed(tmp_path / "padding", [[[0] * 9, [0] * 9]] * 5)
    with pytest.raises(UserError, match="more than special tokens"):
        create_bert_streams([padding], tokenizer)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--vocab-extra-ids 100", "--vocab-extra-ids has no effect"),
        ("--objective span-corruption --blank-mix 1 0 0", "--blank-mix has no effect"),
        ("--objective span-corruption --vocab-extra-ids 100 --mean-span-length 2", None),
        ("", None),
    ],
)
def test_flags_of_another_objective_are_reported(tmp_path, tokenizer, flags, expected, capsys):
    create_glm_stream(write_indexed(tmp_path / "corpus", DOCUMENTS), tokenizer, flags)
    output = capsys.readouterr().out
    assert expected in output if expected else "warning" not in output


def test_source_with_mostly_unknown_tokens_is_rejected(tmp_path, tokenizer, capsys):
    known = write_indexed(tmp_path / "known", DOCUMENTS)
    unknown = write_indexed(tmp_path / "foreign", [[[UNKNOWN_ID] * 3 + [6]] * 2] * 20)
    with pytest.raises(UserError, match=r"75% .*foreign \(training\) are the unknown token"):
        create_bert_streams([0.99, known, 0.01, unknown], tokenizer, sentence_order=False)
    partly_unknown = write_indexed(tmp_path / "partly_unknown", [[[UNKNOWN_ID, 6, 7, 8]] * 2] * 20)
    create_bert_streams([partly_unknown], tokenizer)
    assert "warning: 25% of the text tokens" in capsys.readouterr().out


def test_preprocessing_of_largely_unknown_text_writes_nothing(tmp_path):
    path = write_jsonl(tmp_path / "dna.jsonl", ["ACGT" * 50] * 40)
    with pytest.raises(UserError, match=r"100% .* unknown token.*such as DNA"):
        run_preprocessing(tmp_path, [path])
    assert not list(tmp_path.glob("*out*"))


def test_unknown_fraction_excludes_spaces_and_punctuation(capsys):
    pieces = [(piece, -1.0) for piece in ("<unk>", "▁", ",", "▁cat")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.add_special_tokens(["<unk>"])
    with pytest.raises(UserError, match="75% "):
        check_unknown_text(["один, два, три cat"] * 50, Tokenizer(backend), "input")
    check_unknown_text(["один, два, три cat"], Tokenizer(backend), "input")
    assert "warning: 75% " in capsys.readouterr().out


def test_unknown_words_are_replaced_with_a_known_word(tokenizer):
    assert replace_unknown_words("w9 unknown w8.", tokenizer) == "w9 w6 w8."


def test_stride_sampler_covers_the_entire_stream():
    sampler = StrideSampler(range(10_000))
    assert (sampler.item_count, sampler.items) == (10_000, list(range(0, 10_000, 64)))


def capture_overlap_warnings(capsys, tokenizer, **paths):
    split = paths.pop("split", "1")
    config = DataConfig(split=split, **{k: tuple(map(str, v)) for k, v in paths.items()})
    prepare_data(config, TokenizerConfig(), tokenizer)
    return capsys.readouterr().out


@pytest.mark.parametrize("max_compared_tokens", [0, overlap.MAX_COMPARED_TOKENS])
def test_file_or_its_copy_in_two_splits_is_reported(
    tmp_path, tokenizer, capsys, monkeypatch, max_compared_tokens
):
    monkeypatch.setattr(overlap, "MAX_COMPARED_TOKENS", max_compared_tokens)
    first, copy = (write_indexed(tmp_path / name, DOCUMENTS) for name in ("first", "copy"))
    other = write_indexed(tmp_path / "other", create_random_documents(40, seed=1))
    blend = [1, first, 1, other, 1, first]
    output = capture_overlap_warnings(capsys, tokenizer, data_path=blend, valid_data_path=[first])
    assert "validation data overlaps the training data: 40 of its 40 " in output
    output = capture_overlap_warnings(
        capsys, tokenizer, data_path=blend, test_data_path=[copy], split="3,1"
    )
    assert "test data overlaps the training data: 30 of its 40 " in output
    assert "validation" not in output
    assert not capture_overlap_warnings(capsys, tokenizer, data_path=blend, split="2,1,1")
    assert not capture_overlap_warnings(
        capsys, tokenizer, data_path=[first], valid_data_path=[other]
    )


def test_repeated_documents_are_found_by_content(tmp_path, tokenizer, capsys):
    # These two differ in one token that the prefilter's hash does not read.
    near_duplicates = [[[6] * 20]], [[[6, 7, *[6] * 18]]]
    training = write_indexed(tmp_path / "training", [*DOCUMENTS, [], *near_duplicates[0]])
    validation = write_indexed(tmp_path / "valid", [*DOCUMENTS[5:8], [], *near_duplicates[1]])
    output = capture_overlap_warnings(
        capsys, tokenizer, data_path=[training], valid_data_path=[validation]
    )
    assert "3 of its 5 document(s)" in output
    repeated = write_indexed(tmp_path / "repeated", DOCUMENTS[:9] + DOCUMENTS[:1])
    assert "1 of its 2 " in capture_overlap_warnings(
        capsys, tokenizer, data_path=[repeated], split="8,2"
    )


def test_one_largely_unknown_part_of_a_corpus_is_still_written(tmp_path):
    path = write_jsonl(tmp_path / "dna.jsonl", ["ACGT" * 50] * 80)
    run_preprocessing(tmp_path, [path], "--num-parts", 2, "--part-index", 0)
    assert list(tmp_path.glob("out*.bin"))
