"""Classification of special tokens.

A role is a key of tokenizer_config.json such as `cls_token`. Control tokens structure the model
input, and are not matched in users' text. Markers, such as `<e1>`, are matched in users' text.
"""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers

# The conventional tokens of each role, used if the settings do not specify the role.
ROLE_TOKENS = {
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "bos_token": ("<s>",),
    "eos_token": ("</s>", "<|endoftext|>"),
}
# Control tokens without a role: T5's sentinels, GLM's masks and ModernBERT's second padding token.
_OTHER_CONTROL_TOKENS = re.compile(r"<extra_id_\d+>|\[[sg]MASK\]|<\|padding\|>")
_PRIVATE_USE_CHARACTER = "\U0010fffd"


def list_special_tokens(backend: tokenizers.Tokenizer) -> list[str]:
    """Return the added tokens that are flagged as special, in id order."""
    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    return [token.content for _, token in added_tokens if token.special]


def find_roles(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the token of each role, such as `cls_token`, that the vocabulary has."""
    added_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    roles = {}
    for role, candidates in ROLE_TOKENS.items():
        default = next((token for token in candidates if token in added_tokens), None)
        token = settings.get(role) or default
        if token is not None and backend.token_to_id(token) is not None:
            roles[role] = token
    if "cls_token" not in roles and not settings.get("sep_token"):
        roles.pop("sep_token", None)  # T5's "</s>" is only an eos_token.
    return roles


def find_model_unknown_id(backend: tokenizers.Tokenizer) -> int | None:
    """Return the subword model's id for unknown text, regardless of the `unk_token` role."""
    try:
        tokens = backend.model.tokenize(_PRIVATE_USE_CHARACTER)
    except Exception:  # The model has no unknown token. `tokenizers` raises plain `Exception`.
        return None
    is_unknown = len(tokens) == 1 and backend.id_to_token(tokens[0].id) != _PRIVATE_USE_CHARACTER
    return tokens[0].id if is_unknown else None


def find_markers(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> list[str]:
    """Return the `additional_special_tokens` that belong in text, such as entity markers."""
    candidates = settings.get("additional_special_tokens")
    if not candidates or settings.get("split_special_tokens"):
        return []
    control_tokens = {
        *find_roles(backend, settings).values(),
        *(token for tokens in ROLE_TOKENS.values() for token in tokens),
        *backend.encode("", "").tokens,  # the template's tokens
    }
    return [
        token
        for token in candidates
        if token not in control_tokens and not _OTHER_CONTROL_TOKENS.fullmatch(token)
    ]
