"""`GlmModel` against the `transformers` class that it exports to, and its attention masks."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.families.builtin.blenderbot import BLENDERBOT
from megatron_ext.checkpoint.families.weight_names import to_source_weights
from megatron_ext.cli.main import main
from megatron_ext.data.glm_batch import pack_glm_batch
from megatron_ext.data.packing import Packer
from megatron_ext.models import GlmModel, ModelConfig
from tests.helpers.runs import assert_tensors_match, pretrain_glm, run_pretraining_job


def generate_samples(seed):
    rng = np.random.default_rng(seed)
    return [
        {
            "tokens": rng.integers(5, 101, source),
            "decoder_tokens": rng.integers(5, 101, target),
            "decoder_labels": rng.integers(5, 101, target),
        }
        for source, target in [(32, 3), (1, 9), (7, 20), (19, 1)]
    ]


@pytest.fixture(scope="module")
def trained_directory(corpus, tmp_path_factory):
    """A directory with a training run in `run`, and its export in `exported`."""
    directory = tmp_path_factory.mktemp("glm")
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    architecture = "--num-layers 2 --decoder-num-layers 3 --init-method-std 0.3"
    flags = f"{architecture} {layout} --save {directory}/run"
    run_pretraining_job(4, corpus, flags, pretrain_glm)
    main(
        [
            "convert-checkpoint",
            f"--load={directory}/run",
            f"--save={directory}/exported",
            "--to=huggingface",
        ]
    )
    return directory


def test_logits_loss_and_gradients_match_the_exported_model(trained_directory):
    from transformers import AutoModelForSeq2SeqLM

    reference, info = AutoModelForSeq2SeqLM.from_pretrained(
        trained_directory / "exported", output_loading_info=True
    )
    assert not any(info.values()), info
    native = open_model(trained_directory / "run").build().requires_grad_()
    samples = generate_samples(0)

    def pad_field(name, padding_value):
        return pad_sequence([torch.tensor(sample[name]) for sample in samples], True, padding_value)

    tokens = pad_field("tokens", 0)
    labels = pad_field("decoder_labels", -100)
    expected = reference(tokens, tokens > 0, pad_field("decoder_tokens", 0), labels=labels)
    batch = pack_glm_batch(samples, Packer(32, 8))
    assert_tensors_match(native.logits(batch)[:33], expected.logits[labels >= 0], 1e-5)
    loss = native.losses(native(batch), batch)["decoder_loss"] / batch.counts["decoder_loss"]
    assert loss.item() == pytest.approx(expected.loss.item(), rel=1e-6)

    (loss + expected.loss).backward()
    expected_grads = {name: parameter.grad for name, parameter in reference.named_parameters()}
    encoder_positions = expected_grads["model.encoder.embed_positions.weight"]
    assert_tensors_match(native.embeddings.types.weight.grad[0], encoder_positions.sum(0))
    # Both native stacks share one position embedding, so its gradient is the sum.
    encoder_positions += expected_grads.pop("model.decoder.embed_positions.weight")
    max_grad = max(grad.abs().max() for grad in expected_grads.values())
    for name, parameter in native.named_parameters():
        if parameter.grad is not None:
            for key, grad in to_source_weights(
                BLENDERBOT.get_weight_names(native.config), name, parameter.grad, native.config
            ).items():
                assert (grad - expected_grads.pop(key)).abs().max() < 1e-5 * max_grad, key
    assert not expected_grads


def test_exported_model_generates_the_native_greedy_output(trained_directory):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(trained_directory / "exported")(
        "w3 w1 w4 w3 w1 w4", return_tensors="pt"
    )
    generated = AutoModelForSeq2SeqLM.from_pretrained(trained_directory / "exported").generate(
        **inputs, max_new_tokens=8
    )
    source = open_model(trained_directory / "run")
    native = source.build()
    target = [source.tokenizer.cls_id]
    while len(target) < 9 and target[-1] != source.tokenizer.sep_id:
        sample = {"tokens": inputs["input_ids"][0].numpy(), "decoder_tokens": np.array(target)}
        target.append(
            native.logits(pack_glm_batch([sample], Packer()))[len(target) - 1].argmax().item()
        )
    assert generated[0].tolist() == target


@pytest.mark.parametrize("training", [False, True])
def test_logits_are_independent_of_later_targets_and_other_samples(training):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": 32}
    model = GlmModel(ModelConfig(num_layers=2, decoder_num_layers=2, vocab_size=101, **shape))

    def compute_logits(samples):
        batch = pack_glm_batch(samples, Packer(32))
        batch.seed = torch.tensor(1)
        return model.train(training).logits(batch)[12:32]  # the third sample's

    samples = generate_samples(0)
    before = compute_logits(samples)
    assert torch.equal(
        compute_logits([*generate_samples(1)[:2], samples[2], generate_samples(1)[3]]), before
    )
    for position in range(20, 0, -1):
        samples[2]["decoder_tokens"][position - 1] = 1
        changed = (compute_logits(samples) != before).any(1)
        assert changed.nonzero()[0].item() == position - 1
    samples = generate_samples(0)
    samples[2]["tokens"][-1] = 1
    assert (compute_logits(samples) != before).any(1).all()


def test_precomputed_encoder_output_skips_the_encoder(trained_directory):
    model = open_model(trained_directory / "run").build()
    batch = pack_glm_batch(generate_samples(0), Packer(32))
    expected = model.logits(batch)
    encoded = model.encode(batch)
    del model.encoder
    assert torch.equal(model.logits(batch, encoded), expected)
