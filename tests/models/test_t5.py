"""Loading and exporting T5, against `transformers`."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.families.builtin import t5
from megatron_ext.checkpoint.families.weight_names import to_source_weights
from megatron_ext.cli.main import main
from megatron_ext.data.glm_batch import pack_glm_batch
from megatron_ext.data.packing import Packer
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.utils.errors import UserError
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import FLAN_T5, T5, assert_tensors_match, pretrain_glm, run_pretraining_job

PUBLISHED_MODELS = ["google-t5/t5-small", "google/flan-t5-small"]
PAIRS = [
    ("translate English to German: The river is wide.", "Der Fluss ist breit."),
    (
        "summarize: " + "The harbour froze in January and no ship left for weeks. " * 14,
        "Ice shut it.",
    ),
    ("Count.", " ".join(map(str, range(30)))),
]


def encode_samples(tokenizer):
    eos_id = tokenizer.eos_id or tokenizer.sep_id
    samples = []
    for source, target in map(tokenizer.encode, PAIRS):
        arrays = map(np.array, ([*source, eos_id], [0, *target], [*target, eos_id]))
        samples.append(
            dict(zip(["tokens", "decoder_tokens", "decoder_labels"], arrays, strict=True))
        )
    return samples


def run_reference_model(name, samples):
    """Return the `transformers` model, its logits at the targets, and its loss."""
    from transformers import T5ForConditionalGeneration

    def pad_field(key, padding_value):
        return pad_sequence([torch.tensor(sample[key]) for sample in samples], True, padding_value)

    model = T5ForConditionalGeneration.from_pretrained(name)
    tokens = pad_field("tokens", -1)
    labels = pad_field("decoder_labels", -100)
    output = model(tokens.clamp_min(0), tokens >= 0, pad_field("decoder_tokens", 0), labels=labels)
    return model, output.logits[labels >= 0], output.loss


def compute_native_logits(name, tensor_size):
    source = open_model(name)
    mesh = Mesh(ParallelConfig(tensor_model_parallel_size=tensor_size, device="cpu"))
    batch = pack_glm_batch(encode_samples(source.tokenizer), Packer())
    return source.build(mesh.get_stages(1)[0]).logits(batch)


def export_model(source, target):
    main(["convert-checkpoint", f"--load={source}", f"--save={target}", "--to=huggingface"])


@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_model_matches_logits_loss_and_gradients(name):
    source = open_model(name)
    native = source.build().requires_grad_()
    samples = encode_samples(source.tokenizer)
    reference, logits, expected = run_reference_model(name, samples)
    assert_tensors_match(run_on_ranks(2, compute_native_logits, name, 2)[0], logits, 1e-5)
    batch = pack_glm_batch(samples, Packer(512, 8))
    loss = native.losses(native(batch), batch)["decoder_loss"] / batch.counts["decoder_loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (loss + expected).backward()
    names = t5.T5.get_weight_names(native.config)
    reference_parameters = dict(reference.named_parameters())
    for native_name, parameter in native.named_parameters():
        for key, grad in to_source_weights(
            names, native_name, parameter.grad, native.config
        ).items():
            assert_tensors_match(grad, reference_parameters.pop(key).grad, 1e-4, key)
    assert not reference_parameters


@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_import_and_export_preserve_tensors(name, tmp_path):
    from huggingface_hub import hf_hub_download

    export_model(name, tmp_path)
    original = load_file(hf_hub_download(name, "model.safetensors"))
    exported = load_file(tmp_path / "model.safetensors")
    assert all(key.endswith(t5.T5.ignored_weights) for key in original.keys() ^ exported.keys())
    assert all(torch.equal(exported[key], original[key]) for key in exported)
    samples = encode_samples(open_model(tmp_path).tokenizer)
    assert torch.equal(
        run_reference_model(tmp_path, samples)[1], run_reference_model(name, samples)[1]
    )


@pytest.mark.parametrize(
    "flags", [f"{T5} --scale-logits --activation relu", FLAN_T5], ids=["t5", "flan"]
)
def test_natively_trained_t5_exports_reloads_and_continues_training(corpus, tmp_path, flags):
    first = run_pretraining_job(
        0, corpus, f"{flags} --init-method-std 0.1 --save {tmp_path}/run", pretrain_glm
    )
    export_model(tmp_path / "run", tmp_path / "out")
    reference, logits, _ = run_reference_model(
        tmp_path / "out", encode_samples(open_model(tmp_path / "out").tokenizer)
    )
    assert_tensors_match(compute_native_logits(tmp_path / "run", 1), logits, 1e-5)

    reference.save_pretrained(tmp_path / "out")  # in the installed release's format
    continuation_flags = (
        f"--objective span-corruption --pretrained-checkpoint {tmp_path}/out --lr 0"
    )
    second = run_pretraining_job(
        2, corpus, f"{continuation_flags} --tensor-model-parallel-size 2", pretrain_glm
    )
    assert second.column("loss", "valid")[0] == pytest.approx(first.column("loss", "valid")[-1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"model_type": "umt5"}, "umt5"), ({"model_type": "t5", "feed_forward_proj": "mish"}, "mish")],
)
def test_unsupported_variant_is_rejected_by_name(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)
