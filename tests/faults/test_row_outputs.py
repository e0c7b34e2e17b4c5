"""Properties of the JSON Lines output that `generate`, `infer`, `fill-mask` and `search` share."""

import json
import os
import shlex
import sys

import pytest

from megatron_ext.cli.main import main
from tests.golden.golden_commands import FILES_DIRECTORY
from tests.helpers.inference import create_tiny_classifier
from tests.helpers.ranks import launch_ranks, run_on_ranks

TWO_RANK_FLAGS = "--partition 1,8,9,20"


@pytest.fixture
def input_flags(tmp_path):
    """Flags for a table of two records, whose blank line 3 causes a warning."""
    path = tmp_path / "in.csv"
    path.write_text("text,id\nw1 [MASK],a\n,\nw2 [MASK],b\n")
    return f"--device cpu --input {path}"


@pytest.fixture(scope="module")
def embedding_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("embeddings")
    command = f"dump-embeddings {create_tiny_classifier().flags} --device cpu --output {directory}"
    run_on_ranks(0, main, shlex.split(command))
    return directory


def run_with_redirected_stdout(command, stdout_path):
    os.dup2(os.open(stdout_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stdout.fileno())
    main(shlex.split(command))


@pytest.mark.parametrize(
    ("world_size", "command"),
    [
        (0, "generate --load {files}/glm --max-new-tokens 2 --output /dev/stdout"),
        (0, "fill-mask --load {files}/bert --output /dev/stdout"),
        (0, "search --embeddings {embeddings}"),
        (2, f"infer --load {{classifier}} {TWO_RANK_FLAGS} --output /dev/stdout"),
    ],
    ids=["generate", "fill-mask", "search", "infer"],
)
def test_standard_output_holds_only_rows(
    world_size, command, input_flags, embedding_directory, tmp_path
):
    command = command.format(
        files=FILES_DIRECTORY,
        embeddings=embedding_directory,
        classifier=create_tiny_classifier().model_directory,
    )
    stdout_path = tmp_path / "stdout"
    outcome = launch_ranks(
        world_size, run_with_redirected_stdout, f"{command} {input_flags}", stdout_path
    )
    assert not any(outcome.exit_codes), outcome.output
    assert [type(json.loads(line)) for line in stdout_path.read_text().splitlines()] == [dict] * 2
    assert "line 3: skipping this blank row" in outcome.output


def test_data_rank_other_than_zero_reports_a_skipped_row(input_flags, tmp_path):
    command = (
        f"infer --load {create_tiny_classifier().model_directory} {input_flags} {TWO_RANK_FLAGS} "
        f"--data-rank 1 --output {tmp_path / 'out.jsonl'}"
    )
    outcome = launch_ranks(2, main, shlex.split(command))
    assert not any(outcome.exit_codes), outcome.output
    assert outcome.output.count("line 3: skipping this blank row") == 1


@pytest.mark.parametrize("pattern", ["embeddings.h5", "*.hdf5"])
def test_search_does_not_overwrite_its_embeddings(embedding_directory, pattern):
    (path,) = embedding_directory.glob(pattern)
    original_content = path.read_bytes()
    with pytest.raises(SystemExit, match="would overwrite a file in --embeddings"):
        main(["search", f"--embeddings={embedding_directory}", "--query=w1", f"--output={path}"])
    assert path.read_bytes() == original_content


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl.gz"])
def test_search_rejects_an_output_suffix_of_another_format(embedding_directory, tmp_path, name):
    path = tmp_path / name
    with pytest.raises(SystemExit, match="would hold plain JSON Lines"):
        main(["search", f"--embeddings={embedding_directory}", "--query=w1", f"--output={path}"])


def test_fill_mask_rejects_a_script_outside_the_vocabulary(tmp_path):
    input_path = tmp_path / "in.txt"
    input_path.write_text("日本 語 [MASK]\n" * 200, encoding="utf-8")
    flags = f"--load {FILES_DIRECTORY / 'bert'} --input {input_path} --output {tmp_path}/out.jsonl"
    with pytest.raises(SystemExit, match="are the unknown token"):
        main(["fill-mask", *shlex.split(flags)])
    assert os.listdir(tmp_path) == ["in.txt"]


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --load {model} --valid-data {data} --metrics-file {data}",
        "finetune-qa --pretrained-checkpoint {model} --train-data {data} --metrics-file {data}",
        "pretrain-bert --data-path 0.5 {data} 0.5 other.jsonl --metrics-file {data}",
        "infer --load {model} --input {data} --output {model}/config.json",
    ],
)
def test_output_flag_cannot_modify_the_data_or_the_model(tmp_path, command):
    files = [tmp_path / "data.jsonl", tmp_path / "config.json"]
    for file in files:
        file.write_text("{}\n")
    with pytest.raises(SystemExit, match="would overwrite --"):
        main(shlex.split(command.format(model=tmp_path, data=files[0])))
    assert [file.read_text() for file in files] == ["{}\n"] * 2
