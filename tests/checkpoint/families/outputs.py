"""The outputs of a saved model of any family and head, natively and in `transformers`."""

import json

import numpy as np
import torch

from megatron_ext.checkpoint import open_model
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.glm_batch import pack_glm_batch
from megatron_ext.data.packing import Packer
from megatron_ext.edge import module_shard_factory

# Other ids avoid special tokens. The longest sample exceeds every attention window in the tests.
END_ID = 3  # [SEP] ends each sample, since BART's classifier reads the end-of-sequence token
_rng = np.random.default_rng(0)
SAMPLES = [
    {
        "tokens": np.append(_rng.integers(5, 101, length - 1), END_ID),
        "decoder_tokens": _rng.integers(5, 101, length // 2),
    }
    for length in (23, 4)
]


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def write_config(directory, config):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))


def load_reference_model(directory):
    """Load the class that config.json names, and assert that it uses exactly the stored weights."""
    import transformers

    model_class = getattr(transformers, read_config(directory)["architectures"][0])
    model, report = model_class.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def compute_reference_outputs(model):
    """Return the first output of `model` for `SAMPLES`, with one row per token or per sample."""
    rows = []
    for sample in SAMPLES:
        inputs = {"input_ids": torch.tensor(sample["tokens"])[None]}
        if type(model).__name__.endswith("ForConditionalGeneration"):
            decoder_tokens = torch.tensor(sample["decoder_tokens"])[None]
            inputs |= {"decoder_input_ids": decoder_tokens, "use_cache": False}
        outputs = model(**inputs, return_dict=True)
        if type(model).__name__ == "ElectraForPreTraining":
            rows.append(outputs.logits[0])
            continue
        is_span = "start_logits" in outputs
        rows.append((torch.stack(outputs[:2], -1) if is_span else outputs[0]).flatten(0, -2))
    return torch.cat(rows)


@torch.no_grad()
def compute_native_outputs(directory, training=False):
    """Return the native counterpart of `compute_reference_outputs`."""
    source = open_model(directory)
    model = source.build().train(training)
    packer = Packer(max(len(sample["tokens"]) for sample in SAMPLES))
    if source.architecture.kind == "glm":
        row_count = sum(len(sample["decoder_tokens"]) for sample in SAMPLES)
        return model.logits(pack_glm_batch(SAMPLES, packer))[:row_count]
    batch = pack_bert_batch(SAMPLES, packer)
    hidden = model(batch)
    if source.architecture.kind == "classifier":
        return model.logits(hidden, batch)[: len(SAMPLES)]
    hidden = hidden[: sum(len(sample["tokens"]) for sample in SAMPLES)]
    if source.config.labels:
        return model.logits(hidden, batch)
    if "discriminator" in source.head_names:
        return model.discriminator(hidden)
    return model.compute_lm_logits(hidden) if "lm_head.bias" in source.weights else hidden


@torch.no_grad()
def compute_native_image_logits(directory, pixels):
    layer_count = 4 * read_config(directory)["num_hidden_layers"]
    (logits,) = module_shard_factory(directory, None, 1, layer_count, device="cpu")([pixels])
    return logits


def assert_outputs_match(actual, expected):
    """Assert a maximum error of 1e-4, relative to the largest output if that is above 1."""
    tolerance = 1e-4 * max(1.0, expected.abs().max().item())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
