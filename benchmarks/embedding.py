"""Compares embedding throughput with sentence-transformers, ONNX Runtime and OpenVINO, in one run.

python benchmarks/embedding.py CORPUS --model sentence-transformers/all-MiniLM-L6-v2

CORPUS is JSON Lines with a `text` field, whose lines are paragraphs. megatron_ext is timed from the
text file to HDF5 on disk. A baseline is timed from texts in memory to vectors in memory, at its
fastest batch size. Each row shows the speedup of megatron_ext over it, and with --int8, also the
speedup of megatron_ext in int8.
"""

import argparse
import importlib.util
import itertools
import random
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from embedding_peers import (
    Encode,
    create_onnx_runtime_encoder,
    create_openvino_int8_encoder,
    create_sentence_transformers_encoder,
)
from harness import capture_stdout, time_call, write_text_records

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.embedding import (
    BertEmbedder,
    DiskDataParallelBertEmbedder,
    EmbedderConfig,
    Embeddings,
)
from megatron_ext.embedding.corpus import Corpus
from megatron_ext.embedding.inputs import RecordFile
from megatron_ext.models.costs import count_block_multiplications
from megatron_ext.ops.matmul import linear, prepack_weight


def read_corpora(path: Path) -> dict[str, list[str]]:
    lines = (
        line for record in RecordReader(path, ["text"]) for line in record.values[0].split("\n")
    )
    paragraphs = [line for line in lines if len(line.split()) >= 20]
    sentences = [
        sentence
        for paragraph in paragraphs
        for sentence in re.split(r"(?<=[.!?]) +", paragraph)
        if sentence
    ]
    for texts in (sentences, paragraphs):
        random.Random(0).shuffle(texts)
    return {"sentences": sentences, "paragraphs": paragraphs}


def time_disk_embedding(embedder: BertEmbedder, texts: list[str]) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as directory, capture_stdout():
        source = write_text_records(Path(directory) / "texts.jsonl", texts)
        output = Path(directory) / "blocks"
        start_time = time.perf_counter()
        corpus = Corpus([RecordFile(source, ["text"], None)])
        DiskDataParallelBertEmbedder(embedder, 20_000).embed_corpus("benchmark", output, corpus)
        return time.perf_counter() - start_time, Embeddings(output)[:]


def measure_gemm_limit(embedder: BertEmbedder, lengths: np.ndarray) -> float:
    """Return the seconds that the blocks' GEMMs, attention included, take at peak throughput."""
    config = embedder.encoder.model.config
    x, weight = torch.randn(2, 1536, 1536, dtype=getattr(torch, embedder.config.dtype_name))
    weight = prepack_weight(weight)
    seconds = min(time_call(linear, x, weight)[0] for _ in range(5))
    per_token = sum(count_block_multiplications(config)) + 2 * lengths * config.hidden_size
    return config.num_layers * (lengths * per_token).sum() * seconds / 1536**3


def compare_throughput(
    embedders: dict[str, BertEmbedder],
    baselines: dict[str, Encode],
    text_pool: list[str],
    options: argparse.Namespace,
) -> None:
    """Time every implementation. The first of `embedders` is the reference for the cosines."""
    embedder = next(iter(embedders.values()))
    on_gpu = embedder.mesh.device.type == "cuda"
    lengths = np.array(
        [len(ids) + 2 for ids in embedder.encoder.tokenizer.encode(text_pool[:2000])]
    )
    lengths = lengths.clip(max=embedder.vector_config.seq_length)
    text_count = int(options.tokens / lengths.mean())
    texts = list(
        itertools.islice(itertools.cycle(text_pool[: None if on_gpu else 2000]), text_count)
    )
    lengths = np.resize(lengths, text_count)
    # A baseline's throughput does not depend on the text count, so on a GPU it gets a subset.
    baseline_texts = texts[: len(texts) // 8] if on_gpu else texts
    warmup_texts = baseline_texts[: len(baseline_texts) // 8 + 1]
    runs: dict[str, Callable[[], tuple[float, np.ndarray]]] = {}
    for name, candidate in embedders.items():
        time_disk_embedding(candidate, warmup_texts)
        runs[name] = partial(time_disk_embedding, candidate, texts)
    results = {name: [run()] for name, run in runs.items()}
    for name, encode in baselines.items():
        encode(warmup_texts, options.batch_sizes[0])
        trials = {size: time_call(encode, baseline_texts, size) for size in options.batch_sizes}
        batch_size = min(trials, key=lambda size: trials[size][0])
        name += f", batch {batch_size}"
        runs[name] = partial(time_call, encode, baseline_texts, batch_size)
        results[name] = [trials[batch_size]]
    for _ in range(options.repeats - 1):  # interleaved, since a shared machine's speed drifts
        for name, run in runs.items():
            results[name].append(run())

    throughputs = {
        name: max(len(vectors) / seconds for seconds, vectors in results[name]) for name in runs
    }
    reference = torch.tensor(next(iter(results.values()))[0][1]).double()
    print(f"  {len(texts):,} texts of {lengths.mean():.0f} tokens")
    for name, throughput in throughputs.items():
        vectors = torch.tensor(results[name][0][1]).double()
        cosines = torch.cosine_similarity(reference[: len(vectors)], vectors)
        speedups = ", ".join(f"{throughputs[native] / throughput:.2f}x" for native in embedders)
        print(
            f"  {name:<34}{throughput:>10,.1f} texts/s {throughput * lengths.mean():>12,.0f} "
            f"tokens/s; speedup {speedups}; cosine mean {cosines.mean():.6f}, "
            f"min {cosines.min():.6f}",
            flush=True,
        )
    if not on_gpu:
        seconds = len(texts) / next(iter(throughputs.values()))
        fraction = measure_gemm_limit(embedder, lengths) / seconds
        print(f"  megatron_ext reaches {fraction:.0%} of the GEMM limit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "--model", required=True, help="Hugging Face Hub model name or model directory"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument(
        "--tokens", type=int, help="Number of tokens to embed in each megatron_ext run"
    )
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", help="Batch sizes to try for each baseline"
    )
    parser.add_argument(
        "--repeats", type=int, default=2, help="Number of timed runs; the fastest is reported"
    )
    parser.add_argument("--int8", action="store_true", help="Add the int8 implementations")
    parser.add_argument("--no-onnx", action="store_true", help="Skip ONNX Runtime and OpenVINO")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    options.tokens = options.tokens or (4_000_000 if on_gpu else 20_000)
    options.batch_sizes = options.batch_sizes or (
        [128, 256, 1024] if on_gpu else [4, 8, 16, 32, 64]
    )

    config = EmbedderConfig(load=options.model, pooling="mean", bf16=options.bf16)
    parallel = ParallelConfig(device=options.device)
    embedder = BertEmbedder(config, parallel)
    embedders = {"megatron_ext": embedder}
    corpora = read_corpora(options.corpus)
    # Each baseline's factory, and the modules that it requires.
    factories = {
        "sentence_transformers": (create_sentence_transformers_encoder, ["sentence_transformers"])
    }
    if not (on_gpu or options.bf16 or options.no_onnx):
        factories["onnxruntime"] = create_onnx_runtime_encoder, ["onnxruntime", "onnx"]
    if options.int8:
        embedders["megatron_ext int8"] = BertEmbedder(replace(config, int8=True), parallel)
    if options.int8 and not options.no_onnx:
        factories["onnxruntime int8"] = (
            partial(create_onnx_runtime_encoder, int8=True),
            ["onnxruntime", "onnx"],
        )
        factories["openvino int8"] = (
            partial(create_openvino_int8_encoder, calibration_texts=corpora["sentences"][-32:]),
            ["openvino", "nncf", "onnx"],
        )
    baselines = {}
    for name, (create_encoder, modules) in factories.items():
        if all(map(importlib.util.find_spec, modules)):
            baselines[name] = create_encoder(embedder)
        else:
            print(f"Skipping {name}, which requires {', '.join(modules)}.")
    for title, text_pool in corpora.items():
        print(f"{options.model}, {config.dtype_name}, {title}", flush=True)
        compare_throughput(embedders, baselines, text_pool, options)


if __name__ == "__main__":
    main()
