"""Sharded inference jobs: rendezvous, layer placement and pipeline execution.

Before the pipeline starts, the data rank sends every other rank these messages:

1. A profiling batch with the header keys `sample_count` and `max_iterations`, only if the data
   rank must compute a plan. The receiving rank replies with its `RankMeasurement`.
2. The header key `stages`, with the placement of every stage.
"""

import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.inference_config import InputConfig, PlacementConfig, ShardConfig
from megatron_ext.base.model_config import NO_OVERRIDES, ModelOverrides
from megatron_ext.edge.batching import create_micro_batches, time_batches
from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.partition.measurement import RankMeasurement, create_plan, measure_bandwidths
from megatron_ext.edge.partition.placement import (
    StagePlacement,
    create_placements,
    parse_explicit_placement,
)
from megatron_ext.edge.partition.profile_files import Profile, ProfileKey
from megatron_ext.edge.partition.profiler import (
    MAX_ITERATIONS,
    ProfilingBatch,
    get_usable_memory,
    profile_layers,
)
from megatron_ext.edge.partition.rendering import Utilization, render_plan
from megatron_ext.edge.partition.scheduler import MEGABYTE, compute_bottleneck
from megatron_ext.edge.pipeline import Pipeline, PipelineStatistics
from megatron_ext.edge.results import PredictionCounts, Report, ResultFile, Row, create_rows
from megatron_ext.edge.shards.factory import ShardedModel, open_sharded
from megatron_ext.edge.shards.unsharded import UnshardedModel
from megatron_ext.inference import check_int8_support
from megatron_ext.ops.device import choose_device
from megatron_ext.transport.channel import Peers
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger, log_on_this_rank
from megatron_ext.utils.progress import track_progress
from megatron_ext.utils.storage import fingerprint_model_files

logger = get_logger(__name__)

_DEFAULT_TIMEOUT = timedelta(minutes=10)
_SAMPLED_BATCH_COUNTS = {"text": 8, "images": 3}
_PROFILING_SECONDS = 1.5
# Profiling runs at most one iteration per this many micro-batches of input, so that it does not
# dominate a short job.
_BATCHES_PER_PROFILING_ITERATION = 25

_RowHandler = Callable[[MicroBatch, list[Row]], None]
_Runner = Callable[[Iterable[MicroBatch], _RowHandler], PipelineStatistics]


def infer(
    model: str | ShardConfig,
    inputs: Iterable[Any] | None,
    on_results: Callable[[list[Row]], None] | None,
    placement: PlacementConfig | None = None,
    input_config: InputConfig | None = None,
    *,
    tokenizer: TokenizerConfig | None = None,
    overrides: ModelOverrides = NO_OVERRIDES,
    timeout: timedelta = _DEFAULT_TIMEOUT,
    interface: str | None = None,
    secret_file: Path | None = None,
    result_file: ResultFile | None = None,
) -> Report | None:
    """Run a model on `inputs`, with its layers pipelined across the job's ranks.

    All ranks must call `infer`. Only the data rank uses `inputs`, `on_results` and `input_config`.

    Args:
        model: The model's name or path, or a config that also sets the device and dtype.
        inputs: Texts, text pairs, records or image paths; or None to read `input_config.input`.
        on_results: Called with each micro-batch's rows, in input order, on one background thread.
        placement: The assignment of layers to ranks. Default: computed by profiling the ranks.
        input_config: Options for reading, truncating and batching the inputs.
        tokenizer: Tokenizer options for a checkpoint that does not include a tokenizer.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
        timeout: Timeout for the rendezvous and for an unresponsive rank.
        interface: The network interface to use.
        secret_file: The file with the key that all ranks share. Default: the user's secret file.
        result_file: The file that `on_results` writes. Inputs that already have a row are skipped.

    Returns:
        The run's report on the data rank, and None on the other ranks.
    """
    config = model if isinstance(model, ShardConfig) else ShardConfig(load=str(model))
    placement = placement or PlacementConfig()
    device = choose_device(config.device)
    if config.int8:
        check_int8_support(device)
    if device.type == "cpu":  # By default, the tokenizer would use every core.
        os.environ.setdefault("RAYON_NUM_THREADS", str(torch.get_num_threads()))
    with Peers(
        torch.device("cpu"), timeout, interface, secret_file, may_idle=inputs is not None
    ) as peers:
        peers.check_versions()
        sharded_model = open_sharded(config.load, config.weights_file, tokenizer, overrides)
        has_plan = placement.partition or placement.schedule or placement.quant
        if isinstance(sharded_model, UnshardedModel) and (peers.world_size > 1 or has_plan):
            raise sharded_model.create_sharding_error()
        job = _InferenceJob(peers, sharded_model, config, device, placement.data_rank)
        if peers.rank != placement.data_rank:
            job.run_worker()
            return None
        if on_results is None or isinstance(inputs, str | Path):
            raise TypeError(
                "On the data rank, `inputs` must be a list or an iterator, and `on_results` a "
                "callable."
            )
        with log_on_this_rank(), result_file or nullcontext():
            return job.run_data_rank(
                placement, input_config or InputConfig(), inputs, on_results, result_file
            )


def infer_to_file(
    config: ShardConfig,
    input_config: InputConfig,
    output_path: Path | None,
    placement: PlacementConfig,
    *,
    tokenizer: TokenizerConfig | None = None,
    overrides: ModelOverrides = NO_OVERRIDES,
    timeout: timedelta = _DEFAULT_TIMEOUT,
    interface: str | None = None,
    secret_file: Path | None = None,
) -> Report | None:
    """Run `infer` on `input_config.input`, and write the rows to `output_path` as JSON Lines.

    Only the data rank requires `input_config.input` and `output_path`. See `infer` for the other
    arguments and the return value.
    """
    result_file = None
    if int(os.environ.get("RANK", 0)) == placement.data_rank:
        if input_config.input is None or output_path is None:
            missing_flag = "--input" if input_config.input is None else "--output"
            raise UserError(
                f"Missing {missing_flag}. The data rank, {placement.data_rank}, requires --input "
                "and --output. To print the rows, pass --output /dev/stdout."
            )
        settings = {
            "input flags": replace(input_config, input=None, micro_batch_size=None),
            "model flags": (
                tokenizer,
                overrides,
                replace(config, load="", device=None, memory_mb=None),
            ),
            "--weights-file": config.weights_file and fingerprint_model_files(config.weights_file),
            "--quant": placement.quant and placement,
        }
        result_file = ResultFile(output_path, input_config.input, settings)
    return infer(
        config,
        None,
        result_file.write_results if result_file else None,
        placement,
        input_config,
        tokenizer=tokenizer,
        overrides=overrides,
        timeout=timeout,
        interface=interface,
        secret_file=secret_file,
        result_file=result_file,
    )


def _run_unsharded(
    predict_rows: Callable[[MicroBatch], list[Row]],
    batches: Iterable[MicroBatch],
    on_rows: _RowHandler,
) -> PipelineStatistics:
    """Predict each of `batches` on this thread."""
    start_time = time.perf_counter()
    latencies = []
    for (batch, rows), seconds in time_batches((batch, predict_rows(batch)) for batch in batches):
        latencies.append(seconds)
        on_rows(batch, rows)
    total_seconds = time.perf_counter() - start_time
    utilization = Utilization("rank 0, the entire model", sum(latencies) / total_seconds)
    mean_latency = sum(latencies) / max(len(latencies), 1)
    return PipelineStatistics(
        total_seconds, mean_latency, max(latencies, default=0), [utilization], []
    )


class _InferenceJob:
    """Per-rank state of an inference job.

    The constructor checks that all ranks use the same `data_rank` and model fingerprint.
    """

    def __init__(
        self,
        peers: Peers,
        model: ShardedModel,
        config: ShardConfig,
        device: torch.device,
        data_rank: int,
    ) -> None:
        self._peers = peers
        self._model = model
        self._config = config
        self._device = device
        self._data_rank = data_rank
        self._dtype_name = config.dtype_name
        self._dtype = getattr(torch, config.dtype_name)
        self._other_ranks = [rank for rank in range(peers.world_size) if rank != peers.rank]
        peers.check_ranks_agree(data_rank, data_rank, "specify different data ranks", "--data-rank")
        peers.check_ranks_agree(
            model.fingerprint, model.name, "opened different models", "weights in --load"
        )
        if data_rank >= peers.world_size:
            raise UserError(
                f"--data-rank {data_rank} must be less than the world size, {peers.world_size}."
            )
        local_info = {
            "host": socket.gethostname(),
            "device": str(device),
            "dtype": config.precision_name,
            "element_bytes": self._dtype.itemsize,
        }
        self._rank_infos = peers.all_gather_json(local_info)
        devices = [(info["host"], info["device"]) for info in self._rank_infos]
        self._memory_bytes = get_usable_memory(config, device, devices.count(devices[peers.rank]))

    def run_data_rank(
        self,
        placement: PlacementConfig,
        input_config: InputConfig,
        inputs: Iterable[Any] | None,
        on_results: Callable[[list[Row]], None],
        result_file: ResultFile | None,
    ) -> Report:
        """Choose and send the placement, then run all inputs through the pipeline."""
        model = self._model
        model.reader.apply_options(input_config)
        rank_hosts = [info["host"] for info in self._rank_infos]
        stages = parse_explicit_placement(placement, model.layer_count, rank_hosts)
        input_count = self._count_inputs(input_config) if inputs is None else None
        counts = PredictionCounts()
        if result_file and input_count:
            result_file.resume_inference(model, {info["dtype"] for info in self._rank_infos})
            counts = result_file.counts
            input_count -= counts.input_count
        resumed_count = counts.input_count
        all_ranks_use_gpus = all(info["device"] != "cpu" for info in self._rank_infos)
        batches: Iterator[MicroBatch] = create_micro_batches(
            model, input_config, inputs, all_ranks_use_gpus, resumed_count
        )
        predicted_throughput = None
        if not stages:
            samples = list(islice(time_batches(batches), _SAMPLED_BATCH_COUNTS[model.modality]))
            batches = chain([batch for batch, _ in samples], batches)
            stages, predicted_throughput = self._plan_stages(placement, samples, input_count)
        for rank in self._other_ranks:
            self._peers[rank].send(header={"stages": [stage.to_json() for stage in stages]})
        run_batches = self._load_runner(stages, counts, reads_file=inputs is None)
        progress = (
            track_progress("Running", input_count, "inputs", on_any_rank=True)
            if input_count
            else nullcontext()
        )
        with progress as advance_progress:

            def handle_rows(batch: MicroBatch, rows: list[Row]) -> None:
                counts.add_batch(batch, rows)
                if rows:
                    on_results(rows)
                if advance_progress:
                    advance_progress(batch.size)

            statistics = run_batches(batches, handle_rows)
        return Report(counts, statistics, stages, predicted_throughput, resumed_count)

    def run_worker(self) -> None:
        """Profile this rank if the data rank requests it, then run the assigned stage, if any."""
        channel = self._peers[self._data_rank]
        tensors, header = channel.receive()
        if tensors:
            batch = ProfilingBatch(tensors, header["sample_count"])
            measurement, _ = self._measure_local_rank(batch, header["max_iterations"])
            header = channel.exchange_header(measurement.to_json())
        stages = [StagePlacement.from_json(record) for record in header["stages"]]
        if (shard := self._load_local_shard(stages)) is not None:
            Pipeline(self._peers, stages, self._data_rank).run_stage(shard, self._device)

    def _load_runner(
        self, stages: list[StagePlacement], counts: PredictionCounts, reads_file: bool
    ) -> _Runner:
        """Load the data rank's weights. `counts` numbers the inputs in error messages."""
        model = self._model
        if isinstance(model, UnshardedModel):
            return partial(_run_unsharded, model.load_predictor(self._config))
        shard = self._load_local_shard(stages)
        # --memory-mb limits a stage that runs one micro-batch at a time.
        reads_ahead = reads_file and not self._other_ranks and self._config.memory_mb is None
        pipeline = Pipeline(self._peers, stages, self._data_rank, reads_ahead)

        def run_batches(batches: Iterable[MicroBatch], on_rows: _RowHandler) -> PipelineStatistics:
            def handle_outputs(batch: MicroBatch, outputs: torch.Tensor) -> None:
                on_rows(batch, create_rows(model, batch, outputs, counts.input_count))

            return pipeline.run_batches(batches, handle_outputs, shard, self._device)

        return run_batches

    def _count_inputs(self, config: InputConfig) -> int:
        """Count the inputs in `config.input`, rejecting malformed records before inference."""
        if config.input is None:
            raise UserError(f"The data rank, {self._data_rank}, requires --input.")
        input_count = self._model.count_inputs(config.input, config.text_keys, config.label_key)
        if not input_count:
            raise UserError(f"--input {config.input} is empty. Pass a file with records.")
        return input_count

    def _measure_local_rank(
        self, batch: ProfilingBatch, max_iterations: int
    ) -> tuple[RankMeasurement, Profile]:
        bandwidths = measure_bandwidths(self._peers)
        key = ProfileKey(self._dtype_name, batch.micro_batch_size)
        profile = profile_layers(
            self._model,
            batch,
            key,
            self._device,
            _PROFILING_SECONDS,
            max_iterations,
            self._config.int8,
        )
        # The scheduler computes sizes in the data rank's dtype, so scale this rank's memory to it.
        dtype_ratio = self._rank_infos[self._data_rank]["element_bytes"] / self._dtype.itemsize
        memory_bytes = self._memory_bytes * dtype_ratio
        return RankMeasurement(memory_bytes, profile.layer_seconds, bandwidths), profile

    def _plan_stages(
        self,
        placement: PlacementConfig,
        samples: list[tuple[MicroBatch, float]],
        input_count: int | None,
    ) -> tuple[list[StagePlacement], float | None]:
        """Profile all ranks; return the best stages, and their predicted inputs per second.

        Args:
            placement: Placement options, which provide the --quant bit widths.
            samples: The first micro-batches, each paired with its read time in seconds.
            input_count: The total number of inputs, or None if unknown.
        """
        if not samples:
            return [StagePlacement(self._data_rank, 1, self._model.layer_count, 0)], None
        world_size = self._peers.world_size
        logger.info(f"Profiling {world_size} ranks and their links.")
        sampled_batches, read_times = zip(*samples, strict=True)
        batch = ProfilingBatch.select_median(sampled_batches)
        size = batch.micro_batch_size
        max_iterations = MAX_ITERATIONS
        if input_count:
            max_iterations = input_count // (size * _BATCHES_PER_PROFILING_ITERATION)
        header = {"sample_count": batch.equivalent_sample_count, "max_iterations": max_iterations}
        for rank in self._other_ranks:
            self._peers[rank].send(*batch.tensors, header=header)
        local_measurement, profile = self._measure_local_rank(batch, max_iterations)
        measurements = [
            local_measurement
            if rank == self._data_rank
            else RankMeasurement.from_json(self._peers[rank].receive().header)
            for rank in range(world_size)
        ]

        workload = profile.sizes.create_workload(profile.key, placement.quantization_bits[0])
        input_bytes = sum(tensor.nbytes for tensor in batch.tensors)
        workload = replace(workload, transfer_bytes=[input_bytes, *workload.transfer_bytes[1:]])
        # On a CPU, reading occupies one of the cores that the data rank's stage would use.
        is_cpu = self._device.type == "cpu"
        reading_seconds = median(read_times) / torch.get_num_threads() if is_cpu else 0
        plan = create_plan(workload, measurements, self._data_rank, reading_seconds)

        layer_ranges = [(stage.first_layer, stage.last_layer) for stage in plan]
        partition = ",".join(f"{first},{last}" for first, last in layer_ranges)
        rank_order = ",".join(stage.host for stage in plan)
        labelled_plan = [replace(stage, host=f"rank {stage.host}") for stage in plan]
        logger.info(
            f"{render_plan(labelled_plan, size)}\n"
            f"To reuse this plan, pass --partition {partition} --rank-order {rank_order}"
        )
        stages = create_placements(placement, [int(stage.host) for stage in plan], layer_ranges)
        return stages, size / compute_bottleneck(plan)

    def _load_local_shard(self, stages: list[StagePlacement]) -> torch.nn.Module | None:
        """Load the layers of this rank's stage, or return None if it has no stage."""
        for rank, first_layer, last_layer, _ in stages:
            if rank != self._peers.rank:
                continue
            layer_bytes = self._model.compute_weight_bytes(self._dtype)
            required_bytes = sum(layer_bytes[first_layer - 1 : last_layer])
            if required_bytes > self._memory_bytes:
                raise UserError(
                    f"Layers {first_layer} to {last_layer} take {required_bytes / MEGABYTE:,.1f} "
                    f"MB, but rank {rank} has {self._memory_bytes / MEGABYTE:,.1f} MB of memory "
                    "available. Assign fewer layers to this rank, add ranks, or increase its "
                    "--memory-mb."
                )
            return self._model.load_shard(
                first_layer, last_layer, self._device, self._dtype, self._config.int8
            )
        return None
