"""Records a Chrome trace of a range of steps, for --profile."""

import gzip
import shutil
import tempfile
from pathlib import Path
from typing import Any, Self

import torch

from megatron_ext.base.settings import Settings
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)


class StepProfiler:
    """A context manager that traces the iterations after --profile-step-start, up to the end step.

    A run that stops within the range writes the trace of the steps up to that point.

    Args:
        settings: Provides the profiling flags and the default directory.
        mesh: The ranks of the job.
        iteration: The iteration at which the run starts or resumes.
        last_iteration: The run's final iteration.

    Raises:
        UserError: The flags select no rank or no step of the run, or the directory is unwritable.
    """

    def __init__(self, settings: Settings, mesh: Mesh, iteration: int, last_iteration: int) -> None:
        config = settings.logging
        self._mesh = mesh
        self._steps = range(0)  # the numbers of completed iterations before each traced one
        self._profiler: Any = None
        self._first_iteration = self._last_iteration = 0
        parent = config.tensorboard_dir or settings.checkpoints.save or Path()
        self._directory = config.profile_dir or parent / "profile"
        if not config.profile:
            return
        start_step, end_step = config.profile_steps
        if start_step >= last_iteration:
            raise UserError(
                f"--profile traces the iterations after --profile-step-start {start_step}, but the "
                f"run ends at iteration {last_iteration}. Lower --profile-step-start."
            )
        if unknown_ranks := set(config.profile_ranks).difference(range(mesh.size)):
            raise UserError(
                f"--profile-ranks {min(unknown_ranks)} is not a rank of this job. Choose from 0 to "
                f"{mesh.size - 1}."
            )
        if iteration >= end_step:
            logger.info(f"The run resumes after --profile-step-end {end_step}: nothing is traced.")
            return
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot create {self._directory}: {error.strerror}. Pass another --profile-dir."
            ) from None
        if mesh.rank in (config.profile_ranks or range(mesh.size)):
            self._steps = range(start_step, end_step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.stop_trace()
        elif self._profiler:
            self._profiler.stop()

    def prepare_step(self, completed_count: int) -> None:
        """Start or stop tracing, before the step that follows `completed_count` iterations."""
        if completed_count not in self._steps:
            self.stop_trace()
            return
        if self._profiler is None:
            activities = [torch.profiler.ProfilerActivity.CPU]
            if self._mesh.device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
            self._profiler.start()
            self._first_iteration = completed_count + 1
        self._last_iteration = completed_count + 1

    def stop_trace(self) -> None:
        """Write the trace in progress, if any. A failure to write it is only a warning."""
        profiler = self._profiler
        if profiler is None:
            return
        self._profiler = None
        profiler.stop()
        iterations = f"{self._first_iteration}-{self._last_iteration}"
        path = self._directory / f"rank_{self._mesh.rank:05d}_iterations_{iterations}.json.gz"
        try:
            with tempfile.TemporaryDirectory() as directory:
                plain_path = Path(directory) / "trace.json"
                profiler.export_chrome_trace(str(plain_path))
                with (
                    plain_path.open("rb") as source,
                    atomic_write(path) as file,
                    gzip.open(file, "wb", compresslevel=1) as target,
                ):
                    shutil.copyfileobj(source, target)
        except (OSError, RuntimeError) as error:
            logger.warning(f"Cannot write the trace {path}: {error}.", extra=ANY_RANK)
        else:
            logger.info(f"Wrote the trace {path}.", extra=ANY_RANK)
