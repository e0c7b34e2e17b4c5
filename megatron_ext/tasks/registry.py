"""The fine-tuning tasks, each of which is a `finetune-NAME` command. Does not import torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from megatron_ext.base.finetune_config import TaskConfig
    from megatron_ext.training.finetune_task import FinetuneTask


class _TaskEntry(NamedTuple):
    """A built-in task's classes are "module:Class" strings, so --help does not import them."""

    description: str
    config_type: type[TaskConfig] | str
    task_type: type[FinetuneTask[Any]] | str


_TASKS = {
    "classifier": _TaskEntry(
        "Fine-tune an encoder for text classification or regression",
        "megatron_ext.base.finetune_config:ClassifierConfig",
        "megatron_ext.tasks.classifier:ClassifierTask",
    ),
    "embedder": _TaskEntry(
        "Fine-tune an encoder as a text embedder, on query-passage pairs",
        "megatron_ext.base.retrieval_config:ContrastiveConfig",
        "megatron_ext.tasks.embedder.task:EmbedderTask",
    ),
    "token-classifier": _TaskEntry(
        "Fine-tune an encoder to tag words, such as named entities",
        "megatron_ext.base.finetune_config:TokenClassifierConfig",
        "megatron_ext.tasks.spans.token_classifier:TokenClassifierTask",
    ),
    "qa": _TaskEntry(
        "Fine-tune an encoder for extractive question answering",
        "megatron_ext.base.finetune_config:QuestionAnsweringConfig",
        "megatron_ext.tasks.spans.question_answering:QuestionAnsweringTask",
    ),
    "seq2seq": _TaskEntry(
        "Fine-tune an encoder-decoder model on source-target pairs",
        "megatron_ext.base.finetune_config:Seq2SeqConfig",
        "megatron_ext.tasks.seq2seq:Seq2SeqTask",
    ),
}


def register_task[TaskT: FinetuneTask[Any]](
    name: str, config_type: type[TaskConfig] | None = None
) -> Callable[[type[TaskT]], type[TaskT]]:
    """Return a class decorator that makes a `FinetuneTask` available to commands and predictors.

    Args:
        name: The task's name in `finetune-NAME` and in its checkpoints.
        config_type: Config class of the task's flags. The task's constructor takes an instance.
    """
    from megatron_ext.base.finetune_config import TaskConfig

    config_class = config_type or TaskConfig

    def add_task(task_type: type[TaskT]) -> type[TaskT]:
        if name in _TASKS:
            raise ValueError(f"A task named {name!r} is already registered.")
        task_type.name = name
        _TASKS[name] = _TaskEntry(config_class.description, config_class, task_type)
        return task_type

    return add_task


def get_task_descriptions() -> dict[str, str]:
    """Return the one-line description of each registered task, by name."""
    return {name: entry.description for name, entry in _TASKS.items()}


def get_task_config_type(name: str) -> type[TaskConfig]:
    return _resolve_class(_TASKS[name].config_type)


def get_task_type(name: str) -> type[FinetuneTask[Any]]:
    return _resolve_class(_TASKS[name].task_type)


def _resolve_class[T](reference: type[T] | str) -> type[T]:
    from pkgutil import resolve_name

    return resolve_name(reference) if isinstance(reference, str) else reference
