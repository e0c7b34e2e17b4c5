"""Running a model forward on samples in any layout, without training it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.base.finetune_config import MICRO_BATCH_TOKENS
from megatron_ext.base.load_config import QuantizableLoadConfig
from megatron_ext.base.settings import Settings
from megatron_ext.base.training_config import BatchConfig, OptimizerConfig, PrecisionConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.saver import CheckpointGroup
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.packing import PackedBatch
from megatron_ext.data.samples import Sample
from megatron_ext.inference import check_int8_support, prepare_for_inference
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.training.checkpointing import gather_parameter_shapes, get_main_params
from megatron_ext.training.evaluation import compute_mean_losses
from megatron_ext.training.task import Job, Task
from megatron_ext.training.trainer import Trainer

# An output row is for a sample, a token, or one of a sample's `masked_positions`.
OutputLevel = Literal["sample", "token", "position"]

_OUTPUT_ROWS = "output_rows"  # a key of a sample and of `PackedBatch.extras`
_BATCH_SIZE = 256  # number of samples that are partitioned into micro-batches together
_CPU_MICRO_BATCH_TOKENS = 2048  # larger activations do not fit a CPU's cache


def create_frozen_trainer(
    task: Task,
    source: ModelSource,
    config: QuantizableLoadConfig,
    mesh: Mesh,
    max_length: int,
    max_decoder_length: int | None = None,
    unused_heads: Collection[str] = (),
) -> Trainer:
    """Return a trainer without an optimizer, whose model is loaded and prepared for inference.

    Args:
        task: The task that builds the model and its batches.
        source: The model's config, tokenizer and weights.
        config: The precision.
        mesh: The ranks that hold the model.
        max_length: The maximum number of tokens in a sample.
        max_decoder_length: The same for the decoder, or None for an encoder.
        unused_heads: The modules of `source` that the task's model lacks.
    """
    if config.int8:
        check_int8_support(mesh.device, mesh.config.tensor_size)
    mesh.config.check_model(source.config)
    settings = _create_settings(config, mesh, max_length, max_decoder_length)
    job = Job(settings, source.config, source.tokenizer, mesh.device)
    trainer = Trainer(job, task, mesh, is_frozen=True)
    group = CheckpointGroup(mesh)
    source.check_shapes(gather_parameter_shapes(trainer, group), unused_heads)
    group.all_gather_result(lambda: source.fill(get_main_params(trainer)))
    trainer.weights.copy_main_params_to_model_params()
    trainer.weights.all.clear()  # frees each weight that is replaced below
    for module in trainer.modules:
        prepare_for_inference(module.model, int8=config.int8)
    return trainer


def count_output_rows(sample: Sample, level: OutputLevel) -> int:
    """Return the number of rows that `gather_head_outputs` returns for `sample`."""
    if level == "sample":
        return 1
    return len(sample["tokens" if level == "token" else "masked_positions"])


def gather_head_outputs(
    trainer: Trainer,
    samples: Sequence[Sample],
    level: OutputLevel,
    run_head: Callable[[Any, Tensor, Any], tuple[Tensor, dict[str, Tensor]]],
) -> tuple[dict[str, float], Tensor]:
    """Run the model on `samples`, which must not be empty. All ranks must call it.

    Args:
        trainer: The model, and the task whose `get_batch` packs the samples.
        samples: The inputs, in the order of the result.
        level: What each output row is for.
        run_head: Maps the last stage's model, hidden states and batch to the [rows, outputs]
            tensor, with padding rows, and the summed losses.

    Returns:
        The mean losses, and the fp32 output rows of all samples in order, on the CPU.
    """
    mesh = trainer.mesh
    offsets = np.cumsum([0, *(count_output_rows(sample, level) for sample in samples)])
    indexed_samples: list[Sample] = [
        {**sample, _OUTPUT_ROWS: np.arange(start, stop)}
        for sample, start, stop in zip(samples, offsets[:-1], offsets[1:], strict=True)
    ]
    # On a CPU, adjacent samples of equal length share one attention call.
    indexed_samples.sort(key=lambda sample: len(sample["tokens"]))
    parts: list[tuple[Tensor, Tensor]] = []  # each micro-batch's row indices and outputs

    def get_batch(job: Job, batch_samples: Sequence[Sample]) -> PackedBatch:
        batch = trainer.task.get_batch(job, batch_samples)
        rows = [np.asarray(sample[_OUTPUT_ROWS]) for sample in batch_samples]
        if level == "token":
            batch.extras[_OUTPUT_ROWS] = job.packer.per_token(rows, fill=-1)
        elif level == "position":
            batch.extras[_OUTPUT_ROWS] = job.packer.per_target(rows, fill=-1)
        else:
            batch.extras[_OUTPUT_ROWS] = job.packer.per_sample([row[0] for row in rows], fill=-1)
        return batch

    def forward_step(
        job: Job, model: Any, batch: PackedBatch, received: Tensor | None
    ) -> Tensor | dict[str, Tensor]:
        hidden = model(batch, received)
        if not model.stage.is_last:
            return hidden
        outputs, batch_losses = run_head(model, hidden, batch)
        if model.stage.tensor.rank == 0:
            parts.append((batch.extras[_OUTPUT_ROWS], outputs))
        return batch_losses

    losses = compute_mean_losses(
        trainer, EpochSamples(indexed_samples), len(samples), forward_step, get_batch
    )
    # Only the last stage has the output width. Data rank 0 always has a micro-batch.
    (width,) = mesh.all_reduce_on_host(
        [parts[0][1].shape[1] if parts and not mesh.data_rank else 0]
    )
    gathered = torch.zeros(offsets[-1] + 1, width, device=mesh.device)
    for rows, outputs in parts:
        gathered[rows] = outputs.float()  # padding has the index -1: the extra last row
    return losses, mesh.all_reduce_on_device(gathered)[:-1].cpu()


def _create_settings(
    config: QuantizableLoadConfig, mesh: Mesh, max_length: int, max_decoder_length: int | None
) -> Settings:
    """Return the settings of a job that runs no training step."""
    batch = BatchConfig(
        seq_length=max_length,
        decoder_seq_length=max_decoder_length,
        micro_batch_size=1,
        global_batch_size=_BATCH_SIZE,
        epoch_samples=_BATCH_SIZE,  # allows a batch size not divisible by the rank count
        train_iters=1,
        num_workers=0,
    )
    token_count = _CPU_MICRO_BATCH_TOKENS if mesh.device.type == "cpu" else MICRO_BATCH_TOKENS
    return Settings(
        data=DataConfig(),
        tokenizer=TokenizerConfig(),
        batch=replace(batch, micro_batch_size=max(1, token_count // batch.sample_tokens)),
        optimizer=OptimizerConfig(lr=0.0),
        precision=PrecisionConfig(bf16=config.bf16, fp16=config.fp16),
        parallel=mesh.config,
    )
