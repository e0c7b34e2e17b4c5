"""Each model type and setting, compared with sentence-transformers or `transformers`."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.embedding import BertEmbedder, EmbedderConfig
from megatron_ext.utils.errors import UserError
from tests.helpers.embedding import (
    MAX_POSITIONS,
    assert_close,
    compute_cosine_similarities,
    compute_retro_vectors,
    create_texts,
    run_dump,
    save_model,
    write_corpus,
)
from tests.helpers.runs import pretrain_glm, run_pretraining_job

TEXTS = create_texts(40)
NATURAL_TEXTS = [
    "",
    "The river rose overnight, and by morning the lower fields were under water.",
    "  Die Brücke wurde 1911 gebaut; seit dem Frühjahr ist sie GESPERRT.\n",
    "这座桥建于一九一一年，今年春天开始封闭维修。" * 30,
    "Ferries now cross twice an hour 🙂, weather permitting. " * 120,
    " " * 6000 + "A late start.",
]
POOLING_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def embed_texts(model, texts, **settings):
    config = EmbedderConfig(load=str(model), **settings)
    return BertEmbedder(config, ParallelConfig(device="cpu")).embed_text_dataset(texts)


def open_sentence_transformer(model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu")


def save_sentence_model(model, directory, modules=("Normalize",), prompts=None, **pooling):
    """Copy `model` to `directory`, and add the files of a sentence-transformers model."""
    shutil.copytree(model, directory)
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in modules}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
            for i, (name, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 18, "do_lower_case": False},
        "config_sentence_transformers.json": prompts or {},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **pooling},
    }
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    return directory


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_models_match_sentence_transformers(name):
    expected = open_sentence_transformer(name).encode(NATURAL_TEXTS, batch_size=1)
    assert_close(embed_texts(name, NATURAL_TEXTS), expected, 1e-4)
    assert (
        compute_cosine_similarities(
            embed_texts(name, NATURAL_TEXTS[:3], bf16=True), expected[:3]
        ).min()
        >= 0.999
    )


def test_bert_base_matches_retro_pooling():
    name = "google-bert/bert-base-uncased"
    assert_close(
        embed_texts(name, NATURAL_TEXTS, seq_length=64),
        compute_retro_vectors(name, NATURAL_TEXTS, 64),
        1e-4,
    )


@pytest.mark.parametrize("embedder_type", ["megatron", "huggingface"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_sentence_transformers_settings_are_applied(model, tmp_path, embedder_type, include_prompt):
    prompts = {"prompts": {"query": "w1 w2 ", "passage": "w3 "}, "default_prompt_name": "query"}
    pooling = {"pooling_mode": POOLING_MODES, "include_prompt": include_prompt}
    sentence_model = save_sentence_model(model, tmp_path / "model", prompts=prompts, **pooling)
    for settings in [{}, {"prompt_name": "passage"}, {"prompt": "w9 w8 w7 "}, {"prompt": ""}]:
        actual = embed_texts(sentence_model, TEXTS, bert_embedder_type=embedder_type, **settings)
        assert_close(actual, open_sentence_transformer(sentence_model).encode(TEXTS, **settings))


def test_flags_override_model_settings(model, tmp_path):
    sentence_model = save_sentence_model(model, tmp_path / "model", pooling_mode="cls")
    expected = compute_retro_vectors(model, TEXTS)
    overridden = embed_texts(
        sentence_model, TEXTS, pooling="retro", no_normalize=True, seq_length=MAX_POSITIONS
    )
    assert_close(overridden, expected)
    normalized = torch.nn.functional.normalize(torch.from_numpy(expected))
    assert_close(embed_texts(model, TEXTS, normalize=True), normalized)
    prefixed = compute_retro_vectors(model, [f"w5 {text}" for text in TEXTS])
    assert_close(embed_texts(model, TEXTS, prompt="w5 "), prefixed)


@pytest.mark.parametrize("prompt", ["", "w1 w2 "])
def test_long_text_is_weighted_average_of_its_windows(model, capsys, prompt):
    words = create_texts(1, max_words=90)[0].split()
    stride = MAX_POSITIONS - 2 - len(prompt.split())
    parts = [words[start : start + stride] for start in range(0, len(words), stride)]
    assert len(parts) > 2
    window_vectors = compute_retro_vectors(
        model, [prompt + " ".join(part) for part in [["w4"], *parts]]
    )
    expected = np.average(window_vectors[1:], axis=0, weights=[len(part) for part in parts])
    vectors = embed_texts(model, ["w4", " ".join(words), "w4"], long_texts="windows", prompt=prompt)
    assert_close(vectors, [window_vectors[0], expected, window_vectors[0]])
    assert "1 text(s) over 24 tokens were embedded in windows" in capsys.readouterr().out


@pytest.mark.parametrize(
    "class_name, embedder_type, max_length, settings",
    [
        ("BertForSequenceClassification", "megatron", MAX_POSITIONS, {}),
        ("RobertaForMaskedLM", "megatron", MAX_POSITIONS - 1, {"pad_token_id": 0}),
        ("MegatronBertForPreTraining", "megatron", MAX_POSITIONS, {}),
        ("AlbertModel", "huggingface", MAX_POSITIONS, {}),
        ("RobertaForMaskedLM", "huggingface", MAX_POSITIONS - 1, {"pad_token_id": 0}),
    ],
)
def test_other_families_and_heads_match_transformers(
    tmp_path, class_name, embedder_type, max_length, settings
):
    model = save_model(tmp_path, class_name, **settings)
    vectors = embed_texts(model, TEXTS, bert_embedder_type=embedder_type)
    assert_close(vectors, compute_retro_vectors(model, TEXTS, max_length))


def test_glm_encoder_matches_in_every_layout(corpus, tmp_path):
    run = tmp_path / "run"
    texts = [f"w{n} w7 w{n + 1}" + " w2" * n for n in range(20)]
    run_pretraining_job(0, corpus, f"--num-layers 2 --train-iters 2 --save {run}", pretrain_glm)
    source = open_model(run)
    full_model = source.build()
    expected = []
    for text in texts:
        sample = {"tokens": source.tokenizer.backend.encode(text).ids}
        hidden = full_model.encode(pack_bert_batch([sample], Packer(32)))
        expected.append(hidden[1 : len(sample["tokens"]) - 1].mean(0))
    path = write_corpus(tmp_path / "texts.jsonl", texts)
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    assert_close(run_dump(run, path, tmp_path / "one"), torch.stack(expected))
    assert_close(
        run_dump(run, path, tmp_path / "four", layout, world_size=4), torch.stack(expected)
    )


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"seq_length": 25}, "--seq-length 25 is beyond the 24 positions"),
        ({"seq_length": 3, "prompt": "w1"}, "--seq-length 3 must be greater than 3"),
        ({"prompt_name": "query"}, "defines no prompts"),
        ({"bf16": True, "fp16": True}, "only one of --bf16 and --fp16"),
    ],
)
def test_invalid_settings_are_rejected_by_name(model, settings, message):
    with pytest.raises(UserError, match=message):
        embed_texts(model, TEXTS, **settings)


def test_unsupported_or_corrupt_models_are_rejected(model, tmp_path):
    with pytest.raises(UserError, match=r"module\(s\) CNN"):
        embed_texts(save_sentence_model(model, tmp_path / "cnn", modules=["CNN"]), TEXTS)
    with pytest.raises(UserError, match="add --bert-embedder-type huggingface"):
        embed_texts(save_model(tmp_path / "albert", "AlbertModel"), TEXTS)
    with pytest.raises(UserError, match="holds no model"):
        embed_texts(tmp_path, TEXTS)
    with pytest.raises(UserError, match="remove --bert-embedder-type huggingface"):
        embed_texts(tmp_path, TEXTS, bert_embedder_type="huggingface")

    file = shutil.copytree(model, tmp_path / "broken") / "model.safetensors"
    weights = load_file(file)
    name = "embeddings.LayerNorm.bias"
    save_file(weights | {name: weights[name] * torch.nan}, file)
    with pytest.raises(UserError, match="row 1 is not finite"):
        embed_texts(file.parent, ["", "w1"])
    save_file({key: weight for key, weight in weights.items() if key != name}, file)
    with pytest.raises(UserError, match=f"lacks the weight {name}"):
        embed_texts(file.parent, TEXTS, bert_embedder_type="huggingface")
