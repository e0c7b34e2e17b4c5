"""Synthetic corpora in which each token id identifies its origin, and helpers to process them."""

import functools
import json
import random
import struct
from pathlib import Path

import numpy as np

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.cli.commands.preprocess_data import run
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.data.pretraining.bert_samples import create_bert_samples
from megatron_ext.tokenization.tokenizer import Tokenizer

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS = 2
SEP = 3
MASK = 4
CHINESE = "今天天气很好，我们一起去公园散步。公园里有很多人在锻炼身体！你明天有时间再来吗？"
THAI = (
    "วันนี้อากาศดีมากพวกเราจึงออกไปเดินเล่นที่สวนสาธารณะ มีผู้คนจำนวนมากกำลังออกกำลังกายอยู่ริมน้ำ "
    "พรุ่งนี้คุณมีเวลาว่างมาด้วยกันอีกไหม"
)

open_hub_tokenizer = functools.cache(Tokenizer.open)


def write_vocabulary(directory: Path, size: int = 1000) -> Path:
    """Write a vocabulary in which the word `w123` has id 123 and the period has id 5."""
    path = directory / f"vocab-{size}.txt"
    path.write_text("\n".join([*SPECIAL_TOKENS, ".", *(f"w{i}" for i in range(6, size))]) + "\n")
    return path


def create_random_documents(count: int, seed: int = 0) -> list[list[list[int]]]:
    rng = random.Random(seed)
    return [
        [[*rng.choices(range(6, 1000), k=rng.randint(2, 20)), 5] for _ in range(rng.randint(2, 9))]
        for _ in range(count)
    ]


def format_document(document: list[list[int]]) -> str:
    return " ".join(" ".join(f"W{i}" for i in sentence[:-1]) + "." for sentence in document)


def write_jsonl(path: Path, texts) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def create_numbered_documents(lengths: list[list[int]], first_id: int = 6) -> list[list[list[int]]]:
    """Return documents with the sentence `lengths`, whose ids increase from `first_id`."""
    ids = iter(range(first_id, 1 << 31))
    return [[[next(ids) for _ in range(n)] for n in document] for document in lengths]


def write_idx(prefix: Path, lengths: list[int], sizes: list[int]) -> None:
    """Write Megatron's index for int32 ids, independently of the code under test."""
    offsets = np.cumsum([0, *lengths])[:-1] * 4
    Path(f"{prefix}.idx").write_bytes(
        b"MMIDIDX\0\0"
        + struct.pack("<QBQQ", 1, 4, len(lengths), len(sizes) + 1)
        + struct.pack(f"<{len(lengths)}i{len(lengths)}q", *lengths, *offsets)
        + struct.pack(f"<{len(sizes) + 1}q", *np.cumsum([0, *sizes]))
    )


def write_indexed(prefix: Path, documents: list[list[list[int]]]) -> Path:
    sentences = [sentence for document in documents for sentence in document]
    np.array([i for sentence in sentences for i in sentence], "<i4").tofile(f"{prefix}.bin")
    write_idx(prefix, list(map(len, sentences)), list(map(len, documents)))
    return prefix


def read_indexed(prefix: Path) -> list[list[list[int]]]:
    corpus = IndexedCorpus(prefix)
    corpus.check_index()
    bounds = corpus.first_sentences
    return [
        [
            corpus.tokens[
                corpus.get_sentence_start(sentence) : corpus.get_sentence_start(sentence + 1)
            ].tolist()
            for sentence in range(bounds[document], bounds[document + 1])
        ]
        for document in range(corpus.documents)
    ]


def run_preprocessing(directory: Path, inputs: list[Path], *flags, name: str = "out") -> Path:
    """Run preprocess-data, with the numbered vocabulary unless `flags` select a tokenizer."""
    if not {"--vocab-file", "--vocab-size", "--tokenizer-model"} & set(flags):
        flags = (*flags, "--vocab-file", write_vocabulary(directory))
    common_flags = ["--output-prefix", directory / name, "--split-sentences", "--workers", 2]
    run([str(argument) for argument in ("--input", *inputs, *common_flags, *flags)])
    return directory / f"{name}_text_sentence"


def create_bert_streams(
    paths, tokenizer, *, seq_length=64, seed=1, sentence_order=True, **settings
):
    config = DataConfig(data_path=tuple(map(str, paths)), **{"split": "1", **settings})
    data = prepare_data(config, TokenizerConfig(), tokenizer)
    return create_bert_samples(
        data, config, seq_length=seq_length, seed=seed, sentence_order=sentence_order
    )


def restore_masked_tokens(sample) -> np.ndarray:
    tokens = sample["tokens"].copy()
    tokens[sample["masked_positions"]] = sample["masked_labels"]
    return tokens


def convert_to_lists(samples) -> list[dict]:
    return [{key: np.asarray(value).tolist() for key, value in row.items()} for row in samples]
