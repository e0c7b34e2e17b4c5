"""Each command's example, the flags that --help lists first, and suggestions for wrong names."""

import dataclasses
import textwrap

from megatron_ext.base.flags import format_flag_name
from megatron_ext.tasks.registry import get_task_config_type

_FINETUNING_FLAGS = "--train-data train.jsonl --valid-data valid.jsonl --save run"
_BERT = "google-bert/bert-base-uncased"
_PRETRAINING_FLAGS = (
    "--data-path corpus.jsonl --vocab-size 4096 --num-layers 2 --hidden-size 128 "
    "--num-attention-heads 4 --seq-length 64 --global-batch-size 32 --train-iters 1000 --lr 1e-3"
)
_EXAMPLE_FLAGS = {
    "preprocess-data": (
        "--input corpus.jsonl --output-prefix data/corpus --split-sentences --vocab-size 4096"
    ),
    **dict.fromkeys(
        ["pretrain", "pretrain-bert", "pretrain-glm", "pretrain-t5"],
        f"{_PRETRAINING_FLAGS} --save run",
    ),
    "verify-layout": f"pretrain-bert --tensor-model-parallel-size 2 {_PRETRAINING_FLAGS}",
    "finetune-embedder": (
        f"--pretrained-checkpoint sentence-transformers/all-MiniLM-L6-v2 {_FINETUNING_FLAGS}"
    ),
    "finetune-seq2seq": f"--pretrained-checkpoint google-t5/t5-small {_FINETUNING_FLAGS}",
    "finetune-token-classifier": (
        "--pretrained-checkpoint google-bert/bert-base-cased --train-data train.conll "
        "--valid-data valid.conll --save run"
    ),
    "split-finetune": f"--split-layer 1 --pretrained-checkpoint {_BERT} {_FINETUNING_FLAGS}",
    "evaluate": "--load run --valid-data test.jsonl",
    "generate": "--load google/flan-t5-small --input prompts.txt --output texts.jsonl",
    "convert-checkpoint": "--load run --save exported --to huggingface",
    "dump-embeddings": (
        "--load sentence-transformers/all-MiniLM-L6-v2 --input corpus.jsonl --output vectors"
    ),
    "search": "--embeddings vectors --query weather --top-k 5",
    "fill-mask": f"--load {_BERT} --input masked.txt --output filled.jsonl",
    "infer": "--load run --input test.jsonl --output labels.jsonl",
    "profile": f"--load {_BERT} --input test.jsonl",
    "schedule": "--output schedule.yml",
}
_TWO_RANK_COMMANDS = ("split-finetune", "verify-layout")

# These flags follow those of the example, if the command has them.
COMMON_FLAGS = """
    --demo --recipe --config --load --pretrained-checkpoint --tokenizer-model --text-keys
    --json-keys --label-key --source-key --target-key --epochs --lr --global-batch-size
    --micro-batch-size --seq-length --beam-size --max-new-tokens --device --bf16 --seed
    --metrics-file --help
"""

# Each group has names that other commands or libraries use for one setting. An unknown flag gets
# the first name of its group that the command defines as a suggestion.
_FLAG_SYNONYMS = (
    "--pretrained-checkpoint --load --model --model-name --model-name-or-path --checkpoint",
    "--output --output-prefix --save --output-dir --output-file --out",
    "--train-data --data-path --input --valid-data --data --dataset --train-file --input-file",
    "--valid-data --valid-data-path --eval-data --validation-file --test-data",
    "--text-keys --text-key --json-keys --text-column",
    "--label-key --label-column",
    "--lr --learning-rate",
    "--train-iters --max-steps --steps",
    "--epochs --train-iters --num-epochs --num-train-epochs",
    "--seq-length --max-length --max-seq-length",
    "--query --input --text",
)
# The flags that select the fields of a record, unless the command is a task's.
_KEY_FLAGS = {
    **dict.fromkeys(
        ["preprocess-data", "pretrain-bert", "pretrain-glm", "pretrain-t5"], "--json-keys"
    ),
    "dump-embeddings": "--json-keys --id-key",
    "fill-mask": "--text-key --id-key",
    "generate": "--source-key",
    "infer": "--text-keys --id-key",
    "profile": "--text-keys",
    "search": "--query-key --id-key",
    "split-finetune": "--text-keys --label-key",
}


def find_flag_synonyms(name: str) -> list[str]:
    """Return the flags that may be meant by the unknown flag `name`, most probable first."""
    return [flag for group in _FLAG_SYNONYMS if name in group.split() for flag in group.split()]


def get_key_flags(command: str) -> list[str]:
    """Return the flags of `command` that name the fields of its input records."""
    if not command.startswith("finetune-"):
        return _KEY_FLAGS.get(command, "").split()
    config_fields = dataclasses.fields(get_task_config_type(command.removeprefix("finetune-")))
    names = (field.name for field in config_fields)
    return [format_flag_name(name) for name in names if name.endswith(("_key", "_keys"))]


def get_example_flags(command: str) -> list[str]:
    """Return the arguments of an example of `command`. A custom task gets a generic example."""
    default_flags = f"--pretrained-checkpoint {_BERT} {_FINETUNING_FLAGS}"
    return _EXAMPLE_FLAGS.get(command, default_flags * command.startswith("finetune-")).split()


def format_example(command: str, program: str) -> str:
    """Return the first paragraph of --help: an example that runs `command` as `program`."""
    if command in _TWO_RANK_COMMANDS:
        program = f"torchrun --standalone --nproc_per_node 2 -m megatron_ext {command}"
    # No line may break between a flag and its value.
    flags = "\0".join(get_example_flags(command)).replace("\0--", " --")
    lines = textwrap.wrap(
        f"{program} {flags}",
        width=78,
        initial_indent="  ",
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "example:\n" + " \\\n".join(lines).replace("\0", " ") + "\n"
