"""Each family in sharded inference, embedding and generation, against `transformers`."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.checkpoint import open_model
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.edge import open_sharded
from megatron_ext.embedding import BertEmbedder, EmbedderConfig
from megatron_ext.generation import TextGenerator
from megatron_ext.utils.errors import UserError
from tests.checkpoint.families.cases import CASES, ENCODER_CASES, encode_inputs, save_case
from tests.checkpoint.families.outputs import (
    assert_outputs_match,
    compute_native_outputs,
    compute_reference_outputs,
    read_config,
    write_config,
)

TEXTS = [" ".join(f"w{(index * 7 + count) % 80}" for index in range(count)) for count in (30, 1, 9)]


@pytest.mark.parametrize("case", ENCODER_CASES)
@torch.no_grad()
def test_one_shard_per_layer_matches_transformers(case, corpus, tmp_path):
    model = save_case(case, "ForSequenceClassification", tmp_path, corpus, num_hidden_layers=2)
    sharded = open_sharded(tmp_path)
    (batch,) = sharded.batches(TEXTS)
    tensors = batch.tensors
    for layer in range(1, sharded.layer_count + 1):
        tensors = sharded.load_shard(layer, layer)(tensors)
    assert_outputs_match(tensors[0], model(**encode_inputs(model, tmp_path, TEXTS)).logits)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_embeddings_are_the_mean_of_the_encoder_states(case, corpus, tmp_path):
    model = save_case(case, "Model", tmp_path, corpus)
    inputs = encode_inputs(model, tmp_path, TEXTS)
    states = (model.encoder if case == "bart" else model)(**inputs).last_hidden_state
    mask = inputs["attention_mask"][..., None]
    embedder = BertEmbedder(EmbedderConfig(load=str(tmp_path), pooling="mean"))
    actual = torch.from_numpy(embedder.embed_text_dataset(TEXTS))
    assert_outputs_match(actual, (states * mask).sum(1) / mask.sum(1))


@torch.no_grad()
def test_deberta_matches_beyond_its_position_count_and_in_several_groups(corpus, tmp_path):
    settings = {"position_buckets": 256, "max_position_embeddings": 512, "num_hidden_layers": 1}
    reference = save_case("deberta-v3", "Model", tmp_path, corpus, **settings)
    rng = np.random.default_rng(0)
    samples = [{"tokens": rng.integers(5, 101, length)} for length in (530, 1, 400, 420, 8, 7)]
    expected = torch.cat([reference(torch.tensor(s["tokens"])[None])[0][0] for s in samples])
    actual = open_model(tmp_path).build()(pack_bert_batch(samples, Packer(530)))
    assert_outputs_match(actual[: len(expected)], expected)


@pytest.mark.parametrize(
    ("case", "class_suffix", "settings", "unused_names"),
    [
        (
            "deberta-v3",
            "Model",
            {},
            [
                "deberta.embeddings.position_embeddings.weight",
                "deberta.embeddings.word_embeddings._weight",
                "lm_predictions.lm_head.bias",
                "mask_predictions.dense.weight",
            ],
        ),
        (
            "electra",
            "ForPreTraining",
            {"embedding_size": 32},
            ["electra.embeddings_project.weight", "electra.embeddings_project.bias"],
        ),
        ("bart", "ForConditionalGeneration", {}, ["model.encoder.version"]),
    ],
)
def test_tensors_that_transformers_does_not_load_are_ignored(
    case, class_suffix, settings, unused_names, corpus, tmp_path
):
    model = save_case(case, class_suffix, tmp_path, corpus, **settings)
    prefix = f"{model.base_model_prefix}." if class_suffix == "Model" else ""
    path = tmp_path / "model.safetensors"
    tensors = {prefix + name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.ones(2) for name in unused_names}, path)
    assert_outputs_match(compute_native_outputs(tmp_path), compute_reference_outputs(model))


@pytest.mark.parametrize("has_generation_file", [True, False])
def test_bart_beam_search_matches_transformers(has_generation_file, corpus, tmp_path):
    from transformers import BartForConditionalGeneration, PreTrainedTokenizerFast

    save_case("bart", "ForConditionalGeneration", tmp_path, corpus)
    settings = {"num_beams": 3, "max_length": 12, "min_length": 6, "no_repeat_ngram_size": 2}
    path = tmp_path / "generation_config.json"
    if has_generation_file:
        settings["forced_bos_token_id"] = 2
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    else:  # as in the first releases
        path.unlink()
        settings["force_bos_token_to_be_generated"] = True
        write_config(tmp_path, read_config(tmp_path) | settings)
    model = BartForConditionalGeneration.from_pretrained(tmp_path)
    ids = model.generate(**encode_inputs(model, tmp_path, TEXTS))
    assert ids[:, 1].tolist() == [2] * len(TEXTS)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert all(expected)
    assert [result.text for result in TextGenerator(tmp_path).generate(TEXTS)] == expected


def test_bart_classifier_cannot_generate(corpus, tmp_path):
    save_case("bart", "ForSequenceClassification", tmp_path, corpus)
    with pytest.raises(UserError, match="cannot generate"):
        TextGenerator(tmp_path)


def test_mask_token_without_an_embedding_is_removed(corpus, tmp_path):
    """bart-large-cnn's last token, <mask>, is beyond its word embedding."""
    from transformers import BartTokenizer

    save_case("bart", "ForConditionalGeneration", tmp_path, corpus, vocab_size=6)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "<mask>"]
    BartTokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained(
        tmp_path
    )
    tokenizer = open_model(tmp_path).tokenizer
    assert (tokenizer.vocab_size, tokenizer.mask_id) == (6, None)
    assert tokenizer.encode(["ba"]) == [[5, 4]]


def test_deberta_tokenizer_loads_from_a_sentencepiece_model_alone(corpus, tmp_path):
    import sentencepiece
    from transformers import AutoTokenizer

    save_case("deberta-v3", "Model", tmp_path, corpus)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    pieces = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=tmp_path / "spm",
        vocab_size=18,
        minloglevel=2,
        **{f"{role}_id": index for index, role in enumerate(pieces)},
        **{f"{role}_piece": piece for role, piece in pieces.items()},
    )
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, add_special_tokens=False)["input_ids"]
    assert len(expected[0]) > 30
    assert open_model(tmp_path).tokenizer.encode(TEXTS) == expected


@torch.no_grad()
def test_bart_classifier_reads_the_last_end_token(corpus, tmp_path):
    reference = save_case("bart", "ForSequenceClassification", tmp_path, corpus, eos_token_id=9)
    tokens = np.array([[2, 9, 7, 9, 8, 3], [9, 5, 9, 6, 7, 3]])
    batch = pack_bert_batch([{"tokens": row} for row in tokens], Packer(6, multiple=16))
    model = open_model(tmp_path).build()
    actual = model.logits(model(batch), batch)[: len(tokens)]
    assert_outputs_match(actual, reference(torch.from_numpy(tokens)).logits)


def test_sentence_transformers_bart_is_rejected(corpus, tmp_path):
    save_case("bart", "Model", tmp_path, corpus)
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    with pytest.raises(UserError, match="pools the decoder's output"):
        open_model(tmp_path)
