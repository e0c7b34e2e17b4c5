"""Each command that writes, with a tiny model, and a reader of its result.

Every command writes `out`. The result of an uninterrupted run is available to later scenarios
under the scenario's name.
"""

import hashlib
import json
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import h5py
import yaml

from tests.golden.golden_commands import FILES_DIRECTORY

LAST_ITERATION = 6


@dataclass(frozen=True)
class Scenario:
    """A command.

    Attributes:
        read_result: Returns a comparable value for the path `out`, or None if it is incomplete.
        dependencies: The scenarios whose results the command reads.
        repairs_output: Whether a rerun detects corruption in a complete output. It cannot in the
            YAML files that users may edit, or in an export, whose directory must be empty.
    """

    command: str
    read_result: Callable
    dependencies: tuple = ()
    world_size: int = 1
    repairs_output: bool = True

    @property
    def has_compute_events(self):
        """Whether the command runs a model, a fixed number of times."""
        return "--device cpu" in self.command and not self.command.startswith("profile")

    @property
    def is_training(self):
        return self.read_result is read_last_checkpoint


def write_inputs(directory):
    """Write the record files that the scenarios read."""
    shutil.copytree(FILES_DIRECTORY / "inputs", directory)
    rng = random.Random(0)
    with (directory / "texts.jsonl").open("w") as file:
        for index in range(40):
            words = [f"w{rng.randrange(60)}" for _ in range(rng.randint(3, 9))]
            text = " ".join(words)
            record = {"id": index, "text": text, "masked": f"{text} [MASK]", "tokens": words}
            record |= {"tags": rng.choices(["O", "B-X"], k=len(words))}
            record |= {"question": words[1], "context": text, "answer": words[0], "answer_start": 0}
            record |= {"query": " ".join(words[:2]), "positive": text}
            file.write(json.dumps(record) + "\n")


def hash_files(paths, directory):
    return {
        str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
        if path.is_file()
    }


def read_file(path):
    return path.read_bytes() if path.exists() else None


def read_directory(path):
    return hash_files(path.rglob("[!.]*"), path) or None


def read_indexed_data(path):
    paths = [path / f"corpus_text_sentence.{suffix}" for suffix in ("bin", "idx", "checksums")]
    return hash_files([*paths, *path.glob("*.tokenizer/*")], path) if paths[1].exists() else None


def read_embeddings(path):
    if not (path / "embeddings.h5").exists():
        return None
    with h5py.File(path / "embeddings.h5") as file:
        return file["data"][:].tobytes(), file["ids"][:].tolist()


def read_last_metrics(path):
    """Return the last complete row of a metrics file, to which every run appends."""
    *lines, _ = (read_file(path) or b"").split(b"\n")
    return json.loads(lines[-1]) | {"seconds": None} if lines else None


def read_last_checkpoint(path):
    checkpoints = list(path.rglob(f"iter_{LAST_ITERATION:07d}"))
    if len(checkpoints) < (2 if (path / "edge").exists() else 1):
        return None
    return hash_files([file for item in checkpoints for file in item.glob("*.safetensors")], path)


def read_profiles(path):
    """Return the profile files, without the measured times."""
    if not (path / "devices.yml").exists():
        return None
    models, device_types, devices = (
        yaml.safe_load((path / f"{name}.yml").read_text())
        for name in ("models", "device_types", "devices")
    )
    return (
        models,
        {name: list(item["model_profiles"]) for name, item in device_types.items()},
        devices,
    )


def _list_profile_flags(directory):
    return (
        f"--models-file {directory}/models.yml --devices-file {directory}/devices.yml "
        f"--device-types-file {directory}/device_types.yml"
    )


_TRAINING = (
    f"--device cpu --micro-batch-size 2 --global-batch-size 4 --train-iters {LAST_ITERATION} "
    "--lr 1e-3 --log-interval 1 --save out --load out --save-interval 2 "
    "--metrics-file metrics.jsonl"
)
_MODEL = (
    "--split 8,1,1 --eval-iters 1 --num-layers 2 --hidden-size 8 --num-attention-heads 2 "
    "--seq-length 24 --init-method-std 0.3"
)
_PRETRAINING = f"{_TRAINING} {_MODEL} --data-path indexed/corpus_text_sentence"
_RAW_PRETRAINING = f"{_TRAINING} {_MODEL} --data-path inputs/corpus.jsonl --vocab-size 120"
_DECODER = "--decoder-num-layers 1 --decoder-seq-length 12"
_FINETUNING = f"{_TRAINING} --train-data inputs/train.jsonl --valid-data inputs/valid.jsonl"
_CLASSIFICATION = f"{_FINETUNING} --pretrained-checkpoint bert"
_RECORD_FINETUNING = (
    f"{_TRAINING} --pretrained-checkpoint bert --train-data inputs/texts.jsonl "
    "--valid-data inputs/texts.jsonl"
)
_TEXTS = "--device cpu --input inputs/texts.jsonl --output out"
_GENERATE = f"generate {_TEXTS} --load glm --micro-batch-size 1 --max-new-tokens 3 --top-k 5"
_INFER = f"infer {_TEXTS} --load classifier --micro-batch-size 4"
_EMBED = f"dump-embeddings {_TEXTS} --load bert --id-key id --block-size"

SCENARIOS = {
    "indexed": Scenario(
        "preprocess-data --input inputs/corpus.jsonl --vocab-file inputs/vocab.txt --workers 1 "
        "--split-sentences --output-prefix out/corpus",
        read_indexed_data,
    ),
    "bert": Scenario(f"pretrain-bert {_PRETRAINING}", read_last_checkpoint, ("indexed",)),
    "bert_data_parallel": Scenario(
        f"pretrain-bert {_RAW_PRETRAINING}", read_last_checkpoint, (), 2
    ),
    "bert_pipeline": Scenario(
        f"pretrain-bert {_PRETRAINING} --pipeline-model-parallel-size 2",
        read_last_checkpoint,
        ("indexed",),
        world_size=2,
    ),
    "glm": Scenario(f"pretrain-glm {_PRETRAINING} {_DECODER}", read_last_checkpoint, ("indexed",)),
    "t5": Scenario(f"pretrain-t5 {_PRETRAINING} {_DECODER}", read_last_checkpoint, ("indexed",)),
    "classifier": Scenario(
        f"finetune-classifier {_CLASSIFICATION}", read_last_checkpoint, ("bert",)
    ),
    "seq2seq": Scenario(
        f"finetune-seq2seq {_FINETUNING} --pretrained-checkpoint glm --source-key text "
        "--target-key summary --max-new-tokens 3",
        read_last_checkpoint,
        ("glm",),
    ),
    **{
        task: Scenario(f"finetune-{task} {_RECORD_FINETUNING}", read_last_checkpoint, ("bert",))
        for task in ("embedder", "qa", "token-classifier")
    },
    "split": Scenario(
        f"split-finetune {_CLASSIFICATION} --split-layer 1 --split-method svd --split-rank 4",
        read_last_checkpoint,
        ("bert",),
        world_size=2,
    ),
    "evaluate": Scenario(
        "evaluate --device cpu --load classifier --valid-data inputs/valid.jsonl "
        "--metrics-file out",
        read_last_metrics,
        ("classifier",),
    ),
    "generate": Scenario(_GENERATE, read_file, ("glm",)),
    "generate_data_parallel": Scenario(_GENERATE, read_file, ("glm",), world_size=2),
    "infer": Scenario(f"{_INFER} --partition 1,8", read_file, ("classifier",)),
    "infer_pipeline": Scenario(f"{_INFER} --partition 1,4,5,8", read_file, ("classifier",), 2),
    "embeddings": Scenario(f"{_EMBED} 4", read_embeddings, ("bert",)),
    "embeddings_data_parallel": Scenario(f"{_EMBED} 8", read_embeddings, ("bert",), world_size=2),
    "fill_mask": Scenario(
        f"fill-mask {_TEXTS} --load bert --text-key masked", read_file, ("bert",)
    ),
    "search": Scenario(
        f"search {_TEXTS} --embeddings embeddings --top-k 2", read_file, ("embeddings",)
    ),
    **{
        f"convert_{name}": Scenario(
            f"convert-checkpoint --load classifier --save out --to {name}",
            read_directory,
            ("classifier",),
            repairs_output=False,
        )
        for name in ("huggingface", "native")
    },
    "profiles": Scenario(
        "profile --device cpu --load classifier --memory-mb 100 --hosts alpha --seq-length 8 "
        + _list_profile_flags("out"),
        read_profiles,
        ("classifier",),
        repairs_output=False,
    ),
    "schedule": Scenario(
        f"schedule {_list_profile_flags('profiles')} --output out", read_file, ("profiles",)
    ),
}
