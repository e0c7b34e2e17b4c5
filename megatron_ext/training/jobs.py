"""Resolving a `RunConfig` against the model and the data, into a `Job`."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from megatron_ext.base.config_values import build_config
from megatron_ext.base.finetune_config import MICRO_BATCH_TOKENS
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.base.settings import Settings
from megatron_ext.checkpoint import ModelSource, open_model
from megatron_ext.data.indexed.corpus import PreparedData
from megatron_ext.data.pretraining.objectives import add_objective_tokens, get_decoder_boundary_ids
from megatron_ext.data.pretraining.templates import apply_pretraining_template
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.training.finetune_task import SEQUENCE_LENGTHS, FinetuneTask, TaskInputs
from megatron_ext.training.resuming import Origin, select_start_state
from megatron_ext.training.task import FinetuneSpec, Job
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

NO_MODEL_MESSAGE = "--load holds no checkpoint yet. Pass a model as --pretrained-checkpoint."
_NEVER = 2**62  # a step interval that no run reaches
# The lowest values that --seq-length and --decoder-seq-length accept.
_MIN_SEQ_LENGTH = 5
_MIN_DECODER_SEQ_LENGTH = 3


def open_origin(origin: Origin, run_config: RunConfig) -> ModelSource | None:
    """Open the model that a run starts from. Returns None for a run with random weights."""
    if origin.model is None:
        return None
    settings = run_config.settings
    source = open_model(
        origin.model,
        settings.tokenizer,
        run_config.model_overrides,
        allows_extension=not origin.resumes,
    )
    if source.cache_problem:
        logger.warning(f"{source.cache_problem} This run's checkpoints will lack those settings.")
    return select_start_state(source, origin, settings.checkpoints)


def create_pretraining_job(
    run_config: RunConfig,
    source: ModelSource | None,
    device: torch.device,
    data_size: int,
    open_data: Callable[[], tuple[Tokenizer, PreparedData | None]],
) -> Job:
    """Resolve the model's config and the tokenizer.

    Args:
        run_config: The parsed command line.
        source: The model to start from, or None for random weights.
        device: The device that the job runs on.
        data_size: The number of data-parallel ranks.
        open_data: Returns the corpus and its tokenizer.
    """
    data = run_config.settings.data
    if data.final_mask_prob is not None and not data.mask_prob_decay_samples:
        sample_count = BatchSizeSchedule(run_config.settings.batch, data_size).count_run_samples()
        run_config = run_config.with_values(mask_prob_decay_samples=sample_count)
    settings = run_config.settings
    if source:  # validated before the data is opened, which may take hours
        tokenizer = add_objective_tokens(source.tokenizer, settings)
        settings = _inherit_start_token(settings, source, tokenizer)
        model = _adapt_loaded_config(source, run_config, tokenizer.vocab_size)
        _, corpus = open_data()
    else:
        tokenizer, corpus = open_data()
        tokenizer = add_objective_tokens(tokenizer, settings)
        model = build_model_config(run_config, tokenizer.vocab_size)
    tokenizer = apply_pretraining_template(tokenizer, model)
    return Job(settings, model, tokenizer, device, corpus, run_config.script_flags)


def _inherit_start_token(settings: Settings, source: ModelSource, tokenizer: Tokenizer) -> Settings:
    """Return `settings` with the start token that the decoder of `source` was trained with."""
    if not (settings.objective and source.config.decoder_num_layers):
        return settings
    generation_config = source.generation_config
    start_id = generation_config.get(
        "decoder_start_token_id", generation_config.get("bos_token_id")
    )
    if start_id in (None, get_decoder_boundary_ids(tokenizer)[0]):
        return settings
    if not (isinstance(start_id, int) and 0 <= start_id < source.config.vocab_size):
        raise UserError(
            f"{source.name} has the decoder_start_token_id {start_id}. Set it to one token id "
            f"below {source.config.vocab_size}."
        )
    return replace(settings, objective=replace(settings.objective, decoder_start_token_id=start_id))


def create_finetuning_job(
    task: FinetuneTask[Any],
    run_config: RunConfig,
    source: ModelSource | None,
    device: torch.device,
    data_size: int,
) -> Job:
    """Read the data, and resolve the sequence lengths, batch sizes and run length from it.

    Args:
        task: The task, which reads the record files.
        run_config: The parsed command line.
        source: The pretrained model, or the checkpoint to resume.
        device: The device that the job runs on.
        data_size: The number of data-parallel ranks.
    """
    if source is None:
        raise UserError(NO_MODEL_MESSAGE)
    if source.run and "train_data" not in source.run.settings:
        raise UserError(
            f"--load {source.name} is not a fine-tuning run. Pass it as --pretrained-checkpoint."
        )
    batch = run_config.settings.batch
    batch_size = task.config.default_batch_size
    if run_config.is_explicit("micro_batch_size"):  # as in Megatron
        batch_size = batch.micro_batch_size * data_size
    run_config = run_config.with_defaults(global_batch_size=batch_size).with_values(
        max_length=batch.seq_length if run_config.is_explicit("seq_length") else None,
        max_decoder_length=batch.decoder_seq_length,
    )
    assert run_config.settings.finetuning
    inputs = _create_task_inputs(run_config, source)
    spec = task.prepare(inputs, run_config.settings.finetuning.train_data)
    run_config = run_config.with_defaults(lr=spec.default_lr or task.config.default_lr)
    if spec.default_epochs:
        run_config = run_config.with_defaults(epochs=spec.default_epochs)
    settings = _apply_data_defaults(run_config, spec, data_size).settings
    model = source.apply_overrides(run_config.model_overrides.with_values(**spec.model_overrides))
    check_model_config(model, settings, source.name)
    return Job(settings, model, source.tokenizer, device, None, run_config.script_flags, spec)


def _create_task_inputs(run_config: RunConfig, source: ModelSource) -> TaskInputs:
    settings = run_config.settings
    finetuning = settings.finetuning
    assert finetuning and settings.batch.global_batch_size
    valid_row_count = None
    if run_config.is_explicit("eval_iters"):
        valid_row_count = settings.logging.eval_iters * settings.batch.global_batch_size
    position_count = source.config.max_position_embeddings
    return TaskInputs(
        source=source,
        model_overrides=run_config.model_overrides,
        max_length=finetuning.max_length or position_count,
        max_decoder_length=finetuning.max_decoder_length or position_count,
        has_explicit_length=finetuning.max_length is not None,
        has_explicit_decoder_length=finetuning.max_decoder_length is not None,
        valid_data=finetuning.valid_data,
        valid_row_count=valid_row_count,
        skip_bad_records=settings.data.skip_bad_records,
    )


def _apply_data_defaults(run_config: RunConfig, spec: FinetuneSpec, data_size: int) -> RunConfig:
    """Resolve the fields whose defaults depend on the samples."""
    samples = list(chain(spec.training, spec.validation.samples))
    sequence_lengths = [sample.get(SEQUENCE_LENGTHS, [len(sample["tokens"])]) for sample in samples]
    seq_length = int(max(_MIN_SEQ_LENGTH, *map(max, sequence_lengths)))
    run_config = run_config.with_values(sequences_per_sample=max(map(len, sequence_lengths)))
    run_config = run_config.with_defaults(seq_length=seq_length, eval_interval=_NEVER)
    if "decoder_tokens" in samples[0]:
        lengths = (len(sample["decoder_tokens"]) for sample in samples)
        decoder_seq_length = max(_MIN_DECODER_SEQ_LENGTH, *lengths)
        run_config = run_config.with_defaults(decoder_seq_length=decoder_seq_length)
    settings = run_config.settings
    assert settings.finetuning and settings.batch.global_batch_size
    if not run_config.is_explicit("train_iters"):
        sample_count = settings.finetuning.epochs * len(spec.training)
        run_config = run_config.with_defaults(train_samples=sample_count)
    if settings.batch.sequences_per_sample > 1 and run_config.is_explicit("micro_batch_size"):
        # Such samples rarely fill their token capacity, so limit the sample count too. Memory then
        # does not grow with --global-batch-size.
        batch_size = min(settings.batch.global_batch_size, len(spec.training))
        min_count = math.ceil(batch_size / (settings.batch.micro_batch_size * data_size))
        run_config = run_config.with_values(min_micro_batches=min_count)
    rank_count = data_size * settings.parallel.pipeline_size
    micro_batch_size = min(
        math.ceil(settings.batch.global_batch_size / rank_count),
        max(1, MICRO_BATCH_TOKENS // settings.batch.sample_tokens),
    )
    run_config = run_config.with_defaults(micro_batch_size=micro_batch_size)
    return run_config.with_values(epoch_samples=len(spec.training))


def build_model_config(run_config: RunConfig, vocab_size: int) -> ModelConfig:
    """Return the validated config of a new model that the command line describes."""
    settings = run_config.settings
    _, max_length = _get_max_length(settings)
    values = {
        "max_position_embeddings": max_length,
        **run_config.model_overrides,
        "vocab_size": vocab_size,
    }
    if settings.objective:
        decoder_layer_count = values.get("decoder_num_layers", values.get("num_layers", 0))
        values |= settings.objective.get_model_fields(decoder_layer_count)
    model = build_config(ModelConfig, values)
    check_model_config(model, settings)
    return model


def _adapt_loaded_config(
    source: ModelSource, run_config: RunConfig, vocab_size: int
) -> ModelConfig:
    """Return the source's architecture with this run's dropout, heads and vocabulary size."""
    settings = run_config.settings
    stored = source.config
    overrides = run_config.model_overrides
    if settings.checkpoints.bert_binary_head and "bert_no_binary_head" not in overrides:
        overrides = overrides.with_values(bert_no_binary_head=False)
    heads: dict[str, Any] = {"no_lm_head": False, "decoder_num_layers": 0, "span_positions": False}
    if settings.objective:
        heads = settings.objective.get_model_fields(
            overrides.get("decoder_num_layers") or stored.decoder_num_layers or stored.num_layers
        )
    model = source.apply_overrides(overrides.with_values(**heads, labels=()))
    model = replace(model, vocab_size=max(stored.vocab_size, vocab_size))
    changes_head = model.bert_no_binary_head != stored.bert_no_binary_head
    if changes_head and source.run and not settings.objective:
        flag_name = "--bert-no-binary-head" if model.bert_no_binary_head else "--bert-binary-head"
        raise UserError(
            f"{flag_name} would change the architecture of {source.name}. Remove it, or add "
            "--finetune."
        )
    check_model_config(model, settings, source.name)
    return model


def check_model_config(model: ModelConfig, settings: Settings, model_name: str = "") -> None:
    """Raise a `UserError` unless `model` supports the objective, sequence length and layout.

    `model_name` is the name of a loaded model, or "" for a new model configured by flags.
    """
    fills_blanks = settings.objective and settings.objective.objective == "blank-infilling"
    if fills_blanks and model.position_embedding_type != "learned_absolute":
        raise UserError(
            "--objective blank-infilling identifies each blank by the absolute position of its "
            f"mask, which --position-embedding-type {model.position_embedding_type} does not "
            "encode. Use a model with learned_absolute positions, or --objective span-corruption."
        )
    model.check_sequence_length(*_get_max_length(settings), model_name)
    settings.parallel.check_model(model)


def _get_max_length(settings: Settings) -> tuple[str, int]:
    """Return the flag and the value of the larger of the encoder's and the decoder's length."""
    decoder_length = settings.batch.decoder_seq_length or 0
    if decoder_length > settings.batch.seq_length:
        return "--decoder-seq-length", decoder_length
    return "--seq-length", settings.batch.seq_length
