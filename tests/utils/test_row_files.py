"""Row files are atomic, locked and resumable, and never mix the rows of two jobs."""

import json
import os
import random
import subprocess
import sys

import pytest

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.row_files import RowFile

BATCHES = [
    [{"row": 3 * batch + row, "text": "é\n\udcff"} for row in range(3)] for batch in range(8)
]
ROWS = [row for batch in BATCHES for row in batch]


def write_batches(path, identity=None, failing_batch=None):
    """Write the batches that `path` lacks, and return the row count that it resumed from."""
    with RowFile(path) as output:
        start = output.resume_job(identity or {"model": 1})
        assert output.state == ({"total": start} if start else None)
        for index in range(start // 3, len(BATCHES)):
            if index == failing_batch:
                raise KeyboardInterrupt
            output.write_rows(BATCHES[index], {"total": 3 * index + 3})
    return start


def interrupt_job(path, failing_batch=5):
    with pytest.raises(KeyboardInterrupt):
        write_batches(path, failing_batch=failing_batch)


def parse_rows(content):
    return [json.loads(line) for line in content.splitlines()]


def test_interrupted_job_keeps_the_earlier_output_and_resumes(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("earlier")
    interrupt_job(path, 2)
    interrupt_job(path, 5)
    assert path.read_text() == "earlier"
    assert write_batches(path) == 15
    assert parse_rows(path.read_bytes()) == ROWS
    assert os.listdir(tmp_path) == ["out.jsonl"]


def test_job_with_another_identity_starts_again_and_names_the_difference(tmp_path, capsys):
    interrupt_job(tmp_path / "out.jsonl")
    assert write_batches(tmp_path / "out.jsonl", {"model": 2}) == 0
    assert "differs in: model." in capsys.readouterr().out
    assert parse_rows((tmp_path / "out.jsonl").read_bytes()) == ROWS


@pytest.mark.parametrize("name", ["out.jsonl.partial", ".out.jsonl.journal"])
def test_corrupt_temporary_file_never_changes_the_result(tmp_path, name):
    rng = random.Random(0)
    starts = set()
    for _ in range(100):
        interrupt_job(tmp_path / "out.jsonl")
        content = bytearray((tmp_path / name).read_bytes())
        offset = rng.randrange(len(content))
        if rng.random() < 0.5:
            del content[offset:]
        else:
            content[offset] ^= 1 << rng.randrange(8)
        (tmp_path / name).write_bytes(content)
        starts.add(write_batches(tmp_path / "out.jsonl"))
        assert parse_rows((tmp_path / "out.jsonl").read_bytes()) == ROWS
    assert starts >= {0, 3, 6, 9, 12}


def test_second_job_is_rejected_through_any_link(tmp_path):
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")
    with RowFile(tmp_path / "out.jsonl") as output:
        output.write_rows(BATCHES[0])
        with pytest.raises(UserError, match="Another job is writing --output"):
            write_batches(tmp_path / "link.jsonl")
    assert parse_rows((tmp_path / "out.jsonl").read_bytes()) == BATCHES[0]


def test_symbolic_link_and_permissions_are_kept(tmp_path):
    target = tmp_path / "target.jsonl"
    target.touch(0o600)
    (tmp_path / "link.jsonl").symlink_to(target)
    write_batches(tmp_path / "link.jsonl")
    assert (tmp_path / "link.jsonl").is_symlink()
    assert parse_rows(target.read_bytes()) == ROWS
    assert target.stat().st_mode & 0o777 == 0o600


def test_named_pipe_receives_the_rows(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_batches(tmp_path / "pipe")
        assert parse_rows(reader.read()) == ROWS
    assert os.listdir(tmp_path) == ["pipe"]


def test_redirected_standard_output_is_appended_to_and_holds_only_rows(tmp_path):
    script = (
        "from pathlib import Path; from tests.utils.test_row_files import write_batches;"
        "write_batches(Path('/dev/stdout')); print('message')"
    )
    (tmp_path / "log").write_text("0\n")
    with (tmp_path / "log").open("a") as file:
        process = subprocess.run(
            [sys.executable, "-c", script], stdout=file, stderr=subprocess.PIPE, check=True
        )
    assert parse_rows((tmp_path / "log").read_bytes()) == [0, *ROWS]
    assert process.stderr == b"message\n"
