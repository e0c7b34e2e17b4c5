"""Environment variables and signals of job launchers: torchrun, MPI and Slurm."""

import os
import re
import signal
import sys
import threading
import zlib

from megatron_ext.utils.errors import UserError

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Equivalents of `_TORCHRUN_VARIABLES` in Open MPI, MVAPICH and Hydra (MPICH and Intel MPI).
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_MPI_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")


def translate_launcher_environment() -> None:
    """Under `mpirun` or plain `srun`, set the environment variables that `torchrun` would set."""
    # Check MPI first: mpirun starts its daemons with srun, so ranks inherit that step's variables.
    for apply_launcher in (
        _adopt_mpi_environment,
        _adopt_srun_environment,
        _reject_unknown_mpi_launcher,
    ):
        if "RANK" not in os.environ:
            apply_launcher()


def is_single_host_job() -> bool:
    """Return whether the environment shows that all ranks of the job run on this host."""
    environment = os.environ
    if environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]:
        return True
    # The first node of a torchrun job may use a loopback address while the others do not.
    is_loopback = re.fullmatch(r"localhost|127(\.\d+){3}|::1", environment["MASTER_ADDR"])
    return bool(is_loopback) and "TORCHELASTIC_RUN_ID" not in environment


def _adopt_mpi_environment() -> None:
    environment = os.environ
    names = next((names for names in _MPI_VARIABLES if set(names) <= environment.keys()), None)
    if names is None or environment[names[1]] == "1":
        return
    values = dict(zip(_TORCHRUN_VARIABLES, (environment[name] for name in names), strict=True))
    environment.update(values)
    if not environment.get("MASTER_ADDR"):
        if values["LOCAL_WORLD_SIZE"] != values["WORLD_SIZE"]:
            raise UserError(
                f"This MPI job has {values['WORLD_SIZE']} ranks on several hosts, and MASTER_ADDR "
                "is not set. Pass rank 0's host to every rank: `mpirun -x MASTER_ADDR=HOST` in "
                "Open MPI, or `mpiexec -genv MASTER_ADDR HOST` in MPICH."
            )
        environment["MASTER_ADDR"] = "127.0.0.1"
    job_name = "/".join(environment.get(name, "") for name in _MPI_JOB_VARIABLES)
    environment.setdefault("MASTER_PORT", _choose_port(zlib.crc32(job_name.encode())))


def _reject_unknown_mpi_launcher() -> None:
    """Reject an unknown MPI launcher, whose ranks would run as duplicate single-process jobs."""
    for _, size_name, *_ in _MPI_VARIABLES:
        if os.environ.get(size_name, "1") != "1":
            raise UserError(
                f"{size_name}={os.environ[size_name]} indicates an MPI job, but its launcher sets "
                f"no known local rank. Set {', '.join(_TORCHRUN_VARIABLES)}, MASTER_ADDR and "
                "MASTER_PORT for each rank, or launch with torchrun."
            )


def _choose_port(job_number: int) -> str:
    """Return a port derived from `job_number`, below the kernel's ephemeral port range."""
    return str(20000 + job_number % 12000)


def _adopt_srun_environment() -> None:
    environment = os.environ
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but only a job step has this variable.
    task_count = environment.get("SLURM_STEP_NUM_TASKS", "1")
    if task_count == "1":
        return
    environment.update(
        RANK=environment["SLURM_PROCID"],
        LOCAL_RANK=environment["SLURM_LOCALID"],
        WORLD_SIZE=task_count,
    )
    if environment.get("SLURM_STEP_NUM_NODES") == "1":
        environment["MASTER_ADDR"] = "127.0.0.1"
    elif not environment.get("MASTER_ADDR"):
        environment["MASTER_ADDR"] = _parse_first_host(environment.get("SLURM_STEP_NODELIST", ""))
    step_number = 16 * int(environment["SLURM_JOB_ID"]) + int(environment.get("SLURM_STEP_ID", 0))
    environment.setdefault("MASTER_PORT", _choose_port(step_number))


def _parse_first_host(node_list: str) -> str:
    """Return the first host in `node_list`, such as `gpu03` for `gpu[03-05,09],cpu1`.

    The list is parsed without `scontrol`, which containers often lack.
    """
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", node_list).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise UserError(
            f"Cannot parse the first node from SLURM_STEP_NODELIST={node_list!r}. "
            "Set MASTER_ADDR to the name of the node that runs task 0."
        )
    return host


def ignore_termination_signals(_worker_id: int) -> None:
    """Make a data loader worker ignore SIGINT, SIGHUP, and SIGTERM unless its parent sends it.

    Launchers signal the workers too, and a worker's exit would interrupt the final checkpoint.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    parent_pid = os.getppid()

    def wait_for_parent_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_parent_signal, daemon=True).start()
