"""Every command that reads records gives the same output for formatting variants of a file."""

import csv
import gzip
import io
import json
import os
import random
import shlex
from compression import zstd
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from megatron_ext.embedding import Embeddings
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import NO_DROPOUT, TINY_FLAGS, pretrain_glm, run_pretraining_job

# Each command writes to {out}. Quotes encode as [UNK], so a dropped quote changes the output.
TRAINING_FLAGS = f"--device cpu --log-interval 1 --metrics-file {{out}} {NO_DROPOUT}"
FINETUNING_FLAGS = f"{TRAINING_FLAGS} --train-data {{file}} --valid-data {{file}} --epochs 1"
PRETRAINING_FLAGS = (
    f"{TINY_FLAGS} {TRAINING_FLAGS} --num-layers 1 --train-iters 2 --data-path {{file}} "
    "--vocab-size 60 --data-cache-path {out}.cache"
)
INFERENCE_FLAGS = "--device cpu --input {file} --output {out}"
COMMANDS = {
    "preprocess-data": "--input {file} --output-prefix {out} --vocab-size 60 --split-sentences",
    "pretrain-bert": PRETRAINING_FLAGS,
    "pretrain-glm": PRETRAINING_FLAGS,
    "finetune-seq2seq": f"{FINETUNING_FLAGS} --pretrained-checkpoint {{glm}} "
    "--source-key text --target-key label --beam-size 1",
    "finetune-classifier": f"{FINETUNING_FLAGS} --pretrained-checkpoint {{bert}} "
    "--text-keys text --label-key label",
    "split-finetune": f"{FINETUNING_FLAGS} --pretrained-checkpoint {{bert}} --split-layer 1",
    "generate": f"{INFERENCE_FLAGS} --load {{glm}} --max-new-tokens 3",
    "dump-embeddings": f"{INFERENCE_FLAGS} --load {{bert}}",
    "infer": f"{INFERENCE_FLAGS} --load {{bert}}",
}


def create_rows():
    rng = random.Random(0)
    templates = ["{}, {}; {}. {} {}!", '"{} {} {}. {} {}', '{} {} {}. {} {}"', '"{} {}. {} {} {}"']
    texts = [
        template.format(*(f"W{rng.randrange(80)}" for _ in range(5))) for template in templates * 5
    ]
    return [(text, f"w{rng.randrange(2)}") for text in texts]


def write_files(directory):
    """Write the reference file, a spreadsheet export, and a concatenation of two tables."""
    rows = create_rows()
    clean = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)

    spreadsheet = io.StringIO()
    cells = [
        (index, f" {label} ", text.replace(" ", "\n", 1))
        for index, (text, label) in enumerate(rows)
    ]
    title_rows = [("Avis de l'été", "", ""), (), ("n°", " Label", "TEXT")]
    writer = csv.writer(spreadsheet, delimiter=";", lineterminator="\n")
    writer.writerows([*title_rows, *cells[:9], (), ("", "", ""), *cells[9:], ()])

    lines = [f"{text}\t {label} " for text, label in rows]
    header = "\ufeffText\tLABEL"
    concatenated = ['The "best" reviews, 2020', header, *lines[:9], "", "  ", header, *lines[9:]]
    contents = {
        "clean.jsonl": clean.encode(),
        "avis de l'été.CSV.gz": gzip.compress(
            spreadsheet.getvalue().replace("\n", "\r\n").encode("utf-8-sig")
        ),
        "评论 (1).tsv.zst": zstd.compress("\r\n".join(concatenated).encode()),
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return [directory / name for name in contents]


@pytest.fixture(scope="module")
def models(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    flags = "--num-layers 1 --train-iters 1 --init-method-std 0.1"
    run_pretraining_job(0, corpus, f"{flags} --save {directory}/bert")
    run_pretraining_job(0, corpus, f"{flags} --save {directory}/glm", pretrain_glm)
    return {name: directory / name for name in ("bert", "glm")}


def run_command(command, file, out, models):
    arguments = shlex.split(COMMANDS[command])
    main([command, *(argument.format(file=file, out=out, **models) for argument in arguments)])
    if os.environ.get("RANK", "0") != "0":
        return None
    if command == "dump-embeddings":
        return Embeddings(out)[:].tolist()
    if command == "preprocess-data":
        return [
            Path(f"{out}_text_sentence.{extension}").read_bytes() for extension in ("bin", "idx")
        ]
    return [json.loads(line) | {"seconds": 0} for line in out.read_text().splitlines()]


def run_on_each_file(command, files, models):
    return [
        run_command(command, file, file.with_name(f"out {index}"), models)
        for index, file in enumerate(files)
    ]


@pytest.mark.parametrize("command", COMMANDS)
def test_file_variants_give_the_reference_output(command, models, tmp_path):
    (directory := tmp_path / "mes données").mkdir()
    ranks = 2 if command == "split-finetune" else 0
    clean, spreadsheet, concatenated = run_on_ranks(
        ranks, run_on_each_file, command, write_files(directory), models
    )[0]
    assert clean
    assert spreadsheet == clean
    assert concatenated == clean
