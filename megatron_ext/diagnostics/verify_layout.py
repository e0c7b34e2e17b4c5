"""`--verify-layout`: comparing a few steps in a parallel layout with one process."""

from dataclasses import replace

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.parallel_config import GIB, LayoutCheckConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.data.samples import Samples
from megatron_ext.diagnostics.comparison import (
    TOLERANCES,
    StepErrors,
    compare_with_single_process,
    halve_hidden_size,
    to_fp32_job,
    to_single_process_job,
)
from megatron_ext.diagnostics.memory_estimation import simulate_step
from megatron_ext.training.micro_batch import get_device_memory
from megatron_ext.training.resuming import find_origin
from megatron_ext.training.startup import set_up_training
from megatron_ext.training.task import Task
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)


def verify_layout(task: Task, run_config: RunConfig) -> None:
    """Raise a `UserError` unless the layout's losses and gradients match those of one process."""
    config = run_config.layout_check
    # Load only the weights of a --load checkpoint, and disable saving.
    origin = find_origin(run_config.settings.checkpoints).model
    run_config = run_config.with_values(
        save=None, load=None, finetune=False, pretrained_checkpoint=origin and str(origin)
    )
    # Disable dropout, because its masks differ between layouts.
    trainer, (samples, _, _), _ = set_up_training(task, run_config.without_dropout())
    job = trainer.job
    mesh = trainer.mesh

    with mesh.allow_long_work():
        fitting_model = _find_fitting_model(trainer, samples, config) if mesh.rank == 0 else None
    model = mesh.broadcast_object(fitting_model)
    if model != job.model:
        logger.info(
            f"One process cannot hold this model in addition to its rank's shard. Comparing it at "
            f"--hidden-size {model.hidden_size}, with the same layers, heads and layout."
        )
        del trainer
        trainer = Trainer(replace(job, model=model), task, mesh)
        trainer.weights.initialize(job.settings.batch.seed)
        trainer.weights.copy_main_params_to_model_params()

    steps = []
    precision = job.settings.precision.dtype_name
    for step in compare_with_single_process(trainer, samples, config.verify_steps):
        steps.append(step)
        if step.max_error > TOLERANCES[precision]:
            break  # in later steps the error would propagate to every gradient
    _report_differences(steps, precision)


def _find_fitting_model(
    trainer: Trainer, samples: Samples, config: LayoutCheckConfig
) -> ModelConfig:
    """Return the model config, with `hidden_size` halved until the reference fits on rank 0."""
    job = to_single_process_job(trainer.job, trainer.sizes.final_size)
    device = trainer.mesh.device
    max_bytes = (
        config.device_memory * GIB if config.device_memory else float(get_device_memory(device))
    )
    # Rank 0 holds its shard, the reference model and, in half precision, an fp32 copy.
    max_bytes /= 2 if job.settings.precision.dtype_name == "float32" else 3
    while simulate_step(to_fp32_job(job), trainer.task, samples, limit=max_bytes) is None:
        job = replace(job, model=halve_hidden_size(job.model, trainer.mesh.tensor.size))
    return job.model


def _report_differences(steps: list[StepErrors], precision: str) -> None:
    tolerance = TOLERANCES[precision]
    loss = max(step.loss for step in steps)
    norm = max(step.norm for step in steps)
    gradients = {name: max(step.gradients[name] for step in steps) for name in steps[0].gradients}
    worst = max(gradients, key=gradients.__getitem__)
    logger.info(
        f"Largest differences from one process in {len(steps)} step(s), with dropout off:\n"
        f"  loss           {loss:.1e}\n"
        f"  gradient norm  {norm:.1e}\n"
        f"  gradients      {gradients[worst]:.1e}  in {worst}"
    )
    if max(loss, norm, gradients[worst]) <= tolerance:
        logger.info(
            f"The layout matches one process, within {precision}'s tolerance of {tolerance:g}."
        )
        return
    failure_count = sum(difference > tolerance for difference in gradients.values())
    raise UserError(
        f"This layout differs from one process by more than {precision}'s tolerance of "
        f"{tolerance:g}, in {failure_count} of {len(gradients)} gradients, and differs most in "
        f"{worst}. Do not train with this layout. Disable its parallelism options one at a "
        "time to find the cause."
    )
