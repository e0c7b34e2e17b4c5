"""A tiny T5 model and source-target files for the fine-tuning tests."""

import json
import random
from functools import partial

from megatron_ext.cli.finetuning import run_finetuning
from tests.helpers.runs import (
    FLAN_T5,
    NO_DROPOUT,
    FinetuneRunner,
    pretrain_glm,
    run_pretraining_job,
)

TRAINING_ROW_COUNT = 21  # three batches at batch size 8; the last is partial
DEFAULT_FLAGS = f"--device cpu --global-batch-size 8 --lr 3e-3 --log-interval 1 {NO_DROPOUT}"


def write_rows(path, pairs):
    rows = (json.dumps({"src_txt": source, "tgt_txt": target}) for source, target in pairs)
    path.write_text("".join(f"{row}\n" for row in rows))
    return path


def generate_pairs(pair_count, seed):
    """Generate (source, target) pairs in which the target is a prefix of the source."""
    rng = random.Random(seed)
    sources = [
        [f"w{rng.randrange(6)}" for _ in range(rng.randint(3, 12))] for _ in range(pair_count)
    ]
    return [(" ".join(words), " ".join(words[: rng.randint(2, 7)])) for words in sources]


def create_finetune_runner(corpus, tmp_path_factory):
    """Return a runner over new data files and a T5 trained enough to generate non-empty text."""
    directory = tmp_path_factory.mktemp("seq2seq")
    flags = f"{FLAN_T5} --num-layers 2 --train-iters 1 --init-method-std 0.1 --save {directory}/raw"
    run_pretraining_job(0, corpus, flags, pretrain_glm)
    write_rows(directory / "train.jsonl", generate_pairs(TRAINING_ROW_COUNT, seed=0))
    validation_pairs = generate_pairs(9, seed=1)
    write_rows(
        directory / "valid.jsonl", [*validation_pairs, (validation_pairs[0][0], "w1 w2 w3 w4")]
    )
    large_file = write_rows(directory / "large.jsonl", generate_pairs(640, seed=2))
    flags = f"--pretrained-checkpoint {directory}/raw --train-data {large_file} --eval-iters 0"
    runner = FinetuneRunner(partial(run_finetuning, "seq2seq"), DEFAULT_FLAGS, directory, "t5")
    runner.run_finetuning_job(0, f"{flags} --epochs 1 --lr 1e-2 --save {directory}/t5")
    return runner
