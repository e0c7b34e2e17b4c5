"""BLEU and ROUGE, from `sacrebleu` and `rouge_score`, with script-aware word segmentation."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace

import regex

# Scripts that put no spaces between words. Each of their characters counts as a word.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# rouge_score's default tokenizer keeps only a-z and 0-9. This pattern matches it on ASCII text.
_WORD = regex.compile(
    rf"(?V1)[{_UNSPACED_SCRIPTS}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED_SCRIPTS}]]+"
)
_ROUGE_TYPES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}


def compute_text_metrics(
    texts: Sequence[str], references: Sequence[Sequence[str]], ignore_case: bool = False
) -> dict[str, float]:
    """Compute corpus BLEU (0 to 100) and mean ROUGE F-scores (0 to 1).

    Args:
        texts: The generated texts.
        references: One or more references per text. ROUGE uses the best-scoring one.
        ignore_case: Whether BLEU is case-insensitive. ROUGE is always case-insensitive.
    """
    from rouge_score.rouge_scorer import RougeScorer  # slow to import
    from sacrebleu import BLEU

    bleu_tokenizer = _select_bleu_tokenizer(
        " ".join(text for group in references for text in group)
    )
    bleu = BLEU(lowercase=ignore_case, force=True, tokenize=bleu_tokenizer)
    reference_streams = list(zip_longest(*references))  # sacrebleu skips None entries
    rouge_tokenizer = SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
    rouge = RougeScorer(list(_ROUGE_TYPES.values()), tokenizer=rouge_tokenizer)
    rouge_scores = [
        rouge.score_multi(group, text) for text, group in zip(texts, references, strict=True)
    ]
    return {"bleu": bleu.corpus_score(texts, reference_streams).score} | {
        name: fmean(scores[rouge_type].fmeasure for scores in rouge_scores)
        for name, rouge_type in _ROUGE_TYPES.items()
    }


def _select_bleu_tokenizer(text: str) -> str:
    """Return the name of the sacrebleu tokenizer for the dominant script of `text`."""
    unspaced_count = len(regex.findall(f"[{_UNSPACED_SCRIPTS}]", text))
    if unspaced_count < 0.1 * len(text):  # under 10% of the characters, e.g. in foreign names
        return "13a"
    return "zh" if len(regex.findall(r"\p{Han}", text)) > 0.9 * unspaced_count else "char"
