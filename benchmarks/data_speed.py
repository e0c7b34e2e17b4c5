"""Benchmarks preprocessing and data loading on any JSON Lines corpus with a `text` field.

python benchmarks/data_speed.py preprocess CORPUS --megabytes 30
python benchmarks/data_speed.py memory CORPUS --megabytes 50 500
python benchmarks/data_speed.py loader CORPUS
python benchmarks/data_speed.py start CORPUS

A corpus that is smaller than --megabytes is repeated, which favors the word cache.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import write_text_records

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.indexed.dataset import choose_token_dtype
from megatron_ext.data.indexed.outputs import IndexedDatasetWriter
from megatron_ext.data.indexed.sentences import split_sentences
from megatron_ext.data.pretraining.bert_samples import create_bert_samples
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.tokenization.tokenizer import Tokenizer

BATCH_SIZE = 3000  # sentences per call of the baseline


def read_texts(corpus: Path) -> list[str]:
    return [record.values[0] for record in RecordReader(corpus, ["text"])]


def repeat_to_size(texts: list[str], megabytes: int) -> list[str]:
    totals = itertools.accumulate(len(text.encode()) for text in itertools.cycle(texts))
    count = next(i for i, total in enumerate(totals, 1) if total >= megabytes * 1e6)
    return list(itertools.islice(itertools.cycle(texts), count))


def run_preprocessing(texts: list[str], directory: Path) -> tuple[float, float]:
    """Run preprocess-data. Return its wall time in seconds and its peak total RSS in MB."""
    # Rewrite the input, so that the command cannot reuse an earlier output.
    source = write_text_records(directory / "input.jsonl", texts)
    command = [sys.executable, "-m", "megatron_ext", "preprocess-data", "--split-sentences"]
    command += ["--input", str(source), "--output-prefix", str(directory / "output")]
    command += ["--tokenizer-model", str(directory / "tokenizer")]
    start_time = time.perf_counter()
    peak_memory = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak_memory = max(
                peak_memory,
                sum(member.memory_info().rss for member in [process, *process.children()]),
            )
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    if process.returncode:
        sys.exit("preprocess-data failed")
    return time.perf_counter() - start_time, peak_memory / 1e6


def measure_preprocessing(
    options: argparse.Namespace, tokenizer: Tokenizer, directory: Path
) -> None:
    for megabytes in options.megabytes:
        texts = repeat_to_size(read_texts(options.corpus), megabytes)
        sentences = [sentence for text in texts for sentence in split_sentences(text, "en")]
        tokenizer_throughput = 0.0
        command_throughput = 0.0
        for _ in range(options.repeats):  # Alternate command and tokenizer; keep the best.
            start_time = time.perf_counter()
            for offset in range(0, len(sentences), BATCH_SIZE):
                batch = sentences[offset : offset + BATCH_SIZE]
                tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)
            tokenizer_throughput = max(
                tokenizer_throughput, megabytes / (time.perf_counter() - start_time)
            )
            command_throughput = max(
                command_throughput, megabytes / run_preprocessing(texts, directory)[0]
            )
        print(
            f"{megabytes} MB: {command_throughput:.1f} MB/s; tokenizer only "
            f"{tokenizer_throughput:.1f}; {command_throughput / tokenizer_throughput:.2f}×"
        )


def measure_memory(options: argparse.Namespace, tokenizer: Tokenizer, directory: Path) -> None:
    for megabytes in options.megabytes:
        seconds, peak_memory = run_preprocessing(
            repeat_to_size(read_texts(options.corpus), megabytes), directory
        )
        print(f"{megabytes} MB: peak {peak_memory:.0f} MB, {seconds:.0f} s")


def measure_loader(options: argparse.Namespace, tokenizer: Tokenizer, directory: Path) -> None:
    articles = read_texts(options.corpus)
    lines = (line for text in articles for line in text.split("\n"))
    paragraphs = [line for line in lines if len(split_sentences(line, "en")) > 1]
    for name, texts in (("articles", articles), ("paragraphs", paragraphs)):
        path = write_text_records(directory / f"{name}.jsonl", texts)
        config = DataConfig(data_path=(str(path),), split="1", data_cache_path=directory)
        data = prepare_data(config, TokenizerConfig(), tokenizer)
        for length in (128, 512):
            samples = create_bert_samples(
                data, config, seq_length=length, seed=1, sentence_order=True
            )[0]
            steps = np.arange(20_000).reshape(-1, 8)
            token_count = 0
            start_time = time.perf_counter()
            for indices in steps:
                token_count += samples.lengths(indices).sum()
                samples.take(indices)
            throughput = token_count / (time.perf_counter() - start_time)
            fill_ratio = token_count / steps.size / length
            print(f"{name} at {length}: {throughput / 1e6:.1f}M tokens/s, fill {fill_ratio:.0%}")


def measure_start_up(options: argparse.Namespace, tokenizer: Tokenizer, directory: Path) -> None:
    """Measure the time to the first batch, on the corpus repeated as five-sentence documents."""
    sentences = [
        sentence for text in read_texts(options.corpus) for sentence in split_sentences(text, "en")
    ]
    rows = [ids for ids in tokenizer.encode(sentences) if ids]
    rows = rows[: len(rows) // 5 * 5]
    arrays = (
        np.concatenate(rows).astype(choose_token_dtype(tokenizer.vocab_size)),
        np.array([len(ids) for ids in rows], np.int32),
        np.full(len(rows) // 5, 5, np.int32),
    )
    writer = IndexedDatasetWriter([directory / "large"], "benchmark")
    copy_count = -(-options.sentences // len(rows))
    for _ in range(copy_count):
        writer.append_batch([array.tobytes() for array in arrays], 0, 0)
    writer.finalize_files(tokenizer)
    start_time = time.perf_counter()
    config = DataConfig(data_path=(str(directory / "large"),))
    data = prepare_data(config, TokenizerConfig(), None)
    samples = create_bert_samples(data, config, seq_length=512, seed=1, sentence_order=True)[0]
    samples.take(np.arange(256) + 10**12)
    elapsed = time.perf_counter() - start_time
    print(f"{copy_count * len(rows):,} sentences: first batch in {elapsed:.2f} s")


def main() -> None:
    benchmarks = {
        "preprocess": measure_preprocessing,
        "memory": measure_memory,
        "loader": measure_loader,
        "start": measure_start_up,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=benchmarks)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tokenizer-model", default="google-bert/bert-base-uncased")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[30])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--sentences", type=int, default=10_000_000)
    options = parser.parse_args()
    tokenizer = Tokenizer.open(options.tokenizer_model)
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save(Path(directory) / "tokenizer")
        benchmarks[options.measure](options, tokenizer, Path(directory))


if __name__ == "__main__":
    main()
