"""Entry points for the edge and the server of `split-finetune`."""

import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, cast

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.finetune_config import ClassifierConfig
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.inference_config import NetworkConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.base.split_config import SplitConfig
from megatron_ext.checkpoint import ModelSource, open_model
from megatron_ext.checkpoint.formats.native import open_native
from megatron_ext.checkpoint.lazy_tensor import fingerprint_weights
from megatron_ext.checkpoint.split_run import EDGE, SERVER
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.split.checkpoints import (
    EdgeCheckpoints,
    ServerCheckpoints,
    resolve_finetune_flag,
    resolve_side_directories,
)
from megatron_ext.split.edge_trainer import IN_FLIGHT, EdgeTrainer
from megatron_ext.split.low_rank import initialize_projection
from megatron_ext.split.model import SplitClassifier
from megatron_ext.split.plan import SplitPlan
from megatron_ext.split.server import Server
from megatron_ext.split.side_task import SideTask
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.training.jobs import NO_MODEL_MESSAGE, create_finetuning_job
from megatron_ext.training.loop import train
from megatron_ext.training.monitoring.console import guard_console
from megatron_ext.training.resuming import find_origin, select_start_state
from megatron_ext.training.run_description import write_run_description
from megatron_ext.training.startup import log_finetuning_summary
from megatron_ext.training.stopping import StopMonitor
from megatron_ext.training.task import Job
from megatron_ext.training.trainer import Trainer
from megatron_ext.transport.channel import Peers
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

# More micro-batches would increase edge-server overlap, but each adds a pass over all weights.
_MIN_MICRO_BATCHES = 3
# Fields that the server copies from the edge. If only one side restored its optimizer state, the
# two sides would use different loss scales.
_FIELDS_FROM_EDGE = ("pretrained_checkpoint", "no_load_optim", "no_save_optim")


@guard_console()
def run_edge(
    run_config: RunConfig, network: NetworkConfig, config: ClassifierConfig, split: SplitConfig
) -> Trainer:
    """Run rank 0, which reads the data, holds the first blocks and drives the training loop."""
    start_time = time.monotonic()
    mesh = Mesh(run_config.settings.parallel, single_process=True)
    task = SideTask(config, EDGE, split.split_layer)
    # The edge's error messages may quote a label or a text, so they are not sent to the server.
    with _connect_peers(mesh, network, redacts_errors=True) as peers:
        server = peers[1]
        run_config, source = _open_source(run_config, EDGE, peers)
        split.apply_to_model(source.config)  # rejects invalid flags before the data is read
        run_config = run_config.with_values(min_micro_batches=_MIN_MICRO_BATCHES)
        job = create_finetuning_job(task, run_config, source, mesh.device, data_size=1)
        assert job.finetune_spec
        bits = {"split_bits": split.split_bits, "split_gradient_bits": split.gradient_bits}
        spec = replace(job.finetune_spec, resume_settings=job.finetune_spec.resume_settings | bits)
        job = replace(job, model=split.apply_to_model(job.model), finetune_spec=spec)
        log_finetuning_summary(job, data_size=1)
        plan = SplitPlan.create_and_send(job, split, source, server)
        trainer = EdgeTrainer(job, task, mesh, split, server)
        model = cast(SplitClassifier, trainer.modules[0].model)
        side_source = plan.select_side_weights(source, model)
        checkpoints = EdgeCheckpoints(trainer, side_source, plan.marker, server)
        if job.model.cut != source.config.cut:
            initialize_projection(trainer, source, server)
        write_run_description(run_config, trainer)
        train(
            trainer,
            task.dataset_provider(job),
            checkpoints,
            start_time,
            trainer.read_traffic,
            remote_device_count=1,
        )
        server.send(header=["end"])
        trainer.log_total_traffic()
    return trainer


@guard_console()
def run_server(run_config: RunConfig, network: NetworkConfig) -> Trainer:
    """Run rank 1, which holds the last blocks and executes the commands that the edge sends."""
    start_time = time.monotonic()
    mesh = Mesh(run_config.settings.parallel, single_process=True)
    # The stop monitor outlives the connection, so that it closes cleanly after Ctrl-C.
    with (
        ExitStack() as outer_stack,
        _connect_peers(mesh, network) as peers,
    ):
        edge = peers[0]
        run_config, source = _open_source(run_config, SERVER, peers)
        plan = SplitPlan.receive_from_edge(source, edge)
        settings = _apply_plan(run_config, plan).settings
        job = Job(settings, plan.model, cast(Tokenizer, None), mesh.device)
        trainer = Trainer(job, SideTask(ClassifierConfig(), SERVER, plan.marker.layer), mesh)
        model = cast(SplitClassifier, trainer.modules[0].model)
        checkpoints = ServerCheckpoints(
            trainer, plan.select_side_weights(source, model), plan.marker
        )
        if job.model.cut != source.config.cut:
            initialize_projection(trainer, source, edge)
        write_run_description(run_config, trainer, pins_defaults=False)  # The edge has them.
        saves = settings.checkpoints.save is not None
        stopping = replace(settings.stopping, exit_interval=None)  # the edge counts the steps
        stop_monitor = outer_stack.enter_context(StopMonitor(stopping, mesh, start_time, saves))
        with checkpoints:
            Server(trainer, checkpoints, plan.split, edge).serve_commands(stop_monitor)
    return trainer


def _connect_peers(mesh: Mesh, network: NetworkConfig, redacts_errors: bool = False) -> Peers:
    return Peers(
        mesh.device,
        mesh.timeout,
        network.interface,
        network.secret_file,
        max_in_flight=2 * IN_FLIGHT,  # a forward and a backward message for each micro-batch
        redacts_errors=redacts_errors,
    )


def _apply_plan(run_config: RunConfig, plan: SplitPlan) -> RunConfig:
    """Return `run_config` with the settings of `plan`, and log the overridden explicit flags."""
    settings = run_config.settings
    # The server may compute in bf16 while the edge computes in fp32.
    uses_bf16 = plan.shared_settings["bf16"] or (
        settings.precision.bf16 and not plan.shared_settings["fp16"]
    )
    planned_settings = plan.shared_settings | {"bf16": uses_bf16}
    planned = planned_settings | asdict(plan.model) | asdict(plan.split)
    requested = {**run_config.model_overrides, **vars(run_config.script_flags)}
    for group in (settings.batch, settings.optimizer, settings.precision, settings.logging):
        values = serialize_config(group)
        requested |= {name: values[name] for name in values if run_config.is_explicit(name)}
    if overruled := [
        name for name, value in requested.items() if planned.get(name, value) != value
    ]:
        flag_names = ", ".join(map(format_flag_name, overruled))
        logger.info(f"The edge's plan overrules {flag_names}.", extra=ANY_RANK)
    return run_config.with_values(**planned_settings)


def _open_source(run_config: RunConfig, side: str, peers: Peers) -> tuple[RunConfig, ModelSource]:
    """Return `run_config` with this side's directories, and the model that it starts from."""
    peers.check_versions()
    peer = peers[1 - peers.rank]
    config = resolve_finetune_flag(run_config.settings.checkpoints)
    peer_fields = peer.exchange_header({name: getattr(config, name) for name in _FIELDS_FROM_EDGE})
    uses_edge_model_name = side == SERVER and not config.pretrained_checkpoint
    if side == SERVER:
        model_name = config.pretrained_checkpoint or peer_fields["pretrained_checkpoint"]
        config = replace(config, **peer_fields | {"pretrained_checkpoint": model_name})
    config = resolve_side_directories(config, side, peer)
    run_config = replace(run_config, settings=replace(run_config.settings, checkpoints=config))
    origin = find_origin(config)
    tokenizer = run_config.settings.tokenizer
    if origin.resumes:
        source = open_native(cast(Any, origin.model))
        source = replace(source, parses_special_tokens=tokenizer.parse_special_tokens)
    elif origin.model:
        try:
            source = open_model(origin.model, tokenizer, run_config.model_overrides)
        except UserError as error:
            hint = (
                " The edge sent this model name. Pass the server its own --pretrained-checkpoint."
            )
            raise UserError(f"{error}{hint if uses_edge_model_name else ''}") from None
        identity = repr(source.config) + fingerprint_weights(source.weights)
        peers.check_ranks_agree(
            identity, source.name, "opened different models", "--pretrained-checkpoint"
        )
    else:
        raise UserError(NO_MODEL_MESSAGE)
    return run_config, select_start_state(source, origin, config)
