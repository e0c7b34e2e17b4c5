"""Entry point of the `megatron-ext` command, which dispatches to a subcommand."""

import atexit
import difflib
import gc
import importlib
import sys
from collections.abc import Collection, Sequence

from megatron_ext.cli.failures import report_failures, suggest_key_flags
from megatron_ext.tasks.registry import get_task_descriptions
from megatron_ext.utils.errors import UserError

_START_UP_OBJECT_COUNT = 300_000  # slightly fewer than `import torch` allocates
# Each command has a module in `cli/commands/` that defines `run(argv)`.
_COMMANDS = {
    "preprocess-data": "Tokenize record files into Megatron's .bin and .idx format",
    "pretrain-bert": "Pretrain a BERT model",
    "pretrain-glm": "Pretrain an encoder-decoder model",
    "pretrain-t5": "Pretrain an encoder-decoder model by span corruption, with Megatron's T5 flags",
    "generate": "Generate text for each record with an encoder-decoder model",
    "evaluate": "Compute a fine-tuned model's metrics on a record file",
    "fill-mask": "Predict the masked tokens of each text with a masked language model",
    "split-finetune": "Fine-tune a classifier split between an edge device and a server",
    "convert-checkpoint": "Convert a model to the Hugging Face or native checkpoint format",
    "dump-embeddings": "Embed a corpus into HDF5 blocks",
    "search": "Find the nearest neighbours of queries in an embedded corpus",
    "infer": "Run inference on texts or images across heterogeneous devices",
    "profile": "Measure the run time of a model's layers on this device",
    "schedule": "Find the fastest partition of a profiled model across devices",
    "verify-layout": "Compare a training command's parallel layout with a single process",
}
_COMMAND_SYNONYMS = {"export": "convert-checkpoint", "predict": "infer"}


def get_commands() -> dict[str, str]:
    """Return each command's summary. Each registered task has a `finetune-NAME` command."""
    finetuning_commands = {
        f"finetune-{name}": description for name, description in get_task_descriptions().items()
    }
    return dict(sorted((_COMMANDS | finetuning_commands).items()))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`."""
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = get_commands()
    if command in ("-h", "--help"):
        print("usage: megatron-ext COMMAND [flags]\n")
        width = max(map(len, commands))
        print("\n".join(f"  {name:<{width}}  {summary}" for name, summary in commands.items()))
        print("\n`megatron-ext COMMAND --help` shows an example and the command's flags.")
        return
    if argv is None:  # A caller that passes `argv` may have objects that must stay collectable.
        _skip_start_up_garbage_collection()
    atexit.register(_skip_final_garbage_collection)
    with report_failures(), suggest_key_flags(command):
        if command not in commands:
            matches = _find_similar_commands(command, commands)
            hint = f" Did you mean {' or '.join(matches)}?" if matches else ""
            raise UserError(
                f"Unknown command {command!r}.{hint} `megatron-ext --help` lists the commands."
            )
        if command in _COMMANDS:
            module_name = f"megatron_ext.cli.commands.{command.replace('-', '_')}"
            importlib.import_module(module_name).run(flags)
        else:
            from megatron_ext.cli.finetuning import run_finetuning

            run_finetuning(command.removeprefix("finetune-"), flags)


def _find_similar_commands(name: str, commands: Collection[str]) -> list[str]:
    name = _COMMAND_SYNONYMS.get(name, name)
    containing = [command for command in commands if name in command]
    return containing or difflib.get_close_matches(name, commands, n=1)


def _skip_start_up_garbage_collection() -> None:
    """Exempt the next `_START_UP_OBJECT_COUNT` objects from garbage collection.

    They belong to imported modules, and traversing them repeatedly takes 6% of the start-up time.
    """
    thresholds = gc.get_threshold()

    def freeze_objects(_phase: str, _info: object) -> None:
        gc.freeze()
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(freeze_objects)

    gc.callbacks.append(freeze_objects)
    gc.set_threshold(_START_UP_OBJECT_COUNT)


def _skip_final_garbage_collection() -> None:
    """Call `gc.freeze()` so that interpreter shutdown skips collecting torch's objects."""
    # Triton's nanobind extension reports each uncollected object as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
