"""Compares T5 fine-tuning throughput with `transformers`, on the same batches and precision.

    python benchmarks/finetuning.py devset.csv --source-key mr --target-key ref

`--model` is trained in fp32 on a CPU and in bf16 on a GPU. The `long` case concatenates several
targets to form each source.
"""

import argparse
import gc
import importlib.util
import json
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import (
    capture_stdout,
    compute_median_throughput,
    describe_device,
    run_with_metrics,
    time_call,
)
from peers import MixedPrecisionAdamW
from torch.nn.utils.rnn import pad_sequence
from transformers import T5ForConditionalGeneration
from transformers.utils import logging

from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.data.epochs import EpochSamples, count_tokens
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.ops.device import choose_device

LEARNING_RATE = 1e-4
SEED = 1234
# (warm-up steps, steps per timed interval, interval count). A GPU needs a longer warm-up, to
# capture a CUDA graph for each shape.
STEP_COUNTS = {
    ("cpu", "short"): (2, 2, 5),
    ("cpu", "long"): (1, 1, 2),
    ("cuda", "short"): (100, 6, 5),
    ("cuda", "long"): (60, 6, 5),
}


def write_case(case, pairs, path):
    if case == "long":
        rng = random.Random(0)
        targets = [target for _, target in pairs]
        pairs = [
            (" ".join(rng.choices(targets, k=rng.randint(6, 16))), target)
            for target in targets[:2000]
        ]
    rows = (json.dumps({"src_txt": source, "tgt_txt": target}) for source, target in pairs)
    path.write_text("\n".join(rows))
    return path


def run_native(flags, step_counts):
    """Run the command, including data loading. Return tokens/s, step samples and the trainer."""
    warmup_steps, interval_steps, interval_count = step_counts
    total_steps = (-(-warmup_steps // interval_steps) + interval_count) * interval_steps
    flags = [*flags, f"--train-iters={total_steps}", f"--log-interval={interval_steps}"]
    with capture_stdout():
        trainer, rows = run_with_metrics(partial(run_finetuning, "seq2seq"), flags)
    epochs = EpochSamples(trainer.job.finetune_spec.training, SEED)
    batches = [epochs.take(np.array(samples)) for _, samples in trainer.sizes.iterate_steps(0, 0)]
    return compute_median_throughput(rows[-interval_count:]), batches, trainer


def create_padded_inputs(samples, device):
    """Pad to the batch's maximum length, rounded up to a multiple of 8 on a GPU."""

    def pad_field(name, padding_value):
        rows = pad_sequence(
            [torch.tensor(sample[name]).long() for sample in samples], True, padding_value
        )
        padding_length = -rows.shape[1] % (8 if device.type == "cuda" else 1)
        return torch.nn.functional.pad(rows, (0, padding_length), value=padding_value).to(device)

    tokens = pad_field("tokens", -1)
    return {
        "input_ids": tokens.clamp_min(0),
        "attention_mask": tokens >= 0,
        "decoder_input_ids": pad_field("decoder_tokens", 0),
        "labels": pad_field("decoder_labels", -100),
    }


def run_transformers(model_name, batches, step_counts, device, compiled):
    """Return the tokens/s of a training loop on collated batches, with the same CPU allocator."""
    _, interval_steps, interval_count = step_counts
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = T5ForConditionalGeneration.from_pretrained(model_name, dtype=dtype).to(device).train()
    optimizer = MixedPrecisionAdamW(model, LEARNING_RATE)
    forward = torch.compile(model, dynamic=True) if compiled else model

    def train_on_batches(inputs):
        for batch in inputs:
            loss = forward(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
        assert loss.isfinite().item()

    def measure_throughput(interval):
        seconds, _ = time_call(
            train_on_batches, [create_padded_inputs(samples, device) for samples in interval]
        )
        return sum(count_tokens(sample) for samples in interval for sample in samples) / seconds

    first_timed_step = len(batches) - interval_steps * interval_count
    measure_throughput(batches[first_timed_step - interval_steps : first_timed_step])
    return statistics.median(
        measure_throughput(batches[start : start + interval_steps])
        for start in range(first_timed_step, len(batches), interval_steps)
    )


def time_optimizer_step(trainer):
    """Return the median seconds of an optimizer step, including the parameter copies."""
    grad_norm = torch.ones((), device=trainer.mesh.device)

    def update_weights():
        trainer.optimizer.step(LEARNING_RATE, grad_norm, 1.0)
        trainer.weights.copy_main_params_to_model_params()

    return statistics.median(time_call(update_weights)[0] for _ in range(3))


def report_offloading(flags):
    for implementation in ("torch", "deepspeed"):
        if not importlib.util.find_spec(implementation):
            print(f"  offloaded, {implementation}: not installed")
            continue
        offload_flags = [*flags, "--optimizer-cpu-offload", f"--cpu-adam={implementation}"]
        throughput, _, trainer = run_native(offload_flags, (1, 1, 3))
        update_ms = 1000 * time_optimizer_step(trainer)
        title = f"offloaded, {implementation}"
        print(f"  {title:<22}{throughput:>10,.0f} tokens/s, {update_ms:.0f} ms per update")
        del trainer
        gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--source-key", default="src_txt")
    parser.add_argument("--target-key", default="tgt_txt")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--cases", nargs="+", choices=["short", "long", "offload"])
    parser.add_argument("--compile", action="store_true", help="Also compile the baseline (slow)")
    options = parser.parse_args()
    logging.disable_progress_bar()
    device = choose_device(options.device)
    on_gpu = device.type == "cuda"
    print(f"{describe_device(device)}, batch size {options.batch_size}")
    keys = options.source_key, options.target_key
    pairs = [record.values for record in RecordReader(options.pairs, keys)]

    with tempfile.TemporaryDirectory() as directory:
        pairs_path = Path(directory) / "pairs.jsonl"
        model = options.model
        for case in options.cases or ["short", "long", "offload"]:
            flags = [
                f"--pretrained-checkpoint={model}",
                f"--train-data={write_case(case, pairs, pairs_path)}",
                f"--global-batch-size={options.batch_size}",
                f"--device={device.type}",
                f"--lr={LEARNING_RATE}",
                f"--seed={SEED}",
                *(["--bf16"] if on_gpu else []),
            ]
            print(case, flush=True)
            if case == "offload":
                report_offloading(flags)
                continue
            step_counts = STEP_COUNTS[device.type, case]
            native, batches = run_native(flags, step_counts)[:2]
            print(f"  {'megatron_ext':<22}{native:>10,.0f} tokens/s", flush=True)
            for compiled in [False, True][: 1 + options.compile]:
                gc.collect()
                throughput = run_transformers(model, batches, step_counts, device, compiled)
                baseline = "transformers" + "+compile" * compiled
                print(
                    f"  {baseline:<22}{throughput:>10,.0f} tokens/s {native / throughput:>6.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
