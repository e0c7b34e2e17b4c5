"""Opening registered names and other model sources, and the memory use of a shard."""

import random
import re
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch

from megatron_ext.checkpoint.formats.huggingface import fetch_model_files
from megatron_ext.edge import open_sharded
from megatron_ext.edge.shards.registry import MODELS
from megatron_ext.ops.device import configure_cpu_allocator
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    convert_checkpoint,
    create_huggingface_model,
    save_huggingface_model,
)
from tests.helpers.ranks import run_on_ranks
from tests.helpers.shards import assert_close, run_shards

BERT_BASE = "bert-base-uncased"
SENTENCES = ["Hi.", "Several small machines can serve one large model.", "", "Naïve café, 東京!"]
# The class and the block count of each registered transformer.
PUBLISHED_ARCHITECTURES = {
    "google/vit-base-patch16-224": ("ViTForImageClassification", 12),
    "google/vit-large-patch16-224": ("ViTForImageClassification", 24),
    "google/vit-huge-patch14-224-in21k": ("ViTModel", 32),
    BERT_BASE: ("BertForPreTraining", 12),
    "bert-large-uncased": ("BertForPreTraining", 24),
    "textattack/bert-base-uncased-CoLA": ("BertForSequenceClassification", 12),
    **{
        f"facebook/deit-{size}-distilled-patch16-224": ("DeiTForImageClassificationWithTeacher", 12)
        for size in ("base", "small", "tiny")
    },
}


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("torchvision/")])
@torch.no_grad()
def test_registered_name_with_random_weights_matches_transformers(name, tmp_path, monkeypatch):
    class_name, block_count = PUBLISHED_ARCHITECTURES[name]
    patch_size = 14 if "patch14" in name else 16
    reference = create_huggingface_model(
        class_name, num_hidden_layers=block_count, patch_size=patch_size
    )
    reference.save_pretrained(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr("megatron_ext.tokenization.hub._commits", {})
    model = open_sharded(name)
    assert MODELS[name] == (model.layer_count, "logits" if model.labels else "embedding")
    if model.modality == "text":
        tensors = model.create_random_input(2, 9)
        inputs = tensors[0].view(2, 9).long()
    else:
        inputs = torch.randn(2, 3, 224, 224)
        tensors = [inputs]
    if model.labels:
        expected = reference(inputs).logits
    else:
        expected = reference.base_model(inputs).pooler_output
    assert_close(run_shards(model, tensors, [13, 31]), expected)


def test_sentence_transformer_uses_its_pooling_and_maximum_length():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*SENTENCES, "long " * 400]
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    model = open_sharded(name)
    (batch,) = model.batches(texts)
    assert batch.truncated_count == 1
    assert_close(run_shards(model, batch.tensors, [22]), expected)


@pytest.mark.parametrize("class_name", ["BertForPreTraining", "RobertaForSequenceClassification"])
def test_native_checkpoint_matches_its_huggingface_source(class_name, corpus, tmp_path):
    save_huggingface_model(create_huggingface_model(class_name), tmp_path / "source", corpus)
    source_model = open_sharded(tmp_path / "source")
    native_model = open_sharded(
        convert_checkpoint(tmp_path / "source", tmp_path / "native", "native")
    )
    tensors = source_model.create_random_input(3, 7)
    assert native_model.labels == source_model.labels
    assert_close(run_shards(native_model, tensors, [6]), run_shards(source_model, tensors))


def test_unsupported_sources_are_rejected_with_a_reason(tmp_path):
    with pytest.raises(UserError, match=r"BERT-B\.npz is not a directory"):
        open_sharded(BERT_BASE, "BERT-B.npz")
    with pytest.raises(UserError, match="no model"):
        open_sharded(tmp_path)
    (tmp_path / "texts.csv").write_text("text\nA text.\n")
    with pytest.raises(UserError, match=r"texts\.csv.*pass the model's directory"):
        open_sharded(tmp_path / "texts.csv")
    for model_type in "swin", "albert":
        (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
        with pytest.raises(UserError, match=rf"{model_type}.*roberta.*image models: vit, deit"):
            open_sharded(tmp_path)


def test_image_model_hint_depends_on_the_exception_type_and_not_its_text(tmp_path):
    directory = tmp_path / "model_type"
    directory.mkdir()
    with pytest.raises(UserError, match="no model") as caught:
        open_sharded(directory)
    assert "image models" not in str(caught.value)


def read_peak_rss():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_load_peak_to_weight_ratio(directory, first_layer, last_layer):
    configure_cpu_allocator()
    initial_peak = read_peak_rss()
    model = open_sharded(directory)
    model.load_shard(first_layer, last_layer)
    weight_bytes = sum(model.compute_weight_bytes()[first_layer - 1 : last_layer])
    return (read_peak_rss() - initial_peak) / weight_bytes


def measure_peak_growth_after_warm_up(directory):
    configure_cpu_allocator()
    shard = open_sharded(directory).load_shard(29, 32)
    rng = random.Random(0)
    peaks = []
    for _ in range(100):
        lengths = torch.tensor([rng.randint(5, 15) for _ in range(6)])
        shard([torch.ones(int(lengths.sum()), 768), lengths])
        peaks.append(read_peak_rss())
    return peaks[-1] - peaks[20]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shard_peak_memory_is_close_to_its_weight_size():
    directory = fetch_model_files(BERT_BASE, ["config.json", "model.safetensors"])
    for layer_range in ((1, 24), (25, 48)):
        (ratio,) = run_on_ranks(0, measure_load_peak_to_weight_ratio, directory, *layer_range)
        assert 1 < ratio < 1.2
    assert run_on_ranks(0, measure_peak_growth_after_warm_up, directory)[0] < 8e6
