"""Multilingual sentence splitting that needs no downloaded model."""

import bisect
import functools
import re

# Megatron-LM's --lang takes NLTK's language names.
_LANGUAGE_CODES = {
    "chinese": "zh", "czech": "cs", "danish": "da", "dutch": "nl", "english": "en",
    "estonian": "et", "finnish": "fi", "french": "fr", "german": "de", "greek": "el",
    "italian": "it", "japanese": "ja", "malayalam": "ml", "norwegian": "no", "polish": "pl",
    "portuguese": "pt", "russian": "ru", "slovene": "sl", "spanish": "es", "swedish": "sv",
    "thai": "th", "turkish": "tr",
}  # fmt: skip

# Thai and Lao end a sentence with only a space. After fewer than 16 characters, a space usually
# delimits a name or a list item instead.
_THAI_BREAK = re.compile(r"\s(?<=[\u0e00-\u0eff]{16}\s)(?=\s*[\u0e00-\u0eff])")
# Splits at a line break after final punctuation, so an unmatched quote cannot merge paragraphs.
_LINE_BREAK = re.compile(r"\n(?:(?<=[.!?。！？\"”]\n)|(?<=[.!?。！？\"”][ \r]\n))")
# sentencex can take quadratic time, so a long text is first divided at unambiguous sentence ends.
_CHUNK_BREAK = re.compile(r"(?<=[。！？])(?=\w)|(?<=\w{4}[.!?])(?=\s)")
_CHUNK_CHARACTERS = 50_000


@functools.lru_cache(maxsize=1024)
def parse_language_code(language: str) -> str | None:
    """Return the code of a `language` such as `de`, `de-AT` or `german`, or None if invalid."""
    name = re.split("[-_]", language.strip().lower())[0]
    return name if re.fullmatch("[a-z]{2,3}", name) else _LANGUAGE_CODES.get(name)


def split_lines(text: str) -> list[str]:
    """Return the non-blank lines of `text` as sentences; each but the first starts with a space."""
    lines = filter(None, map(str.strip, text.split("\n")))
    return [f" {line}" if index else line for index, line in enumerate(lines)]


def split_sentences(text: str, language_code: str) -> list[str]:
    """Return sentences whose concatenation is `text.strip()`.

    Whitespace between sentences is attached to the following sentence, since byte-level tokenizers
    encode a space as part of the following word.
    """
    import sentencex

    text = text.strip()
    patterns = (_LINE_BREAK,) if text.isascii() else (_LINE_BREAK, _THAI_BREAK)
    breaks = sorted({match.start() for pattern in patterns for match in pattern.finditer(text)})
    position = 0
    while match := _CHUNK_BREAK.search(text, position + _CHUNK_CHARACTERS):
        position = match.start()
        bisect.insort(breaks, position)
    sentences = []
    whitespace = ""
    for start, stop in zip([0, *breaks], [*breaks, len(text)], strict=True):
        for segment in sentencex.segment(language_code, text[start:stop]):
            if sentence := segment.rstrip():
                sentences.append(whitespace + sentence)
                whitespace = ""
            whitespace += segment[len(sentence) :]
    return sentences
