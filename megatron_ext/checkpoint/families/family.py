"""`Family`: the description of one Hugging Face model type, for both loading and export."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.architecture import KINDS_BY_PROBLEM_TYPE, resolve_config_values
from megatron_ext.checkpoint.families.config_keys import (
    COMMON_KEYS,
    Alias,
    Computed,
    Implemented,
    KeyPolicy,
    Rejected,
    UnsupportedConfigError,
    format_activation,
    parse_activation,
)
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.utils.errors import UserError

Json = dict[str, Any]

_ACTIVATION_FIELDS = ("activation", "head_activation")


@dataclass(frozen=True, kw_only=True)
class Head:
    """One model class of a family in `transformers`.

    Attributes:
        class_name: The `transformers` class name, such as "BertForMaskedLM".
        module: The native top-level module that the class requires, such as "lm_head",
            "classifier" or "decoder". For the bare encoder, it is "encoder".
        kind: The `Architecture.kind` of the native model: "bert", "classifier",
            "token_classifier", "question_answering", "glm" or "vision".
        weight_names: Entries that extend or override `Family.weight_names` for this `kind`.
        ignored_weights: Name suffixes of stored tensors that a model of this kind does not use.
    """

    class_name: str
    module: str
    kind: str = "bert"
    weight_names: WeightNames = field(default_factory=dict)
    ignored_weights: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` of `transformers` maps to `ModelConfig` and to native weight names.

    Attributes:
        model_type: The value of `model_type` in config.json.
        base_model_prefix: The prefix of the encoder's weight names, which a bare encoder lacks.
        config_keys: The policy for each key of config.json, in addition to `COMMON_KEYS`.
        fixed_fields: The `ModelConfig` fields that are the same for the entire family. They must
            include `classifier_head` if the family has a head of the kind "classifier".
        read_fields: Returns the remaining fields, from config.json with its defaults filled in.
            It raises `UnsupportedConfigError` for a value that has no native equivalent.
        write_keys: Returns the remaining keys of config.json, for an export.
        weight_names: The table for the modules that all heads share, or a function that returns
            it for a config.
        heads: The model classes. An export uses the first whose `kind` and `module` match.
        tied_weights: Maps the name of each tied copy to the name of the original tensor.
        ignored_weights: Name suffixes of stored tensors that no class uses.
        default_label_count: The number of labels if config.json does not declare any.
        prepare_import: Modifies the stored weights in place, before they are renamed. It also
            takes config.json, with its defaults filled in.
        prepare_export: Modifies the native weights in place, before they are renamed.
        finish_export: Modifies the exported tensors in place. It also takes the model's `Head`.
        is_loadable: Whether models of this family can be loaded. False means export only.
    """

    model_type: str
    base_model_prefix: str
    config_keys: Mapping[str, KeyPolicy]
    fixed_fields: Json = field(default_factory=dict)
    read_fields: Callable[[Json], Json] = lambda huggingface_config: {}
    write_keys: Callable[[ModelConfig], Json] = lambda config: {}
    weight_names: WeightNames | Callable[[ModelConfig], WeightNames]
    heads: Sequence[Head]
    tied_weights: Mapping[str, str] = field(default_factory=dict)
    ignored_weights: tuple[str, ...] = ()
    default_label_count: int = 2
    prepare_import: Callable[[dict[str, LazyTensor], Json], None] = lambda weights, values: None
    prepare_export: Callable[[dict[str, Tensor]], None] = lambda weights: None
    finish_export: Callable[[dict[str, Tensor], Head], None] = lambda tensors, head: None
    is_loadable: bool = True

    def __post_init__(self) -> None:
        if not self.heads:
            raise ValueError(f"The family {self.model_type} requires at least one entry in heads.")
        if self.get_heads("classifier") and "classifier_head" not in self.fixed_fields:
            raise ValueError(
                f"The family {self.model_type} has a classifier, so its fixed_fields must set "
                "classifier_head."
            )

    @property
    def key_policies(self) -> dict[str, KeyPolicy]:
        """The policy for every key that `transformers` reads."""
        return {**COMMON_KEYS, **self.config_keys}

    @property
    def default_kind(self) -> str:
        """The `Architecture.kind` of a loaded model that has no labels."""
        labelled_kinds = KINDS_BY_PROBLEM_TYPE.values()
        return next((head.kind for head in self.heads if head.kind not in labelled_kinds), "bert")

    def get_heads(self, kind: str) -> list[Head]:
        """Return the heads of one `Architecture.kind`, in order of preference."""
        return [head for head in self.heads if head.kind == kind]

    def get_weight_names(self, config: ModelConfig, kind: str | None = None) -> WeightNames:
        """Return the name table for a model of `kind`, which defaults to `default_kind`."""
        shared = self.weight_names(config) if callable(self.weight_names) else self.weight_names
        names: dict[str, str | Fused] = dict(shared)
        for head in self.get_heads(kind or self.default_kind):
            names.update(head.weight_names)
        return names

    def fill_defaults(self, huggingface_config: Json) -> Json:
        """Return `huggingface_config` with defaults for missing implemented and computed keys."""
        defaults = {
            key: policy.default
            for key, policy in self.key_policies.items()
            if isinstance(policy, Implemented | Computed)
        }
        return defaults | huggingface_config

    def read_config(self, huggingface_config: Json) -> ModelConfig:
        """Convert the content of config.json to a native config.

        Raises:
            UnsupportedConfigError: A key has a value that is not implemented.
        """
        values = self.fill_defaults(huggingface_config)
        fields: Json = {}
        for key, policy in self.key_policies.items():
            match policy:
                case Implemented(field=name) if name in _ACTIVATION_FIELDS:
                    fields[name] = parse_activation(key, values[key])
                case Implemented(field=name):
                    fields[name] = values[key]
                case Rejected(unless=supported) if key in values and values[key] not in supported:
                    raise UnsupportedConfigError.for_key(key, values[key])
                case Alias(key=target) if key in values and values[key] != values[target]:
                    reason = f"it overrides {target}={json.dumps(values[target])}"
                    raise UnsupportedConfigError.for_key(key, values[key], reason)
        fields |= self.fixed_fields | self.read_fields(values)
        try:
            return ModelConfig(**fields)
        except UserError as error:
            raise UnsupportedConfigError(self._replace_flags_with_keys(str(error))) from None

    def write_config(self, config: ModelConfig, original: Json) -> Json:
        """Convert a native config to the content of config.json.

        The result is not checked: a field that the family cannot express is lost.

        Args:
            config: The native config.
            original: The config.json that the model was loaded from, or {}. Its other keys are
                copied, and so are its names for the activations.
        """
        policies = self.key_policies
        keys = {
            key: value
            for key, value in original.items()
            if not isinstance(policy := policies.get(key), Computed) or policy.is_inherited
        }
        values = resolve_config_values(config)
        for key, policy in policies.items():
            if isinstance(policy, Implemented):
                value = values[policy.field]
                is_activation = policy.field in _ACTIVATION_FIELDS
                keys[key] = format_activation(value, [keys.get(key)]) if is_activation else value
        return keys | self.write_keys(config) | {"model_type": self.model_type}

    def _replace_flags_with_keys(self, message: str) -> str:
        """Replace the flag names in a `ModelConfig` error `message` with config.json keys."""
        keys = {
            format_flag_name(policy.field): key
            for key, policy in self.config_keys.items()
            if isinstance(policy, Implemented)
        }
        problem = message.partition(". ")[0].removesuffix(".")  # drop the advice on flags
        return re.sub(r"--[a-z-]+", lambda flag: keys.get(flag[0], flag[0]), problem) + "."
