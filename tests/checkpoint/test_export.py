"""Export to `transformers`, and continued pretraining of a Hugging Face model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.checkpoint import SentenceSettings, open_model
from tests.helpers.checkpoints import (
    HUGGINGFACE_SETTINGS,
    TENSOR_2_PIPELINE_2,
    assert_identical,
    assert_logits_match,
    compute_huggingface_logits,
    compute_native_logits,
    convert_checkpoint,
    create_huggingface_model,
    create_mixed_length_samples,
    read_stored_weights,
    save_huggingface_model,
)
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import assert_logs_match, get_error_message, run_pretraining_job

MODERNBERT_FLAGS = (
    "--position-embedding-type rope --gated-mlp --embedding-norm --skip-first-norm "
    "--bert-no-binary-head"
)


def load_exported_model(directory):
    import transformers

    (name,) = json.loads((directory / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    "name", [*HUGGINGFACE_SETTINGS, "BertForMaskedLM", "BertModel", "ModernBertModel"]
)
def test_import_and_export_preserve_tensors(name, corpus, tmp_path):
    dtype = torch.float16 if name == "BertModel" else torch.float32
    settings = HUGGINGFACE_SETTINGS.get(name.replace("Model", "ForMaskedLM"), {})
    model = create_huggingface_model(name, **settings).to(dtype)
    original = save_huggingface_model(model, tmp_path / "original", corpus)
    exported = convert_checkpoint(
        convert_checkpoint(original, tmp_path / "native", "native"), tmp_path / "exported"
    )
    assert_identical(
        *(load_file(directory / "model.safetensors") for directory in (exported, original))
    )
    reopened = load_exported_model(exported)
    tokens = torch.arange(5, 30)[None]
    assert type(reopened) is type(model)
    assert torch.equal(reopened(tokens)[0], model(tokens)[0])


def test_word_embedding_shard_boundary_inside_a_checksum_chunk(corpus, tmp_path):
    model = create_huggingface_model("BertForMaskedLM", vocab_size=70_001)
    native = convert_checkpoint(
        save_huggingface_model(model, tmp_path / "original", corpus), tmp_path / "native", "native"
    )
    samples = [{"tokens": [2, 32_767, 32_768, 35_000, 35_001, 65_536, 70_000]}]
    assert_logits_match(
        run_on_ranks(2, compute_native_logits, native, samples, 2)[0],
        compute_huggingface_logits(model, samples),
    )


def test_exported_model_matches_native_logits_in_fill_mask_pipeline(corpus, tmp_path):
    from transformers import pipeline

    run_pretraining_job(4, corpus, f"{TENSOR_2_PIPELINE_2} --lr 1e-2 --save {tmp_path}/run")
    fill_mask = pipeline(
        "fill-mask", convert_checkpoint(tmp_path / "run", tmp_path / "exported"), device="cpu"
    )
    tokenizer = open_model(tmp_path / "run").tokenizer
    before, after = tokenizer.encode(["W3 w17p2", "w40 w1"])
    tokens = [tokenizer.cls_id, *before, tokenizer.mask_id, *after, tokenizer.sep_id]
    logits = compute_native_logits(tmp_path / "run", [{"tokens": tokens}])[0][len(before) + 1]
    probabilities, token_ids = logits.softmax(0).topk(5)
    predictions = fill_mask("W3 w17p2 [MASK] w40 w1")
    assert [prediction["token"] for prediction in predictions] == token_ids.tolist()
    assert [prediction["score"] for prediction in predictions] == pytest.approx(
        probabilities.tolist(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "expected_class"),
    [
        ("--bert-no-binary-head", "MegatronBertForMaskedLM"),
        ("--post-norm --embedding-norm", "BertForPreTraining"),
        ("--post-norm --embedding-norm --position-offset 1", "RobertaForMaskedLM"),
        (MODERNBERT_FLAGS, "ModernBertForMaskedLM"),
        (
            f"{MODERNBERT_FLAGS} --disable-bias-linear --disable-bias-norm --attention-window 2 "
            "--global-attention-every 2 --window-rotary-base 50",
            "ModernBertForMaskedLM",
        ),
    ],
)
def test_architecture_flags_select_the_export_family(flags, expected_class, corpus, tmp_path):
    run = run_pretraining_job(
        0, corpus, f"{flags} --train-iters 2 --init-method-std 0.3 --save {tmp_path}/run"
    )
    assert "will not export" not in run.output
    model = load_exported_model(convert_checkpoint(tmp_path / "run", tmp_path / "exported"))
    assert type(model).__name__ == expected_class
    expected = compute_huggingface_logits(model, create_mixed_length_samples())
    assert_logits_match(
        compute_native_logits(tmp_path / "run", create_mixed_length_samples())[: len(expected)],
        expected,
    )


def test_unexportable_model_is_reported_before_training(corpus, tmp_path):
    run = run_pretraining_job(
        0, corpus, f"--normalization RMSNorm --train-iters 1 --save {tmp_path}/run"
    )
    expected_message = "--normalization LayerNorm, not RMSNorm"
    assert run.output.index(expected_message) < run.output.index(" iteration ")
    with pytest.raises(SystemExit, match=expected_message):
        convert_checkpoint(tmp_path / "run", tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("name", ["BertForPreTraining", "ModernBertForMaskedLM"])
def test_pretraining_continues_in_any_layout(name, corpus, tmp_path):
    save_huggingface_model(create_huggingface_model(name), tmp_path, corpus)
    flags = f"--pretrained-checkpoint {tmp_path}"
    single_process = run_pretraining_job(0, corpus, f"{flags} --train-iters 3")
    parallel = run_pretraining_job(4, corpus, f"{flags} --train-iters 3 {TENSOR_2_PIPELINE_2}")
    assert_logs_match(parallel.rows, single_process.rows)
    assert ("sop_loss" in single_process.rows[0]) == (name == "BertForPreTraining")
    assert "New" not in single_process.output
    # With three ranks, shard boundaries fall inside attention heads and gate/up pairs.
    sharded = "--use-torch-fsdp2 --global-batch-size 6 --train-iters 1 --lr 0"
    assert_identical(
        run_pretraining_job(3, corpus, f"{flags} {sharded}").weights, read_stored_weights(tmp_path)
    )


def test_added_and_dropped_heads_are_logged_and_a_partial_head_is_rejected(corpus, tmp_path):
    bare = save_huggingface_model(create_huggingface_model("BertModel"), tmp_path / "bare", corpus)
    output = run_pretraining_job(
        0, corpus, f"--pretrained-checkpoint {bare} --train-iters 1"
    ).output
    assert "has none: lm_head." in output and f"Not used from {bare}: pooler." in output
    run = run_pretraining_job(
        0, corpus, f"--load {bare} --finetune --train-iters 1 --bert-binary-head"
    )
    assert "has none: lm_head, sentence_head." in run.output and "sop_loss" in run.rows[0]
    assert "--pretrained-checkpoint" in get_error_message(0, corpus, f"--load {bare} --save {bare}")

    broken = save_huggingface_model(
        create_huggingface_model("BertForMaskedLM"), tmp_path / "broken", corpus
    )
    weights = load_file(broken / "model.safetensors")
    del weights["cls.predictions.bias"]
    save_file(weights, broken / "model.safetensors")
    assert "missing: lm_head.bias" in get_error_message(
        0, corpus, f"--pretrained-checkpoint {broken}"
    )


def test_declared_pooling_survives_checkpoints_and_export(corpus, tmp_path):
    original = save_huggingface_model(
        create_huggingface_model("BertModel"), tmp_path / "original", corpus
    )
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{name}"}
            for name, path in modules.items()
        ],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True, "include_prompt": False},
        "sentence_bert_config.json": {"max_seq_length": 24},
        "config_sentence_transformers.json": {"prompts": {"query": "w1 "}},
    }
    (original / "1_Pooling").mkdir()
    for name, content in files.items():
        (original / name).write_text(json.dumps(content))
    flags = f"--pretrained-checkpoint {original} --load {tmp_path}/run --save {tmp_path}/run"
    for step_count in (1, 2):
        run_pretraining_job(0, corpus, f"{flags} --train-iters {step_count}")
    exported = convert_checkpoint(tmp_path / "run", tmp_path / "exported")
    assert {name: json.loads((exported / name).read_text()) for name in files} == files
    assert open_model(tmp_path / "run").sentence_settings == SentenceSettings(
        pooling=("cls",),
        include_prompt=False,
        normalize=True,
        max_length=24,
        lower_case=False,
        prompts={"query": "w1 "},
        default_prompt=None,
        other_modules=(),
    )


def test_conversion_rejects_a_non_empty_output_directory(corpus, tmp_path):
    save_huggingface_model(create_huggingface_model("BertModel"), tmp_path, corpus)
    with pytest.raises(SystemExit, match="is not empty"):
        convert_checkpoint(tmp_path, tmp_path)
    assert open_model(tmp_path).build(without=["lm_head", "pooler"]).config.num_layers == 4


def test_conversion_script_help_does_not_import_torch():
    script = Path(__file__).parents[2] / "tools" / "convert_checkpoint.py"
    command = [sys.executable, "-X", "importtime", script, "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--to {huggingface,native}" in process.stdout and "torch" not in process.stderr
