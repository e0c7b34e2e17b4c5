"""Translation of MPI launchers' environment variables to those of torchrun."""

import os
import subprocess
from pathlib import Path

import pytest

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.launchers import translate_launcher_environment

SUFFIXES = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
OPEN_MPI = [f"OMPI_COMM_WORLD_{suffix}" for suffix in SUFFIXES]
MVAPICH = [f"MV2_COMM_WORLD_{suffix}" for suffix in SUFFIXES]
HYDRA = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
TORCHRUN = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
SRUN = {
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
    "SLURM_JOB_ID": "7",
    "MASTER_ADDR": "node0",
}


@pytest.fixture
def adopt_environment(monkeypatch):
    def adopt_environment(names, values, **variables):
        environment = dict(zip(names, values.split(), strict=True)) | variables
        monkeypatch.setattr(os, "environ", environment)
        translate_launcher_environment()
        return environment

    return adopt_environment


@pytest.mark.parametrize("names", [OPEN_MPI, MVAPICH, HYDRA])
def test_mpi_ranks_take_precedence_over_the_daemons_srun_step(adopt_environment, names):
    environment = adopt_environment(names, "5 8 1 4", **SRUN, MASTER_PORT="6000")
    assert [environment[name] for name in TORCHRUN] == ["5", "8", "1", "4"]
    assert (environment["MASTER_ADDR"], environment["MASTER_PORT"]) == ("node0", "6000")


def test_ranks_on_one_host_share_a_loopback_port_of_their_job(adopt_environment):
    first, second, other_job = (
        adopt_environment(OPEN_MPI, f"{rank} 2 {rank} 2", PMIX_NAMESPACE=job)
        for rank, job in [(0, "a"), (1, "a"), (0, "b")]
    )
    assert first["MASTER_ADDR"] == second["MASTER_ADDR"] == "127.0.0.1"
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != other_job["MASTER_PORT"]


def test_an_incomplete_mpi_environment_is_rejected(adopt_environment):
    with pytest.raises(UserError, match="mpirun -x MASTER_ADDR"):
        adopt_environment(OPEN_MPI, "5 8 1 4")
    with pytest.raises(UserError, match="PMI_SIZE=2 indicates an MPI job"):
        adopt_environment(HYDRA[:2], "1 2")


def test_other_launchers_and_single_ranks_are_unaffected(adopt_environment):
    assert adopt_environment(OPEN_MPI, "1 2 0 1", RANK="11")["RANK"] == "11"
    assert adopt_environment(HYDRA[:2], "1 2", **SRUN)["WORLD_SIZE"] == "2"
    assert "RANK" not in adopt_environment(OPEN_MPI, "0 1 0 1")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "python train.py"),
        ({"NNODES": "2", "MASTER_ADDR": "a"}, "torchrun --nnodes"),
        ({"NPROC_PER_NODE": "8", "MASTER_ADDR": "a"}, "torchrun --nnodes"),
    ],
)
def test_the_launch_script_starts_one_process_for_each_mpi_rank(tmp_path, variables, expected):
    for name in ("python", "torchrun"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} $1\n")
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "examples" / "launch.sh"
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "OMPI_COMM_WORLD_SIZE": "2", **variables}
    output = subprocess.check_output(["bash", script, "train.py"], env=environment, text=True)
    assert output.strip() == expected
