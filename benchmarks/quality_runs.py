"""The training runs of time_to_quality.py: their flags, timing and validation."""

import ast
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import capture_stdout, describe_device, run_with_metrics

from megatron_ext.base.flags import format_flag_name
from megatron_ext.cli.finetuning import run_finetuning as run_finetuning_command
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.cli.recipe import with_fast_recipe
from megatron_ext.data.loader import StepBatches
from megatron_ext.data.pretraining.bert_samples import create_bert_samples
from megatron_ext.data.samples import Samples
from megatron_ext.tasks import bert
from megatron_ext.training.startup import set_up_training
from megatron_ext.training.trainer import Trainer, create_loader

Fields = dict[str, Any]  # flag values, by config field name

VALIDATION_MASK_PROB = 0.15
VALIDATION_SEED = 0
VALIDATION_POINT_COUNT = 10
TIMED_STEP_COUNTS = {"cpu": 8, "cuda": 40}
TIMED_ROUND_COUNT = 25
FINETUNING_LEARNING_RATES = (1e-4, 3e-4, 1e-3, 2e-3, 4e-3, 8e-3)
COST_STEP_TOKENS = 131072


def get_megatron_fields(fields: Fields) -> Fields:
    """Megatron's BERT. Omitting the sentence-order loss, which no run is scored on, favors it."""
    return {"bert_no_binary_head": True, "lr_warmup_fraction": 0.05} | fields


def get_modernbert_fields(fields: Fields) -> Fields:
    """ModernBERT's architecture and training settings, with a decay over the last fifth."""
    window = {"attention_window": 64, "global_attention_every": 3}
    return {
        "position_embedding_type": "rope",
        "rotary_base": 10000,
        **(window if fields["seq_length"] > 65 else {}),  # otherwise it would only cost time
        "gated_mlp": True,
        "ffn_hidden_size": with_fast_recipe({"hidden_size": fields["hidden_size"]})[
            "ffn_hidden_size"
        ],
        "embedding_norm": True,
        "skip_first_norm": True,
        "disable_bias_linear": True,
        "disable_bias_norm": True,
        "bert_no_binary_head": True,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "mask_prob": 0.3,
        "adam_beta2": 0.98,
        "adam_eps": 1e-6,
        "lr_warmup_fraction": 0.05,
        "lr_decay_style": "WSD",
        "lr_wsd_decay_style": "minus_sqrt",
        "lr_wsd_decay_iters": max(1, fields["train_iters"] // 5),
    } | fields


PRESETS: dict[str, Callable[[Fields], Fields]] = {
    "megatron": get_megatron_fields,
    "modernbert": get_modernbert_fields,
    "fast": with_fast_recipe,
}


@dataclass(frozen=True)
class Variant:
    """A named preset with overrides. An override of None or False removes the preset's flag."""

    name: str
    preset: str
    overrides: Fields

    @classmethod
    def parse(cls, text: str) -> Variant:
        """Parse "NAME: PRESET field=value ...". Without a name, the text is the name."""
        name, _, definition = text.rpartition(": ")
        preset, *assignments = definition.split()
        if preset not in PRESETS or not all("=" in assignment for assignment in assignments):
            raise ValueError(text)
        pairs = (assignment.split("=", 1) for assignment in assignments)
        return cls(name or text, preset, {field: _parse_value(value) for field, value in pairs})

    def resolve_fields(self, shared_fields: Fields) -> Fields:
        """Return every flag of the run."""
        fields = PRESETS[self.preset](shared_fields | self.overrides)
        return {
            name: value
            for name, value in fields.items()
            if value is not None and value is not False
        }


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


def format_flags(fields: Mapping[str, Any]) -> list[str]:
    """Return the command line that sets `fields`."""
    flags = []
    for name, value in fields.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += [format_flag_name(name), *map(str, values)]
    return flags


def create_trainer(fields: Fields) -> tuple[Trainer, Samples, Any]:
    """Return an initialized trainer, its training samples and its `Checkpoints`."""
    with capture_stdout():
        run_config = parse_pretraining_flags("pretrain-bert", format_flags(fields))
        trainer, datasets, checkpoints = set_up_training(bert.TASK, run_config)
    return trainer, datasets[0], checkpoints


def read_clock(device: torch.device) -> float:
    """Return the wall time in seconds, once `device` is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run_pretraining(fields: Fields, validation_samples: int) -> dict[str, Any]:
    """Train one model, and return its loss on `validation_samples` samples at ten steps."""
    gc.collect()  # frees the previous run's GPU memory
    trainer, samples, checkpoints = create_trainer(fields)
    validation = _create_validation_batches(trainer, validation_samples)
    steps = list(trainer.sizes.iterate_steps(0, 0))
    validated_steps = {
        len(steps) * (index + 1) // VALIDATION_POINT_COUNT
        for index in range(VALIDATION_POINT_COUNT)
    }
    curve = []
    with closing(trainer.replay), checkpoints, capture_stdout():
        for step in create_loader(trainer, samples).iterate_steps(steps):
            trainer.run_step(step)
            if trainer.progress.iteration in validated_steps:
                loss = trainer.compute_losses(validation)["lm_loss"]
                curve.append({"step": trainer.progress.iteration, "loss": loss})
        if "save" in fields:
            checkpoints.start_save(trainer)
    return {
        "parameters": sum(weight.values.numel() for weight in trainer.weights.all),
        "curve": curve,
    }


def measure_step_times(all_fields: list[Fields]) -> list[dict[str, Any]]:
    """Time evenly spaced steps of each run. The runs alternate, since a machine's speed drifts."""
    runs = [create_trainer(fields)[:2] for fields in all_fields]
    device = runs[0][0].mesh.device
    warmup_count = 2 if device.type == "cuda" else 1  # a shape is captured when it recurs
    with ExitStack() as stack:
        for trainer, _ in runs:
            stack.enter_context(closing(trainer.replay))
        rounds = [
            [_time_steps(*run) for run in runs] for _ in range(warmup_count + TIMED_ROUND_COUNT)
        ]
    return [
        {"device": describe_device(device), "step_seconds": statistics.median(times)}
        for times in zip(*rounds[warmup_count:], strict=True)
    ]


def run_finetuning(
    checkpoint: str, data_directory: Path, epochs: int, device: str
) -> dict[str, float]:
    """Return the final test accuracy of `checkpoint` on BANKING77, by learning rate."""
    accuracies = {}
    for learning_rate in FINETUNING_LEARNING_RATES:
        fields = {
            "pretrained_checkpoint": checkpoint,
            "train_data": data_directory / "train.csv",
            "valid_data": data_directory / "test.csv",
            "label_key": "category",
            "epochs": epochs,
            "global_batch_size": 64,
            "lr": learning_rate,
            "device": device,
        }
        flags = format_flags(fields) + ["--bf16"] * (device == "cuda")
        with capture_stdout():
            _, rows = run_with_metrics(partial(run_finetuning_command, "classifier"), flags)
        accuracies[f"{learning_rate:g}"] = rows[-1]["accuracy"]
    return accuracies


def measure_muon_cost(fields: Fields) -> dict[str, Any]:
    """Time the gradients and each optimizer in a step of BERT-base.

    A CPU computes the gradients of two samples, and their time is scaled to the entire step.
    """
    is_gpu = fields["device"] == "cuda"
    fields = fields | {
        "num_layers": 12,
        "hidden_size": 768,
        "num_attention_heads": 12,
        "vocab_size": 30522,
        "seq_length": 512,
        "micro_batch_size": 256 if is_gpu else 2,
        "lr": 1e-4,
        "train_iters": 100,
        **({"bf16": True} if is_gpu else {}),
    }
    times: dict[str, list[float]] = {"gradients": [], "adam": [], "muon": []}
    for optimizer in ("adam", "muon"):
        gc.collect()
        trainer, samples, _ = create_trainer(fields | {"optimizer": optimizer})
        device = trainer.mesh.device
        step = create_loader(trainer, samples)[1, range(fields["micro_batch_size"])]
        warmup_count = 4 if is_gpu else 1
        with closing(trainer.replay):
            for index in range(warmup_count + (5 if is_gpu else 1)):
                start_time = read_clock(device)
                result = trainer.compute_gradients(step)
                middle_time = read_clock(device)
                trainer.apply_update(result)
                if index >= warmup_count:
                    times[optimizer].append(read_clock(device) - middle_time)
                    scale = COST_STEP_TOKENS / step.tokens
                    times["gradients"].append((middle_time - start_time) * scale)
        del trainer
    seconds = {name: statistics.median(values) for name, values in times.items()}
    return {"device": describe_device(device), "seconds": seconds}


def _create_validation_batches(trainer: Trainer, sample_count: int) -> list[StepBatches]:
    job = trainer.job
    config = replace(
        job.settings.data,
        mask_prob=VALIDATION_MASK_PROB,
        final_mask_prob=None,
        mask_prob_decay_samples=None,
        short_seq_prob=0.0,
    )
    with capture_stdout():
        _, samples, _ = create_bert_samples(
            job.required_corpus(),
            config,
            seq_length=job.settings.batch.seq_length,
            seed=VALIDATION_SEED,
            sentence_order=False,
        )
    assert samples, "--split must include validation documents"
    return [create_loader(trainer, samples)[0, range(sample_count)]]


def _time_steps(trainer: Trainer, samples: Samples) -> float:
    """Return the mean seconds of a step, with its data loading."""
    device = trainer.mesh.device
    steps = list(trainer.sizes.iterate_steps(0, 0))
    steps = steps[:: -(-len(steps) // TIMED_STEP_COUNTS[device.type])]
    batches = create_loader(trainer, samples).iterate_steps([steps[0], *steps])
    next(batches)  # starts the loader's workers
    start_time = read_clock(device)
    for step in batches:
        trainer.run_step(step)
    return (read_clock(device) - start_time) / len(steps)
