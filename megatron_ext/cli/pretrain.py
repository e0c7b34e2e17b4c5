"""`pretrain()`, and the command line of the pretraining commands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.base.config_values import build_config
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.objective_config import ObjectiveConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.cli import demo
from megatron_ext.cli.dispatch import run_task
from megatron_ext.cli.failures import report_failures
from megatron_ext.cli.parsing import Parser
from megatron_ext.cli.recipe import loads_model, with_fast_recipe
from megatron_ext.cli.stored_flags import add_stored_flags
from megatron_ext.cli.training_flags import AddFlags, build_run_config, parse_training_flags
from megatron_ext.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_ext.training.task import Task
    from megatron_ext.training.trainer import Trainer

# A command line that lacks one of these groups takes its other flags from the --load run.
_REQUIRED_FLAGS = (
    ("--seq-length",),
    ("--lr", "--recipe"),
    ("--train-iters", "--train-samples"),
    ("--global-batch-size", "--micro-batch-size", "--step-batch-size-schedule"),
)
_MODEL_SIZE_FLAGS = ("--num-layers", "--hidden-size", "--num-attention-heads")


def pretrain(
    dataset_provider: Callable[..., Any],
    model_provider: Callable[..., Any],
    get_batch: Callable[..., Any],
    forward_step: Callable[..., Any],
    *,
    add_flags: AddFlags | None = None,
    encoder_decoder: bool = False,
    replayable: bool = False,
    compute_global_losses: Callable[..., Any] | None = None,
    argv: Sequence[str] | None = None,
) -> Trainer:
    """Parse the command line, and pretrain the task defined by the four callbacks.

    Args:
        dataset_provider: See `Task.dataset_provider`.
        model_provider: See `Task.model_provider`.
        get_batch: See `Task.get_batch`.
        forward_step: See `Task.forward_step`.
        add_flags: Callback that adds script flags to the parser. `job.flags` holds their values.
        encoder_decoder: Whether to add pretrain-glm's flags, and their modules and tokens.
        replayable: See `Task.replayable`.
        compute_global_losses: See `Task.compute_global_losses`.
        argv: The command line. The default is `sys.argv`.

    Returns:
        This rank's trainer, which holds the trained weights.
    """
    with report_failures():
        run_config = parse_pretraining_flags("pretrain", argv, add_flags, encoder_decoder)
        from megatron_ext.training.task import ProviderTask

        providers = dataset_provider, model_provider, get_batch, forward_step
        task = ProviderTask(*providers, replayable, compute_global_losses)
        return run_pretraining(task, run_config)


def parse_pretraining_flags(
    command: str,
    argv: Sequence[str] | None,
    add_flags: AddFlags | None = None,
    encoder_decoder: bool = False,
    objective: str | None = None,
) -> RunConfig:
    """Parse and validate a pretraining command line, without importing torch.

    `command` is the name in the usage line, and `objective` is the only --objective that it
    accepts, if set. `pretrain` describes the other arguments.
    """
    description = "Pretrain with tensor, pipeline and data parallelism."
    parser = Parser(command, description, **{"objective": objective} if objective else {})
    parser.add_inherited_flags = partial(add_stored_flags, parser, required_flags=_REQUIRED_FLAGS)
    parser.add_argument(
        "--demo", action="store_true", help="Train a small model on a built-in corpus"
    )
    parser.add_argument(
        "--recipe",
        choices=["fast"],
        help="Preset the architecture, optimizer and schedules that reach a given loss soonest; "
        "explicit flags take precedence",
    )
    configs = {"objective": ObjectiveConfig} if encoder_decoder else {}
    arguments, script_flags = parse_training_flags(parser, argv, configs, add_flags)
    if encoder_decoder:
        arguments.setdefault("objective", objective or ObjectiveConfig.objective)
    if objective and arguments["objective"] != objective:
        raise UserError(f"--objective {arguments['objective']} requires pretrain-glm.")
    if script_flags.demo:
        arguments = demo.with_demo_preset(arguments)
    if script_flags.recipe:
        arguments = with_fast_recipe(arguments)
    # With a global batch size, start-up chooses the micro-batch size from the device's memory.
    has_global_size = arguments.keys() & {"global_batch_size", "step_batch_size_schedule"}
    placeholders = {"micro_batch_size": 1} if has_global_size else {}
    if arguments.get("skip_train"):  # no step is trained, so these flags are not required
        placeholders |= {"lr": 1} | ({} if "train_samples" in arguments else {"train_iters": 1})
    _check_required_flags(arguments, placeholders, has_recipe=bool(script_flags.recipe))
    run_config = build_run_config(arguments, placeholders, script_flags)
    if encoder_decoder:
        return _add_objective(run_config, arguments)
    if decoder_fields := arguments.keys() & {"decoder_num_layers", "decoder_seq_length"}:
        raise UserError(
            f"{format_flag_name(min(decoder_fields))} requires pretrain-glm; BERT has no decoder."
        )
    return run_config


def _check_required_flags(
    arguments: Mapping[str, Any], placeholders: Mapping[str, Any], has_recipe: bool
) -> None:
    """If a training flag is missing, raise one `UserError` that lists every missing flag."""
    present = {format_flag_name(name) for name in (*arguments, *placeholders)}
    missing = [group[0] for group in _REQUIRED_FLAGS if not present.intersection(group)]
    if not missing:
        return
    if not loads_model(build_config(CheckpointConfig, arguments)):
        if has_recipe:  # which derives --lr from --hidden-size
            missing = [name for name in missing if name != "--lr"]
        missing += [name for name in _MODEL_SIZE_FLAGS if name not in present]
    raise UserError(
        f"Missing {', '.join(missing) or 'a positive --hidden-size'}. --help starts with a "
        "complete example."
    )


def _add_objective(run_config: RunConfig, arguments: Mapping[str, Any]) -> RunConfig:
    if arguments.get("decoder_num_layers") == 0 or "bert_no_binary_head" in arguments:
        raise UserError(
            "To omit the decoder or the sentence-order head, pass --decoder-loss-weight 0 "
            "or --sop-loss-weight 0."
        )
    objective = build_config(ObjectiveConfig, arguments)
    settings = replace(run_config.settings, objective=objective)
    decoder_length = objective.get_default_decoder_length(settings.batch.seq_length)
    return replace(run_config, settings=settings).with_defaults(decoder_seq_length=decoder_length)


def run_pretraining(task: Task, run_config: RunConfig) -> Trainer:
    """Run `task`. After a BERT --demo run, print the predictions for `demo.SENTENCES`."""
    trainer = run_task(task, run_config)
    from megatron_ext.training.sample_display import can_display_samples, fill_masks

    is_bert_demo = run_config.script_flags.demo and not run_config.settings.objective
    if is_bert_demo and can_display_samples(trainer):
        fill_masks(trainer, demo.SENTENCES)
    return trainer
