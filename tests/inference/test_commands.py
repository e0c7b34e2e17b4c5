"""Every command and model family runs on prepared weights, with and without --int8."""

import json

import pytest
import torch

from megatron_ext.cli.main import main
from megatron_ext.ops import matmul
from megatron_ext.ops.int8 import Int8Weight
from tests.helpers.embedding import (
    compute_cosine_similarities,
    compute_retro_vectors,
    create_texts,
    run_dump,
    save_model,
    write_corpus,
)

TEXTS = [text for text in create_texts(8, max_words=15) if text]


@pytest.fixture(params=["--int8", ""], ids=["int8", "prepacked"])
def precision(request, monkeypatch):
    """Yield the flag and the list of prepared GEMM calls, which must all have its precision."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch is built without oneDNN")
    prepared_calls = []
    apply_int8 = Int8Weight.apply_linear
    run_onednn = matmul._run_onednn_linear

    def record_int8(weight, x, bias):
        prepared_calls.append("--int8")
        return apply_int8(weight, x, bias)

    def record_onednn(x, weight, bias=None):
        prepared_calls.extend([""] * weight.is_mkldnn)
        return run_onednn(x, weight, bias)

    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(matmul, "_run_onednn_linear", record_onednn)
    monkeypatch.setattr(Int8Weight, "apply_linear", record_int8)
    yield request.param, prepared_calls
    assert set(prepared_calls) == {request.param}


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("MPNetModel", {}),
        ("ElectraModel", {"embedding_size": 16}),
        (
            "DebertaV2Model",
            {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "share_att_key": True},
        ),
    ],
    ids=["mpnet", "electra", "deberta"],
)
def test_family_matches_transformers(tmp_path, precision, class_name, settings):
    model = save_model(tmp_path / "model", class_name, **settings)
    corpus = write_corpus(tmp_path / "texts.jsonl", TEXTS)
    vectors = run_dump(model, corpus, tmp_path / "vectors", precision[0])
    assert compute_cosine_similarities(vectors, compute_retro_vectors(model, TEXTS)).min() > 0.999


@pytest.mark.parametrize(
    ("class_name", "command"),
    [
        ("BertForSequenceClassification", "infer --input {data} --output {output}"),
        ("BertForTokenClassification", "infer --input {data} --output {output}"),
        ("BertForSequenceClassification", "evaluate --valid-data {data} --metrics-file {output}"),
        ("BertForMaskedLM", "fill-mask --input {data} --output {output}"),
        ("BertModel", "search --embeddings {vectors} --query w1 --output {output}"),
    ],
    ids=["infer", "infer-tokens", "evaluate", "fill-mask", "search"],
)
def test_command_runs_on_prepared_weights(tmp_path, precision, class_name, command):
    flag, prepared_calls = precision
    model = save_model(tmp_path / "model", class_name)
    paths = {name: tmp_path / f"{name}.jsonl" for name in ("data", "output")}
    records = [{"text": f"{text} [MASK]", "label": "LABEL_1"} for text in TEXTS]
    paths["data"].write_text("".join(json.dumps(record) + "\n" for record in records))
    vectors = tmp_path / "vectors"
    if command.startswith("search"):
        run_dump(model, paths["data"], vectors)
        prepared_calls.clear()
    arguments = command.format(**paths, vectors=vectors).split()
    main([*arguments, "--load", str(model), "--device", "cpu", *flag.split()])
    assert prepared_calls
    assert paths["output"].read_text()
