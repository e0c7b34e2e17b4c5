"""Compares beam search throughput (5 beams) with transformers and CTranslate2, in one run.

python benchmarks/generation.py FILE --key mr --model google-t5/t5-small

FILE is a record file, and each distinct line of its `--key` field is a source. Timings include
tokenization and decoding. Baselines get length-sorted batches of their fastest size. Every output
has `--new-tokens` tokens, so all implementations do the same work; with `--free-length`, each uses
its own stopping criterion.
"""

import argparse
import importlib.util
import itertools
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from harness import capture_stdout, time_call

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.generation import (
    DecodingConfig,
    GeneratorConfig,
    TextGenerator,
    decode_target,
    encode_sources,
)

Generate = Callable[[list[str], int], list[str]]  # (sources, batch size) to generated texts


def read_sources(options: argparse.Namespace) -> list[str]:
    records = RecordReader(options.file, [options.key])
    lines = {line for record in records for line in record.values[0].split("\n")}
    sources = sorted(
        options.prefix + line for line in lines if len(line.split()) >= options.least_words
    )
    random.Random(0).shuffle(sources)
    return list(itertools.islice(itertools.cycle(sources), options.sources))


def create_transformers_generator(
    generator: TextGenerator, decoding: DecodingConfig, scratch_directory: Path
) -> Generate:
    weight = next(generator.stages[0].parameters())
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        generator.config.load, dtype=weight.dtype
    )
    model.to(weight.device)

    def generate_texts(texts: list[str], batch_size: int) -> list[str]:
        rows, _ = encode_sources(texts, generator.tokenizer, generator.seq_length)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        outputs = {}
        for start in range(0, len(rows), batch_size):
            indices = order[start : start + batch_size]
            ids = torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(rows[index]) for index in indices], True, -1
            )
            ids = ids.to(weight.device)
            output = model.generate(
                ids.clamp_min(0),
                attention_mask=(ids >= 0).long(),
                num_beams=decoding.beam_size,
                min_new_tokens=decoding.min_new_tokens,
                max_new_tokens=decoding.max_new_tokens,
                length_penalty=decoding.length_penalty,
                early_stopping=True,  # its fastest stopping criterion
            )
            outputs.update(zip(indices, output.tolist(), strict=True))
        return [decode_target(outputs[index], generator.tokenizer) for index in range(len(rows))]

    return generate_texts


def create_ctranslate2_generator(
    generator: TextGenerator, decoding: DecodingConfig, scratch_directory: Path
) -> Generate:
    from ctranslate2 import Translator, converters

    model_directory = converters.TransformersConverter(generator.config.load).convert(
        str(scratch_directory / "converted")
    )
    translator = Translator(
        model_directory, compute_type="float32", intra_threads=torch.get_num_threads()
    )
    tokenizer = generator.tokenizer

    def generate_texts(texts: list[str], batch_size: int) -> list[str]:
        rows, _ = encode_sources(texts, tokenizer, generator.seq_length)
        results = translator.translate_batch(
            [[tokenizer.token(token_id) for token_id in ids] for ids in rows],
            max_batch_size=batch_size,
            beam_size=decoding.beam_size,
            min_decoding_length=decoding.min_new_tokens,
            max_decoding_length=decoding.max_new_tokens,
            length_penalty=decoding.length_penalty,
        )
        ids = (map(tokenizer.backend.token_to_id, result.hypotheses[0]) for result in results)
        return [
            decode_target([token_id for token_id in row if token_id is not None], tokenizer)
            for row in ids
        ]

    return generate_texts


def measure_throughput(
    generate_texts: Generate, texts: list[str], batch_size: int
) -> tuple[float, list[str]]:
    """Return the throughput in texts per second, and the generated texts."""
    with capture_stdout():
        seconds, results = time_call(generate_texts, texts, batch_size)
    return len(texts) / seconds, results


def compare_throughput(options: argparse.Namespace, scratch_directory: Path) -> None:
    config = GeneratorConfig(load=options.model, bf16=options.bf16, seq_length=options.seq_length)
    generator = TextGenerator(config, ParallelConfig(device=options.device))
    texts = read_sources(options)
    decoding = DecodingConfig(
        beam_size=5,
        length_penalty=1.0,
        early_stopping="true",
        min_new_tokens=0 if options.free_length else options.new_tokens,
        max_new_tokens=options.new_tokens,
    )
    mean_length = sum(
        map(len, encode_sources(texts, generator.tokenizer, generator.seq_length)[0])
    ) / len(texts)
    print(f"{options.model}: {len(texts):,} sources of {mean_length:.0f} tokens", flush=True)

    def generate_texts(texts: list[str], _batch_size: int) -> list[str]:
        return [result.text for result in generator.generate(texts, decoding)]

    on_gpu = options.device == "cuda"
    # Warm up. On a GPU, the first pass compiles kernels.
    measure_throughput(generate_texts, texts if on_gpu else texts[:2], 0)
    throughput, native_texts = measure_throughput(generate_texts, texts, 0)
    print(f"  {'megatron_ext':<14}{throughput:>9,.2f} texts/s", flush=True)
    factories = {"transformers": create_transformers_generator} | (
        {} if on_gpu or options.bf16 else {"ctranslate2": create_ctranslate2_generator}
    )
    for name, create_baseline in factories.items():
        if not importlib.util.find_spec(name):
            print(f"  {name} is not installed; skipping it.")
            continue
        baseline = create_baseline(generator, decoding, scratch_directory)
        for batch_size in options.batch_sizes if on_gpu else [2]:
            baseline(texts[:batch_size], batch_size)
        runs = {
            batch_size: measure_throughput(baseline, texts, batch_size)
            for batch_size in options.batch_sizes
        }
        for batch_size, (baseline_throughput, results) in runs.items():
            match_fraction = sum(a == b for a, b in zip(native_texts, results, strict=True)) / len(
                texts
            )
            print(
                f"  {name:<14}{baseline_throughput:>9,.2f} texts/s at batch size {batch_size}; "
                f"{match_fraction:.0%} identical texts"
            )
        speedup = throughput / max(runs.values())[0]
        print(f"  speedup over the fastest {name} run: {speedup:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--model", required=True, help="Hugging Face Hub model name or model directory"
    )
    parser.add_argument("--key", default="text")
    parser.add_argument("--prefix", default="", help="Text to prepend to every source")
    parser.add_argument(
        "--least-words",
        type=int,
        default=1,
        help="Minimum word count of a source; shorter sources are skipped",
    )
    parser.add_argument(
        "--seq-length", type=int, help="Maximum source length in tokens (default on a GPU: 64)"
    )
    parser.add_argument("--sources", type=int, help="Number of sources to time")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--free-length", action="store_true")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", help="Batch sizes to try for each baseline"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    options.sources = options.sources or (2048 if on_gpu else 64)
    options.seq_length = options.seq_length or (64 if on_gpu else None)
    options.batch_sizes = options.batch_sizes or ([256, 1024] if on_gpu else [8, 16, 32])
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch_directory:
        compare_throughput(options, Path(scratch_directory))


if __name__ == "__main__":
    main()
