"""Shards of text encoders, against `transformers`."""

from dataclasses import replace

import pytest
import torch
import transformers

from megatron_ext.base.model_config import LowRankProjection
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.edge import module_shard_factory, open_sharded
from megatron_ext.edge.shards.text import ShardedEncoder
from megatron_ext.models import ClassifierModel
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    HUGGINGFACE_SETTINGS,
    create_huggingface_model,
    randomize_weights,
    save_huggingface_model,
)
from tests.helpers.shards import (
    assert_close,
    assert_every_partition_matches,
    assert_shards_hold_only_their_weights,
    run_shards,
)

TEXTS = [" ".join(f"w{(7 * i + n) % 80}" for i in range(n)) for n in (17, 1, 30, 0, 6, 6)]
MODERNBERT = HUGGINGFACE_SETTINGS["ModernBertForMaskedLM"] | {"global_attn_every_n_layers": 2}
LABELS = {"id2label": {0: "bad", 1: "Fair", 2: "good"}}
CASES = {  # The class name, its config settings, and the output to compare.
    "bert": ("BertModel", {}, "pooler_output"),
    "bert-pretraining": ("BertForPreTraining", {}, "pooler_output"),
    "bert-classifier": ("BertForSequenceClassification", LABELS, "logits"),
    "megatron": ("MegatronBertModel", {}, "pooler_output"),
    "megatron-regression": ("MegatronBertForSequenceClassification", {"num_labels": 1}, "logits"),
    "roberta": ("RobertaForMaskedLM", {}, "mean"),
    "xlm-roberta-classifier": ("XLMRobertaForSequenceClassification", LABELS, "logits"),
    "modernbert": ("ModernBertModel", MODERNBERT, "mean"),
    "modernbert-cls": ("ModernBertForSequenceClassification", MODERNBERT | LABELS, "logits"),
    "modernbert-mean": (
        "ModernBertForSequenceClassification",
        MODERNBERT | {"classifier_pooling": "mean"},
        "logits",
    ),
}


def save_and_open_model(case, directory, corpus):
    """Return the `transformers` model of `case`, and its sharded counterpart."""
    class_name, settings, _ = CASES[case]
    reference = create_huggingface_model(class_name, num_hidden_layers=2, **settings)
    return reference, open_sharded(save_huggingface_model(reference, directory, corpus))


@torch.no_grad()
def compute_reference_output(reference, directory, output_name, *texts, **tokenizer_options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(*texts, padding=True, return_tensors="pt", **tokenizer_options)
    if getattr(reference.config, "type_vocab_size", 0) < 2:
        inputs.pop("token_type_ids", None)
    if output_name == "logits":
        return reference(**inputs).logits
    outputs = reference.base_model(**inputs)
    if output_name != "mean":
        return outputs[output_name]
    mask = inputs["attention_mask"][..., None]
    return (outputs.last_hidden_state * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize("case", CASES)
def test_every_partition_matches_transformers(case, corpus, tmp_path):
    reference, model = save_and_open_model(case, tmp_path, corpus)
    *_, output_name = CASES[case]
    (batch,) = model.batches(TEXTS)
    assert model.layer_count == 8
    assert (model.labels is None) == (output_name != "logits")
    expected = compute_reference_output(reference, tmp_path, output_name, TEXTS)
    assert_every_partition_matches(model, batch.tensors, expected)
    assert_shards_hold_only_their_weights(model)


def test_every_partition_of_t5_encoder_matches_transformers(corpus, tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=101, feed_forward_proj="gated-gelu", **sizes)
    reference = randomize_weights(transformers.T5ForConditionalGeneration(config))
    model = open_sharded(save_huggingface_model(reference, tmp_path, corpus))
    (batch,) = model.batches(TEXTS)
    expected = compute_reference_output(reference.encoder, tmp_path, "mean", TEXTS)
    assert_every_partition_matches(model, batch.tensors, expected)
    assert_shards_hold_only_their_weights(model)


@pytest.mark.parametrize("case", ["bert-classifier", "xlm-roberta-classifier"])
def test_truncated_text_pairs_match_transformers(case, corpus, tmp_path):
    reference, model = save_and_open_model(case, tmp_path, corpus)
    first_texts = TEXTS[:3]
    second_texts = [TEXTS[2], TEXTS[4], TEXTS[4]]
    (batch,) = model.batches(zip(first_texts, second_texts, strict=True), seq_length=20)
    expected = compute_reference_output(
        reference, tmp_path, "logits", first_texts, second_texts, truncation=True, max_length=20
    )
    assert_close(run_shards(model, batch.tensors, [3]), expected)
    assert batch.truncated_count == 2
    with pytest.raises(UserError, match=r"--seq-length.41"):
        list(model.batches(TEXTS, seq_length=41))


@pytest.mark.parametrize("method", ["svd", "bottleneck"])
@pytest.mark.parametrize("layer", [1, 2])
@torch.no_grad()
def test_every_partition_with_low_rank_projection_matches_unsharded_model(
    method, layer, corpus, tmp_path
):
    source = save_and_open_model("bert-classifier", tmp_path, corpus)[1].source
    config = replace(source.config, cut=LowRankProjection(method, layer, 8))
    reference = randomize_weights(ClassifierModel(config))
    weights = {
        name: LazyTensor.from_tensor(weight.data) for name, weight in reference.named_parameters()
    }
    architecture = replace(source.architecture, config=config)
    model = ShardedEncoder(replace(source, architecture=architecture, weights=weights))
    samples, _ = encode_texts(source.tokenizer, [[text] for text in TEXTS], 40)
    packed_batch = pack_bert_batch(samples, Packer())
    expected = reference.logits(reference(packed_batch), packed_batch)[: len(TEXTS)]
    (batch,) = model.batches(TEXTS)
    assert_every_partition_matches(model, batch.tensors, expected)


@pytest.mark.parametrize("case", ["bert", "megatron"])
def test_activation_shapes_between_layers_follow_pipeedge(case, corpus, tmp_path):
    _, model = save_and_open_model(case, tmp_path, corpus)
    (batch,) = model.batches(TEXTS)
    tensors = batch.tensors
    shapes = []
    for layer in range(1, 8):
        tensors = module_shard_factory(tmp_path, None, layer, layer, layer - 1, "cpu")(tensors)
        shapes.append([tuple(tensor.shape) for tensor in tensors if tensor.is_floating_point()])
    # The last block computes only the first token of each text.
    for row_count, block_shapes in ((batch.token_count, shapes[:4]), (len(TEXTS), shapes[4:])):
        hidden = (row_count, 32)
        intermediate = (row_count, 48)
        expected = [[hidden, hidden], [hidden], [intermediate, hidden], [hidden]]
        assert block_shapes == expected[: len(block_shapes)]


@pytest.mark.parametrize("size", [1, 4])
def test_shards_are_reusable_across_varying_batch_sizes(size, corpus, tmp_path):
    reference, model = save_and_open_model("bert-classifier", tmp_path, corpus)
    first_shard = model.load_shard(1, 3)
    second_shard = model.load_shard(4, 8)
    batches = list(model.batches(TEXTS * 20, size, max_tokens=24))
    assert all(b.size <= size and (b.token_count <= 24 or b.size == 1) for b in batches)
    outputs = torch.cat([second_shard(first_shard(batch.tensors))[0] for batch in batches])
    assert_close(outputs, compute_reference_output(reference, tmp_path, "logits", TEXTS * 20))


@pytest.mark.parametrize(("first_layer", "last_layer"), [(0, 4), (5, 4), (1, 9)])
def test_invalid_layer_range_is_rejected(first_layer, last_layer, corpus, tmp_path):
    _, model = save_and_open_model("bert", tmp_path, corpus)
    with pytest.raises(UserError, match=f"no layers {first_layer} to {last_layer}.*1 to 8"):
        model.load_shard(first_layer, last_layer)


def test_multiple_choice_head_is_rejected(corpus, tmp_path):
    save_huggingface_model(create_huggingface_model("BertForMultipleChoice"), tmp_path, corpus)
    with pytest.raises(UserError, match=r"The head of .* is not supported"):
        open_sharded(tmp_path)


def test_fingerprint_depends_on_weights_and_not_on_path(corpus, tmp_path):
    reference, model = save_and_open_model("bert-classifier", tmp_path / "original", corpus)

    def compute_fingerprint(name):
        return open_sharded(save_huggingface_model(reference, tmp_path / name, corpus)).fingerprint

    assert compute_fingerprint("copy") == model.fingerprint
    reference.classifier.weight.data += 0.01
    head_fingerprint = compute_fingerprint("head")
    reference.bert.encoder.layer[-1].attention.self.query.weight.data += 0.01
    assert len({model.fingerprint, head_fingerprint, compute_fingerprint("query")}) == 3


def test_bfloat16_shards_return_float32_outputs(corpus, tmp_path):
    _, model = save_and_open_model("modernbert-mean", tmp_path, corpus)
    tensors = model.create_random_input(3, 11)
    output = run_shards(model, tensors, [3], dtype=torch.bfloat16)
    torch.testing.assert_close(output, run_shards(model, tensors), atol=0.2, rtol=0)
