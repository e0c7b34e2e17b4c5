"""Tiny `transformers` models, and comparisons of their logits with native models."""

import shlex
from pathlib import Path

import numpy as np
import torch

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tokenization.loading import load_tokenizer
from tests.helpers.runs import assert_tensors_match

TENSOR_2 = "--tensor-model-parallel-size 2"
TENSOR_2_PIPELINE_2 = f"{TENSOR_2} --pipeline-model-parallel-size 2"

_SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 40,
}
_MODERNBERT_TOKEN_IDS = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
# The published DeBERTa architectures, with few enough buckets that short samples share them.
DEBERTA_V3 = {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
DEBERTA_V2 = DEBERTA_V3 | {"conv_kernel_size": 3, "conv_act": "gelu"}
HUGGINGFACE_SETTINGS = {
    "BertForPreTraining": {},
    "MegatronBertForPreTraining": {"hidden_act": "gelu_new"},
    "RobertaForMaskedLM": {"type_vocab_size": 1},
    "XLMRobertaForMaskedLM": {"hidden_act": "relu"},
    "ModernBertForMaskedLM": {"local_attention": 6, **_MODERNBERT_TOKEN_IDS},
}


def get_vocab_file(corpus):
    return Path(shlex.split(corpus)[-1])


def create_huggingface_model(name, **settings):
    """Create the class `name` with random biases and norms too, so that a swap is detected."""
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(
        model_class.config_class(**_SIZES | HUGGINGFACE_SETTINGS.get(name, {}) | settings)
    )
    return randomize_weights(model)


@torch.no_grad()
def randomize_weights(model):
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def save_huggingface_model(model, directory, corpus, **options):
    model.save_pretrained(directory, **options)
    load_tokenizer(TokenizerConfig(vocab_file=get_vocab_file(corpus))).save(directory)
    return directory


def create_mixed_length_samples(types=2):
    rng = np.random.default_rng(0)
    return [
        {"tokens": rng.integers(5, 101, n), "types": (np.arange(n) > n // 2) * (types > 1)}
        for n in (19, 3, 32, 8)
    ]


def pad_samples(samples, key, fill=0):
    rows = [torch.as_tensor(sample[key]).long() for sample in samples]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)


@torch.no_grad()
def compute_huggingface_logits(model, samples):
    """Return the logits of each non-padding token, then any sentence head's logits."""
    is_token = pad_samples(samples, "tokens", -1) >= 0
    inputs = {"input_ids": pad_samples(samples, "tokens", model.config.pad_token_id)}
    if hasattr(model.config, "type_vocab_size") and "types" in samples[0]:
        inputs["token_type_ids"] = pad_samples(samples, "types")
    tokens, *sentences = model(**inputs, attention_mask=is_token.long()).to_tuple()
    return [tokens[is_token], *sentences]


def compute_native_logits(name, samples, tensor_size=1, tokenizer=None, flags=None):
    """Like `compute_huggingface_logits`. With `tensor_size` > 1, every rank must call it."""
    stage = None
    if tensor_size > 1:
        mesh = Mesh(ParallelConfig(tensor_model_parallel_size=tensor_size, device="cpu"))
        (stage,) = mesh.get_stages(1)
    model = open_model(name, tokenizer, ModelOverrides(**flags or {})).build(stage)
    batch = pack_bert_batch(samples, Packer(max(len(sample["tokens"]) for sample in samples)))
    hidden = model(batch)
    logits = [model.compute_lm_logits(hidden)[: sum(len(sample["tokens"]) for sample in samples)]]
    if not model.config.bert_no_binary_head:
        logits.append(model.compute_sentence_logits(hidden[batch.first_rows[: len(samples)]]))
    return logits


def assert_logits_match(actual, expected, tolerance=1e-4):
    for actual_logits, expected_logits in zip(actual, expected, strict=True):
        assert_tensors_match(actual_logits, expected_logits, tolerance)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


def read_stored_weights(name, tokenizer=None):
    return {key: weight.read() for key, weight in open_model(name, tokenizer).weights.items()}


def convert_checkpoint(model, directory, to="huggingface"):
    main(["convert-checkpoint", "--load", str(model), "--save", str(directory), "--to", to])
    return directory
