"""Reading the answers of a record, and SQuAD's metrics."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_ext.data.readers.field_values import decode_list

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    text: str
    start: int  # the character offset in the context


def split_answer_objects(value: Any) -> tuple[Any, Any]:
    """Return the texts and the offsets in a field that holds both, for `parse_answers`.

    Args:
        value: A list of {"text": ..., "answer_start": ...} as in SQuAD, or one such object of
            lists as in Hugging Face's data sets. A table holds either as a literal.

    Raises:
        ValueError: `value` has another form.
    """
    if value is None or value == "":
        return None, None
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = (decode_list(f"[{value}]") or [value])[0]
    objects = [value] if isinstance(value, dict) else decode_list(value)
    if objects is None or not all(
        isinstance(item, dict) and item.keys() >= {"text", "answer_start"} for item in objects
    ):
        raise ValueError(
            'the answers must be objects with "text" and "answer_start", unless '
            "--answer-start-key names a field of offsets"
        )
    if isinstance(value, dict):
        return value["text"], value["answer_start"]
    return [item["text"] for item in objects], [item["answer_start"] for item in objects]


def parse_answers(context: str, texts: Any, starts: Any) -> list[Answer]:
    """Return a record's answers; none for an unanswerable question.

    Args:
        context: The text that contains the answers.
        texts: The answer field: a text or a list of texts. Null and empty mean no answer.
        starts: The offset field, in the same shape.

    Raises:
        ValueError: The fields do not match, or an answer is not at its offset.
    """
    if (start_list := decode_list(starts)) is not None:
        texts = decode_list(texts) if decode_list(texts) is not None else texts
    text_list = texts if isinstance(texts, list) else [texts]
    if any(isinstance(text, dict | list) for text in text_list):
        raise ValueError("the answer must be a text or a list of texts; check --answer-key")
    text_list = ["" if text is None else str(text) for text in text_list]
    if not any(map(str.strip, text_list)):
        return []
    start_list = [starts] if start_list is None else start_list
    if len(text_list) != len(start_list):
        raise ValueError(f"the record has {len(text_list)} answers but {len(start_list)} offsets")
    answers = []
    for text, start in zip(text_list, start_list, strict=True):
        # pandas writes an integer column that has nulls as floats.
        digits = str(start).strip().removesuffix(".0")
        if not (digits.isdecimal() and context.startswith(text, int(digits))):
            found = context.find(text)
            hint = (
                f"it first occurs at {found}" if found >= 0 else "the context does not contain it"
            )
            raise ValueError(
                f"the answer {text[:60]!r} is not at the character offset {start} of the context; "
                f"{hint}"
            )
        if text.strip():
            answers.append(Answer(text, int(digits)))
    return answers


def score_answer(prediction: str, references: Sequence[str]) -> tuple[float, float]:
    """Return SQuAD's exact match and F1 of `prediction`, each against its best reference."""
    predicted = _normalize_words(prediction)
    candidates = [words for words in map(_normalize_words, references) if words] or [[]]
    f1 = max(_compute_word_f1(predicted, expected) for expected in candidates)
    return float(predicted in candidates), f1


def _normalize_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _compute_word_f1(predicted: list[str], expected: list[str]) -> float:
    if not (predicted or expected):
        return 1.0
    return 2 * (Counter(predicted) & Counter(expected)).total() / (len(predicted) + len(expected))
