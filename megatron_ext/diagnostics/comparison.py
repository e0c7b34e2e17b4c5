"""Compares a parallel layout's losses and gradients with those of a single process."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.base.training_config import PrecisionConfig
from megatron_ext.data.samples import Samples
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import get_local_region
from megatron_ext.training.task import Job
from megatron_ext.training.trainer import StepResult, Trainer, create_loader
from megatron_ext.utils.errors import UserError

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# A gradient below this fraction of the model's largest, such as a key bias's, is mostly rounding
# error, so its error is measured relative to that floor.
_NEGLIGIBLE_GRADIENT_RATIO = 1e-3
# When a gradient's terms cancel, half-precision rounding alone exceeds the tolerance. The layout's
# error may then be this multiple of the single process's own error against fp32.
_ROUNDING_ERROR_FACTOR = 4


@dataclass(frozen=True)
class StepErrors:
    """The errors of one training step against the single-process reference.

    Attributes:
        loss: Largest error of any loss; absolute below 1 and relative above.
        norm: Error of the global gradient norm; absolute below 1 and relative above.
        gradients: Error of each parameter's gradient, relative to its largest element.
    """

    loss: float
    norm: float
    gradients: dict[str, float]

    @property
    def max_error(self) -> float:
        return max(self.loss, self.norm, *self.gradients.values())


def to_single_process_job(job: Job, global_batch_size: int) -> Job:
    """Return `job` without parallelism, on the same device type and with `global_batch_size`."""
    batch = replace(job.settings.batch, global_batch_size=global_batch_size)
    parallel = ParallelConfig(device=job.settings.parallel.device)
    return job.with_settings(batch=batch, parallel=parallel)


def to_fp32_job(job: Job) -> Job:
    """Return `job` with fp32 precision."""
    return job.with_settings(precision=PrecisionConfig())


def halve_hidden_size(model: ModelConfig, tensor_size: int) -> ModelConfig:
    """Return `model` with half its hidden size.

    The layer and head counts are kept, so that every stage and shard of the layout still exists.

    Args:
        model: The config to reduce.
        tensor_size: Tensor-parallel size, which must divide the new MLP size.
    """
    if model.hidden_size < 32:
        raise UserError(
            f"The model does not fit in one process even at --hidden-size {model.hidden_size}. "
            "Lower --micro-batch-size or --seq-length for this check, or raise --device-memory."
        )
    return replace(
        model,
        hidden_size=model.hidden_size // 2,
        ffn_hidden_size=max(1, model.mlp_size // (2 * tensor_size)) * tensor_size,
        kv_channels=min(model.head_size, max(1, model.head_size // 32) * 16),
    )


def compare_with_single_process(
    trainer: Trainer, samples: Samples, step_count: int
) -> Iterator[StepErrors]:
    """Train for `step_count` steps, and yield each step's errors against a single process.

    The reference runs on rank 0 and receives the layout's weights before every step. If the two
    trained independently, Adam would amplify rounding errors beyond the tolerance. All ranks must
    call this function.
    """
    mesh = trainer.mesh
    references = []
    if mesh.rank == 0:
        job = to_single_process_job(trainer.job, trainer.sizes.final_size)
        jobs = [job] if job.settings.precision.dtype_name == "float32" else [job, to_fp32_job(job)]
        references = [
            Trainer(
                reference_job,
                trainer.task,
                Mesh(reference_job.settings.parallel, single_process=True),
            )
            for reference_job in jobs
        ]
    for participant in (trainer, *references):
        _disable_dropout_modules(participant)
    for step in islice(trainer.sizes.iterate_steps(0, 0), step_count):
        result = _compute_gradients(trainer, samples, step)
        differences = None
        with mesh.allow_long_work():
            if references:
                _copy_weights_to_references(references, trainer)
                expected, *_ = [
                    _compute_gradients(reference, samples, step) for reference in references
                ]
                errors = (result.values - expected.values) / expected.values.abs().clamp_min(1)
                gradients = _compute_gradient_differences(trainer, references[0], references[-1])
                differences = StepErrors(
                    _compute_max_abs(errors[1:]), _compute_max_abs(errors[:1]), gradients
                )
            else:  # the other ranks participate in rank 0's gather collectives
                list(_gather_shards(trainer, "values"))
                list(_gather_shards(trainer, "grad"))
        yield mesh.broadcast_object(differences)
        trainer.apply_update(result)


def _compute_gradients(trainer: Trainer, samples: Samples, step: tuple[int, range]) -> StepResult:
    batches = create_loader(trainer, samples)[step]
    scaler = trainer.progress.loss_scale
    scaler.value = min(scaler.value, 2.0**16)
    while True:
        trainer.weights.zero_grad()
        result = trainer.compute_gradients(batches)
        if not result.skipped or scaler.value <= 1:
            return result
        scaler.value /= 4  # the fp16 gradients overflowed; retry with a lower loss scale


def _gather_shards(
    trainer: Trainer, attribute: str
) -> Iterator[tuple[str, tuple[slice, ...], Tensor]]:
    """Yield, on rank 0, every rank's shard of each weight or gradient, including replicas."""
    weights = trainer.weights.trained if attribute == "grad" else trainer.weights.all
    local_shards = [
        (weight.name, get_local_region(weight.main_param), getattr(weight, attribute).cpu().numpy())
        for weight in weights
    ]
    for shards in trainer.mesh.gather_objects(local_shards):
        yield from ((name, region, torch.from_numpy(array)) for name, region, array in shards)


def _copy_weights_to_references(references: list[Trainer], trainer: Trainer) -> None:
    full_weights = {weight.name: weight for weight in references[0].weights.all}
    missing = set(full_weights)
    for name, region, values in _gather_shards(trainer, "values"):
        if name not in full_weights or full_weights[name].values[region].shape != values.shape:
            raise UserError(
                f"Parameter {name} is missing from the single-process model, "
                "or has a different shape there."
            )
        full_weights[name].values[region] = values
        missing.discard(name)
    if missing:
        raise UserError(f"No pipeline stage has these parameters: {', '.join(sorted(missing))}.")
    for reference in references:
        for weight in reference.weights.all:
            weight.values.copy_(full_weights[weight.name].values)
        reference.weights.copy_main_params_to_model_params()


def _compute_gradient_differences(
    trainer: Trainer, reference: Trainer, fp32_reference: Trainer
) -> dict[str, float]:
    tolerance = TOLERANCES[reference.job.settings.precision.dtype_name]
    expected = {
        weight.name: weight.grad.cpu() / _get_loss_scale(reference)
        for weight in reference.weights.trained
    }
    floor = max(_NEGLIGIBLE_GRADIENT_RATIO * max(map(_compute_max_abs, expected.values())), 1e-30)
    magnitudes = {}
    for weight in fp32_reference.weights.trained:
        rounding_error = _compute_max_abs(expected[weight.name] - weight.grad.cpu())
        magnitudes[weight.name] = max(
            _compute_max_abs(weight.grad),
            floor,
            _ROUNDING_ERROR_FACTOR * rounding_error / tolerance,
        )
    differences = dict.fromkeys(expected, 0.0)
    for name, region, grad in _gather_shards(trainer, "grad"):
        error = (grad / _get_loss_scale(trainer) - expected[name][region]) / magnitudes[name]
        differences[name] = max(differences[name], _compute_max_abs(error))
    return differences


def _get_loss_scale(trainer: Trainer) -> float:
    return trainer.progress.loss_scale.value


def _compute_max_abs(values: Tensor) -> float:
    """Return the largest magnitude in `values`. NaN maps to infinity so `max` selects it."""
    if not values.numel():
        return 0.0
    return torch.nan_to_num(values.abs().max(), nan=math.inf, posinf=math.inf).item()


def _disable_dropout_modules(trainer: Trainer) -> None:
    """Disable a custom model's `nn.Dropout` modules, which the dropout flags do not control."""
    for stage_module in trainer.modules:
        for module in stage_module.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
