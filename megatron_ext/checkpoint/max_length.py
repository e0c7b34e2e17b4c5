"""The length to which a classifier's inputs are truncated, shared by `infer` and export."""

from megatron_ext.checkpoint.families.classifiers import TRAINING_INPUTS_KEY
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE
from megatron_ext.checkpoint.source import ModelSource


def get_classifier_max_length(source: ModelSource) -> int:
    """Return fine-tuning's --seq-length, or a foreign tokenizer's `model_max_length`.

    The default is the model's position count, which also caps `model_max_length`.
    """
    declared = source.architecture.declared
    position_count = source.config.max_position_embeddings
    if training_settings := declared.get(CONFIG_FILE, {}).get(TRAINING_INPUTS_KEY):
        return training_settings.get("seq_length") or position_count
    max_length = declared.get("tokenizer_config.json", {}).get("model_max_length", position_count)
    return min(max_length, position_count)
