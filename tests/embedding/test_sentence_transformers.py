"""Module layouts and config keys, compared with the installed sentence-transformers."""

import inspect
import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint.formats import huggingface
from megatron_ext.checkpoint.formats.sentence_transformers import (
    MODEL_KEY_POLICIES,
    MODULE_KEY_POLICIES,
    TRANSFORMER_CONFIG_NAMES,
)
from megatron_ext.cli.main import main
from megatron_ext.embedding import BertEmbedder, EmbedderConfig, Embeddings, open_query_embedder
from megatron_ext.utils.errors import UserError
from tests.helpers.embedding import (
    VOCABULARY,
    assert_close,
    create_texts,
    run_dump,
    save_model,
    write_corpus,
)

TEXTS = create_texts(12)
OUTPUT_MODULES = {
    "labse": lambda: [modules.Dense(32, 16), modules.Normalize()],
    "stacked": lambda: [
        modules.Dense(32, 24, bias=False, activation_function=nn.Identity()),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Dense(24, 8, activation_function=nn.GELU()),
    ],
    "residual": lambda: [
        modules.Dense(32, 32, use_residual=True),
        modules.Dense(32, 8, use_residual=True),
    ],
    "normalized first": lambda: [modules.Normalize(), modules.Dense(32, 8)],
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("encoder"))


def save_sentence_model(encoder, directory, kind="labse", seed=0, safe_serialization=True):
    """Save a model with the library itself. Its output modules have random weights."""
    torch.manual_seed(seed)
    output_modules = OUTPUT_MODULES[kind]()
    for parameter in nn.ModuleList(output_modules).parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    all_modules = [modules.Transformer(str(encoder)), modules.Pooling(32), *output_modules]
    model = SentenceTransformer(modules=all_modules, device="cpu")
    model.save(str(directory), create_model_card=False, safe_serialization=safe_serialization)
    return directory


@pytest.fixture(scope="module")
def dense_model(encoder, tmp_path_factory):
    return save_sentence_model(encoder, tmp_path_factory.mktemp("dense"))


@pytest.fixture
def model(dense_model, tmp_path):
    """A writable copy of `dense_model`."""
    return shutil.copytree(dense_model, tmp_path / "model")


def update_json(path, values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def update_module(model, index, **values):
    entries = json.loads((model / "modules.json").read_text())
    entries[index] |= values
    (model / "modules.json").write_text(json.dumps(entries))


def embed_texts(model, texts=TEXTS, **settings):
    config = EmbedderConfig(load=str(model), **settings)
    return BertEmbedder(config, ParallelConfig(device="cpu")).embed_text_dataset(texts)


def encode_texts(model, texts=TEXTS, **arguments):
    return SentenceTransformer(str(model), device="cpu").encode(texts, **arguments)


def convert_checkpoint(model, output, target="huggingface"):
    main(["convert-checkpoint", "--load", str(model), "--save", str(output), "--to", target])
    return output


@pytest.mark.parametrize("name", MODULE_KEY_POLICIES)
def test_every_module_argument_has_a_policy(name):
    module_class = getattr(modules, name)
    arguments = inspect.signature(module_class.__init__).parameters.keys()
    library_keys = {*arguments, *module_class.config_keys, *module_class.config_key_renames}
    assert library_keys - {"self", "model_name_or_path"} <= MODULE_KEY_POLICIES[name].keys()


def test_every_model_key_and_legacy_name_is_known(dense_model):
    model = SentenceTransformer(str(dense_model), device="cpu", truncate_dim=4)
    assert model._get_model_config().keys() <= MODEL_KEY_POLICIES.keys()
    legacy_pooling_keys = inspect.getmodule(modules.Pooling)._LEGACY_POOLING_MODE_KWARGS
    assert legacy_pooling_keys.keys() <= MODULE_KEY_POLICIES["Pooling"].keys()
    source = inspect.getsource(modules.Transformer.load_config)
    names = [word for word in source.split('"') if word.endswith("_config.json")]
    assert tuple(dict.fromkeys(names)) == TRANSFORMER_CONFIG_NAMES


@pytest.mark.parametrize("kind", OUTPUT_MODULES)
def test_output_modules_match_and_survive_conversion(encoder, tmp_path, kind):
    model = save_sentence_model(encoder, tmp_path / "model", kind)
    expected = encode_texts(model)
    assert_close(embed_texts(model), expected)
    native = convert_checkpoint(model, tmp_path / "native", "native")
    shutil.rmtree(model)
    assert_close(embed_texts(native), expected)
    assert_close(encode_texts(convert_checkpoint(native, tmp_path / "export")), expected)


@pytest.mark.parametrize("embedder_type", ["megatron", "huggingface"])
def test_old_layout_with_transformer_in_subdirectory(encoder, tmp_path, monkeypatch, embedder_type):
    model = save_sentence_model(encoder, tmp_path / "model", safe_serialization=False)
    assert (model / "2_Dense/pytorch_model.bin").exists()
    for path in list(model.iterdir()):
        if path.is_file() and path.name != "modules.json":
            path.unlink()
    shutil.copytree(encoder, model / "0_Transformer")
    (model / "0_Transformer/sentence_roberta_config.json").write_text('{"max_seq_length": 9}')
    if embedder_type == "megatron":  # some releases wrote this file, and some wrote none
        (model / "config.json").write_text('{"__version__": "1.0.4"}')
    update_module(model, 0, path="0_Transformer", type="sentence_transformers.models.Transformer")
    (model / "heads").mkdir()
    (model / "2_Dense").rename(model / "heads/dense")
    update_module(model, 2, path="heads/dense", type="sentence_transformers.models.Dense")
    expected = encode_texts(model)
    assert_close(embed_texts(model, bert_embedder_type=embedder_type), expected)
    assert_close(encode_texts(convert_checkpoint(model, tmp_path / "export")), expected)

    def download_snapshot(name, patterns, shows_progress=False):
        """Copy only the requested files, as the hub client does."""
        for path in model.rglob("*.*"):
            relative_path = path.relative_to(model)
            if any(fnmatch(str(relative_path), pattern) for pattern in patterns):
                (snapshot / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot / relative_path)
        return snapshot

    snapshot = tmp_path / "snapshot"
    monkeypatch.setattr(huggingface, "download_snapshot", download_snapshot)
    assert_close(embed_texts("team/model", bert_embedder_type=embedder_type), expected)


@pytest.mark.parametrize(
    ("file_name", "values"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 5}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("sentence_bert_config.json", {"max_seq_length": 6}),
        (
            "sentence_bert_config.json",
            {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 7}},
        ),
        ("tokenizer_config.json", {"model_max_length": 8}),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Sigmoid", "unknown": 1}),
    ],
    ids=str,
)
def test_setting_changes_the_vectors_as_in_the_library(dense_model, model, file_name, values):
    update_json(model / file_name, values)
    actual = embed_texts(model)
    assert_close(actual, encode_texts(model))
    assert actual.tolist() != embed_texts(dense_model).tolist()
    assert_close(embed_texts(model, normalize=True), encode_texts(model, normalize_embeddings=True))


def test_do_lower_case_matches_the_library(model):
    vocabulary = {token: i for i, token in enumerate([*VOCABULARY[:-2], "οσ", "ος"])}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(model)
    update_json(model / "sentence_bert_config.json", {"do_lower_case": True})
    assert_close(embed_texts(model, ["W1 ΟΣ ος"]), encode_texts(model, ["W1 ΟΣ ος"]))


def test_t5_encoder_with_dense_module_matches_the_library(encoder, tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    directory = shutil.copytree(encoder, tmp_path / "t5")
    config = transformers.T5Config(vocab_size=len(VOCABULARY), **sizes)
    transformers.T5EncoderModel(config).save_pretrained(directory)
    model = save_sentence_model(directory, tmp_path / "model")
    assert_close(embed_texts(model), encode_texts(model))


@pytest.mark.parametrize(
    ("file_name", "values"),
    [
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 4}}}),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}),
        ("sentence_bert_config.json", {"unknown": 1}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
        ("2_Dense/config.json", {"activation_function": "custom.Activation"}),
    ],
    ids=str,
)
def test_unsupported_key_is_rejected_by_name(model, file_name, values):
    update_json(model / file_name, values)
    with pytest.raises(UserError, match=f"{next(iter(values))}.* in {file_name}"):
        embed_texts(model)


@pytest.mark.parametrize("name", ["Router", "WeightedLayerPooling", "LSTM"])
def test_unsupported_module_is_rejected_by_name(model, tmp_path, name):
    update_module(model, 2, type=f"sentence_transformers.models.{name}")
    with pytest.raises(UserError, match=rf"module\(s\) {name}"):
        embed_texts(model)
    with pytest.raises(SystemExit, match=rf"module\(s\) {name} would be lost"):
        convert_checkpoint(model, tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_infer_applies_dense_modules(model, tmp_path):
    corpus = write_corpus(tmp_path / "texts.jsonl", TEXTS)
    output = tmp_path / "rows.jsonl"
    main(["infer", f"--load={model}", f"--input={corpus}", f"--output={output}"])
    vectors = [json.loads(line)["embedding"] for line in output.read_text().splitlines()]
    assert encode_texts(model) == pytest.approx(np.array(vectors), abs=1e-5)


def test_incomplete_or_inconsistent_model_is_rejected(model):
    update_json(model / "1_Pooling/config.json", {"pooling_mode": ["mean", "max"]})
    with pytest.raises(UserError, match=r"Dense module .* input of dimension 64"):
        embed_texts(model)
    (model / "2_Dense/model.safetensors").unlink()
    with pytest.raises(UserError, match="weights of the Dense module 2_Dense are missing"):
        embed_texts(model)
    update_module(model, 0, type="sentence_transformers.models.StaticEmbedding")
    (model / "config.json").unlink()
    with pytest.raises(UserError, match=r"module\(s\) StaticEmbedding"):
        embed_texts(model)
    update_module(model, 2, path="../2_Dense")
    with pytest.raises(UserError, match="outside the model's directory"):
        embed_texts(model)


def test_dense_weights_are_part_of_the_job_identity(encoder, dense_model, tmp_path):
    corpus = write_corpus(tmp_path / "texts.jsonl", TEXTS)
    output = tmp_path / "vectors"
    layout = "--pipeline-model-parallel-size 2"
    assert_close(run_dump(dense_model, corpus, output, layout, 2), encode_texts(dense_model))
    embeddings = Embeddings(output)
    assert_close(open_query_embedder(dense_model, embeddings).embed_text(TEXTS[2]), embeddings[2])
    other_model = save_sentence_model(encoder, tmp_path / "other", seed=1)
    with pytest.raises(SystemExit, match="with output_layers"):
        run_dump(other_model, corpus, output)
    with pytest.raises(UserError, match="differ in output_layers"):
        open_query_embedder(other_model, embeddings)
