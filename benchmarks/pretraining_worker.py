"""Runs one implementation on one case for pretraining.py, in a separate process.

    pretraining_worker.py IMPLEMENTATION RESULT_FILE FLAGS...

FLAGS are those of `pretrain-bert` or, with --objective, `pretrain-glm`. megatron_ext runs through
its command line and loads its own data. A baseline gets the same samples already collated.
"""

import json
import math
import resource
import sys
import time
from pathlib import Path

import numpy as np
import peers
import torch
from harness import run_with_metrics

from megatron_ext.cli.main import main
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.indexed.corpus import prepare_data
from megatron_ext.data.pretraining.bert_samples import create_bert_samples
from megatron_ext.data.pretraining.glm_samples import create_glm_samples
from megatron_ext.ops.device import configure_cpu_allocator
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.training.jobs import build_model_config


def load_case(flags):
    """Return the settings, the model config and each step's samples for `flags`."""
    run_config = parse_pretraining_flags("benchmark", flags, encoder_decoder="--objective" in flags)
    settings = run_config.settings
    data = prepare_data(settings.data, settings.tokenizer, load_tokenizer(settings.tokenizer))
    model = build_model_config(run_config, data.tokenizer.vocab_size)
    batch = settings.batch
    if settings.objective:
        samples = create_glm_samples(data, data.tokenizer, settings)[0]
    else:
        samples = create_bert_samples(
            data,
            settings.data,
            seq_length=batch.seq_length,
            seed=batch.seed,
            sentence_order=not model.bert_no_binary_head,
        )[0]
    indices = np.arange(batch.train_iters * batch.global_batch_size).reshape(batch.train_iters, -1)
    return settings, model, [samples.take(step) for step in indices]


def run_native(flags):
    """Train with megatron_ext, and return its metrics rows."""
    command = "pretrain-glm" if "--objective" in flags else "pretrain-bert"
    return run_with_metrics(main, [command, *flags])[1]


def run_baseline(implementation, flags):
    """Train the baseline `implementation`, and return a metrics row per log interval."""
    settings, config, steps = load_case(flags)
    device = torch.device(settings.parallel.device)
    dtype = getattr(torch, settings.precision.dtype_name)
    if implementation.endswith("+malloc"):
        configure_cpu_allocator()
    if implementation.startswith("megatron-core"):
        model = peers.MegatronCoreBert(config, device, dtype)
    else:
        with device:
            model_class = peers.TransformersGlm if settings.objective else peers.TransformersBert
            model = model_class(config, compiled=implementation.endswith("+compile"))
    model.to(device, dtype).train()
    optimizer = peers.MixedPrecisionAdamW(model, settings.optimizer.lr)
    micro_batch_size = settings.batch.micro_batch_size
    multiple = math.gcd(64, config.max_position_embeddings) if device.type == "cuda" else 1
    padded_steps = [
        [
            [
                tensor.to(device)
                for tensor in peers.create_padded_batch(
                    samples[start : start + micro_batch_size], multiple
                )
            ]
            for start in range(0, len(samples), micro_batch_size)
        ]
        for samples in steps
    ]
    rows = []
    token_count = 0
    start_time = time.perf_counter()
    for iteration, (samples, batches) in enumerate(zip(steps, padded_steps, strict=True), 1):
        for batch in batches:
            loss = sum(model(*batch))
            (loss / len(batches)).backward()
        optimizer.step()
        token_count += sum(
            len(sample["tokens"]) + len(sample.get("decoder_tokens", ())) for sample in samples
        )
        if iteration % settings.logging.log_interval == 0:
            assert loss.isfinite().item()
            rows.append({"tokens": token_count, "seconds": time.perf_counter() - start_time})
            token_count = 0
            start_time = time.perf_counter()
    return rows


if __name__ == "__main__":
    implementation, result_path, *flags = sys.argv[1:]
    rows = (
        run_native(flags)
        if implementation == "megatron_ext"
        else run_baseline(implementation, flags)
    )
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else peak_bytes
    Path(result_path).write_text(
        json.dumps({"rows": rows, "peak_bytes": peak_bytes, "end_time": time.time()})
    )
