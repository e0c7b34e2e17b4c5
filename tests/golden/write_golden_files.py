"""Write `files/` and `expected/` with commit 6742bf5, which is version 0.1.0.

Run it with the Python of an editable install of that commit, with its `megatron` and `test` extras:

    RELEASE/.venv/bin/python tests/golden/write_golden_files.py

The files stand for those that users already have. When a test fails on them, fix the product.
"""

import json
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from golden_commands import (
    EMBED_COMMAND,
    FILES_DIRECTORY,
    GOLDEN_DIRECTORY,
    NEAREST_NEIGHBOURS_COMMAND,
    PREPROCESS_COMMAND,
    PROFILE_COMMAND,
    RUNS,
    SAVED_ITERATION,
    SCHEDULE_COMMAND,
    SCRIPTS_DIRECTORY,
    GoldenRun,
    hash_exported_tensors,
    read_output,
)

import megatron_ext

RELEASE_DIRECTORY = Path(megatron_ext.__file__).parents[1]
sys.path += [str(RELEASE_DIRECTORY / "tests"), str(RELEASE_DIRECTORY / "tests/checkpoint")]


def run_command(command: str, world_size: int = 0) -> str:
    """Run a command or a script of the release in `files/`, and return its standard output."""
    program, *flags = shlex.split(command)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world_size}"]
    is_script = program.endswith(".py")
    target = [SCRIPTS_DIRECTORY / program] if is_script else ["-m", "megatron_ext", program]
    arguments = [sys.executable, *(launcher if world_size else []), *target, *flags]
    print(command, flush=True)
    return subprocess.check_output(arguments, cwd=FILES_DIRECTORY, text=True)


def write_expected(name: str, outputs: dict[str, Any]) -> None:
    (GOLDEN_DIRECTORY / "expected" / f"{name}.json").write_text(json.dumps(outputs) + "\n")


def write_inputs(directory: Path) -> None:
    rng = random.Random(0)

    def generate_sentence() -> str:
        return " ".join(f"w{int(95 * rng.random() ** 3)}" for _ in range(rng.randint(3, 7))) + "."

    def generate_labelled_record(index: int) -> dict[str, str]:
        text = generate_sentence()
        summary = " ".join(text.split()[:2])
        label = ["red", "green", "blue"][index % 3]
        return {"id": f"row-{index}", "text": text, "summary": summary, "label": label}

    # Line breaks end the sentences of the corpus.
    documents = ["\n".join(generate_sentence() for _ in range(4)) for _ in range(40)]
    records = {
        "corpus": [{"text": text} for text in documents],
        "train": [generate_labelled_record(index) for index in range(16)],
        "valid": [generate_labelled_record(index) for index in range(10)],
    }
    directory.mkdir(parents=True)
    for name, rows in records.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]
    vocabulary += [f"w{index}" for index in range(95)]
    (directory / "vocab.txt").write_text("\n".join(vocabulary) + "\n")


def write_run(name: str, run: GoldenRun, scratch: Path) -> None:
    """Save a checkpoint half way, and record what the release computes from it."""
    training = f"{run.program} {run.flags}"
    layout = ""
    world_size = run.world_size
    if run.saved_layout:
        tensor_size, pipeline_size = run.saved_layout
        layout = f"--tensor-model-parallel-size {tensor_size} "
        layout += f"--pipeline-model-parallel-size {pipeline_size}"
        world_size = tensor_size * pipeline_size
    run_command(f"{training} {layout} --save {name} --exit-interval {SAVED_ITERATION}", world_size)

    resumed = shutil.copytree(FILES_DIRECTORY / name, scratch / name)
    metrics_file = resumed / "metrics.jsonl"
    resuming = f"--load {resumed} --save {resumed} --metrics-file {metrics_file}"
    run_command(f"{training} {resuming}", run.world_size)
    outputs: dict[str, Any] = {"metrics": read_output(metrics_file)}
    if run.inference_command:
        output = scratch / f"{name}_output"
        run_command(f"{run.inference_command} --load {name} --output {output}")
        outputs["inference"] = read_output(output)
    if run.is_exportable:
        export = scratch / f"{name}_export"
        run_command(f"convert-checkpoint --load {name} --save {export} --to huggingface")
        outputs["export_sha256"] = hash_exported_tensors(export)
    write_expected(name, outputs)


def write_megatron_checkpoint() -> dict[str, Any]:
    """On one rank: save megatron-core's BERT as `torch_dist`, with a `common.pt`."""
    import os

    import megatron_writer
    from checkpoint_helpers import mixed_samples, scrambled

    os.chdir(FILES_DIRECTORY)
    megatron_writer.HEADS = 2
    megatron_writer.HEAD_SIZE = 4
    megatron_writer.LAYERS = 2
    model = scrambled(megatron_writer.bert_model())
    common_state = megatron_writer.run_state(megatron_writer.arguments())
    megatron_writer._save_torch_dist(model, Path("megatron_core_0.16"), common_state)
    samples = mixed_samples()[1::2]
    return {
        "samples": [{key: values.tolist() for key, values in row.items()} for row in samples],
        "logits": [logits.tolist() for logits in megatron_writer.logits_of(model, samples)],
    }


def main() -> None:
    from ranks import on_ranks

    if not version("megatron-core").startswith("0.16."):
        raise SystemExit("Run this with the environment of commit 6742bf5 and megatron-core 0.16.")
    for directory in (FILES_DIRECTORY, GOLDEN_DIRECTORY / "expected"):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    write_inputs(FILES_DIRECTORY / "inputs")
    run_command(f"{PREPROCESS_COMMAND} --output-prefix indexed/corpus")
    with tempfile.TemporaryDirectory() as scratch:
        for name, run in RUNS.items():
            write_run(name, run, Path(scratch))

    run_command(EMBED_COMMAND)
    vectors = read_output(FILES_DIRECTORY / "embeddings")
    neighbours = run_command(NEAREST_NEIGHBOURS_COMMAND).splitlines()[-3:]
    write_expected("embeddings", {"vectors": vectors, "nearest_neighbours": neighbours})

    for host in ("alpha", "beta"):
        run_command(f"{PROFILE_COMMAND} --hosts {host} --bandwidth-mbps 10000")
    run_command(f"{SCHEDULE_COMMAND} --output profiles/schedule.yml")

    (outputs,) = on_ranks(1, write_megatron_checkpoint)
    write_expected("megatron_core_0.16", outputs)


if __name__ == "__main__":
    main()
