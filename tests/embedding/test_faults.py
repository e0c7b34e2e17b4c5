"""Killed jobs, corrupt files, changed inputs and concurrent jobs.

The environment variable EMBEDDING_KILLS sets the number of kills.
"""

import ctypes
import errno
import fcntl
import os
import platform
import random
import resource
import shutil
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest

from megatron_ext.cli.main import main
from megatron_ext.embedding import BertEmbedder, Embeddings, disk
from megatron_ext.utils.errors import UserError
from tests.golden.golden_commands import EMBED_COMMAND, FILES_DIRECTORY
from tests.helpers.embedding import (
    assert_close,
    build_argv,
    create_texts,
    read_blocks,
    run_dump,
    save_model,
    write_corpus,
)
from tests.helpers.faults import flip_bit
from tests.helpers.ranks import launch_ranks, run_on_ranks

TEXTS = create_texts(130)
KILL_COUNT = int(os.environ.get("EMBEDDING_KILLS", 4))


@dataclass
class Job:
    model: Path
    corpus: Path  # of the first 90 texts
    directory: Path
    vectors: np.ndarray  # of all the texts

    def run_command(self, flags="", world_size=0):
        return run_dump(self.model, self.corpus, self.directory, flags, world_size)

    def build_argv(self, flags=""):
        return build_argv(self.model, self.corpus, self.directory, flags)

    def stat_files(self):
        paths = sorted(self.directory.iterdir())
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@pytest.fixture(scope="module")
def reference_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    model = save_model(directory / "model")
    vectors = run_dump(model, write_corpus(directory / "all.jsonl", TEXTS), directory / "all")
    job = Job(
        model, write_corpus(directory / "texts.jsonl", TEXTS[:90]), directory / "out", vectors
    )
    job.run_command()
    return job


@pytest.fixture
def new_job(reference_job, tmp_path):
    corpus = Path(shutil.copy(reference_job.corpus, tmp_path))
    return Job(reference_job.model, corpus, tmp_path / "out", reference_job.vectors)


@pytest.fixture
def finished_job(reference_job, new_job):
    shutil.copytree(reference_job.directory, new_job.directory)
    return new_job


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), seed=1)


def kill_rank_at_random_time(argv, seed):
    """SIGKILL one rank within 5 ms of a random event: planning, a batch or a block write."""
    rng = random.Random(seed)
    if rng.randrange(int(os.environ["WORLD_SIZE"])) == int(os.environ["RANK"]):
        countdown = iter(range(rng.randrange(12), -(2**30), -1))
        delay = rng.random() / 200

        def count_calls(function):
            def counted_function(*arguments):
                if next(countdown) == 0:
                    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
                return function(*arguments)

            return counted_function

        disk.prepare_directory = count_calls(disk.prepare_directory)
        disk.create_hdf5 = count_calls(disk.create_hdf5)
        BertEmbedder._embed_batch = count_calls(BertEmbedder._embed_batch)
    main(argv)


@pytest.mark.timeout(60 + 10 * KILL_COUNT)
def test_job_resumes_after_kills_at_random_times(new_job, tmp_path):
    write_corpus(new_job.corpus, TEXTS)
    flags = "--block-size 4 --micro-batch-size 1"
    for kill in range(KILL_COUNT):
        world_size = 1 + kill % 3
        new_job.directory = tmp_path / str(kill)
        outcome = launch_ranks(
            world_size, kill_rank_at_random_time, new_job.build_argv(flags), kill
        )
        assert -signal.SIGKILL in outcome.exit_codes
        assert not (new_job.directory / "embeddings.h5").exists()
        complete_blocks = {path: path.stat().st_ino for path in new_job.directory.glob("*.hdf5")}
        assert_close(new_job.run_command(flags, world_size % 3 + 1), new_job.vectors)
        assert all(path.stat().st_ino == inode for path, inode in complete_blocks.items())
        assert not any(name.endswith(".partial") for name in new_job.stat_files())


def kill_while_writing_block(argv):
    disk.write_block_metadata = lambda file, _: (file.flush(), os.kill(os.getpid(), signal.SIGKILL))
    main(argv)


def test_partially_written_block_is_recomputed(new_job, other_model):
    launch_ranks(0, kill_while_writing_block, new_job.build_argv())
    assert any(name.endswith(".partial") for name in new_job.stat_files())
    assert not any(new_job.directory.glob("*.hdf5"))
    with pytest.raises(SystemExit, match=r"running or was killed .* weights"):
        new_job.run_command(f"--load {other_model}")
    assert_close(new_job.run_command(), new_job.vectors[:90])


def test_rerun_keeps_blocks_when_model_or_texts_are_moved(finished_job, tmp_path):
    finished_job.run_command()  # The index records the path of this copy of the corpus.
    before = finished_job.stat_files()
    finished_job.run_command("--micro-batch-size 3")
    (tmp_path / "same.txt").write_text("".join(f"{text}\n" for text in TEXTS[:90]))
    assert finished_job.stat_files() == before
    moved = shutil.copytree(finished_job.model, tmp_path / "moved")
    finished_job.run_command(f"--load {moved} --input {tmp_path / 'same.txt'} --rebuild")
    assert all(
        finished_job.stat_files()[name] == before[name] for name in before if name.endswith(".hdf5")
    )


@pytest.mark.parametrize("name", ["016-032.hdf5", "embeddings.h5"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.999])
def test_truncated_file_is_rewritten(finished_job, name, fraction):
    before = finished_job.stat_files()
    path = finished_job.directory / name
    os.truncate(path, int(path.stat().st_size * fraction))
    assert_close(finished_job.run_command(), finished_job.vectors[:90])
    assert_close(Embeddings(finished_job.directory), finished_job.vectors[:90])
    assert {n for n in before if finished_job.stat_files()[n] != before[n]} == {
        name,
        "embeddings.h5",
    }


@pytest.mark.parametrize(
    "flags, difference",
    [
        ("--load {other}", r"with weights '\w+' \(now '\w+'\)\."),
        ("--seq-length 12", r"--seq-length 24 \(now 12\)"),
        ("--pooling cls", "--pooling"),
        ("--normalize", r"--normalize False \(now True\)"),
        ("--prompt w1", "--prompt"),
        ("--long-texts windows", "--long-texts"),
        ("--bf16", "precision"),
        ("--output-dtype float16", "--output-dtype"),
        ("--block-size 50", r"--block-size 16 \(now 50\)"),
        ("--json-keys id", "now '--json-keys id'"),
        ("--id-key id", "--id-key id"),
    ],
)
def test_different_model_or_setting_requires_rebuild(
    finished_job, other_model, tmp_path, flags, difference
):
    before = finished_job.stat_files()
    flags = flags.format(other=other_model)
    with pytest.raises(SystemExit, match=f"{difference}.*--rebuild"):
        finished_job.run_command(flags)
    assert finished_job.stat_files() == before
    expected = run_dump(finished_job.model, finished_job.corpus, tmp_path / "new", flags)
    assert np.array_equal(finished_job.run_command(f"{flags} --rebuild"), expected)
    assert np.array_equal(Embeddings(finished_job.directory), expected)


@pytest.mark.parametrize(
    "rows, difference",
    [
        ([*range(40), 99, *range(41, 90)], "other texts or ids than rows 32 to 47"),
        ([*range(89), 99, *range(90, 130)], "other texts or ids than rows 80 to 89"),
        ([*range(80)], "a longer corpus than these 80 texts"),
    ],
)
def test_different_corpus_requires_rebuild(finished_job, rows, difference):
    before = finished_job.stat_files()
    write_corpus(finished_job.corpus, [TEXTS[row] for row in rows])
    with pytest.raises(SystemExit, match=difference):
        finished_job.run_command()
    assert finished_job.stat_files() == before
    assert_close(finished_job.run_command("--rebuild"), finished_job.vectors[rows])


@pytest.mark.parametrize("count", [93, 130], ids=["same names", "one more digit"])
def test_appending_to_corpus_keeps_full_blocks(finished_job, count):
    complete_blocks = {
        fingerprint
        for name, fingerprint in finished_job.stat_files().items()
        if name[0] == "0" and name < "080"
    }
    write_corpus(finished_job.corpus, TEXTS[:count])
    assert_close(finished_job.run_command(), finished_job.vectors[:count])
    assert_close(Embeddings(finished_job.directory), finished_job.vectors[:count])
    assert len(complete_blocks) == 5 and complete_blocks < set(finished_job.stat_files().values())


def test_truncated_block_leaves_no_stale_file_after_corpus_grows(finished_job):
    os.truncate(finished_job.directory / "016-032.hdf5", 100)
    write_corpus(finished_job.corpus, TEXTS)
    assert_close(finished_job.run_command(), finished_job.vectors)


def test_block_from_concurrent_job_with_other_corpus_is_not_indexed(
    finished_job, monkeypatch, tmp_path
):
    def replace_then_finalize(*arguments, finalize=disk.finalize_directory):
        stale_block.replace(finished_job.directory / "016-032.hdf5")
        return finalize(*arguments)

    stale_block = (finished_job.directory / "016-032.hdf5").rename(tmp_path / "late")
    write_corpus(finished_job.corpus, TEXTS[1:91])
    monkeypatch.setattr(disk, "finalize_directory", replace_then_finalize)
    with pytest.raises(SystemExit, match=r"016-032\.hdf5 is missing or was replaced"):
        finished_job.run_command("--rebuild")
    assert not (finished_job.directory / "embeddings.h5").exists()


def test_input_modified_during_run_is_detected(new_job, monkeypatch):
    def prepare_then_change(*arguments, prepare=disk.prepare_directory):
        write_corpus(new_job.corpus, TEXTS[1:])
        return prepare(*arguments)

    monkeypatch.setattr(disk, "prepare_directory", prepare_then_change)
    with pytest.raises(SystemExit, match="changed while it was read"):
        new_job.run_command()
    assert not any(new_job.directory.glob("*.hdf5"))


def test_files_of_other_programs_are_never_deleted(finished_job):
    for name in ("notes.txt", "other.hdf5", "7-9.hdf5", ".000-016.hdf5.partial"):
        (finished_job.directory / name).write_text("other")
    for name in ("900-916.hdf5", "000-050.hdf5"):
        with h5py.File(finished_job.directory / name, "w") as file:
            file["data"] = np.ones((16, 32), "float32")
    before = finished_job.stat_files()
    with pytest.raises(SystemExit, match=r"000-050\.hdf5 was written by another program"):
        main(finished_job.build_argv("--block-size 50 --rebuild"))
    assert finished_job.stat_files() == before
    main(finished_job.build_argv("--block-size 45 --rebuild"))
    deleted_names = before.keys() - finished_job.stat_files().keys()
    assert deleted_names == {f"{at:03}-{min(at + 16, 90):03}.hdf5" for at in range(0, 90, 16)}


def wait_until(condition):
    while not condition():
        time.sleep(0.01)  # `launch` enforces the timeout


def run_after_barrier(argv, barrier_directory):
    """Make two jobs call `prepare_directory` at the same time."""

    def wait_then_prepare(*arguments, prepare=disk.prepare_directory):
        (barrier_directory / f"ready-{os.getpid()}").touch()
        wait_until(lambda: len(list(barrier_directory.glob("ready-*"))) == 2)
        return prepare(*arguments)

    disk.prepare_directory = wait_then_prepare
    main(argv)


@pytest.mark.parametrize("is_same_model", [True, False])
def test_concurrent_jobs_in_one_directory_do_not_mix_vectors(
    new_job, other_model, tmp_path, is_same_model
):
    models = [new_job.model, new_job.model if is_same_model else other_model]
    with ThreadPoolExecutor() as pool:
        argvs = [new_job.build_argv(f"--load {model}") for model in models]
        outcomes = list(
            pool.map(lambda argv: launch_ranks(0, run_after_barrier, argv, tmp_path), argvs)
        )
    assert not any("Traceback" in outcome.output for outcome in outcomes)
    successful_models = [
        m for m, outcome in zip(models, outcomes, strict=True) if outcome.exit_codes == [0]
    ]
    assert len(successful_models) == 1 + is_same_model, [outcome.output for outcome in outcomes]
    expected = run_dump(successful_models[0], new_job.corpus, tmp_path / "single_process")
    assert_close(read_blocks(new_job.directory), expected)
    assert_close(Embeddings(new_job.directory), expected)


@pytest.mark.parametrize("other_job_flags", ["", "--pooling cls --rebuild"])
def test_slower_concurrent_job_leaves_finished_output_intact(new_job, monkeypatch, other_job_flags):
    def run_other_job_then_write(*arguments):
        monkeypatch.undo()
        results.append(new_job.run_command(other_job_flags, world_size=1))
        disk.write_block_metadata(*arguments)

    results = []
    monkeypatch.setattr(disk, "write_block_metadata", run_other_job_then_write)
    if other_job_flags:
        with pytest.raises(SystemExit, match="Another job with a different model"):
            new_job.run_command()
    else:
        new_job.run_command()
    assert_close(Embeddings(new_job.directory), results[0])


def run_with_delayed_rank_zero(argv, directory):
    def embed_slices(*arguments, embed_slices=BertEmbedder.embed_slices):
        wait_until(lambda: os.environ["RANK"] == "1" or len(list(directory.glob("*.hdf5"))) == 3)
        return embed_slices(*arguments)

    BertEmbedder.embed_slices = embed_slices
    main(argv)


def test_data_parallel_ranks_write_blocks_independently(new_job):
    run_on_ranks(2, run_with_delayed_rank_zero, new_job.build_argv(), new_job.directory, seconds=60)
    assert_close(read_blocks(new_job.directory), new_job.vectors[:90])


def run_with_file_size_limit(argv):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    main(argv)


def test_write_error_is_reported_without_traceback_or_partial_block(new_job):
    outcome = launch_ranks(0, run_with_file_size_limit, new_job.build_argv("--block-size 90"))
    assert outcome.exit_codes == [1] and "Traceback" not in outcome.output, outcome.output
    assert "Cannot use --output" in outcome.output
    assert list(new_job.stat_files()) == [".embedding-job.json"]


FLOCK_SYSCALL = (
    {"x86_64": 73, "aarch64": 32}.get(platform.machine()) if os.path.exists("/proc") else None
)


def run_without_file_locks(argv, directory):
    """Make `flock` fail with ENOLCK in this process, as on storage with no lock service."""
    # The seccomp filter loads the syscall number, returns the error for flock and allows the rest.
    instructions = [(0x20, 0, 0, 0), (0x15, 0, 1, FLOCK_SYSCALL), (6, 0, 0, 0x50000 | errno.ENOLCK)]
    code = b"".join(
        struct.pack("HBBI", *fields) for fields in [*instructions, (6, 0, 0, 0x7FFF0000)]
    )
    code_buffer = ctypes.create_string_buffer(code)
    prctl = ctypes.CDLL(None).prctl
    assert (
        prctl(38, 1, 0, 0, 0)
        == prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code_buffer)))
        == 0
    )
    with pytest.raises(OSError, match="No locks"):
        fcntl.flock(1, fcntl.LOCK_SH)
    main(argv)
    main(argv)
    with pytest.raises(OSError, match="lock"):
        h5py.File(directory / "000-016.hdf5")
    with h5py.File(directory / "embeddings.h5", locking=False) as file:
        return Embeddings(directory)[:], file["data"][:]


@pytest.mark.skipif(FLOCK_SYSCALL is None, reason="needs Linux")
def test_storage_without_file_locks_is_supported(new_job):
    for vectors in run_on_ranks(0, run_without_file_locks, new_job.build_argv(), new_job.directory)[
        0
    ]:
        assert_close(vectors, new_job.vectors[:90])


def test_flipped_bit_is_never_read_and_is_repaired_by_a_rerun(finished_job):
    path = finished_job.directory / "016-032.hdf5"
    rng = random.Random(0)
    bit_count = 8 * path.stat().st_size
    for bit in [*rng.sample(range(bit_count), 300), *range(bit_count - 160, bit_count)]:
        flip_bit(path, bit)
        with pytest.raises(UserError, match=r"016-032\.hdf5 is corrupt"):
            Embeddings(finished_job.directory)[:]
        flip_bit(path, bit)
    flip_bit(path, bit_count // 2)
    assert_close(finished_job.run_command(), finished_job.vectors[:90])


@pytest.mark.parametrize("world_size", [0, 2])
def test_corruption_far_from_the_metadata_is_found_when_read_or_resumed(new_job, world_size):
    write_corpus(new_job.corpus, TEXTS * 16)
    expected = new_job.run_command("--block-size 1040")
    path = new_job.directory / "01040-02080.hdf5"
    with h5py.File(path) as file:
        offset = file["data"].id.get_offset() + 700 * expected[0].nbytes
    flip_bit(path, 8 * offset)
    assert np.array_equal(Embeddings(new_job.directory)[:1041], expected[:1041])
    with pytest.raises(UserError, match="checksum mismatch"):
        Embeddings(new_job.directory)[1740]
    assert_close(new_job.run_command("--block-size 1040", world_size), expected)


def test_newer_format_is_rejected(finished_job):
    with h5py.File(finished_job.directory / "016-032.hdf5", "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(SystemExit, match=r"has format 3.*Upgrade"):
        finished_job.run_command()


def read_with_few_open_files(directory):
    limit = len(os.listdir("/dev/fd")) + 10
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    with h5py.File(directory / "embeddings.h5") as file:
        return file["data"][:], file["ids"].asstr()[:].tolist(), Embeddings(directory)[:]


def test_index_of_many_blocks_is_independent_of_the_open_file_limit(new_job):
    expected = new_job.run_command("--block-size 1 --id-key id")
    [(vectors, ids, lazy_vectors)] = run_on_ranks(0, read_with_few_open_files, new_job.directory)
    assert np.array_equal(vectors, expected) and np.array_equal(lazy_vectors, expected)
    assert ids == [f"é{index}" for index in range(90)]


def test_directory_records_its_model_and_inputs(finished_job):
    finished_job.run_command()
    embeddings = Embeddings(finished_job.directory)
    assert embeddings.model_name == str(finished_job.model.resolve())
    assert embeddings.inputs["input"] == [str(finished_job.corpus)]
    released = Embeddings(FILES_DIRECTORY / "embeddings")
    assert released.inputs is None and released.model_name in EMBED_COMMAND
