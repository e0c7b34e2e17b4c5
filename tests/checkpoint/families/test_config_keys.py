"""Each family's key policies against the installed `transformers`, and its stored head type."""

import dataclasses
import importlib
import inspect
import re
from dataclasses import replace

import pytest
import torch

from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.export import build_huggingface_config
from megatron_ext.checkpoint.families import Computed, Implemented, get_families
from megatron_ext.models import ModelConfig
from megatron_ext.utils.errors import UserError
from tests.checkpoint.families.outputs import (
    assert_outputs_match,
    compute_native_outputs,
    compute_reference_outputs,
    load_reference_model,
    read_config,
    write_config,
)
from tests.helpers.checkpoints import (
    convert_checkpoint,
    create_huggingface_model,
    save_huggingface_model,
)

MODEL_TYPES = [*get_families(), "ernie"]


def find_transformers_keys(model_type):
    """Return the keys that the config class accepts, and those that its modelling code reads."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = {field.name for field in dataclasses.fields(config_class)}
    keys |= config_class.attribute_map.keys()
    keys |= {name for name, value in vars(config_class).items() if isinstance(value, property)}
    config_source = inspect.getsource(config_class)
    config_source += inspect.getsource(transformers.PreTrainedConfig.__post_init__)
    keys |= set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', config_source))
    module_name = config_class.__module__.replace(".configuration_", ".modeling_")
    modeling_source = inspect.getsource(importlib.import_module(module_name))
    keys |= set(re.findall(r"\bconfig\.(\w+)\b(?!\()", modeling_source))
    keys |= set(re.findall(r'(?:get|has)attr\(\s*(?:\w+\.)?config, "(\w+)"', modeling_source))
    if "rope_parameters" not in keys:  # the base class reads these for rotary models only
        keys -= {"rope_scaling", "rope_theta"}
    return {key for key in keys if not key.startswith("_")}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_key_that_transformers_reads_has_a_policy(model_type, ernie_family):
    keys = find_transformers_keys(model_type)
    assert {"architectures", "num_labels", "attn_implementation"} < keys
    assert keys - get_families()[model_type].key_policies.keys() == set()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_defaults_match_transformers(model_type, ernie_family):
    import transformers

    fields = dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    policies = get_families()[model_type].key_policies
    expected = {
        field.name: field.default
        for field in fields
        if isinstance(policies[field.name], Implemented | Computed)
    }
    assert len(expected) > 5
    assert {key: policies[key].default for key in expected} == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert", "num_attention_heads": 7}, "num_attention_heads 7 .* hidden_size"),
        ({"model_type": "t5", "dropout_rate": 1.5}, "dropout_rate 1.5"),
        ({"model_type": "blenderbot"}, "model_type blenderbot, which is not supported"),
        ({"hidden_size": 8}, "has no model_type"),
    ],
)
def test_invalid_config_error_names_keys_instead_of_flags(config, message, tmp_path):
    write_config(tmp_path, config)
    with pytest.raises(UserError, match=message) as error:
        open_model(tmp_path)
    assert " --" not in str(error.value)


def test_modernbert_sliding_window_overrides_local_attention(corpus, tmp_path):
    model = create_huggingface_model("ModernBertForMaskedLM", local_attention=128)
    directory = save_huggingface_model(model, tmp_path, corpus)
    write_config(directory, read_config(directory) | {"sliding_window": 2})
    expected = compute_reference_outputs(load_reference_model(directory))
    assert (expected - compute_reference_outputs(model)).abs().max() > 0.1
    assert_outputs_match(compute_native_outputs(directory), expected)


def test_t5_dense_act_fn_overrides_feed_forward_proj(corpus, tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=101, d_model=16, d_kv=4, d_ff=24, num_layers=2, feed_forward_proj="gated-gelu"
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    directory = save_huggingface_model(model, tmp_path / "original", corpus)
    write_config(directory, read_config(directory) | {"dense_act_fn": "relu"})
    expected = compute_reference_outputs(load_reference_model(directory))
    assert (expected - compute_reference_outputs(model)).abs().max() > 1e-2
    assert_outputs_match(compute_native_outputs(directory), expected)
    exported = load_reference_model(convert_checkpoint(directory, tmp_path / "exported"))
    assert_outputs_match(compute_reference_outputs(exported), expected)


def test_legacy_bert_without_model_type_loads_and_exports(corpus, tmp_path):
    model = create_huggingface_model("BertForMaskedLM")
    directory = save_huggingface_model(model, tmp_path / "original", corpus)
    (directory / "model.safetensors").unlink()
    legacy_weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    torch.save(legacy_weights, directory / "pytorch_model.bin")
    suffixes = ("_size", "_layers", "_heads", "_prob", "_act", "_range", "position_embeddings")
    config = {key: value for key, value in read_config(directory).items() if key.endswith(suffixes)}
    write_config(directory, config)
    expected = compute_reference_outputs(model)
    assert_outputs_match(compute_native_outputs(directory), expected)
    exported = load_reference_model(convert_checkpoint(directory, tmp_path / "exported"))
    assert_outputs_match(compute_reference_outputs(exported), expected)


def test_roberta_without_model_type_needs_architectures(corpus, tmp_path):
    model = create_huggingface_model("RobertaModel", type_vocab_size=1)
    config = read_config(save_huggingface_model(model, tmp_path, corpus))
    del config["model_type"]
    write_config(tmp_path, config)
    assert_outputs_match(compute_native_outputs(tmp_path), compute_reference_outputs(model))
    del config["architectures"]  # its weights would fit BERT, at other positions
    write_config(tmp_path, config)
    with pytest.raises(UserError, match="has no model_type"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("class_name", "expected_head"),
    [
        ("BertForPreTraining", "bert"),
        ("MegatronBertForPreTraining", "bert"),
        ("RobertaForMaskedLM", "roberta"),
        ("XLMRobertaForMaskedLM", "roberta"),
        ("ModernBertForMaskedLM", "modernbert"),
    ],
)
def test_checkpoint_stores_the_classifier_head_of_the_family(
    class_name, expected_head, corpus, tmp_path
):
    original = save_huggingface_model(create_huggingface_model(class_name), tmp_path / "a", corpus)
    config = open_model(convert_checkpoint(original, tmp_path / "b", "native")).config
    assert config.classifier_head == expected_head
    assert (
        replace(config, position_offset=3, skip_first_norm=False).classifier_head == expected_head
    )


@pytest.mark.parametrize(
    ("fields", "expected_head"),
    [({}, "bert"), ({"position_offset": 2}, "roberta"), ({"skip_first_norm": True}, "modernbert")],
)
def test_new_model_defaults_to_the_head_that_it_can_export(fields, expected_head):
    sizes = {"num_layers": 1, "hidden_size": 4, "num_attention_heads": 1, "vocab_size": 8}
    config = ModelConfig(max_position_embeddings=8, **sizes, **fields)
    assert config.classifier_head == expected_head


@pytest.mark.parametrize("fields", [{"classifier_head": "roberta"}, {"classifier_pooling": "mean"}])
def test_export_rejects_a_classifier_head_that_the_family_lacks(fields, corpus, tmp_path):
    model = create_huggingface_model("BertForSequenceClassification")
    source = open_model(save_huggingface_model(model, tmp_path, corpus))
    architecture = replace(source.architecture, config=replace(source.config, **fields))
    with pytest.raises(UserError, match=f"nearest family, bert, has {next(iter(fields))}"):
        build_huggingface_config(architecture, source.tokenizer)
