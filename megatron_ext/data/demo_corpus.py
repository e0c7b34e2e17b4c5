"""The --demo corpus: prose from the standard library's docstrings, which needs no download."""

import ast
import json
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write
from megatron_ext.utils.locks import lock_shared_path
from megatron_ext.utils.storage import compute_digest, get_cache_directory

_EXCLUDED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
_TARGET_DOCUMENT_CHARACTERS = 1500
_PROSE_PATTERN = re.compile(r"[A-Z][a-z ].*[.?]\)?")
_CODE_PATTERN = re.compile(r">>>|::|--|==|->|[{}|\\<>@#$]")


def prepare_demo_corpus(cache_directory: Path | None) -> Path:
    """Return the path of the corpus, a JSON Lines file that the first call writes.

    Args:
        cache_directory: The value of --data-cache-path, or None for the default cache.
    """
    name = f"python-docs-{compute_digest(sys.version)}.jsonl"
    path = get_cache_directory(cache_directory) / name
    if not path.exists():
        with lock_shared_path(path):
            if not path.exists():
                _write_corpus(path)
    return path


def _write_corpus(path: Path) -> None:
    # Sorting by hash shuffles the documents, so each contiguous split is representative.
    documents = sorted(_iterate_documents(), key=compute_digest)
    if not documents:
        raise UserError(
            "--demo builds its corpus from the standard library's source files, which this "
            "Python installation lacks. Pass --data-path."
        )
    with atomic_write(path) as file:
        file.writelines(json.dumps({"text": text}).encode() + b"\n" for text in documents)


def _iterate_documents() -> Iterator[str]:
    """Yield consecutive paragraphs of one module, deduplicated so that splits cannot overlap."""
    seen_paragraphs = set()
    stdlib = Path(sysconfig.get_path("stdlib"))
    entries = sorted(path for path in stdlib.iterdir() if path.name not in _EXCLUDED_DIRECTORIES)
    paths = [path for entry in entries for path in sorted(entry.rglob("*.py")) or [entry]]
    for path in paths:
        if path.suffix != ".py" or _EXCLUDED_DIRECTORIES & set(path.relative_to(stdlib).parts):
            continue
        paragraphs: list[str] = []
        for text in _read_documentation(path):
            for paragraph in _extract_prose(text):
                if paragraph not in seen_paragraphs:
                    seen_paragraphs.add(paragraph)
                    paragraphs.append(paragraph)
                if sum(map(len, paragraphs)) >= _TARGET_DOCUMENT_CHARACTERS:
                    yield "\n".join(paragraphs)
                    paragraphs = []
        if len(paragraphs) > 1:
            yield "\n".join(paragraphs)


def _read_documentation(path: Path) -> list[str]:
    """Return the docstrings in `path` without importing it, since imports have side effects."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(path.read_bytes())
    except SyntaxError, ValueError:
        return []
    if path.parts[-2:] == ("pydoc_data", "topics.py"):
        topic_dicts = (node.value for node in module.body if isinstance(node, ast.Assign))
        return [text for topics in topic_dicts for text in ast.literal_eval(topics).values()]
    return list(_iterate_docstrings(module))


def _iterate_docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield ast.get_docstring(node) or ""
    for child in getattr(node, "body", []):
        yield from _iterate_docstrings(child)


def _extract_prose(text: str) -> Iterator[str]:
    """Yield the paragraphs of complete sentences, excluding code, tables, lists and markup."""
    for block in re.split(r"\n\s*\n", text):
        indents = {len(line) - len(line.lstrip()) for line in block.splitlines()}
        paragraph = " ".join(re.sub(r"[*`\"“”]|:\w+:", "", block).replace("’", "'").split())
        letter_count = sum(character.isalpha() or character == " " for character in paragraph)
        is_prose = _PROSE_PATTERN.fullmatch(paragraph) and not _CODE_PATTERN.search(paragraph)
        if is_prose and len(indents) == 1 and letter_count >= max(20, 0.9 * len(paragraph)):
            yield paragraph
