"""`generate` and `infer` resume their own rows, and never those of another job."""

import shutil
from dataclasses import replace

import pytest

from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.export import export_native
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.cli.main import main
from megatron_ext.utils.row_files import RowFile
from tests.golden.golden_commands import FILES_DIRECTORY
from tests.helpers.data import write_jsonl

TEXTS = [f"w{index} w{index // 2}" for index in range(20)]
COMMANDS = {
    "generate": "generate --load glm --max-new-tokens 3 --top-k 5",
    "infer": "infer --load classifier",
}


@pytest.fixture(params=COMMANDS)
def command(request, tmp_path, monkeypatch):
    """A command that was interrupted after 8 rows. `expected.jsonl` is its uninterrupted result."""
    monkeypatch.chdir(tmp_path)
    argv = COMMANDS[request.param].split()
    main(
        [
            "convert-checkpoint",
            "--load",
            str(FILES_DIRECTORY / argv[2]),
            *["--to", "native", "--save"],
            argv[2],
        ]
    )
    write_jsonl(tmp_path / "in.jsonl", TEXTS)
    argv += ["--device", "cpu", "--micro-batch-size", "1", "--input", "in.jsonl", "--output"]
    main([*argv, "expected.jsonl"])
    write_lines = RowFile.write_lines

    def write_or_interrupt(output, *arguments):
        if output.row_count == 8:
            raise KeyboardInterrupt
        write_lines(output, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RowFile, "write_lines", write_or_interrupt)
        main([*argv, "out.jsonl"])
    return [*argv, "out.jsonl"]


def test_rerun_resumes_with_the_uninterrupted_result(command, tmp_path, capsys):
    main(command)
    assert "Resuming out.jsonl after row 8." in capsys.readouterr().out
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "expected.jsonl").read_text()


@pytest.mark.parametrize("change", ["--input", "model", "flags"])
def test_changed_job_starts_again(command, tmp_path, capsys, change):
    if change == "--input":
        write_jsonl(tmp_path / "in.jsonl", TEXTS[::-1])
    elif change == "model":
        source = open_model(shutil.move(command[2], "old_model"))
        embedding = source.weights["words.weight"].read()
        embedding[20] += 1  # a row that `fingerprint_weights` does not read
        weights = {**source.weights, "words.weight": LazyTensor.from_tensor(embedding)}
        export_native(replace(source, weights=weights), tmp_path / command[2])
    else:
        command += ["--seq-length", "3"]
    main(command)
    output = capsys.readouterr().out
    assert "Resuming" not in output and change in output.partition("differs in:")[2]
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == len(TEXTS)


def test_second_job_is_rejected_and_keeps_the_partial_rows(command, tmp_path):
    partial_rows = (tmp_path / "out.jsonl.partial").read_text()
    with (
        pytest.raises(SystemExit, match="Another job is writing --output"),
        RowFile(tmp_path / "out.jsonl"),
    ):
        main(command)
    assert (tmp_path / "out.jsonl.partial").read_text() == partial_rows
