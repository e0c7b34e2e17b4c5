"""Run examples/journey.sh and a `torchrun` job as subprocesses, as a user would."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from sentence_transformers import SentenceTransformer

from megatron_ext.embedding import Embeddings
from tests.helpers.classifier import write_rows
from tests.helpers.embedding import assert_close

ROOT = Path(__file__).parents[2]
JOURNEY = ROOT / "examples/journey.sh"
TOPICS = [["wave", "tide", "salt", "reef"], ["hill", "road", "farm", "dust"]]


def run_program(directory, *arguments, **variables):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path, "XDG_CACHE_HOME": str(directory / "cache")}
    return subprocess.run(
        arguments,
        cwd=directory,
        env=environment | {"OMP_NUM_THREADS": "1"} | variables,
        capture_output=True,
        text=True,
        timeout=170,
    )


@pytest.fixture
def input_paths(tmp_path):
    """The script's three inputs. Record i is about topic i % 2, and the only entity is Ada."""
    rng = random.Random(0)

    def generate_text(index):
        return " ".join(rng.choices(TOPICS[index % 2], k=5))

    documents = [{"text": f"Ada {generate_text(i)}. {generate_text(i)}."} for i in range(40)]
    pairs = [{"query": generate_text(i), "positive": generate_text(i)} for i in range(64)]
    sentences = [rng.sample([*generate_text(i).split(), "Ada"], 6) for i in range(320)]
    entities = [
        {"tokens": words, "tags": ["B-person" if word == "Ada" else "O" for word in words]}
        for words in sentences
    ]
    files = {"raw téxt.jsonl": documents, "entities.jsonl": entities, "pairs.jsonl": pairs}
    return [write_rows(tmp_path / name, records) for name, records in files.items()]


def read_field(path, key):
    return [json.loads(line)[key] for line in path.read_text().splitlines()]


def test_journey_produces_a_tagger_an_embedder_and_search_results(input_paths, tmp_path):
    output = tmp_path / "my run"
    flags = ["--hidden-size=32", "--train-iters=10", "--eval-iters=1"]
    result = run_program(tmp_path, JOURNEY, *input_paths, output, *flags)
    assert result.returncode == 0, result.stdout + result.stderr

    tagger = transformers.pipeline(
        "token-classification", str(output / "tagger-export"), aggregation_strategy="first"
    )
    entities = tagger("salt wave Ada reef")
    assert [(row["entity_group"], row["word"]) for row in entities] == [("person", "Ada")]
    embedder = SentenceTransformer(str(output / "embedder-export"), device="cpu")
    vectors = embedder.encode(read_field(input_paths[0], "text"))
    assert_close(Embeddings(output / "vectors")[:], vectors)
    rankings = read_field(output / "results.jsonl", "results")
    assert [ranking[0]["index"] % 2 for ranking in rankings] == [0, 1] * 32


def test_journey_from_a_published_model_skips_pretraining(input_paths, tmp_path):
    # The exported function replaces the program, whose commands the test above runs.
    script = 'megatron-ext() { echo "command: $1 $2 $3"; }; export -f megatron-ext; "$@"'
    result = run_program(tmp_path, "bash", "-c", script, "-", JOURNEY, *input_paths, "o", MODEL="m")
    commands = [line for line in result.stdout.splitlines() if line.startswith("command: ")]
    assert (result.returncode, len(commands)) == (0, 6)
    assert commands[:2] == [
        "command: finetune-token-classifier --pretrained-checkpoint m",
        "command: finetune-embedder --pretrained-checkpoint m",
    ]


def test_torchrun_job_prints_no_warning(input_paths, tmp_path):
    flags = """
        --recipe fast --tensor-model-parallel-size 2 --device cpu --vocab-size 100 --num-layers 2
        --hidden-size 32 --num-attention-heads 4 --seq-length 32 --global-batch-size 8
        --train-iters 2 --eval-iters 0 --split 1,0,0 --save run --load run
    """
    launcher = [ROOT / "examples/launch.sh", ROOT / "pretrain_bert.py"]
    arguments = [*launcher, "--data-path", input_paths[0], *flags.split()]
    result = run_program(tmp_path, *arguments, NPROC_PER_NODE="2")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Saved run/iter_0000002" in result.stdout
