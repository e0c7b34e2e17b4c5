"""The commands that wrote the golden files, and those that the tests run on them.

Paths are relative to a copy of `files/`, so that no absolute path is stored.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

GOLDEN_DIRECTORY = Path(__file__).resolve().parent
FILES_DIRECTORY = GOLDEN_DIRECTORY / "files"
SCRIPTS_DIRECTORY = GOLDEN_DIRECTORY / "scripts"
SAVED_ITERATION = 4

# A key's bias has no true gradient; --adam-eps keeps Adam from following its rounding noise.
_TRAINING = (
    "--device cpu --micro-batch-size 2 --global-batch-size 4 --train-iters 8 --lr 1e-2 "
    "--lr-warmup-iters 2 --adam-eps 1e-5 --log-interval 1 --hidden-dropout 0 --attention-dropout 0"
)
_PRETRAINING = (
    f"{_TRAINING} --data-path indexed/corpus_text_sentence --split 8,1,1 --eval-iters 1 "
    "--num-layers 2 --hidden-size 8 --ffn-hidden-size 16 --num-attention-heads 2 --seq-length 24 "
    "--init-method-std 0.3"
)
_CLASSIFICATION = (
    f"{_TRAINING} --pretrained-checkpoint bert --train-data inputs/train.jsonl "
    "--valid-data inputs/valid.jsonl --show-samples 0"
)
_SPLIT = f"{_CLASSIFICATION} --split-layer 1 --split-rank 4"
_EMBED = "dump-embeddings --device cpu --input inputs/valid.jsonl"
_GENERATE = "generate --device cpu --input inputs/valid.jsonl --beam-size 2 --max-new-tokens 5"
_INFER = "infer --device cpu --input inputs/valid.jsonl"

PREPROCESS_COMMAND = (
    "preprocess-data --input inputs/corpus.jsonl --vocab-file inputs/vocab.txt --split-sentences"
)
EMBED_COMMAND = f"{_EMBED} --load bert --id-key id --block-size 4 --output embeddings"
NEAREST_NEIGHBOURS_COMMAND = "examples/nearest_neighbours.py bert embeddings 'w3 w1 w4' --count 3"
PROFILE_COMMAND = (
    "profile --device cpu --load classifier --input inputs/valid.jsonl --memory-mb 100 "
    "--models-file profiles/models.yml --device-types-file profiles/device_types.yml "
    "--devices-file profiles/devices.yml"
)
SCHEDULE_COMMAND = (
    "schedule --models-file profiles/models.yml --device-types-file profiles/device_types.yml "
    "--devices-file profiles/devices.yml"
)


@dataclass(frozen=True, kw_only=True)
class GoldenRun:
    """A training run of eight steps, whose checkpoint after `SAVED_ITERATION` is kept.

    Attributes:
        program: A `megatron-ext` command, or a path under `scripts/`.
        flags: The run's flags, without `--save` and `--load`.
        world_size: Ranks that resume the run; 0 is a process without a launcher.
        saved_layout: Tensor and pipeline size of the job that saved it, if not 1 and 1.
        inference_command: Runs the saved model, given `--load` and `--output`.
        is_exportable: Whether `transformers` has a class for the model.
    """

    program: str
    flags: str
    world_size: int = 0
    saved_layout: tuple[int, int] | None = None
    inference_command: str | None = None
    is_exportable: bool = False


# In dependency order: fine-tuning starts from `bert` and `glm`.
RUNS = {
    "bert": GoldenRun(
        program="pretrain-bert",
        flags=_PRETRAINING,
        saved_layout=(2, 2),
        inference_command=_EMBED,
        is_exportable=True,
    ),
    "bert_fp16": GoldenRun(
        program="pretrain-bert",
        # The scale doubles after step 6 only if the count of steps without overflow is restored.
        flags=f"{_PRETRAINING} --fp16 --initial-loss-scale 16 --loss-scale-window 3",
        inference_command=_EMBED,
        is_exportable=True,
    ),
    "glm": GoldenRun(
        program="pretrain-glm",
        flags=f"{_PRETRAINING} --decoder-num-layers 1 --decoder-seq-length 8",
        saved_layout=(1, 2),
        inference_command=_GENERATE,
        is_exportable=True,
    ),
    "classifier": GoldenRun(
        program="finetune-classifier",
        flags=_CLASSIFICATION,
        inference_command=_INFER,
        is_exportable=True,
    ),
    "seq2seq": GoldenRun(
        program="finetune-seq2seq",
        flags=(
            f"{_TRAINING} --pretrained-checkpoint glm --train-data inputs/train.jsonl "
            "--valid-data inputs/valid.jsonl --source-key text --target-key summary "
            "--beam-size 2 --max-new-tokens 5 --show-samples 0"
        ),
        inference_command=_GENERATE,
        is_exportable=True,
    ),
    "split_svd": GoldenRun(
        program="split-finetune",
        flags=f"{_SPLIT} --split-method svd",
        world_size=2,
        inference_command=_INFER,
    ),
    "split_bottleneck": GoldenRun(
        program="split-finetune",
        flags=f"{_SPLIT} --split-method bottleneck",
        world_size=2,
        inference_command=_INFER,
    ),
    "own_task": GoldenRun(
        program="examples/own_task.py", flags=f"{_PRETRAINING} --length-loss-weight 0.5"
    ),
    "megatron_core_layers": GoldenRun(
        program="examples/pretrain_megatron_core.py",
        flags=f"{_PRETRAINING} --bert-no-binary-head --tensor-model-parallel-size 2",
        world_size=2,
    ),
}


def read_output(path: Path) -> list[Any]:
    """Read a JSON Lines file or an embedding directory, without the timings."""
    if path.is_dir():
        from megatron_ext.embedding import Embeddings

        return Embeddings(path)[:].tolist()
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    # A split run's byte counts include its message headers, which are not a stored format.
    ignored_keys = {"seconds", "bytes_sent", "bytes_received"}
    return [{key: value for key, value in row.items() if key not in ignored_keys} for row in rows]


def hash_exported_tensors(export_directory: Path) -> str:
    """Return the SHA-256 of the names, shapes and values in a Hugging Face export."""
    digest = hashlib.sha256()
    for name, tensor in sorted(load_file(export_directory / "model.safetensors").items()):
        digest.update(f"{name} {tensor.shape} {tensor.dtype}".encode() + tensor.tobytes())
    return digest.hexdigest()
