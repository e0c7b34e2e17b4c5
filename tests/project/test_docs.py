"""Run the manual's commands and Python snippets, and check its links, paths and flags.

The commands of a code block run in order in one directory, with tiny models, synthetic input files
and the fewest ranks that their layout allows. Shell scripts and `make` targets are expanded to the
commands that they launch. Python snippets run unmodified. A benchmark takes minutes, so it runs
only until it has parsed its command line. `pip`, `make test`, and the `ssh` and `scp` commands,
which need a second machine, are not run.
"""

import argparse
import csv
import functools
import gzip
import json
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from unittest import mock

import pytest

from megatron_ext.base.flags import format_flag_name
from megatron_ext.cli.help_text import format_example
from megatron_ext.cli.main import get_commands, main
from megatron_ext.cli.pretrain import parse_pretraining_flags
from tests.helpers.checkpoints import (
    create_huggingface_model,
    save_huggingface_model,
)
from tests.helpers.ranks import find_free_port, launch_ranks, run_on_ranks
from tests.helpers.runs import FLAN_T5, pretrain_glm, run_pretraining_job

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# Each page must have runnable examples of these commands, so that a change to a page or to the
# extraction below cannot silently skip them.
EXPECTED_COMMANDS = {
    "README.md": "pretrain-bert finetune-token-classifier convert-checkpoint",
    "checkpoints.md": "pretrain-bert convert-checkpoint",
    "classifier.md": "finetune-classifier evaluate infer convert-checkpoint",
    "cluster.md": "pretrain-bert verify-layout",
    "configuration.md": "pretrain-bert",
    "data.md": "preprocess-data pretrain-bert",
    "embedding.md": "dump-embeddings",
    "entities.md": "finetune-token-classifier evaluate infer convert-checkpoint",
    "extending.md": "pretrain-bert evaluate infer",
    "finetuning.md": "finetune-seq2seq evaluate generate convert-checkpoint",
    "generation.md": "generate",
    "glm.md": "pretrain-glm",
    "inference.md": "infer profile schedule",
    "megatron.md": "pretrain-bert pretrain-t5",
    "prediction.md": "fill-mask",
    "pretraining.md": "pretrain-bert",
    "question-answering.md": "finetune-qa evaluate infer convert-checkpoint",
    "quickstart.md": "pretrain-bert finetune-token-classifier finetune-embedder infer search",
    "retrieval.md": "finetune-embedder evaluate dump-embeddings search convert-checkpoint",
    "speed.md": "finetune-classifier finetune-seq2seq",
    "split.md": "split-finetune convert-checkpoint",
    "tokenizers.md": "preprocess-data generate",
}
THIRD_PARTY_FLAGS = {
    "torchrun": "--standalone --nproc_per_node --max-restarts --shutdown-timeout "
    "--local-addr --rdzv-backend --rdzv-conf --rdzv-endpoint",
    "sbatch": "--nodes --time --signal",
}

# The code blocks of these pages use the files of earlier blocks.
SEQUENTIAL_PAGES = ["quickstart.md", "extending.md"]

PROGRAMS = ["megatron-ext", "torchrun", "python", "pip"]
# Replacements for the other programs that the manual and the scripts in examples/ call.
SHELL_FUNCTIONS = r"""
    exec() { "$@"; }
    sbatch() { until [[ $1 == *.slurm ]]; do shift; done; SLURM_JOB_ID=1 "$@"; }
    srun() { while [[ $1 == --* ]]; do shift; done; torchrun "$@"; }
    unshare() { eval "${@: -1}"; }
    make() {
        local recipe
        recipe=$("$MAKE" -ns -o .venv/installed -o .venv/installed-dev "$@")
        [[ $1 == test ]] || eval "$recipe"
    }
    dirname() { local path=${*: -1}; echo "${path%/*}"; }
    mktemp() { echo temporary; }
    ip() { :; }
    tc() { :; }
    rm() { :; }
"""
INPUT_FLAGS = ["--input", "--train-data", "--valid-data", "--data-path", "--add-tokens"]
MODEL_FLAGS = ["--load", "--pretrained-checkpoint"]
LAYOUT_FLAGS = ["--tensor-model-parallel-size", "--pipeline-model-parallel-size"]
TEXT_KEYS = ["text", "title", "src_txt", "tgt_txt", "mr", "ref", "question", "review", "sentence"]

TINY_MODEL_FLAGS = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --vocab-size 200"
TINY_PRETRAINING_FLAGS = (
    "--seq-length 32 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 --lr 1e-4 "
    "--eval-iters 0 --split 1,0,0 --data-cache-path cache"
)
TINY_RUN_FLAGS = {
    "pretrain-bert": TINY_PRETRAINING_FLAGS,
    "pretrain-glm": f"{TINY_PRETRAINING_FLAGS} --decoder-seq-length 16",
    "pretrain-t5": f"{TINY_PRETRAINING_FLAGS} --decoder-seq-length 16",
    "finetune-seq2seq": "--max-new-tokens 3 --lr-warmup-iters 0",
    "generate": "--max-new-tokens 3",
}
VALUE_OVERRIDES = {"--address": "127.0.0.1", "--world-size": "2", "--split-rank": "8"}


@dataclass(frozen=True)
class Command:
    """A documented `megatron-ext` command line."""

    arguments: list[str]  # starting with the command's name
    uses_torchrun: bool
    script: str | None = None  # a file in examples/ that replaces `megatron-ext`

    @property
    def world_size(self):
        """The fewest ranks that the command needs, or 0 for a process without a launcher."""
        if not self.uses_torchrun and "--rank" not in self.arguments:
            return 0
        sizes = [int(get_flag_value(self.arguments, flag) or 1) for flag in LAYOUT_FLAGS]
        return max(math.prod(sizes), 2)


def get_flag_value(arguments, flag):
    return arguments[arguments.index(flag) + 1] if flag in arguments else None


def find_code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [code for language, code in blocks if language in languages]


def expand_shell_block(block):
    """Return the command lines that bash would execute. Any program not in PROGRAMS fails."""
    mocks = "".join(f'{name}() {{ printf "%q " {name} "$@"; echo; }}\n' for name in PROGRAMS)
    script = f"set -a\nPATH=/dev/null\n{mocks}{SHELL_FUNCTIONS}set +a\n{block}"  # -a exports them
    environment = {"NPROC_PER_NODE": "2", "MAKE": shutil.which("make")}
    result = subprocess.run(
        [shutil.which("bash"), "-eufc", script],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [shlex.split(line) for line in result.stdout.splitlines()]


def is_benchmark(command_line):
    return command_line[1].startswith("benchmarks/")


def parse_command(command_line):
    """Return the `Command` in `command_line`, or None for `pip` or a benchmark."""
    if command_line[0] == "pip" or is_benchmark(command_line):
        return None
    uses_torchrun = command_line[0] == "torchrun"
    for index, argument in enumerate(command_line):
        if re.fullmatch(r"examples/\w+\.py", argument):
            return Command(command_line[index + 1 :], uses_torchrun, argument)
        name = Path(argument).name.removesuffix(".py").replace("_", "-")
        if name in get_commands():
            return Command([name, *command_line[index + 1 :]], uses_torchrun)
    raise AssertionError(f"No known command in: {shlex.join(command_line)}")


@functools.cache
def find_command_blocks(page):
    """Return the commands of each shell block in `page` that has any."""
    blocks = [
        [command for line in expand_shell_block(block) if (command := parse_command(line))]
        for block in find_code_blocks(page, "bash", "sh")
    ]
    return [commands for commands in blocks if commands]


def write_records(path):
    """Write synthetic records in the format that the extension of `path` selects."""
    rows = [
        dict.fromkeys(TEXT_KEYS, f"W{index} w{index + 1} w2. W3 w{index + 2}.")
        | {"query": f"w{index}", "positive": f"w{index} w1"}
        | {"context": f"w1 w{index}", "answer": f"w{index}", "answer_start": 3}
        | {"id": index, "label": index % 2, "mood": "ab"[index % 2], "tags": "a, b"}
        for index in range(12)
    ]
    path.parent.mkdir(exist_ok=True)
    open_file = {".zst": zstd.open, ".gz": gzip.open}.get(path.suffix, open)
    with open_file(path, "wt") as file:
        if path.suffix in (".csv", ".tsv"):
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".conll":
            file.writelines(f"w{row['id']} B-name\nw1 O\n\n" for row in rows)
        elif path.name == "masked.txt":
            file.writelines(row["text"] + " [MASK]\n" for row in rows)
        elif path.suffix == ".txt":
            file.writelines(row["text"] + "\n" for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def prepare_tiny_run(command, directory, models):
    """Return the arguments of `command` scaled down, and create missing inputs in `directory`."""
    arguments = [argument for argument in command.arguments if argument != "..."]
    name = arguments[1] if arguments[0] == "verify-layout" else arguments[0]
    is_pretraining = name.startswith("pretrain")
    if is_pretraining and not {"--data-path", "--demo"} & set(arguments):
        arguments += ["--data-path", "corpus.jsonl"]
    model = models["glm" if name in ("generate", "finetune-seq2seq") else "bert"]
    if command.script == "examples/ernie_family.py":
        model = models["ernie"]

    flag = None
    for index, value in enumerate(arguments):
        if value.startswith("--"):
            flag = value
        elif flag in VALUE_OVERRIDES:
            arguments[index] = VALUE_OVERRIDES[flag]
        elif (directory / value).exists() or (directory / f"{value}.idx").exists():
            continue  # An earlier command created it.
        elif flag in INPUT_FLAGS:
            arguments[index] = value.replace("*", "0") + ("" if "." in value else ".jsonl")
            write_records(directory / arguments[index])
        elif flag in MODEL_FLAGS and value != get_flag_value(arguments, "--save"):
            is_resuming = flag == "--load" and name == "pretrain-bert"
            arguments[index] = str(models["bert_run"] if is_resuming else model)
        elif flag == "--tokenizer-model":
            arguments[index] = str(models["bert"])

    loads_model = any(str(path) in arguments for path in models.values())
    if is_pretraining and not loads_model:
        arguments += TINY_MODEL_FLAGS.split()
    return arguments + TINY_RUN_FLAGS.get(name, "").split()


def run_command(directory, script, arguments_by_rank):
    """Run this rank's arguments. A single entry applies to all ranks."""
    os.chdir(directory)
    arguments = arguments_by_rank[int(os.environ.get("RANK", 0)) % len(arguments_by_rank)]
    if script:
        sys.argv = [script, *arguments]
        runpy.run_path(ROOT / script, run_name="__main__")
    else:
        main(arguments)


def run_commands(commands, models, directory):
    """Run `commands` in order, and assert that each succeeds and creates its output."""
    shutil.copy(models["bert"] / "vocab.txt", directory)
    pending = []
    for command in commands:
        pending.append(prepare_tiny_run(command, directory, models))
        if "--rank" in command.arguments:
            # Each rank has its own command line, and they must start together.
            if len(pending) < command.world_size:
                continue
            port = str(find_free_port())
            pending = [[*arguments, "--port", port] for arguments in pending]
        outcome = launch_ranks(command.world_size, run_command, directory, command.script, pending)
        assert not any(outcome.exit_codes), f"{shlex.join(pending[0])}\n{outcome.output}"
        for flag in ("--output", "--save"):
            if output_path := get_flag_value(pending[0], flag):
                assert (directory / output_path).exists(), outcome.output
        pending = []
    assert not pending, "A command with --rank has no counterpart for the other rank."


def parse_benchmark_arguments(directory, command_lines):
    """Run each benchmark until it has parsed its arguments. A parsing error ends the process."""

    class ParsingFinishedError(Exception):
        pass

    def stop_after(method):
        def parse_and_stop(*arguments, **options):
            mock.patch.stopall()  # only the outermost call stops the script
            method(*arguments, **options)
            raise ParsingFinishedError

        return parse_and_stop

    os.chdir(directory)
    os.environ["IN_OWN_NAMESPACE"] = "1"  # so that split.py does not re-execute itself
    sys.path.insert(0, str(ROOT / "benchmarks"))
    for command_line in command_lines:
        print(shlex.join(command_line), flush=True)
        sys.argv = command_line[1:]
        for name in ("parse_args", "parse_known_args"):
            method = getattr(argparse.ArgumentParser, name)
            mock.patch.object(argparse.ArgumentParser, name, stop_after(method)).start()
        with pytest.raises(ParsingFinishedError):
            runpy.run_path(ROOT / sys.argv[0], run_name="__main__")


def run_snippets(directory, snippets):
    os.chdir(directory)
    sys.path.append(str(ROOT / "examples"))
    namespace = {}
    for snippet in snippets:
        exec(snippet, namespace)


def collect_command_flags():
    """Return every flag that a command's parser defines, including those hidden from --help."""
    flags = set()

    def record_flags(parser, *_):
        flags.update(flag for action in parser._actions for flag in action.option_strings)
        flags.update(parser.fallback_flags)
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", record_flags):
        for name in get_commands():
            with suppress(SystemExit):
                main([name, "--help"])
    return flags


def find_script_flags(directory_name):
    """Return the flags that a directory's scripts define as literals or as config fields."""
    source = "".join(path.read_text() for path in (ROOT / directory_name).rglob("*.py"))
    field_names = re.findall(r"(\w+): .* = flag\(", source)
    return {*re.findall(r'"(--[\w-]+)"', source), *map(format_flag_name, field_names)}


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def models(corpus, tmp_path_factory):
    """Tiny substitutes for the checkpoints and hub models that the manual names."""
    directory = tmp_path_factory.mktemp("models")
    flags = "--num-layers 1 --train-iters 1"
    run_pretraining_job(0, corpus, f"{FLAN_T5} {flags} --save {directory}/glm", pretrain_glm)
    run_pretraining_job(0, corpus, f"{flags} --save {directory}/bert_run")
    bert = create_huggingface_model(
        "BertForPreTraining", num_hidden_layers=12, max_position_embeddings=512
    )
    save_huggingface_model(bert, directory / "bert", corpus)
    save_huggingface_model(create_huggingface_model("ErnieModel"), directory / "ernie", corpus)
    return {name: directory / name for name in ("glm", "bert_run", "bert", "ernie")}


@pytest.fixture(scope="module")
def command_flags():
    (flags,) = run_on_ranks(0, collect_command_flags)
    return flags


@pytest.mark.parametrize("page_name", EXPECTED_COMMANDS)
def test_expected_commands_are_found(page_name):
    page = next(page for page in PAGES if page.name == page_name)
    names = {command.arguments[0] for block in find_command_blocks(page) for command in block}
    assert names >= set(EXPECTED_COMMANDS[page_name].split())


def test_every_command_has_a_runnable_example():
    assert set(" ".join(EXPECTED_COMMANDS.values()).split()) == set(get_commands())


@pytest.mark.parametrize(
    "commands",
    [
        pytest.param(commands, id=f"{page.name}-{index}")
        for page in PAGES
        if page.name not in SEQUENTIAL_PAGES
        for index, commands in enumerate(find_command_blocks(page))
    ],
)
def test_commands_run(commands, models, tmp_path):
    run_commands(commands, models, tmp_path)


@pytest.mark.parametrize("name", get_commands())
def test_help_example_runs(name, models, tmp_path):
    prerequisites = {
        "evaluate": ["finetune-classifier"],
        "schedule": ["profile"],
        "search": ["dump-embeddings"],
    }
    script = "".join(
        format_example(command, f"megatron-ext {command}").removeprefix("example:")
        for command in [*prerequisites.get(name, []), name]
    )
    run_commands(map(parse_command, expand_shell_block(script)), models, tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_snippets_run(page, models, tmp_path):
    (tmp_path / "prompts.txt").write_text("translate English to German: Thank you.\n")
    if page.name in SEQUENTIAL_PAGES:
        run_commands(chain.from_iterable(find_command_blocks(page)), models, tmp_path)
    outcome = launch_ranks(0, run_snippets, tmp_path, find_code_blocks(page, "python"))
    assert outcome.exit_codes == [0], outcome.output


def test_benchmarks_accept_their_command_lines(tmp_path):
    blocks = [block for page in PAGES for block in find_code_blocks(page, "bash")]
    command_lines = list(filter(is_benchmark, expand_shell_block("".join(blocks))))
    assert command_lines
    run_on_ranks(0, parse_benchmark_arguments, tmp_path, command_lines)


@pytest.mark.parametrize("name", ["glm_base.sh", "glm_plug_27b.sh"])
def test_encoder_decoder_scripts_have_valid_flags(name):
    (command,) = map(parse_command, expand_shell_block(f"examples/{name} data run"))
    program, *flags = command.arguments
    run_config = parse_pretraining_flags(program, flags, encoder_decoder=True)
    assert (program, run_config.settings.data.data_path) == ("pretrain-glm", ("data",))


def test_config_file_example_sets_its_flags(tmp_path):
    (content,) = (block for page in PAGES for block in find_code_blocks(page, "yaml"))
    (tmp_path / "flags.yaml").write_text(content)
    flags = ["--config", str(tmp_path / "flags.yaml"), "--global-batch-size=4", "--train-iters=2"]
    settings = parse_pretraining_flags("pretrain-bert", flags).settings
    assert settings.data.data_path == ("0.7", "web", "0.3", "books")
    assert (settings.batch.seq_length, settings.precision.bf16) == (512, True)


def test_every_code_block_has_a_known_language():
    fences = [re.findall(r"^( *```.*)", page.read_text(), re.M) for page in PAGES]
    opening_fences = {fence for page_fences in fences for fence in page_fences[::2]}
    assert opening_fences <= {f"```{name}" for name in ("bash", "python", "yaml", "json", "text")}


def test_documented_extras_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {name for page in PAGES for name in re.findall(r"'\.\[(\w+)]'", page.read_text())}
    assert extras
    assert extras <= project["optional-dependencies"].keys()


def test_relative_links_and_anchors_resolve():
    links = [
        (page, *match)
        for page in PAGES
        for match in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', page.read_text())
    ]
    broken = []
    for page, target, anchor in links:
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in find_anchors(path)):
            broken.append(f"{page.name}: {target}#{anchor}")
    assert links
    assert not broken


def test_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    pages = set(index.parent.glob("*.md")) - {index}
    assert not [page for page in pages if f"({page.name})" not in index.read_text()]


def test_readme_fits_two_screens():
    lines = (ROOT / "README.md").read_text().splitlines()
    assert len(lines) <= 70
    assert max(map(len, lines)) <= 110


def test_documented_repository_paths_exist():
    pattern = r"(?<![\w/])(?:benchmarks|examples|megatron_ext|tests|tools)/[\w./]*\w"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_documented_flags_exist(command_flags):
    defined = command_flags | set(" ".join(THIRD_PARTY_FLAGS.values()).split())
    script_flags = {
        "speed.md": find_script_flags("benchmarks"),
        "extending.md": find_script_flags("examples"),
        "outputs.md": find_script_flags("tests/faults"),
    }
    documented = {
        (page.name, flag)
        for page in PAGES
        for flag in re.findall(r"(?<![\w-])--[a-zA-Z][\w-]*", page.read_text())
        if flag not in script_flags.get(page.name, ())
    }
    assert documented
    assert not sorted((page_name, flag) for page_name, flag in documented if flag not in defined)
