"""BERT's WordPiece tokenizer, loaded from a vocabulary file or trained on text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import WordPieceTrainer

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TRAINER_VERSION = 2  # Part of the cache key of trained vocabularies.
MAX_TRAINING_CHARACTERS = 64_000_000
# Thai, Lao, Myanmar, Khmer and kana have no spaces, and BERT's normalizer splits only Chinese.
UNSEGMENTED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
_STRING_OVERHEAD_CHARACTERS = 50  # approximates the memory of an empty `str`
_MAX_ALPHABET_FRACTION = 0.8  # fraction of `vocab_size`; the rest is for merged tokens


def has_capitals(tokens: Iterable[str]) -> bool:
    """Return whether any alphabetic, word-initial token has an upper-case letter."""
    return any(token.isalpha() and token != token.lower() for token in tokens)


def read_wordpiece(path: Path, lowercase: bool | None) -> Tokenizer:
    """Build BERT's pipeline from a vocabulary file.

    Args:
        path: A UTF-8 file with one token per line. A token's id is its 0-based line index.
        lowercase: Whether text is lower-cased. None enables lowercasing unless the vocabulary
            contains uppercase characters, as determined by `has_capitals`.
    """
    try:
        lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except OSError as error:
        raise UserError(f"Cannot read the vocabulary {path}: {error}.") from None
    except UnicodeDecodeError:
        raise UserError(f"The vocabulary {path} is not UTF-8. Save it as UTF-8.") from None
    vocabulary = {line.strip(" \t"): token_id for token_id, line in enumerate(lines)}
    if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in vocabulary]:
        raise UserError(
            f"{path} lacks {', '.join(missing)}, so it is not a WordPiece vocabulary with one "
            "token per line. Pass other tokenizers as --tokenizer-model DIRECTORY."
        )
    _warn_of_invalid_tokens(path, lines)
    if lowercase is None:
        lowercase = not has_capitals(vocabulary)
    normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    return _build_pipeline(vocabulary, normalizer, pre_tokenizers.BertPreTokenizer())


def _warn_of_invalid_tokens(path: Path, lines: list[str]) -> None:
    """Warn about the first entry of `lines` that is blank or contains a space.

    As in Megatron-LM and transformers, such a line is still assigned a token id.
    """
    for line_number, line in enumerate(lines, 1):
        token = line.strip(" \t")
        if not token or " " in token:
            problem = f"{token[:40]!r} contains a space" if token else "the line is blank"
            logger.warning(
                f"{path}, line {line_number}: {problem}, so it never matches any text, but it "
                "occupies a token id. Delete the line, unless a model was trained with this file."
            )
            return


def train_wordpiece(texts: Iterable[str], vocab_size: int, lowercase: bool) -> Tokenizer:
    """Train a WordPiece pipeline deterministically.

    It keeps combining marks and normalizes to NFC, so canonically equivalent texts get equal ids.

    Args:
        texts: The training texts. Above `MAX_TRAINING_CHARACTERS`, every n-th text is used.
        vocab_size: The maximum vocabulary size.
        lowercase: Whether text is lower-cased.
    """
    sampled_texts = _sample_evenly(texts)
    normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)]
    )
    character_counts: Counter[str] = Counter()
    for text in sampled_texts:
        composed = unicodedata.normalize("NFC", text)
        character_counts.update(composed.lower() if lowercase else composed)
    pre_tokenizer: pre_tokenizers.PreTokenizer = pre_tokenizers.BertPreTokenizer()

    # Each character needs one token, and a second with "##" if it can continue a word.
    alphabet: list[str] = []
    continuation_tokens: list[str] = []
    for character, _ in character_counts.most_common():
        token_count = len(SPECIAL_TOKENS) + len(alphabet) + len(continuation_tokens)
        if token_count + 2 > vocab_size * _MAX_ALPHABET_FRACTION:
            break
        probe = normalizer.normalize_str("a" + character)
        words = [word for word, _ in pre_tokenizer.pre_tokenize_str(probe)]
        if words != ["a"]:
            alphabet.append(character)
            if len(words) == 1:
                continuation_tokens.append("##" + character)
    if not alphabet:
        raise UserError("The input has no text to train a vocabulary on. Check --json-keys.")
    if re.search(f"[{UNSEGMENTED_SCRIPTS}]", "".join(alphabet)):
        # WordPiece encodes a word of over 100 characters as [UNK], so long runs are split.
        run_pattern = Regex(f"(?:[{UNSEGMENTED_SCRIPTS}]\\p{{M}}*){{1,24}}")
        run_splitter = pre_tokenizers.Split(run_pattern, "isolated")
        pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, run_splitter])

    training_pipeline = Tokenizer(models.WordPiece())
    # Words of over 100 characters encode as [UNK], and training time is quadratic in word length.
    long_word_filter = pre_tokenizers.Split(Regex(r"\A.{101,}"), "removed")
    training_pipeline.normalizer = normalizer
    training_pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, long_word_filter])
    # The trainer breaks ties by id, and would assign the "##" tokens their ids in hash order.
    trainer = WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS + continuation_tokens,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    training_pipeline.train_from_iterator(sampled_texts, trainer)
    return _build_pipeline(training_pipeline.get_vocab(), normalizer, pre_tokenizer)


def _sample_evenly(texts: Iterable[str]) -> list[str]:
    """Return every n-th text, doubling n until the sample fits `MAX_TRAINING_CHARACTERS`."""
    sample = []
    stride = 1
    character_count = 0
    for index, text in enumerate(texts):
        if index % stride == 0:
            sample.append(text)
            character_count += len(text) + _STRING_OVERHEAD_CHARACTERS
            if character_count > MAX_TRAINING_CHARACTERS:
                sample = sample[::2]
                stride *= 2
                character_count = sum(len(text) + _STRING_OVERHEAD_CHARACTERS for text in sample)
    return sample


def _build_pipeline(
    vocabulary: dict[str, int],
    normalizer: normalizers.Normalizer,
    pre_tokenizer: pre_tokenizers.PreTokenizer,
) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in SPECIAL_TOKENS if token in vocabulary])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, vocabulary[token]) for token in ("[CLS]", "[SEP]")],
    )
    return tokenizer
