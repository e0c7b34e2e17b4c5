"""The files of a sentence-transformers model, and the policy for each of their keys.

A model's files are held as a dict from relative path to JSON content, in one layout: the
Transformer module is at the root. The weights of the small modules after pooling are in the same
dict, as base64 safetensors, so that they pass through every checkpoint and export unchanged.
An embedder's checkpoint stores their trained values as parameters, and opening it moves them back.
"""

from megatron_ext.checkpoint.formats.sentence_transformers.key_policies import (
    MODEL_KEY_POLICIES,
    MODULE_KEY_POLICIES,
)
from megatron_ext.checkpoint.formats.sentence_transformers.layout import (
    MODEL_CONFIG,
    MODULES_FILE,
    TRANSFORMER_CONFIG,
    TRANSFORMER_CONFIG_NAMES,
    TRUNCATION,
    get_encoder_subdirectory,
    get_module_name,
)
from megatron_ext.checkpoint.formats.sentence_transformers.reading import (
    OutputLayer,
    SentenceSettings,
    read_module_files,
    read_sentence_settings,
)
from megatron_ext.checkpoint.formats.sentence_transformers.writing import (
    OUTPUT_WEIGHT_PREFIX,
    build_embedder_files,
    build_export_files,
    list_output_weights,
    remove_max_length,
    replace_output_weights,
)

__all__ = [
    "MODEL_CONFIG",
    "MODEL_KEY_POLICIES",
    "MODULES_FILE",
    "MODULE_KEY_POLICIES",
    "OUTPUT_WEIGHT_PREFIX",
    "TRANSFORMER_CONFIG",
    "TRANSFORMER_CONFIG_NAMES",
    "TRUNCATION",
    "OutputLayer",
    "SentenceSettings",
    "build_embedder_files",
    "build_export_files",
    "get_encoder_subdirectory",
    "get_module_name",
    "list_output_weights",
    "read_module_files",
    "read_sentence_settings",
    "remove_max_length",
    "replace_output_weights",
]
