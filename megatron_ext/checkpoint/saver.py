"""Asynchronous checkpoint saving. Training blocks only while a rank copies its shards to RAM."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.checkpoint import directories
from megatron_ext.checkpoint.architecture import Architecture
from megatron_ext.checkpoint.formats.native import (
    ChunkEntry,
    TensorShard,
    write_manifest,
    write_shards,
)
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.objects import all_gather_values
from megatron_ext.parallel.shards import get_local_region, get_local_storage
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import StalledThreadError, UserError
from megatron_ext.utils.stalls import StallDetector


class CheckpointGroup:
    """A separate process group of all ranks, which the saving thread can use during training."""

    def __init__(self, mesh: Mesh) -> None:
        self.rank = mesh.rank
        self.mesh = mesh
        self._training_thread = threading.current_thread()
        timeout = max(mesh.timeout, timedelta(hours=1))  # Allows for slow disk writes.
        self._group = mesh.create_host_group(timeout) if mesh.size > 1 else None

    def all_gather_result[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` and return every rank's result. A `UserError` is raised on all ranks."""
        if self._group is None:
            return [function()]
        local_result: T | UserError
        # For the saving thread, `Saver.wait_for_writes` detects a stalled rank instead.
        is_training_thread = threading.current_thread() is self._training_thread
        with self.mesh.allow_long_work() if is_training_thread else nullcontext():
            try:
                local_result = function()
            except UserError as error:
                local_result = error
        results = all_gather_values(local_result, self._group)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results


class Saver:
    """Writes checkpoints in a background thread. Every rank must make the same calls.

    Args:
        run_directory: The directory of the `iter_*` checkpoints. It is created and locked.
        tensors: This rank's tensors by stored name. Training must update them in place.
        architecture: The model's class, config and metadata.
        tokenizer: The tokenizer to store, or None on the server of a split run.
        group: The process group for the saving thread.
    """

    def __init__(
        self,
        run_directory: Path,
        tensors: Mapping[str, Tensor],
        architecture: Architecture,
        tokenizer: Tokenizer | None,
        group: CheckpointGroup,
    ) -> None:
        self._run_directory = run_directory
        self._architecture = architecture
        self._tokenizer = tokenizer
        self._group = group
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        self._stall_detector = self._executor.submit(StallDetector).result()
        self._write_on_rank_zero(run_directory, self._prepare_run_directory)
        self._local_shards = {
            name: get_local_storage(tensors[name]) for name in self._assign_shards(tensors)
        }
        # Zeroing commits the pages now, so an out-of-memory error occurs at startup and the first
        # save is as fast as later ones.
        self._staging_buffers = {
            name: TensorShard(
                torch.zeros(shard.shape, dtype=shard.dtype, pin_memory=shard.is_cuda),
                _get_shard_offset(tensors[name]),
                tuple(tensors[name].shape),
            )
            for name, shard in self._local_shards.items()
        }

    def start_save(
        self, iteration: int, run_state: dict[str, Any], markers: Sequence[str] = ()
    ) -> Future[Path]:
        """Copy the tensors and start writing them. The previous save must have finished.

        Args:
            iteration: The number in the checkpoint's directory name.
            run_state: The `progress` and `settings` of a `RunState`, as JSON values.
            markers: The names of empty files to create in the checkpoint.

        Returns:
            A future for the checkpoint's directory.
        """
        for name, shard in self._local_shards.items():
            self._staging_buffers[name].values.copy_(shard, non_blocking=True)
        if any(shard.is_cuda for shard in self._local_shards.values()):
            torch.cuda.current_stream().synchronize()
        return self._executor.submit(self._write_checkpoint, iteration, run_state, markers)

    def run_after_save(self, function: Callable[[], None]) -> Future[None]:
        """Call `function` in this rank's saving thread, after the save in progress."""
        return self._executor.submit(function)

    def wait_for_writes(self, future: Future[Any] | None) -> None:
        """Wait until `future` is done on every rank, for as long as any rank makes progress.

        Args:
            future: A result of `start_save` or `run_after_save`, or None if this rank has none.

        Raises:
            StalledThreadError: No rank's saving thread made progress within the mesh's timeout.
        """
        mesh = self._group.mesh
        timeout_seconds = mesh.timeout.total_seconds()
        while True:
            is_pending = bool(future and wait([future], min(1, timeout_seconds / 4)).not_done)
            is_active = is_pending and (
                self._stall_detector.measure_stalled_seconds() < timeout_seconds
            )
            pending_count, active_count = mesh.all_reduce_on_host([is_pending, is_active])
            if not pending_count:
                return
            if not active_count:
                raise StalledThreadError(
                    f"Writing to --save {self._run_directory} has stalled for {timeout_seconds:g} "
                    "s. Earlier checkpoints are intact. Check the file system, or increase "
                    "--distributed-timeout-minutes."
                )

    def _assign_shards(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Return the tensor names that this rank writes. Shards are balanced across replicas."""
        local_sizes = {
            (name, _get_shard_offset(tensor)): get_local_storage(tensor).nbytes
            for name, tensor in tensors.items()
        }
        replica_ranks = defaultdict(list)
        for rank, sizes in enumerate(self._group.all_gather_result(lambda: local_sizes)):
            for (name, offset), size in sizes.items():
                if size:
                    replica_ranks[size, name, offset].append(rank)
        bytes_by_rank: dict[int, int] = defaultdict(int)
        local_names = []
        for (size, name, _), ranks in sorted(replica_ranks.items(), reverse=True):
            writer_rank = min(ranks, key=bytes_by_rank.__getitem__)
            bytes_by_rank[writer_rank] += size
            if writer_rank == self._group.rank:
                local_names.append(name)
        return local_names

    def _write_checkpoint(
        self, iteration: int, run_state: dict[str, Any], markers: Sequence[str]
    ) -> Path:
        directory = directories.get_iteration_directory(self._run_directory, iteration)
        temporary = directories.get_temporary_directory(directory)

        def write_local_shards() -> list[ChunkEntry]:
            with directories.report_write_errors(directory):
                temporary.mkdir(exist_ok=True)
                return write_shards(temporary, self._group.rank, self._staging_buffers)

        def commit_checkpoint() -> None:
            write_manifest(temporary, chunks, self._architecture, self._tokenizer, run_state)
            for name in markers:
                (temporary / name).touch()
            directories.commit_checkpoint(self._run_directory, iteration)

        try:
            chunks_by_rank = self._group.all_gather_result(write_local_shards)
            chunks = [chunk for rank_chunks in chunks_by_rank for chunk in rank_chunks]
            self._write_on_rank_zero(directory, commit_checkpoint)
        except UserError:
            if self._group.rank == 0:
                shutil.rmtree(temporary, ignore_errors=True)
            # A barrier: if another rank exited first, the launcher could interrupt the deletion.
            self._group.all_gather_result(lambda: None)
            raise
        return directory

    def _prepare_run_directory(self) -> None:
        run_directory = self._run_directory
        run_directory.mkdir(parents=True, exist_ok=True)
        directories.lock_run_directory(run_directory, self)
        # A test write, so that a read-only directory stops the run before its first step.
        first_checkpoint = directories.get_iteration_directory(run_directory, 0)
        directories.get_temporary_directory(first_checkpoint).mkdir(exist_ok=True)
        directories.remove_temporary_directories(run_directory)
        # The previous job may have been killed between its last rename and the tracker update.
        if checkpoints := directories.list_native_checkpoints(run_directory):
            directories.write_latest_tracker(run_directory, max(checkpoints))

    def _write_on_rank_zero(self, path: Path, write: Callable[[], None]) -> None:
        """Call `write` on rank zero. An I/O error is raised on all ranks, naming `path`."""

        def write_if_rank_zero() -> None:
            if self._group.rank == 0:
                with directories.report_write_errors(path):
                    write()

        self._group.all_gather_result(write_if_rank_zero)


def _get_shard_offset(tensor: Tensor) -> tuple[int, ...]:
    return tuple(span.start for span in get_local_region(tensor))
