"""Loading Hugging Face models: their outputs match `transformers`, and errors name the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.checkpoint import HEADS, open_model
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    HUGGINGFACE_SETTINGS,
    assert_logits_match,
    compute_huggingface_logits,
    compute_native_logits,
    create_huggingface_model,
    create_mixed_length_samples,
    save_huggingface_model,
)
from tests.helpers.ranks import run_on_ranks


@pytest.mark.parametrize("name", HUGGINGFACE_SETTINGS)
def test_logits_match_at_tensor_sizes_1_and_2(name, corpus, tmp_path):
    model = create_huggingface_model(name)
    samples = create_mixed_length_samples(HUGGINGFACE_SETTINGS[name].get("type_vocab_size", 2))
    save_huggingface_model(model, tmp_path, corpus)
    expected = compute_huggingface_logits(model, samples)
    assert_logits_match(compute_native_logits(tmp_path, samples), expected)
    for logits in run_on_ranks(2, compute_native_logits, tmp_path, samples, 2):
        assert_logits_match(logits, expected)


@pytest.mark.parametrize("file_format", ["shards", "zip", "before torch 1.6"])
def test_sharded_and_pickled_weight_files_load(file_format, corpus, tmp_path):
    model = create_huggingface_model("BertForPreTraining")
    samples = create_mixed_length_samples()
    save_huggingface_model(
        model, tmp_path, corpus, max_shard_size="30KB" if file_format == "shards" else "1GB"
    )
    if file_format != "shards":
        (tmp_path / "model.safetensors").unlink()
        path = tmp_path / "pytorch_model.bin"
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=file_format == "zip")
    assert not (tmp_path / "model.safetensors").exists()
    assert_logits_match(
        compute_native_logits(tmp_path, samples), compute_huggingface_logits(model, samples)
    )


def test_bare_encoder_builds_without_absent_heads(corpus, tmp_path):
    model = create_huggingface_model("BertModel")
    source = open_model(save_huggingface_model(model, tmp_path, corpus))
    encoder = source.build(dtype=torch.bfloat16, without=HEADS)
    assert torch.equal(encoder.words.weight, model.embeddings.word_embeddings.weight.bfloat16())
    assert {name for name, _ in encoder.named_children()} == {"words", "embeddings", "encoder"}
    assert source.build().state_dict().keys() == source.weights.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bert.encoder.layer.2.output.dense.bias": None}, "missing: encoder.blocks.2.mlp_down"),
        ({"bert.encoder.layer.1.attention.self.key.bias": None}, "missing: encoder.blocks.1.qkv"),
        ({"bert.adapter.weight": torch.ones(2)}, "unused: bert.adapter.weight"),
        ({"cls.predictions.bias": torch.ones(7)}, r"lm_head.bias is \[7\], not \[101\]"),
        ({"cls.predictions.decoder.weight": torch.ones(101, 32)}, "Untied"),
    ],
)
def test_mismatched_weight_is_rejected_by_name(change, message, corpus, tmp_path):
    save_huggingface_model(create_huggingface_model("BertForPreTraining"), tmp_path, corpus)
    path = tmp_path / "model.safetensors"
    weights = load_file(path) | change
    weights = {name: weight.clone() for name, weight in weights.items() if weight is not None}
    save_file(weights, path)
    with pytest.raises(UserError, match=message):
        open_model(tmp_path).build()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type gpt2"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "bert", "hidden_act": "mish"}, "mish"),
        ({"model_type": "roberta", "is_decoder": True}, "is_decoder"),
        ({"model_type": "modernbert", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "bert"}, "no model.safetensors"),
    ],
)
def test_unsupported_config_is_rejected_by_name(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)


def test_truncated_weight_file_is_rejected_by_path(corpus, tmp_path):
    save_huggingface_model(create_huggingface_model("BertModel"), tmp_path, corpus)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=str(path)):
        open_model(tmp_path)


@pytest.mark.parametrize("text", ["{", "[]", '{"model_type": "bert", "hidden_size": "wide"}'])
def test_malformed_config_is_rejected_by_path(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"Cannot read .*config\.json"):
        open_model(tmp_path)
