"""Tiny models with random values for every key of config.json, against `transformers`."""

import random

import pytest
import torch

from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.export import export_huggingface
from megatron_ext.checkpoint.families import get_families
from megatron_ext.checkpoint.families.vision import open_vision
from megatron_ext.utils.errors import UserError
from tests.checkpoint.families.outputs import (
    END_ID,
    assert_outputs_match,
    compute_native_image_logits,
    compute_native_outputs,
    compute_reference_outputs,
    load_reference_model,
    write_config,
)
from tests.helpers.checkpoints import randomize_weights, save_huggingface_model

TRIALS_PER_FAMILY = 12
ABSENT = object()  # as a value, omits the key
BOOLEANS = [False, True]
PROBABILITIES = [ABSENT, 0.0, 0.3]
ACTIVATIONS = [
    *(ABSENT, "gelu", "gelu_python", "relu", "silu", "swish"),
    *("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
]
FULL = "full_attention"
SLIDING = "sliding_attention"


def allow_absent(*values):
    """Return the choices for a key that may also be omitted."""
    return [ABSENT, *values]


def copy_key(key):
    return lambda config, rng: config[key]


# The values that must load, by key. A function computes a value from the keys that precede it.
COMMON_VALUES = {
    "num_labels": allow_absent(1, 3),
    "id2label": allow_absent(
        lambda config, rng: {str(i): f"class {i}" for i in range(config.get("num_labels", 4))}
    ),
    "label2id": allow_absent(None),
    "problem_type": allow_absent(None),
    "transformers_version": allow_absent("4.6.0"),
    "name_or_path": allow_absent("some/model"),
    "dtype": allow_absent("float32", "bfloat16"),
    "torch_dtype": allow_absent("float16"),
    "auto_map": allow_absent({"AutoModel": "modeling.Model"}),
    "pad_token_id": [0, 1, 2],  # no sample contains these ids
    "bos_token_id": [None, 2],
    "eos_token_id": [1, 3],
    "sep_token_id": [3, 4],
    "attn_implementation": allow_absent("eager"),
    "experts_implementation": allow_absent(None),
    "chunk_size_feed_forward": allow_absent(0, 1),
    "gradient_checkpointing": allow_absent(False),
    "is_encoder_decoder": allow_absent(*BOOLEANS),
    "output_attentions": allow_absent(False),
    "output_hidden_states": allow_absent(*BOOLEANS),
    "return_dict": allow_absent(True),
    "use_cache": allow_absent(*BOOLEANS),
    "is_causal": allow_absent(None, False),
    "per_layer_config": allow_absent(None),
    "quantization_config": [ABSENT],
    "configuration_files": [ABSENT],
    "transformers_weights": allow_absent("model.safetensors"),
    "pruned_heads": allow_absent({}),
    "tie_encoder_decoder": allow_absent(False),
}
SIZE_VALUES = {
    "hidden_size": [12, 24],
    "num_hidden_layers": [1, 2, 4],
    "num_attention_heads": [1, 2, 3],
    "intermediate_size": [10, 32],
    "initializer_range": allow_absent(0.1),
}
BERT_LAYER_VALUES = {
    "hidden_act": ACTIVATIONS,
    "layer_norm_eps": allow_absent(1e-5, 0.1),
    "hidden_dropout_prob": PROBABILITIES,
    "attention_probs_dropout_prob": PROBABILITIES,
}
BERT_VALUES = {
    **SIZE_VALUES,
    **BERT_LAYER_VALUES,
    "vocab_size": [101, 120],
    "max_position_embeddings": allow_absent(30),
    "embedding_size": allow_absent(8),
    "type_vocab_size": allow_absent(1, 3),
    "classifier_dropout": [None, *PROBABILITIES],
    "is_decoder": allow_absent(False),
    "add_cross_attention": allow_absent(False),
    "tie_word_embeddings": allow_absent(True),
    "position_embedding_type": allow_absent("absolute"),
}
MODERNBERT_VALUES = {
    **SIZE_VALUES,
    "vocab_size": [101, 120],
    "max_position_embeddings": allow_absent(30),
    "hidden_activation": ACTIVATIONS,
    "classifier_activation": ACTIVATIONS,
    "classifier_pooling": allow_absent("cls", "mean"),
    "norm_eps": allow_absent(1e-6, 0.1),
    "norm_bias": allow_absent(*BOOLEANS),
    "attention_bias": BOOLEANS,
    "mlp_bias": [copy_key("attention_bias")],
    "classifier_bias": [copy_key("attention_bias")],
    "decoder_bias": allow_absent(True),
    "tie_word_embeddings": allow_absent(True),
    "mlp_dropout": PROBABILITIES,
    "attention_dropout": PROBABILITIES,
    "embedding_dropout": PROBABILITIES,
    "classifier_dropout": PROBABILITIES,
    "head_dim": allow_absent(
        lambda config, rng: config["hidden_size"] // config["num_attention_heads"]
    ),
    "layer_types": allow_absent(
        lambda config, rng: rng.choices([FULL, SLIDING], k=config["num_hidden_layers"])
    ),
    "global_attn_every_n_layers": allow_absent(1, 2, 5),
    "local_attention": allow_absent(2, 5, 8),
    "sliding_window": allow_absent(ABSENT, 1, 3),
    "rope_parameters": allow_absent(
        None,
        {FULL: {"rope_type": "default", "rope_theta": 30.0}, SLIDING: {"rope_type": "default"}},
        {SLIDING: {"rope_type": "default", "rope_theta": 7.0}},
    ),
    "global_rope_theta": allow_absent(100.0),
    "local_rope_theta": allow_absent(10.0),
    "rope_theta": allow_absent(3.0),
    "rope_scaling": allow_absent(None),
    "partial_rotary_factor": allow_absent(1.0),
    "cls_token_id": [2],
    "initializer_cutoff_factor": allow_absent(3.0),
    "deterministic_flash_attn": allow_absent(*BOOLEANS),
    "reference_compile": allow_absent(*BOOLEANS),
    "sparse_prediction": allow_absent(*BOOLEANS),
    "sparse_pred_ignore_index": allow_absent(-1),
}
T5_VALUES = {
    "vocab_size": [101, 120],
    "d_model": [12, 16],
    "d_kv": [3, 8],
    "d_ff": [10, 32],
    "num_layers": [1, 2],
    "num_decoder_layers": allow_absent(None, 1, 3),
    "num_heads": [1, 3],
    "n_positions": allow_absent(16),
    "relative_attention_num_buckets": allow_absent(6, 9),
    "relative_attention_max_distance": allow_absent(17, 40),
    "dropout_rate": PROBABILITIES,
    "classifier_dropout": PROBABILITIES,
    "layer_norm_epsilon": allow_absent(0.1),
    "initializer_factor": allow_absent(0.5),
    "feed_forward_proj": allow_absent("relu", "gelu", "gated-gelu", "gated-silu", "gated-gelu_new"),
    "dense_act_fn": allow_absent(*[ABSENT] * 5, *ACTIVATIONS),
    "is_gated_act": allow_absent(ABSENT, *BOOLEANS),
    "tie_word_embeddings": allow_absent(*BOOLEANS),
    "scale_decoder_outputs": allow_absent(*BOOLEANS),
    "hidden_size": allow_absent(copy_key("d_model")),
    "head_dim": allow_absent(copy_key("d_kv")),
    "num_attention_heads": allow_absent(copy_key("num_heads")),
    "num_hidden_layers": allow_absent(copy_key("num_layers")),
    "is_causal": [ABSENT],
    "is_decoder": allow_absent(*BOOLEANS),
    "decoder_start_token_id": [0, 2],
}
DISTILBERT_VALUES = {
    "vocab_size": [101, 120],
    "dim": [12, 24],
    "n_layers": [1, 3],
    "n_heads": [1, 2, 3],
    "hidden_dim": [10, 32],
    "max_position_embeddings": allow_absent(30),
    "activation": ACTIVATIONS,
    "initializer_range": allow_absent(0.1),
    "dropout": PROBABILITIES,
    "attention_dropout": PROBABILITIES,
    "seq_classif_dropout": PROBABILITIES,
    "qa_dropout": PROBABILITIES,
    "sinusoidal_pos_embds": allow_absent(*BOOLEANS),
    "tie_word_embeddings": allow_absent(True),
    "hidden_size": allow_absent(copy_key("dim")),
    "num_hidden_layers": allow_absent(copy_key("n_layers")),
    "num_attention_heads": allow_absent(copy_key("n_heads")),
}
MPNET_VALUES = {
    **SIZE_VALUES,
    **BERT_LAYER_VALUES,
    "vocab_size": [101, 120],
    "max_position_embeddings": allow_absent(30),
    "embedding_size": allow_absent(8),
    "relative_attention_num_buckets": allow_absent(32),
    "tie_word_embeddings": allow_absent(True),
}
ELECTRA_VALUES = {
    **BERT_VALUES,
    "embedding_size": allow_absent(8, copy_key("hidden_size")),
    "summary_type": allow_absent("mean"),
    "summary_use_proj": allow_absent(*BOOLEANS),
    "summary_proj_to_labels": allow_absent(*BOOLEANS),
    "summary_activation": allow_absent("tanh"),
    "summary_first_dropout": PROBABILITIES,
    "summary_last_dropout": PROBABILITIES,
}


def choose_if_relative(values, default):
    """Return the choices for a DeBERTa key that must be `default` without relative attention."""
    return [lambda config, rng: rng.choice(values) if config["relative_attention"] else default]


DEBERTA_VALUES = {
    **SIZE_VALUES,
    **BERT_LAYER_VALUES,
    "vocab_size": [101, 120],
    "max_position_embeddings": allow_absent(30),
    "type_vocab_size": allow_absent(0, 2),
    "embedding_size": allow_absent(copy_key("hidden_size")),
    "pooler_hidden_size": allow_absent(copy_key("hidden_size")),
    "attention_head_size": MODERNBERT_VALUES["head_dim"],
    "pooler_hidden_act": ["tanh", *ACTIVATIONS],
    "pooler_dropout": PROBABILITIES,
    "cls_dropout": [None, *PROBABILITIES],
    "relative_attention": [False, *[True] * 5],
    "pos_att_type": choose_if_relative(["p2c|c2p", ["c2p", "p2c"], "C2P", ["p2c"]], None),
    "position_biased_input": choose_if_relative(BOOLEANS, True),
    "norm_rel_ebd": choose_if_relative(["layer_norm", "none"], "none"),
    "max_relative_positions": allow_absent(-1, 9, 17),
    "position_buckets": allow_absent(-1, 8, 7, 64),
    "share_att_key": allow_absent(True, *BOOLEANS),
    "conv_kernel_size": allow_absent(0, 1, 3, 5),
    "conv_act": allow_absent("tanh", "gelu"),
    "conv_groups": allow_absent(1),
    "legacy": allow_absent(*BOOLEANS),
    "tie_word_embeddings": allow_absent(True),
}
BART_VALUES = {
    "vocab_size": [101, 120],
    "d_model": [12, 24],
    "max_position_embeddings": allow_absent(30),
    "encoder_layers": [1, 2],
    "decoder_layers": [1, 3],
    "encoder_attention_heads": [1, 2, 3],
    "decoder_attention_heads": [copy_key("encoder_attention_heads")],
    "encoder_ffn_dim": [10, 32],
    "decoder_ffn_dim": [copy_key("encoder_ffn_dim")],
    "activation_function": ACTIVATIONS,
    "scale_embedding": allow_absent(*BOOLEANS),
    "dropout": PROBABILITIES,
    "attention_dropout": PROBABILITIES,
    "activation_dropout": PROBABILITIES,
    "classifier_dropout": PROBABILITIES,
    "encoder_layerdrop": allow_absent(0.0),
    "decoder_layerdrop": allow_absent(0.0),
    "init_std": allow_absent(0.1),
    "eos_token_id": [END_ID],
    "pad_token_id": [0, 1],
    "decoder_start_token_id": allow_absent(0, END_ID),
    "forced_eos_token_id": allow_absent(None, END_ID),
    "tie_word_embeddings": allow_absent(True),
    "is_decoder": allow_absent(False),
    "is_causal": [ABSENT],
    "is_encoder_decoder": allow_absent(True),
    "hidden_size": allow_absent(copy_key("d_model")),
    "num_attention_heads": allow_absent(copy_key("encoder_attention_heads")),
    "num_hidden_layers": allow_absent(copy_key("encoder_layers")),
}
VISION_VALUES = {
    **SIZE_VALUES,
    **BERT_LAYER_VALUES,
    "head_dim": allow_absent(5),
    "image_size": [12, [9, 16]],
    "patch_size": [4, [3, 4]],
    "num_channels": allow_absent(1, 3),
    "qkv_bias": allow_absent(*BOOLEANS),
    "pooler_act": allow_absent("tanh"),
    "pooler_output_size": allow_absent(None, 7),
    "encoder_stride": allow_absent(4),
}
SUPPORTED_VALUES = {
    "megatron-bert": BERT_VALUES,
    "bert": BERT_VALUES,
    "roberta": BERT_VALUES,
    "xlm-roberta": BERT_VALUES,
    "modernbert": MODERNBERT_VALUES,
    "t5": T5_VALUES,
    "vit": VISION_VALUES,
    "deit": VISION_VALUES,
    "distilbert": DISTILBERT_VALUES,
    "mpnet": MPNET_VALUES,
    "electra": ELECTRA_VALUES,
    "deberta-v2": DEBERTA_VALUES,
    "bart": BART_VALUES,
}

# Values that change the outputs in `transformers`, or did in version 4, and are not implemented.
COMMON_UNSUPPORTED = [
    ("is_causal", True),
    ("per_layer_config", {"0": {"intermediate_size": 8}}),
    ("quantization_config", {"quant_method": "bitsandbytes"}),
    ("configuration_files", ["config.4.0.0.json"]),
    ("transformers_weights", "other.safetensors"),
    ("pruned_heads", {"0": [0]}),
    ("tie_encoder_decoder", True),
]
BERT_UNSUPPORTED = [
    ("hidden_act", "quick_gelu"),
    ("is_decoder", True),
    ("add_cross_attention", True),
    ("tie_word_embeddings", False),
    ("position_embedding_type", "relative_key"),
]
VISION_UNSUPPORTED = [("hidden_act", "quick_gelu"), ("pooler_act", "relu")]
UNSUPPORTED_VALUES = {
    "megatron-bert": BERT_UNSUPPORTED,
    "bert": BERT_UNSUPPORTED,
    "roberta": [*BERT_UNSUPPORTED, ("pad_token_id", None)],
    "xlm-roberta": [*BERT_UNSUPPORTED, ("pad_token_id", None)],
    "modernbert": [
        ("hidden_activation", "mish"),
        ("classifier_activation", "tanh"),
        ("classifier_pooling", "max"),
        ("mlp_bias", lambda config, rng: not config["attention_bias"]),
        ("classifier_bias", lambda config, rng: not config["attention_bias"]),
        ("decoder_bias", False),
        ("tie_word_embeddings", False),
        ("head_dim", 2),
        ("layer_types", lambda config, rng: ["chunked_attention"] * config["num_hidden_layers"]),
        ("rope_parameters", {FULL: {"rope_type": "linear", "factor": 2.0}}),
        ("rope_parameters", {SLIDING: {"type": "linear", "factor": 2.0}}),
        ("rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("partial_rotary_factor", 0.5),
    ],
    "t5": [
        ("dense_act_fn", "mish"),
        ("is_causal", False),
        ("is_causal", None),
        ("hidden_size", 64),
        ("head_dim", 64),
        ("num_attention_heads", 64),
        ("num_hidden_layers", 64),
        ("relative_attention_num_buckets", 2),
    ],
    "vit": VISION_UNSUPPORTED,
    "deit": VISION_UNSUPPORTED,
    "distilbert": [
        ("activation", "mish"),
        ("tie_word_embeddings", False),
        ("hidden_size", 64),
        ("num_hidden_layers", 64),
    ],
    "mpnet": [
        ("hidden_act", "quick_gelu"),
        ("tie_word_embeddings", False),
        ("relative_attention_num_buckets", 16),
    ],
    "electra": BERT_UNSUPPORTED,
    "deberta-v2": [
        ("hidden_act", "quick_gelu"),
        ("pooler_hidden_act", "mish"),
        ("tie_word_embeddings", False),
        ("embedding_size", 8),
        ("pooler_hidden_size", 8),
        ("attention_head_size", 5),
        ("conv_kernel_size", 2),
        ("conv_groups", 2),
        ("pos_att_type", lambda config, rng: None if config["relative_attention"] else "c2p"),
    ],
    "bart": [
        ("activation_function", "mish"),
        ("decoder_attention_heads", 4),
        ("decoder_ffn_dim", 64),
        ("decoder_layers", 0),
        ("encoder_layerdrop", 0.1),
        ("decoder_layerdrop", 0.1),
        ("decoder_start_token_id", None),
        ("tie_word_embeddings", False),
        ("is_decoder", True),
        ("is_causal", False),
    ],
}


def sample_config(model_type, trial):
    """Return a random config.json. The trials cycle through the family's classes."""
    rng = random.Random(f"{model_type} {trial}")
    class_names = [
        head.class_name
        for head in get_families()[model_type].heads
        if (head.kind, head.module) != ("vision", "encoder")  # the vision test compares logits
        and head.class_name != "T5EncoderModel"  # the embedder's tests compare its vectors
    ]
    config = {"model_type": model_type, "architectures": [class_names[trial % len(class_names)]]}
    for key, values in (COMMON_VALUES | SUPPORTED_VALUES[model_type]).items():
        value = rng.choice(values)
        if value is not ABSENT:
            config[key] = value(config, rng) if callable(value) else value
    if config["architectures"][0].endswith("ForQuestionAnswering"):  # always has two outputs
        for key in ("id2label", "label2id", "num_labels"):
            config.pop(key, None)
    return config


def save_random_model(config, seed, corpus, directory):
    """Save random weights for `config`, beside the unnormalized config.json."""
    import transformers

    write_config(directory, config)
    torch.manual_seed(seed)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class(model_class.config_class.from_pretrained(directory))
    is_untied = False in (config.get("tie_word_embeddings"), config.get("scale_decoder_outputs"))
    if is_untied:  # T5's constructor ties the output layer regardless
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    if hasattr(model, "final_logits_bias") and seed % 2:
        model.final_logits_bias.normal_()
    save_huggingface_model(randomize_weights(model), directory, corpus)
    write_config(directory, config)
    return directory


def test_every_key_of_every_loadable_family_is_sampled():
    families = {name: family for name, family in get_families().items() if family.is_loadable}
    assert families.keys() == SUPPORTED_VALUES.keys()
    for model_type, family in families.items():
        sampled = {"model_type", "architectures", *COMMON_VALUES, *SUPPORTED_VALUES[model_type]}
        assert family.key_policies.keys() - sampled == set()


@pytest.mark.parametrize("trial", range(TRIALS_PER_FAMILY))
@pytest.mark.parametrize("model_type", [t for t in SUPPORTED_VALUES if t not in ("vit", "deit")])
def test_text_model_matches_transformers_after_loading_and_export(
    model_type, trial, corpus, tmp_path
):
    config = sample_config(model_type, trial)
    original = save_random_model(config, trial, corpus, tmp_path / "original")
    reference = load_reference_model(original)
    expected = compute_reference_outputs(reference)
    assert_outputs_match(compute_native_outputs(original), expected)

    export_huggingface(open_model(original), tmp_path / "exported")
    exported = load_reference_model(tmp_path / "exported")
    assert type(exported) is type(reference)
    assert exported.config.id2label == reference.config.id2label
    assert_outputs_match(compute_reference_outputs(exported), expected)
    assert_outputs_match(compute_native_outputs(tmp_path / "exported"), expected)


@pytest.mark.parametrize("trial", range(TRIALS_PER_FAMILY))
@pytest.mark.parametrize("model_type", ["vit", "deit"])
def test_vision_model_matches_transformers(model_type, trial, corpus, tmp_path):
    save_random_model(sample_config(model_type, trial), trial, corpus, tmp_path)
    reference = load_reference_model(tmp_path)
    size = reference.config.image_size
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(2, reference.config.num_channels, height, width)
    expected = reference(pixels).logits.detach()
    assert_outputs_match(compute_native_image_logits(tmp_path, pixels), expected)


@pytest.mark.parametrize("model_type", SUPPORTED_VALUES)
def test_unsupported_value_is_rejected_by_key(model_type, tmp_path):
    open_source = open_vision if model_type in ("vit", "deit") else open_model
    for trial, (key, value) in enumerate(COMMON_UNSUPPORTED + UNSUPPORTED_VALUES[model_type]):
        config = sample_config(model_type, trial)
        write_config(tmp_path, config | {key: value(config, None) if callable(value) else value})
        with pytest.raises(UserError, match=rf"in its config\.json, {key}\b"):
            open_source(str(tmp_path))
