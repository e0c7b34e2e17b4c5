"""Published models, fetched from the Hugging Face hub."""

import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from megatron_ext.checkpoint import open_model
from tests.helpers.checkpoints import (
    assert_identical,
    assert_logits_match,
    compute_huggingface_logits,
    compute_native_logits,
    convert_checkpoint,
)
from tests.helpers.ranks import run_on_ranks

_SENTENCE = "The ferry left the harbour at dawn, and by noon the islands had sunk behind the haze. "
# The third text is longer than ModernBERT's attention window.
TEXTS = [
    "Paris is the capital of France.",
    "Yes.",
    _SENTENCE * 4,
    "Naïve cafés don't serve 2,000 teas!",
]


@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"],
)
def test_logits_match_and_export_preserves_tensors(name, tmp_path):
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    samples = [{"tokens": ids} for ids in tokenizer(TEXTS)["input_ids"]]
    expected = compute_huggingface_logits(AutoModelForMaskedLM.from_pretrained(name), samples)
    assert_logits_match(compute_native_logits(name, samples)[:1], expected)
    assert_logits_match(run_on_ranks(2, compute_native_logits, name, samples, 2)[1][:1], expected)

    exported = convert_checkpoint(name, tmp_path)
    original = {
        key.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items()
        if not key.endswith("position_ids")
    }
    assert_identical(load_file(exported / "model.safetensors"), original)
    masked = [f"{text} {tokenizer.mask_token}." for text in TEXTS]
    assert AutoTokenizer.from_pretrained(exported)(masked, TEXTS) == tokenizer(masked, TEXTS)
    (exported / "model.safetensors").unlink()


def test_sentence_transformers_pooling_settings_are_read():
    settings = open_model("sentence-transformers/all-MiniLM-L6-v2").sentence_settings
    assert (settings.pooling, settings.normalize, settings.max_length) == (("mean",), True, 256)
