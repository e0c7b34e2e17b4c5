"""Decoding tags into entities, and entity-level metrics."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from megatron_ext.tasks.classification.metrics import compute_class_scores, compute_f1_scores

OUTSIDE_TAG = "O"
_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}  # BILOU is BIOES


class Entity(NamedTuple):
    """A run of words, from the index `start` up to but excluding `end`."""

    label: str
    start: int
    end: int


@cache
def parse_tag(tag: str) -> tuple[str, str]:
    """Return a tag's prefix (B, I, E, S or O) and its entity type. The default prefix is I."""
    if tag == OUTSIDE_TAG:
        return OUTSIDE_TAG, ""
    if tag[:1] in _PREFIXES and tag[1:2] in ("", "-", "_"):
        return _PREFIXES[tag[0]], tag[2:] or "ENTITY"
    return "I", tag


def decode_entities(tags: Sequence[str]) -> list[Entity]:
    """Return the entities of IO, IOB1, IOB2, BIOES or BILOU `tags`.

    As in conlleval, an I or E tag that continues no entity of its type starts one.
    """
    entities: list[Entity] = []
    open_label = None
    for index, tag in enumerate(tags):
        prefix, label = parse_tag(tag)
        if prefix in "IE" and label == open_label:
            entities[-1] = entities[-1]._replace(end=index + 1)
        elif prefix != OUTSIDE_TAG:
            entities.append(Entity(label, index, index + 1))
        open_label = label if prefix in "BI" else None
    return entities


def compute_entity_metrics(
    expected_tags: Sequence[Sequence[str]], predicted_tags: Sequence[Sequence[str]]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Compute the overall scores and those of each entity type, from each sentence's tags.

    An entity is correct if its type and both boundaries are. `accuracy` is over words.
    """
    counters = correct, predicted, expected = Counter[str](), Counter[str](), Counter[str]()
    correct_word_count = 0
    for expected_row, predicted_row in zip(expected_tags, predicted_tags, strict=True):
        expected_entities = decode_entities(expected_row)
        predicted_entities = decode_entities(predicted_row)
        correct.update(entity.label for entity in set(expected_entities) & set(predicted_entities))
        predicted.update(entity.label for entity in predicted_entities)
        expected.update(entity.label for entity in expected_entities)
        correct_word_count += sum(map(str.__eq__, expected_row, predicted_row, strict=True))
    scores = compute_f1_scores(correct.total(), predicted.total(), expected.total())
    scores["accuracy"] = correct_word_count / max(sum(map(len, expected_tags)), 1)
    labels = sorted(expected | predicted)
    counts = (np.array([counter[label] for label in labels]) for counter in counters)
    return scores, compute_class_scores(labels, *counts)
