"""The policies for the keys of config.json, and the keys that all families have.

A family gives a policy to every key that `transformers` reads for it. `transformers` ignores any
other key, and so does the loader; an export copies it.
"""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from megatron_ext.base.model_config import Activation


class UnsupportedConfigError(ValueError):
    """config.json describes a model that `ModelConfig` cannot express. The message names a key."""

    @classmethod
    def for_key(cls, key: str, value: Any, reason: str = "") -> UnsupportedConfigError:
        """Create the error for one key's value, with an optional reason."""
        detail = f" ({reason})" if reason else ""
        return cls(f"{key}={json.dumps(value)} is not supported{detail}.")


@dataclass(frozen=True)
class Implemented:
    """The key maps to a `ModelConfig` field on load and export. Activation names are converted."""

    field: str
    default: Any  # the value that `transformers` uses if the key is absent


@dataclass(frozen=True)
class Computed:
    """The key is implemented in code, usually the family's `read_fields` and `write_keys`."""

    default: Any = None
    is_inherited: bool = True  # whether an export copies the original value by default


@dataclass(frozen=True)
class Inert:
    """The key does not change the outputs of the classes that are loaded."""

    reason: str


@dataclass(frozen=True)
class Rejected:
    """Loading fails unless the key is absent or has one of the values in `unless`."""

    unless: tuple[Any, ...] = (None,)


@dataclass(frozen=True)
class Alias:
    """An alias of `key`. Loading fails if the two values differ."""

    key: str


KeyPolicy = Implemented | Computed | Inert | Rejected | Alias

TOKEN_ID = Inert("The tokenizer defines the special tokens.")
RUNTIME_OPTION = Inert("Selects how `transformers` runs the model, not what the model computes.")
INITIALIZATION = Inert("Affects only how `transformers` initializes new weights.")
GENERATION_SETTING = Inert("A generation setting, which does not change the logits.")
_METADATA = Inert("Describes the files, not the model.")

# The keys that `PreTrainedConfig` and `PreTrainedModel` read. A family may override a policy.
COMMON_KEYS: dict[str, KeyPolicy] = {
    # The loader selects the family, the head and the labels from these.
    "model_type": Computed(),
    "architectures": Computed(),
    "id2label": Computed(),
    "num_labels": Computed(),
    "problem_type": Computed(),
    "label2id": Inert("The inverse of id2label."),
    "transformers_version": _METADATA,
    "name_or_path": _METADATA,
    "dtype": _METADATA,
    "torch_dtype": _METADATA,
    "auto_map": Inert("Names remote code, which `transformers` does not run by default either."),
    "pad_token_id": TOKEN_ID,
    "bos_token_id": TOKEN_ID,
    "eos_token_id": TOKEN_ID,
    "sep_token_id": TOKEN_ID,
    "attn_implementation": RUNTIME_OPTION,
    "experts_implementation": RUNTIME_OPTION,
    "chunk_size_feed_forward": RUNTIME_OPTION,
    "gradient_checkpointing": RUNTIME_OPTION,
    "is_encoder_decoder": RUNTIME_OPTION,
    "output_attentions": RUNTIME_OPTION,
    "output_hidden_states": RUNTIME_OPTION,
    "return_dict": RUNTIME_OPTION,
    "use_cache": RUNTIME_OPTION,
    "is_causal": Rejected(unless=(None, False)),
    "per_layer_config": Rejected(unless=(None, {})),
    "quantization_config": Rejected(),
    # These two keys redirect `transformers` to other files.
    "configuration_files": Rejected(),
    "transformers_weights": Rejected(
        unless=(None, "model.safetensors", "model.safetensors.index.json")
    ),
    # Only transformers 4 reads these keys, but the weights of such a model depend on them.
    "pruned_heads": Rejected(unless=(None, {})),
    "tie_encoder_decoder": Rejected(unless=(None, False)),
}

# Maps `transformers` activation names to native names. The first name per function is its default.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def parse_activation(key: str, name: Any) -> Activation:
    """Return the native activation for `name`, which is the value of `key` in config.json."""
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise UnsupportedConfigError.for_key(key, name, f"supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def format_activation(activation: Activation, preferred_names: Container[Any] = ()) -> str:
    """Return a name for `activation` in `transformers`, from `preferred_names` if possible."""
    names = [name for name, native in _ACTIVATIONS.items() if native == activation]
    return next((name for name in names if name in preferred_names), names[0])
