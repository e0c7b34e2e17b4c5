"""Compares pretraining throughput with baselines, on the same samples and precision, in one run.

    python benchmarks/pretraining.py corpus.jsonl --tokenizer-model google-bert/bert-base-uncased

The corpus is JSON Lines with a `text` field that has one paragraph per line. Unrecognized flags,
such as the tokenizer's, are passed to the training command.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import compute_median_throughput, describe_device, write_text_records
from pretraining_worker import load_case

from megatron_ext.ops.device import choose_device
from megatron_ext.ops.matmul import linear

# layers/hidden/length/micro-batch/global batch/corpus. For a GLM, layers is per stack.
CASES = {
    ("bert", "cpu"): [
        "4/256/128/16/16/articles",
        "4/256/512/8/8/paragraphs",
        "12/768/128/8/8/articles",
        "12/768/512/4/4/articles",
        "12/768/512/4/4/paragraphs",
    ],
    ("bert", "cuda"): ["24/1024/512/64/256/articles", "24/1024/512/64/256/paragraphs"],
    ("glm", "cpu"): [
        "4/256/128/16/16/articles",
        "4/256/512/8/8/paragraphs",
        "12/768/512/2/2/articles",
        "12/768/512/4/4/paragraphs",
    ],
    ("glm", "cuda"): ["12/768/512/64/256/articles"],
    ("modernbert", "cpu"): ["4/256/1024/2/2/books"],
    ("modernbert", "cuda"): ["28/1024/1024/32/128/books", "28/1024/8192/4/16/books"],
}
MODEL_FLAGS = {
    "bert": "",
    "glm": "--objective palm",
    # ModernBERT-large's blocks and mask rate (Warner et al. 2024).
    "modernbert": "--ffn-hidden-size 2624 --gated-mlp --position-embedding-type rope "
    "--attention-window 64 --global-attention-every 3 --disable-bias-linear --disable-bias-norm "
    "--embedding-norm --skip-first-norm --bert-no-binary-head --hidden-dropout 0 "
    "--attention-dropout 0 --mask-prob 0.3",
}
# "+malloc" gives a baseline megatron_ext's allocator setting, which is faster but uses more memory.
BASELINES = {
    ("bert", "cpu"): [
        "transformers",
        "transformers+malloc",
        "megatron-core",
        "megatron-core+malloc",
    ],
    ("bert", "cuda"): ["transformers+compile", "megatron-core"],
    ("glm", "cpu"): ["transformers", "transformers+malloc"],
    ("glm", "cuda"): ["transformers", "transformers+compile"],
}


def write_paragraphs(articles, path):
    """Write each paragraph as a document. Training skips single-sentence documents."""
    with articles.open(encoding="utf-8") as source:
        paragraphs = (text for line in source for text in json.loads(line)["text"].splitlines())
        return write_text_records(path, paragraphs)


def write_books(articles, path):
    """Write every 32 articles as one document, so that long samples reach their full length."""
    with articles.open(encoding="utf-8") as source:
        texts = (json.loads(line)["text"] for line in source)
        return write_text_records(path, map("\n".join, itertools.batched(texts, 32, strict=False)))


def measure_peak_flops(device, dtype):
    """Return the FLOP/s of a large GEMM with the fastest backend, measured over two seconds."""
    size = 8192 if device.type == "cuda" else 2048
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    linear(left, right)[0, 0].item()
    start_time = time.perf_counter()
    gemm_count = 0
    while time.perf_counter() - start_time < 2:
        for _ in range(10):
            output = linear(left, right)
        output[0, 0].item()
        gemm_count += 10
    return gemm_count * 2 * size**3 / (time.perf_counter() - start_time)


def compute_flops_per_token(flags):
    """Return forward and backward GEMM FLOPs per non-padding token, without recomputation."""
    _, model, steps = load_case(flags)
    hidden_size = model.hidden_size
    layer_count = model.num_layers
    multiply_adds = 0
    token_count = 0
    for sample in (sample for step in steps for sample in step):
        length = len(sample["tokens"])
        masked_count = len(sample["masked_positions"])
        target_length = len(sample.get("decoder_tokens", ()))
        output_rows = (
            layer_count * length if target_length else (layer_count - 1) * length + masked_count + 1
        )
        multiply_adds += layer_count * length * 3 * hidden_size**2 + masked_count * hidden_size * (
            hidden_size + model.vocab_size
        )
        key_count = statistics.mean(
            length if window is None else min(length, 2 * window + 1)
            for window in map(model.get_window, range(layer_count))
        )
        mlp_width = (2 + model.gated_mlp) * model.mlp_size
        multiply_adds += output_rows * hidden_size * (hidden_size + mlp_width + 2 * key_count)
        per_target_token = (
            6 * hidden_size**2
            + 2 * hidden_size * model.mlp_size
            + (target_length + 2 * length) * hidden_size
        )
        multiply_adds += model.decoder_num_layers * (
            target_length * per_target_token + length * 2 * hidden_size**2
        )
        multiply_adds += target_length * hidden_size * model.vocab_size
        token_count += length + target_length
    return 6 * multiply_adds / token_count


def measure_implementation(implementation, flags, directory):
    """Return tokens/s, peak bytes and start-up seconds. Halve the micro-batch on out-of-memory."""
    result_path = directory / "result.json"
    start_time = time.time()
    command = [
        sys.executable,
        Path(__file__).with_name("pretraining_worker.py"),
        implementation,
        result_path,
        *flags,
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    micro_batch_size = int(flags[flags.index("--micro-batch-size") + 1])
    if process.returncode and "OutOfMemoryError" in process.stderr and micro_batch_size > 1:
        print(
            f"  {implementation} runs out of memory at micro-batch {micro_batch_size}", flush=True
        )
        retry_flags = list(flags)
        retry_flags[flags.index("--micro-batch-size") + 1] = str(micro_batch_size // 2)
        return measure_implementation(implementation, retry_flags, directory)
    if process.returncode:
        raise SystemExit(f"{implementation} failed:\n{process.stderr[-4000:]}")
    outcome = json.loads(result_path.read_text())
    throughput = compute_median_throughput(outcome["rows"][1:])
    steady_seconds = sum(row["tokens"] for row in outcome["rows"]) / throughput
    return throughput, outcome["peak_bytes"], outcome["end_time"] - start_time - steady_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", choices=MODEL_FLAGS, default="bert")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", help="layers/hidden/length/micro/global/corpus")
    parser.add_argument("--peers", nargs="*")
    parser.add_argument(
        "--spans", type=int, default=3, help="Number of timed intervals, after one warm-up interval"
    )
    parser.add_argument(
        "--steps", type=int, help="Steps per interval (default: 3; 1 for large CPU cases)"
    )
    options, other_flags = parser.parse_known_args()
    device = choose_device(options.device)
    on_gpu = device.type == "cuda"
    peak_flops = measure_peak_flops(device, torch.bfloat16 if on_gpu else torch.float32)
    print(f"{describe_device(device)}: peak GEMM throughput {peak_flops / 1e9:,.0f} GFLOP/s")

    speedups = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        corpora = {
            "articles": options.corpus,
            "paragraphs": write_paragraphs(options.corpus, directory / "paragraphs.jsonl"),
            "books": write_books(options.corpus, directory / "books.jsonl"),
        }
        for case in options.cases or CASES[options.model, device.type]:
            layer_count, hidden_size, seq_length, micro_batch_size, global_batch_size, corpus = (
                case.split("/")
            )
            steps = options.steps or (3 if on_gpu or int(hidden_size) < 512 else 1)
            flags = (
                f"--micro-batch-size {micro_batch_size} --global-batch-size {global_batch_size} "
                f"--seq-length {seq_length} --num-layers {layer_count} --hidden-size {hidden_size} "
                f"--num-attention-heads {int(hidden_size) // 64} --device {device.type} "
                f"--lr 1e-4 --split 1,0,0 --log-interval {steps} "
                f"--train-iters {steps * (options.spans + 1)} {'--bf16' * on_gpu}"
            ).split()
            flags += ["--data-path", str(corpora[corpus]), "--data-cache-path", directory_name]
            flags += [*MODEL_FLAGS[options.model].split(), *other_flags]
            flops = compute_flops_per_token(flags)
            throughputs = []
            print(f"\n{case}")
            baselines = BASELINES.get((options.model, device.type), [])
            for implementation in [
                "megatron_ext",
                *(baselines if options.peers is None else options.peers),
            ]:
                throughput, peak_bytes, start_up_seconds = measure_implementation(
                    implementation, flags, directory
                )
                throughputs.append(throughput)
                print(
                    f"  {implementation:<22}{throughput:>10,.0f} tokens/s "
                    f"{throughputs[0] / throughput:>6.2f}x "
                    f"{throughput * flops / 1e9:>9,.0f} GFLOP/s "
                    f"({throughput * flops / peak_flops:.0%} of peak) "
                    f"{peak_bytes / 2**30:>6.2f} GiB {start_up_seconds:>5.0f} s to start",
                    flush=True,
                )
            speedups += [throughputs[0] / max(throughputs[1:])] if throughputs[1:] else []
    if speedups:
        mean_speedup = statistics.geometric_mean(speedups)
        print(f"\nGeometric mean speedup over the fastest baseline: {mean_speedup:.2f}x")


if __name__ == "__main__":
    main()
