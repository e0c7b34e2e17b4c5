"""The policy for each key in a sentence-transformers model's configs."""

import json
from collections.abc import Mapping

from megatron_ext.checkpoint.families.config_keys import Computed, Inert, Rejected
from megatron_ext.checkpoint.formats.sentence_transformers.layout import TRUNCATION, Json

KeyPolicies = Mapping[str, Computed | Inert | Rejected]

# Older Pooling configs have one boolean per mode. The outputs are concatenated in this order.
LEGACY_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Classes of `torch.nn` that have no weights and take no arguments.
_ACTIVATIONS = (
    *("Identity", "Tanh", "Sigmoid", "ReLU", "ReLU6", "LeakyReLU", "GELU", "SiLU", "Mish"),
    *("ELU", "SELU", "CELU", "Softplus", "Softsign", "Hardtanh", "Hardswish", "Hardsigmoid"),
)
_TEXT_MODALITY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_DIMENSION = Inert("The weights and the previous module determine the dimension.")
_TASK_OPTION = Inert("Applies only to `encode_query` and `encode_document`, not to `encode`.")
_FEATURE_NAMES: KeyPolicies = {
    "module_input_name": Rejected(unless=(None, "sentence_embedding")),
    "module_output_name": Rejected(unless=(None, "sentence_embedding")),
}
# The keys that hold arguments for `from_pretrained`, by their old and new names.
PROCESSOR_ARGUMENT_KEYS = ("tokenizer_args", "processor_kwargs")
_ARGUMENT_KEYS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
# `from_pretrained` arguments that sentence-transformers discards, or that select dtype or kernels.
_INERT_ARGUMENTS = (
    *("trust_remote_code", "allow_all_kernels", "weights_only", "use_safetensors", "subfolder"),
    *("token", "cache_dir", "revision", "local_files_only", "dtype", "torch_dtype"),
    *("attn_implementation", "add_pooling_layer", "use_fast"),
)

# The policy for each key of each supported module's config. Any other key is rejected, except
# where sentence-transformers also ignores it.
MODULE_KEY_POLICIES: dict[str, KeyPolicies] = {
    "Transformer": {
        "max_seq_length": Computed(),
        "do_lower_case": Computed(False),
        **dict.fromkeys(PROCESSOR_ARGUMENT_KEYS + _ARGUMENT_KEYS, Computed()),
        "transformer_task": Rejected(unless=(None, "feature-extraction")),
        "modality_config": Rejected(unless=(None, _TEXT_MODALITY)),
        "module_output_name": Rejected(unless=(None, "token_embeddings")),
        "processing_kwargs": Rejected(unless=(None, {})),
        "tokenizer_name_or_path": Rejected(),
        "query_length": _TASK_OPTION,
        "document_length": _TASK_OPTION,
        "query_expansion": _TASK_OPTION,
        "unpad_inputs": Inert("Selects a kernel."),
        "backend": Inert("The library overrides it when loading."),
        "trust_remote_code": Inert("The library discards it when loading."),
    },
    "Pooling": {
        "pooling_mode": Computed(),
        **dict.fromkeys(LEGACY_POOLING_KEYS, Computed(False)),
        "include_prompt": Computed(True),
        "embedding_dimension": _DIMENSION,
        "word_embedding_dimension": _DIMENSION,
    },
    "Dense": {
        "in_features": _DIMENSION,
        "out_features": Computed(),
        "bias": Computed(True),
        "activation_function": Computed("torch.nn.Tanh"),
        "use_residual": Computed(False),
        "init_weight": Rejected(),
        "init_bias": Rejected(),
        **_FEATURE_NAMES,
    },
    "LayerNorm": {"dimension": _DIMENSION},
    "Dropout": {"dropout": Inert("Dropout is off when embedding.")},
    "Normalize": _FEATURE_NAMES,
}
_MODULES_IGNORING_UNKNOWN_KEYS = ("Dense", "Normalize")
# The policy for each key of config_sentence_transformers.json. The library ignores any other.
MODEL_KEY_POLICIES: KeyPolicies = {
    "model_type": Computed("SentenceTransformer"),
    "prompts": Computed(),
    "default_prompt_name": Computed(),
    TRUNCATION: Computed(),
    "similarity_fn_name": Computed("cosine"),
    "requirements": Inert("Lists package versions."),
    "__version__": Inert("Describes the files."),
}


def fill_defaults(config: Json, policies: KeyPolicies) -> Json:
    """Return the value or the default of each implemented key."""
    return {
        key: config.get(key, policy.default)
        for key, policy in policies.items()
        if isinstance(policy, Computed)
    }


def find_unsupported_keys(module_name: str, config: Json) -> list[str]:
    """Describe each key of a module's `config` whose value is not implemented."""
    unsupported = {}
    for key, value in config.items():
        policy = MODULE_KEY_POLICIES[module_name].get(key)
        if policy is None:
            if module_name not in _MODULES_IGNORING_UNKNOWN_KEYS:
                unsupported[key] = value
        elif isinstance(policy, Rejected):
            if value not in policy.unless:
                unsupported[key] = value
        elif key == "activation_function":
            package, _, class_name = str(value).rpartition(".")
            if not package.startswith("torch.nn") or class_name not in _ACTIVATIONS:
                unsupported[key] = value
        elif key in PROCESSOR_ARGUMENT_KEYS + _ARGUMENT_KEYS:
            implemented = ("model_max_length",) if key in PROCESSOR_ARGUMENT_KEYS else ()
            for name in (value or {}).keys() - {*_INERT_ARGUMENTS, *implemented}:
                unsupported[f"{key}.{name}"] = value[name]
    if module_name == "Dense" and config and not isinstance(config.get("out_features"), int):
        unsupported["out_features"] = config.get("out_features")
    return [f"{key}={json.dumps(value)}" for key, value in sorted(unsupported.items())]
