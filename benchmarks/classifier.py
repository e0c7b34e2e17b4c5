"""Compares finetune-classifier's throughput with `transformers`, alternating on the same batches.

    python benchmarks/classifier.py --pretrained-checkpoint MODEL --train-data train.tsv ...

The flags are those of finetune-classifier. `--train-iters` (default 12) includes two warm-up steps.
megatron_ext's time includes batch collation; the baseline's does not.
"""

import statistics
import sys

import numpy as np
import torch
from harness import describe_device, time_call
from peers import MixedPrecisionAdamW
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from megatron_ext.base.config_values import build_config
from megatron_ext.base.finetune_config import ClassifierConfig
from megatron_ext.cli.finetuning import build_finetuning_config, parse_finetuning_flags
from megatron_ext.tasks.classifier import ClassifierTask
from megatron_ext.training.startup import set_up_training
from megatron_ext.training.trainer import create_loader

WARMUP_STEP_COUNT = 2


def create_padded_inputs(samples, baseline_model):
    """Return `transformers` inputs, padded to the batch's maximum length."""

    def pad_field(name, padding_value):
        return pad_sequence(
            [torch.tensor(sample[name]).long() for sample in samples], True, padding_value
        )

    inputs = {
        "input_ids": pad_field("tokens", baseline_model.config.pad_token_id),
        "attention_mask": pad_field("tokens", -1) >= 0,
        "labels": torch.tensor([sample["label"] for sample in samples]),
    }
    if getattr(baseline_model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = pad_field("types", 0)
    return {name: tensor.to(baseline_model.device) for name, tensor in inputs.items()}


def main():
    argv = ["--train-iters=12", *sys.argv[1:]]
    arguments, script_flags = parse_finetuning_flags(
        "finetune-classifier", __doc__, argv, ClassifierConfig
    )
    run_config = build_finetuning_config(arguments, script_flags, ClassifierConfig)
    task = ClassifierTask(build_config(ClassifierConfig, arguments))
    # This also configures the CPU allocator, for the baseline too.
    trainer, (samples, _, _), _ = set_up_training(task, run_config)
    job = trainer.job
    loader = create_loader(trainer, samples)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    baseline_model = AutoModelForSequenceClassification.from_pretrained(
        arguments["pretrained_checkpoint"],
        num_labels=len(job.model.labels),
        dtype=job.settings.precision.dtype_name,
    )
    optimizer = MixedPrecisionAdamW(
        baseline_model.to(trainer.mesh.device).train(), job.settings.optimizer.lr
    )

    def run_baseline_step(inputs):
        loss = baseline_model(**inputs).loss
        loss.backward()
        optimizer.step()
        assert loss.isfinite()

    def run_native_step(step):
        result = trainer.run_step(loader[step])
        assert result.values.isfinite().all()
        return result.tokens

    native_throughputs = []
    baseline_throughputs = []
    total_token_count = 0
    padded_token_count = 0
    for step in trainer.sizes.iterate_steps(0, 0):
        inputs = create_padded_inputs(samples.take(np.array(step[1])), baseline_model)
        native_seconds, token_count = time_call(run_native_step, step)
        baseline_seconds, _ = time_call(run_baseline_step, inputs)
        native_throughputs.append(token_count / native_seconds)
        baseline_throughputs.append(token_count / baseline_seconds)
        total_token_count += token_count
        padded_token_count += inputs["input_ids"].numel()
    native = statistics.median(native_throughputs[WARMUP_STEP_COUNT:])
    baseline = statistics.median(baseline_throughputs[WARMUP_STEP_COUNT:])
    print(
        f"{describe_device(trainer.mesh.device)}; "
        f"{1 - total_token_count / padded_token_count:.0%} of the baseline's tokens are padding.\n"
        f"megatron_ext {native:,.0f} non-padding tokens/s, transformers {baseline:,.0f}: "
        f"{native / baseline:.2f}x"
    )


if __name__ == "__main__":
    main()
