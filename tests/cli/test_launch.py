"""The example launch scripts, run with real torchrun agents and stubbed SLURM commands."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.launchers import translate_launcher_environment
from tests.helpers.ranks import find_free_port
from tests.helpers.runs import DROPOUT, assert_logs_match, create_tiny_flags, run_pretraining_job

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
STUB_PROGRAMS = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST='127.0.0.[1-2]' SLURM_LOCALID=0
        for task in 0 1; do
            SLURM_PROCID=$task "$@" &
            echo $! >"$TEST_DIR/task$task"
        done
        wait "$(<"$TEST_DIR/task0")" && wait "$(<"$TEST_DIR/task1")"
    """,
    "scancel": """
        [[ $* == "--signal=TERM 7" ]] && kill "$(<"$TEST_DIR/task0")" "$(<"$TEST_DIR/task1")"
    """,
    "scontrol": 'echo "$@" >>"$TEST_DIR/scontrol.log"',
}
# Runs pretrain_bert.py. On the first attempt, rank 1 executes `{event}` before its fourth step.
SCRIPT_TEMPLATE = """
import os, pathlib, runpy, select, signal, time
from megatron_ext.training.checkpointing import Checkpoints
from megatron_ext.training.trainer import Trainer

step = Trainer.run_step
save = Checkpoints.start_save
sentinel = pathlib.Path(__file__).with_name("reached")

def step_with_event(self, batches):
    if self.progress.iteration == 3 and self.mesh.rank == 1 and not sentinel.exists():
        sentinel.touch()
        {event}
    return step(self, batches)

Trainer.run_step = step_with_event
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.fixture
def start_process(tmp_path):
    """Return a function that starts a command and appends its output to `tmp_path/output`.

    Processes that are still running at teardown are killed.
    """
    bin_directory = tmp_path / "bin"
    processes = []
    bin_directory.mkdir()
    search_path = os.pathsep.join(
        [str(bin_directory), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    base_environment = {key: value for key, value in os.environ.items() if "SLURM" not in key}
    base_environment |= {"PATH": search_path, "TEST_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}

    def start_process(*command, stub_programs=(), **variables):
        for name, body in dict(stub_programs).items():
            (bin_directory / name).write_text(f"#!/bin/bash\n{body}\n")
            (bin_directory / name).chmod(0o755)
        environment = base_environment | variables
        with (tmp_path / "output").open("a") as log:
            processes.append(psutil.Popen(command, env=environment, stdout=log, stderr=log))
        return processes[-1]

    yield start_process
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for tree_process in [*process.children(recursive=True), process]:
                tree_process.kill()


def write_script_with_event(event, corpus, directory, flags=""):
    """Write a training script that executes `event`, and return its command line."""
    text = SCRIPT_TEMPLATE.format(event=event, script=str(ROOT / "pretrain_bert.py"))
    (directory / "train.py").write_text(text)
    output_flags = (
        f"--save {directory}/run --load {directory}/run --metrics-file {directory}/metrics"
    )
    return [directory / "train.py", *create_tiny_flags(corpus, f"{DROPOUT} {output_flags} {flags}")]


def assert_matches_uninterrupted_run(corpus, directory):
    rows = map(json.loads, (directory / "metrics").read_text().splitlines())
    latest_rows = {(row["split"], row["iteration"]): row for row in rows}
    assert_logs_match(
        list(latest_rows.values()), run_pretraining_job(2, corpus, DROPOUT).rows, tolerance=0
    )


def test_two_agents_restart_after_rank_is_killed(corpus, tmp_path, start_process):
    command = write_script_with_event(
        "os.kill(os.getpid(), signal.SIGKILL)", corpus, tmp_path, "--save-interval 1"
    )
    node_variables = {"NNODES": "2", "NPROC_PER_NODE": "1", "MAX_RESTARTS": "2"}
    node_variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    node_variables |= {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    agents = [start_process(EXAMPLES / "launch.sh", *command, **node_variables) for _ in range(2)]
    exit_codes = [agent.wait(80) for agent in agents]
    output = (tmp_path / "output").read_text()
    assert exit_codes == [0, 0], output
    assert output.count("on 2 cpu rank(s)") == 2
    assert "Resuming" in output
    assert_matches_uninterrupted_run(corpus, tmp_path)


def test_slurm_job_waits_for_slow_save_then_requeues_and_resumes(corpus, tmp_path, start_process):
    # Rank 1 waits for the signal, then saves for longer than torchrun's 30 s shutdown timeout.
    event = (
        "Checkpoints.start_save = lambda *args: (time.sleep(31), save(*args)); "
        "read_fd, write_fd = os.pipe2(os.O_NONBLOCK); signal.set_wakeup_fd(write_fd); "
        "os.kill(int(os.environ['BATCH']), signal.SIGUSR1); select.select([read_fd], [], [])"
    )
    command = [EXAMPLES / "launch.sh", *write_script_with_event(event, corpus, tmp_path)]
    batch_command = ["bash", "-c", 'BATCH=$$ exec "$@"', "-", EXAMPLES / "pretrain.slurm", *command]
    for expected_line in ("Stopping after iteration 4: SIGTERM", "test loss at iteration 10"):
        job = start_process(
            *batch_command,
            stub_programs=STUB_PROGRAMS,
            SLURM_JOB_ID="7",
            MASTER_PORT=str(find_free_port()),
        )
        assert job.wait(100) == 0, (tmp_path / "output").read_text()
        assert expected_line in (tmp_path / "output").read_text()
        assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"
    assert_matches_uninterrupted_run(corpus, tmp_path)


def test_torchrun_failure_prints_rank_traceback_first_and_leaves_no_process(
    corpus, tmp_path, start_process
):
    command = write_script_with_event("raise OSError('disk failure')", corpus, tmp_path)
    node_variables = {"NPROC_PER_NODE": "2", "PET_LOCAL_ADDR": "127.0.0.1"}
    assert start_process(EXAMPLES / "launch.sh", *command, **node_variables).wait(60) == 1
    output = (tmp_path / "output").read_text()
    preamble, first_traceback, *_ = output.split("Traceback")
    assert preamble.endswith("Rank 1 failed:\n"), output
    assert "OSError: disk failure" in first_traceback
    command_lines = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not any(str(command[0]) in line for line in command_lines)


def test_preprocessing_and_training_need_no_gpu_library_or_compiler(tmp_path, start_process):
    blocked_modules = ["apex", "megatron", "psutil", "pyarrow", "transformer_engine", "triton"]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); "
    script += "from megatron_ext.cli.main import main; main()"
    (tmp_path / "text.txt").write_text(20 * "The cat sat down. A dog ran off. It rained.\n")
    preprocess_flags = (
        f"--input {tmp_path}/text.txt --output-prefix {tmp_path}/data --vocab-size 64"
    )
    for arguments in (
        ["preprocess-data", *preprocess_flags.split(), "--split-sentences"],
        ["pretrain-bert", *create_tiny_flags(f"--data-path {tmp_path}/data_text_sentence")],
    ):
        process = start_process(
            sys.executable, "-c", script, *arguments, PATH="", CUDA_VISIBLE_DEVICES=""
        )
        assert process.wait(60) == 0, (tmp_path / "output").read_text()
    assert "test loss at iteration 10" in (tmp_path / "output").read_text()


def test_job_signalled_during_startup_is_requeued_but_not_twice_in_a_row(
    tmp_path, start_process, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # Like a rank before its first step, this script has no SIGTERM handler.
    rank_script = """
        until [[ -s $TEST_DIR/task1 ]]; do sleep 0.05; done
        ((SLURM_PROCID == 0)) || kill -USR1 "$BATCH"
        exec sleep 60
    """
    batch_command = ["bash", "-c", 'BATCH=$$ exec "$@"', "-", EXAMPLES / "pretrain.slurm"]
    for expected_exit_code in (0, 143):
        (tmp_path / "task1").unlink(missing_ok=True)
        job = start_process(
            *batch_command, "bash", "-c", rank_script, stub_programs=STUB_PROGRAMS, SLURM_JOB_ID="7"
        )
        assert job.wait(30) == expected_exit_code, (tmp_path / "output").read_text()
        assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"
    assert "Raise --time" in (tmp_path / "output").read_text()
    assert not list(tmp_path.glob(".pretrain*"))


def test_job_array_element_signals_and_requeues_only_itself(tmp_path, start_process):
    stub_programs = STUB_PROGRAMS | {
        "srun": 'kill -USR1 "$BATCH"; until [[ -e $TEST_DIR/scancel.log ]]; do sleep 0.05; done',
        "scancel": 'echo "$@" > "$TEST_DIR/scancel.log"',
    }
    batch_command = ["bash", "-c", 'BATCH=$$ exec "$@"', "-", EXAMPLES / "pretrain.slurm", "true"]
    array = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    assert start_process(*batch_command, stub_programs=stub_programs, **array).wait(30) == 0
    assert (tmp_path / "scancel.log").read_text() == "--signal=TERM 7_0\n"
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7_0\n"


def test_failed_run_is_not_requeued(tmp_path, start_process):
    job = start_process(
        EXAMPLES / "pretrain.slurm", "false", stub_programs=STUB_PROGRAMS, SLURM_JOB_ID="7"
    )
    assert job.wait(30) == 1
    assert not (tmp_path / "scontrol.log").exists()


def test_multi_node_launch_requires_master_addr(tmp_path, start_process):
    assert (
        start_process(EXAMPLES / "launch.sh", "train.py", NNODES="2", MASTER_ADDR="").wait(30) == 2
    )
    assert "needs MASTER_ADDR" in (tmp_path / "output").read_text()


@pytest.mark.parametrize(
    ("pty_port", "expected_output"), [("", "8"), ("4000", "--nproc-per-node 8")]
)
def test_interactive_slurm_shell_uses_every_gpu(tmp_path, start_process, pty_port, expected_output):
    stub_programs = {"python": "echo 8", "torchrun": 'echo "$@" | grep -o -e "--nproc[^ ]* [^ ]*"'}
    step_variables = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PTY_PORT": pty_port}
    assert (
        start_process(
            EXAMPLES / "launch.sh", "train.py", stub_programs=stub_programs, **step_variables
        ).wait(30)
        == 0
    )
    assert (tmp_path / "output").read_text().strip() == expected_output


@pytest.fixture
def srun_environment(monkeypatch):
    variables = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
    monkeypatch.setattr(os, "environ", variables | {"SLURM_JOB_ID": "7"})
    return os.environ


@pytest.mark.parametrize(
    ("node_list", "expected_host"),
    [
        ("gpu[03-05,09],cpu1", "gpu03"),
        ("a-1.site,a-2.site", "a-1.site"),
        ("rack[2,4]-node[008-015]", "rack2-node008"),
    ],
)
def test_srun_tasks_find_the_first_node_without_scontrol(
    srun_environment, node_list, expected_host
):
    srun_environment["SLURM_STEP_NODELIST"] = node_list
    translate_launcher_environment()
    actual = [srun_environment[key] for key in ("MASTER_ADDR", "RANK", "LOCAL_RANK", "WORLD_SIZE")]
    assert actual == [expected_host, "9", "1", "16"]


def test_srun_task_without_node_list_requires_master_addr(srun_environment):
    with pytest.raises(UserError, match="Set MASTER_ADDR"):
        translate_launcher_environment()


def test_batch_script_environment_sets_no_rank(srun_environment):
    srun_environment["SLURM_NTASKS"] = srun_environment.pop("SLURM_STEP_NUM_TASKS")
    translate_launcher_environment()
    assert "RANK" not in srun_environment


@pytest.mark.parametrize(
    ("name", "layer_count"), [("bert_base.sh", 12), ("bert_340m.sh", 24), ("bert_3.9b.sh", 48)]
)
def test_model_scripts_forward_paths_and_flags_verbatim(tmp_path, start_process, name, layer_count):
    print_arguments = 'printf "%s\\n" "$@"'
    data_path = "my data/$(false) *.jsonl"
    run_directory = "a run; true"
    process = start_process(
        *(EXAMPLES / name, data_path, run_directory, "--lr", "0.5"),
        stub_programs={"python": print_arguments, "torchrun": print_arguments},
        NPROC_PER_NODE="8",
    )
    assert process.wait(30) == 0
    arguments = (tmp_path / "output").read_text().splitlines()
    script_index = next(
        index for index, argument in enumerate(arguments) if argument.endswith(".py")
    )
    assert Path(arguments[script_index]).samefile(ROOT / "pretrain_bert.py")
    run_config = parse_pretraining_flags(name, arguments[script_index + 1 :])
    assert run_config.settings.data.data_path == (data_path,)
    assert str(run_config.settings.checkpoints.save) == run_directory
    assert run_config.settings.optimizer.lr == 0.5
    assert run_config.model_overrides["num_layers"] == layer_count


def test_single_node_launcher_and_its_ranks_listen_only_on_loopback(tmp_path, start_process):
    (tmp_path / "listen.py").write_text(
        "import psutil\n"
        "from megatron_ext.base.parallel_config import ParallelConfig\n"
        "from megatron_ext.parallel.mesh import Mesh\n"
        "mesh = Mesh(ParallelConfig(device='cpu'))\n"
        "for process in psutil.Process(), psutil.Process().parent():\n"
        "    for entry in process.net_connections('tcp'):\n"
        "        if entry.status == psutil.CONN_LISTEN:\n"
        "            print(f'listens on {entry.laddr.ip}.\\n', end='', flush=True)\n"
        "mesh.all_reduce_on_host([1])\n"
    )
    job = start_process(EXAMPLES / "launch.sh", tmp_path / "listen.py", NPROC_PER_NODE="2")
    assert job.wait(120) == 0, (tmp_path / "output").read_text()
    assert set(re.findall(r"listens on (.*)\.", (tmp_path / "output").read_text())) == {"127.0.0.1"}
    assert "master_addr" not in (tmp_path / "output").read_text()
