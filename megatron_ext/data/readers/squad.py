"""The reader for SQuAD's JSON, which nests questions in paragraphs and paragraphs in articles."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megatron_ext.data.readers import record_formats as formats
from megatron_ext.data.readers.record_formats import MalformedRecordError
from megatron_ext.data.readers.records import RecordReader

_HEAD_CHARACTERS = 1 << 16
_SCALAR_FIELDS = r'(?:[^"{\[]|"(?:[^"\\]|\\.)*+")*?'  # only a string may contain a bracket
_SQUAD_START = re.compile(
    rf'\s*\{{{_SCALAR_FIELDS}"data"\s*:\s*\[\s*\{{{_SCALAR_FIELDS}"paragraphs"\s*:'
)
_QUESTION_KEY = re.compile(r'"question"\s*:')


class SquadReader(RecordReader):
    """Reads any record file, and also SQuAD 1.1 or 2.0, which it detects by its content.

    In SQuAD, each question is a record with its own fields, `title`, `context`, and the lists
    `answer` and `answer_start`. The entire file is held in memory.
    """

    def _parse_text(self, open_text: formats.FileOpener) -> formats.Rows:
        if self.extension in (".json", ".jsonl", None) and _SQUAD_START.match(
            open_text().read(_HEAD_CHARACTERS)
        ):
            return self._read_questions(open_text().read())
        return super()._parse_text(open_text)

    def _read_questions(self, content: str) -> formats.Rows:
        line_numbers = _find_question_lines(content)
        line_number = 1
        try:
            for article in json.loads(content, strict=False)["data"]:
                for paragraph in article["paragraphs"]:
                    for question in paragraph["qas"]:
                        line_number = next(line_numbers, line_number)
                        record = _create_record(article, paragraph, question)
                        paths = formats.find_field_paths(record, self.keys)
                        yield line_number, [formats.get_field(record, path) for path in paths]
        except json.JSONDecodeError as error:
            raise MalformedRecordError(f"not valid JSON ({error.msg})", error.lineno) from None
        except (KeyError, TypeError, AttributeError) as error:
            problem = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise MalformedRecordError(f"not in SQuAD's format: {problem}", line_number) from None


def _create_record(
    article: dict[str, Any], paragraph: dict[str, Any], question: dict[str, Any]
) -> dict[str, Any]:
    record = question | {"title": article.get("title"), "context": paragraph["context"]}
    if "answers" in question:  # a test set has none
        answers = [] if question.get("is_impossible") else question["answers"]
        record["answer"] = [answer["text"] for answer in answers]
        record["answer_start"] = [answer["answer_start"] for answer in answers]
    return record


def _find_question_lines(content: str) -> Iterator[int]:
    """Yield the line number of each `question` field of the JSON text `content`."""
    line_number = 1
    position = 0
    for match in _QUESTION_KEY.finditer(content):
        line_number += content.count("\n", position, match.start())
        position = match.start()
        yield line_number
