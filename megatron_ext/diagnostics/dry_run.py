"""`--dry-run`: estimating a layout's memory and communication without data or devices."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.base.parallel_config import GIB, LayoutCheckConfig, ParallelConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.base.settings import Settings
from megatron_ext.checkpoint import ModelSource
from megatron_ext.data.epochs import count_tokens
from megatron_ext.data.indexed.casing import load_data_tokenizer
from megatron_ext.data.indexed.corpus import PreparedData, prepare_data
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.diagnostics.layout_search import Plan, Planner
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import replace_unknown_words
from megatron_ext.training.finetune_task import FinetuneTask
from megatron_ext.training.jobs import create_finetuning_job, create_pretraining_job, open_origin
from megatron_ext.training.micro_batch import get_device_memory, with_largest_micro_batch
from megatron_ext.training.resuming import find_origin
from megatron_ext.training.task import Job, Task
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger, is_rank_zero

logger = get_logger(__name__)

_DEFAULT_VOCAB_SIZE = 30522  # the size of BERT's vocabulary
_SENTENCE = "The quick brown fox jumps over the lazy dog . "
_MAX_RANKED_LAYOUTS = 5
_USABLE_FRACTION = 0.9  # fraction of device memory; the rest covers runtime and fragmentation


def report_dry_run(task: Task, run_config: RunConfig) -> None:
    """Log the cost of one step in this layout and, with --device-memory, the layouts that fit."""
    if not is_rank_zero():
        return
    config = run_config.layout_check
    layout = run_config.settings.parallel
    replica_size = layout.tensor_size * layout.pipeline_size
    world_size = config.world_size or int(os.environ.get("WORLD_SIZE", replica_size))
    if world_size % replica_size:
        raise UserError(
            f"--world-size {world_size} must be a multiple of --tensor-model-parallel-size "
            f"{layout.tensor_size} x --pipeline-model-parallel-size {layout.pipeline_size}."
        )
    data_size = layout.get_data_size(world_size)
    device = torch.device(layout.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":  # GPU kernels regenerate dropout masks instead of storing them
        run_config = run_config.without_dropout()

    with TemporaryDirectory() as directory:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            job = _create_job(task, run_config, device, data_size, Path(directory))
            samples = task.dataset_provider(job)[0]
        if not job.finetune_spec and not run_config.is_explicit("micro_batch_size"):
            job = with_largest_micro_batch(job, data_size, _get_memory_bytes(config, device))
        planner = Planner(job, task, samples, world_size)
        logger.info(
            f"{world_size} {device.type} rank(s): tensor {layout.tensor_size} x pipeline "
            f"{layout.pipeline_size} x data {data_size}, in {job.settings.precision.dtype_name}, "
            f"with a vocabulary of {job.model.vocab_size:,} and samples of --seq-length tokens."
            + (" Pass --device cuda for GPU estimates." if device.type == "cpu" else "")
        )
        plan = planner.simulate_layout(layout, range(layout.pipeline_size))
        assert plan is not None
        _log_plan(plan, world_size)
        if config.device_memory:
            _log_layout_ranking(planner, plan, config.device_memory)


def _create_job(
    task: Task, run_config: RunConfig, device: torch.device, data_size: int, directory: Path
) -> Job:
    """Return a job on the longest fine-tuning sample, or on synthetic pretraining samples."""
    source = open_origin(find_origin(run_config.settings.checkpoints), run_config)
    if isinstance(task, FinetuneTask):
        job = create_finetuning_job(task, run_config, source, device, data_size)
        assert job.finetune_spec
        longest_sample = max(job.finetune_spec.training, key=count_tokens)
        return replace(job, finetune_spec=replace(job.finetune_spec, training=[longest_sample]))
    # Fix the global batch size, so that all candidate layouts are compared at the same size.
    batch_size = BatchSizeSchedule(run_config.settings.batch, data_size).final_size
    run_config = run_config.with_values(global_batch_size=batch_size)
    open_data = partial(_create_synthetic_corpus, run_config.settings, source, directory)
    return create_pretraining_job(run_config, source, device, data_size, open_data)


def _get_memory_bytes(config: LayoutCheckConfig, device: torch.device) -> float:
    if config.device_memory:
        return config.device_memory * GIB
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "--dry-run --device cuda found no GPU memory size to derive the micro-batch size from. "
            "Pass --device-memory or --micro-batch-size."
        )
    return get_device_memory(device)


def _create_synthetic_corpus(
    settings: Settings, source: ModelSource | None, directory: Path
) -> tuple[Tokenizer, PreparedData]:
    """Write long documents to `directory`, which yield samples of --seq-length tokens."""
    tokenizer = (
        source.tokenizer if source else load_data_tokenizer(settings.tokenizer, settings.data)
    )
    if tokenizer is None:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(_SENTENCE.split()))]
        vocab_size = settings.tokenizer.vocab_size or _DEFAULT_VOCAB_SIZE
        tokens += [f"w{index}" for index in range(len(tokens), vocab_size)]
        (directory / "vocab.txt").write_text("\n".join(tokens))
        tokenizer = load_tokenizer(TokenizerConfig(vocab_file=directory / "vocab.txt"))
    assert tokenizer
    line = replace_unknown_words(_SENTENCE, tokenizer) + "\n"
    path = directory / "text.jsonl"
    path.write_text(4 * (json.dumps({"text": line * settings.batch.seq_length}) + "\n"))
    data = DataConfig(
        train_data_path=(str(path),), data_cache_path=directory, sentence_per_line=True
    )
    corpus = prepare_data(data, settings.tokenizer, tokenizer)
    return corpus.tokenizer, corpus


def _log_plan(plan: Plan, world_size: int) -> None:
    group_size = world_size // plan.layout.pipeline_size
    rank_ranges = {
        rank: f"{rank * group_size}-{(rank + 1) * group_size - 1}" for rank in plan.ranks
    }
    stages = sorted(
        (index, rank_ranges[rank], *stage)
        for rank, cost in plan.ranks.items()
        for index, stage in cost.stages.items()
    )
    _log_table(
        ["stage", "ranks", "layers", "parameters on each rank"],
        [[index, ranks, layers or "-", f"{count:,}"] for index, ranks, layers, count in stages],
    )
    _log_table(
        ["ranks", "weights and Adam", "peak", *(f"{kind} traffic" for kind in plan.ranks[0].sent)],
        [
            [rank_ranges[rank], *map(_format_bytes, [cost.resting, cost.peak, *cost.sent.values()])]
            for rank, cost in plan.ranks.items()
        ],
    )
    logger.info(
        f"\nTraffic is the bytes that each rank sends in a step of {plan.ranks[0].micro_batches} "
        f"micro-batch(es). Pipeline idle share: {plan.idle_fraction:.1%}."
    )


def _log_layout_ranking(planner: Planner, requested: Plan, memory_gib: float) -> None:
    max_bytes = memory_gib * GIB * _USABLE_FRACTION
    outcome = "fits" if requested.peak <= max_bytes else "does not fit"
    logger.info(
        f"This layout {outcome} {_USABLE_FRACTION:.0%} of --device-memory {memory_gib:g} GiB. "
        "Searching other layouts..."
    )
    candidates = islice(planner.find_fitting_plans(max_bytes), _MAX_RANKED_LAYOUTS)
    plans = sorted(candidates, key=lambda plan: plan.seconds)
    if not plans:
        logger.info("No layout fits. Lower --micro-batch-size, or raise --world-size.")
        return
    _log_table(
        ["step time", "peak", "idle", "traffic", "layouts that fit, fastest first"],
        [
            [
                f"{plan.seconds / plans[0].seconds:.2f}x",
                _format_bytes(plan.peak),
                f"{plan.idle_fraction:.1%}",
                _format_bytes(max(sum(rank.sent.values()) for rank in plan.ranks.values())),
                _format_layout_flags(plan.layout),
            ]
            for plan in plans
        ],
    )


def _format_layout_flags(layout: ParallelConfig) -> str:
    return (
        f"--tensor-model-parallel-size {layout.tensor_size} "
        f"--pipeline-model-parallel-size {layout.pipeline_size}"
        + " --sequence-parallel" * layout.sequence_parallel
        + " --use-distributed-optimizer" * layout.use_distributed_optimizer
        + " --use-torch-fsdp2" * layout.use_torch_fsdp2
        + " --recompute-granularity full" * bool(layout.recompute_granularity)
    )


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / GIB:.2f} GiB" if byte_count >= GIB else f"{byte_count / 2**20:.2f} MiB"


def _log_table(titles: list[str], rows: list[list[Any]]) -> None:
    cells = [titles, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:<{width}}}" for width in widths)
    logger.info("\n" + "\n".join(template.format(*row).rstrip() for row in cells))
