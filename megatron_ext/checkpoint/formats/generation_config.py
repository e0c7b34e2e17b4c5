"""A model's generation settings, under the keys of generation_config.json."""

from dataclasses import fields
from typing import Any

from megatron_ext.base.decoding_config import DecodingConfig
from megatron_ext.checkpoint.families.config_keys import Computed, Inert, Rejected

Json = dict[str, Any]

FILE_NAME = "generation_config.json"

_CACHE_OPTION = Inert("Selects how transformers caches or compiles, not what it generates.")
_OUTPUT_OPTION = Inert("Selects additional return values of `generate`.")
_SPECULATION_OPTION = Inert("Speculative decoding does not change the generated distribution.")

# These warpers are not implemented, and apply only when sampling.
SAMPLING_KEY_POLICIES = {
    "top_h": Rejected(),
    "typical_p": Rejected(unless=(None, 1)),
    "epsilon_cutoff": Rejected(unless=(None, 0)),
    "eta_cutoff": Rejected(unless=(None, 0)),
}
# The policy for each key that `GenerationConfig` reads. The default of a `Computed` key is the one
# that transformers applies; `generation.settings` implements these keys.
KEY_POLICIES: dict[str, Computed | Inert | Rejected] = {
    "max_length": Computed(),
    "max_new_tokens": Computed(),
    "min_length": Computed(0),
    "min_new_tokens": Computed(),
    "num_beams": Computed(1),
    "length_penalty": Computed(1.0),
    "early_stopping": Computed(False),
    "do_sample": Computed(False),
    "temperature": Computed(1.0),
    "top_k": Computed(50),
    "top_p": Computed(1.0),
    "min_p": Computed(),
    "repetition_penalty": Computed(1.0),
    "no_repeat_ngram_size": Computed(0),
    "bad_words_ids": Computed(),
    "suppress_tokens": Computed(),
    "begin_suppress_tokens": Computed(),
    "renormalize_logits": Computed(),
    "forced_bos_token_id": Computed(),
    "forced_eos_token_id": Computed(),
    "decoder_start_token_id": Computed(),
    "bos_token_id": Computed(),
    "eos_token_id": Computed(),
    **SAMPLING_KEY_POLICIES,
    "num_return_sequences": Rejected(unless=(None, 1)),
    "max_time": Rejected(),
    "stop_strings": Rejected(),
    "encoder_repetition_penalty": Rejected(unless=(None, 1)),
    "encoder_no_repeat_ngram_size": Rejected(unless=(None, 0)),
    "exponential_decay_length_penalty": Rejected(),
    "sequence_bias": Rejected(),
    "token_healing": Rejected(unless=(None, False)),
    "guidance_scale": Rejected(unless=(None, 1)),
    "watermarking_config": Rejected(),
    "penalty_alpha": Rejected(unless=(None, 0)),
    "dola_layers": Rejected(),
    "num_beam_groups": Rejected(unless=(None, 1)),
    "constraints": Rejected(),
    "force_words_ids": Rejected(),
    "force_bos_token_to_be_generated": Rejected(unless=(None, False)),
    "diversity_penalty": Inert("Applies only with num_beam_groups, which is rejected."),
    "pad_token_id": Inert("Outputs are not padded."),
    "remove_invalid_values": Inert("A score that is not finite stops the run with an error."),
    "use_cache": _CACHE_OPTION,
    "cache_implementation": _CACHE_OPTION,
    "cache_config": _CACHE_OPTION,
    "max_cache_len": _CACHE_OPTION,
    "compile_config": _CACHE_OPTION,
    "disable_compile": _CACHE_OPTION,
    "continuous_batching_config": _CACHE_OPTION,
    "prefill_chunk_size": _CACHE_OPTION,
    "low_memory": _CACHE_OPTION,
    "output_attentions": _OUTPUT_OPTION,
    "output_hidden_states": _OUTPUT_OPTION,
    "output_scores": _OUTPUT_OPTION,
    "output_logits": _OUTPUT_OPTION,
    "return_dict_in_generate": _OUTPUT_OPTION,
    "use_mtp": _SPECULATION_OPTION,
    "is_assistant": _SPECULATION_OPTION,
    "num_assistant_tokens": _SPECULATION_OPTION,
    "num_assistant_tokens_schedule": _SPECULATION_OPTION,
    "assistant_confidence_threshold": _SPECULATION_OPTION,
    "assistant_early_exit": _SPECULATION_OPTION,
    "assistant_lookbehind": _SPECULATION_OPTION,
    "target_lookbehind": _SPECULATION_OPTION,
    "assistant_ensemble_weight": Inert("Applies only with an assistant model."),
    "speculation_type": _SPECULATION_OPTION,
    "prompt_lookup_num_tokens": _SPECULATION_OPTION,
    "max_matching_ngram_size": _SPECULATION_OPTION,
    "_from_model_config": Inert("Describes the file."),
    "transformers_version": Inert("Describes the file."),
}
_EARLY_STOPPING_VALUES = {"true": True, "false": False, "never": "never"}


def read_generation_config(files: Json) -> Json:
    """Return the generation settings in a model's JSON `files`, without null values.

    As in transformers, the keys of config.json apply if there is no generation_config.json.
    """
    model_config = files.get("config.json", {})
    if not (model_config.get("is_encoder_decoder") or "decoder_start_token_id" in model_config):
        model_config = {}  # an encoder's token ids do not apply to a new decoder
    if FILE_NAME in files:
        settings = _remove_null_values(files[FILE_NAME])
        if settings.get("_from_model_config"):
            settings = _convert_forced_bos_flag(settings)
        fallback_keys = ["eos_token_id"]
        if "bos_token_id" not in settings:
            fallback_keys.append("decoder_start_token_id")
        return _remove_null_values({key: model_config.get(key) for key in fallback_keys}) | settings
    return {
        key: value
        for key, value in _convert_forced_bos_flag(_remove_null_values(model_config)).items()
        if key == "pad_token_id" or isinstance(KEY_POLICIES.get(key), Computed | Rejected)
    }


def apply_decoding_flags(settings: Json, flags: DecodingConfig) -> Json:
    """Return a copy of `settings`, overridden by each of `flags` that is set.

    A flag that selects a strategy also removes the model's settings for the other strategy.
    """
    overrides = _remove_null_values(
        {
            "num_beams": flags.beam_size,
            "max_new_tokens": flags.max_new_tokens,
            "min_new_tokens": flags.min_new_tokens,
            "length_penalty": flags.length_penalty,
            "early_stopping": _EARLY_STOPPING_VALUES.get(flags.early_stopping or ""),
            "no_repeat_ngram_size": flags.no_repeat_ngram_size,
            "repetition_penalty": flags.repetition_penalty,
            "temperature": flags.temperature,
            "top_k": flags.top_k,
            "top_p": None if flags.top_p is None else flags.top_p or 1.0,
        }
    )
    removed_keys: set[str] = set()
    if flags.is_sampling:
        overrides["do_sample"] = True
        removed_keys |= {"num_beams", "early_stopping"}
    elif flags.beam_size:
        removed_keys |= {"do_sample", "temperature", "top_k", "top_p", "min_p"}
        removed_keys |= SAMPLING_KEY_POLICIES.keys()
    if flags.max_new_tokens:
        removed_keys.add("max_length")
    if flags.min_new_tokens is not None:
        removed_keys.add("min_length")
    return {key: value for key, value in settings.items() if key not in removed_keys} | overrides


def select_decoding_flags(stored_flags: Json) -> DecodingConfig | None:
    """Return the decoding flags among a task's `stored_flags`, or None if it has none."""
    if "beam_size" not in stored_flags:
        return None
    names = {field.name for field in fields(DecodingConfig)} & stored_flags.keys()
    return DecodingConfig(**{name: stored_flags[name] for name in names})


def _convert_forced_bos_flag(settings: Json) -> Json:
    """Replace BART's legacy `force_bos_token_to_be_generated` with `forced_bos_token_id`."""
    converted = dict(settings)
    if converted.pop("force_bos_token_to_be_generated", False):
        converted["forced_bos_token_id"] = settings.get("bos_token_id")
    return _remove_null_values(converted)


def _remove_null_values(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}
