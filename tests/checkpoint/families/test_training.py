"""Each family's losses and gradients against `transformers`, in parallel layouts and on a GPU."""

from functools import partial

import numpy as np
import pytest
import torch

from megatron_ext.checkpoint import open_model
from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.ops import matmul
from tests.checkpoint.families.cases import CASES, ENCODER_CASES, encode_inputs, save_case
from tests.checkpoint.families.outputs import (
    SAMPLES,
    assert_outputs_match,
    compute_native_outputs,
    compute_reference_outputs,
    load_reference_model,
)
from tests.helpers import classifier, gpus, seq2seq, split
from tests.helpers.checkpoints import TENSOR_2, TENSOR_2_PIPELINE_2, convert_checkpoint
from tests.helpers.runs import (
    DROPOUT,
    NO_DROPOUT,
    FinetuneRunner,
    assert_logs_match,
    assert_runs_match,
)

ROWS = classifier.generate_rows(8, seed=0)
PAIRS = seq2seq.generate_pairs(8, seed=0)
# Each step sees all rows. The key bias has a zero gradient, whose rounding error Adam's default
# epsilon would amplify.
FLAGS = (
    "--device cpu --global-batch-size 8 --micro-batch-size 2 --train-iters 3 --lr 1e-3 "
    f"--adam-eps 1e-4 --log-interval 1 {NO_DROPOUT}"
)
SEQUENCE_PARALLEL = f"{TENSOR_2_PIPELINE_2} --sequence-parallel"


def create_classifier_runner(case, corpus, directory):
    """Return a runner that fine-tunes a new classifier of `case`, and that classifier."""
    model = save_case(
        case, "ForSequenceClassification", directory / "model", corpus, id2label=classifier.LABELS
    )
    for name in ("train", "valid"):
        classifier.write_rows(directory / f"{name}.jsonl", ROWS)
    flags = f"{FLAGS} --text-keys text other"
    return FinetuneRunner(partial(run_finetuning, "classifier"), flags, directory, "model"), model


def compute_grad_norm(model):
    grads = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return torch.cat(grads).double().norm().item()


def assert_first_step_matches(run, model, loss):
    loss.backward()
    assert run.column("loss")[0] == pytest.approx(loss.item(), rel=1e-4)
    assert run.column("grad_norm")[0] == pytest.approx(compute_grad_norm(model), rel=1e-4)


def assert_export_matches(run_directory, original_model):
    exported = load_reference_model(convert_checkpoint(run_directory, run_directory / "exported"))
    assert type(exported) is type(original_model)
    expected = compute_native_outputs(run_directory)
    assert_outputs_match(compute_reference_outputs(exported), expected)
    assert (compute_reference_outputs(original_model) - expected).abs().max() > 1e-3
    return exported


@pytest.mark.parametrize("case", ENCODER_CASES)
def test_masked_lm_loss_and_gradient_norm_match_transformers(case, corpus, tmp_path):
    reference = save_case(case, "ForMaskedLM", tmp_path, corpus)
    tokens = torch.tensor(SAMPLES[0]["tokens"])[None]
    expected = reference(tokens, labels=tokens).loss
    expected.backward()

    model = open_model(tmp_path).build().requires_grad_()
    sample = {
        "tokens": tokens[0].numpy(),
        "masked_positions": np.arange(tokens.numel()),
        "masked_labels": tokens[0].numpy(),
    }
    batch = pack_bert_batch([sample], Packer(32, multiple=16), scored_rows_only=True)
    loss = model.losses(model(batch), batch)["lm_loss"] / tokens.numel()
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert compute_grad_norm(model) == pytest.approx(compute_grad_norm(reference), rel=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_parallel_classifier_matches_transformers_and_exports(case, corpus, tmp_path):
    runner, model = create_classifier_runner(case, corpus, tmp_path)
    run = runner.run_finetuning_job(4, f"{SEQUENCE_PARALLEL} --save {tmp_path}/run")
    columns = [[row[key] for row in ROWS] for key in ("text", "other")]
    labels = torch.tensor([[*classifier.LABELS.values()].index(row["label"]) for row in ROWS])
    inputs = encode_inputs(model, tmp_path / "model", *columns)
    assert_first_step_matches(run, model, model(**inputs, labels=labels).loss)
    assert_runs_match(run, runner.run_finetuning_job(0))
    assert_export_matches(tmp_path / "run", model)


def test_parallel_bart_seq2seq_matches_transformers_and_exports(corpus, tmp_path):
    model = save_case("bart", "ForConditionalGeneration", tmp_path / "model", corpus)
    for name in ("train", "valid"):
        seq2seq.write_rows(tmp_path / f"{name}.jsonl", PAIRS)
    flags = f"{FLAGS} --label-smoothing 0 --max-new-tokens 4"
    runner = FinetuneRunner(partial(run_finetuning, "seq2seq"), flags, tmp_path, "model")
    run = runner.run_finetuning_job(4, f"{TENSOR_2_PIPELINE_2} --save {tmp_path}/run")
    inputs, targets = (
        encode_inputs(model, tmp_path / "model", list(texts)) for texts in zip(*PAIRS, strict=True)
    )
    labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
    assert_first_step_matches(run, model, model(**inputs, labels=labels).loss)
    assert_runs_match(run, runner.run_finetuning_job(0))
    exported = assert_export_matches(tmp_path / "run", model)
    assert torch.equal(exported.final_logits_bias, model.final_logits_bias)


def test_parallel_bart_question_answering_matches_transformers_and_exports(corpus, tmp_path):
    model = save_case("bart", "ForQuestionAnswering", tmp_path / "model", corpus)
    questions = [row["text"] for row in ROWS]
    records = [
        {"question": question, "context": "w1 w2 w3 w4", "answer": "w2 w3", "answer_start": 3}
        for question in questions
    ]
    for name in ("train", "valid"):
        classifier.write_rows(tmp_path / f"{name}.jsonl", records)
    runner = FinetuneRunner(partial(run_finetuning, "qa"), FLAGS, tmp_path, "model")
    run = runner.run_finetuning_job(4, f"{TENSOR_2_PIPELINE_2} --save {tmp_path}/run")
    losses = []
    for question in questions:  # one at a time, since the softmax of `transformers` covers padding
        inputs = encode_inputs(model, tmp_path / "model", [question], ["w1 w2 w3 w4"])
        start = torch.tensor([inputs["input_ids"].shape[1] - 4])
        losses.append(model(**inputs, start_positions=start, end_positions=start + 1).loss)
    assert_first_step_matches(run, model, torch.stack(losses).mean())
    assert_export_matches(tmp_path / "run", model)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("deberta-v2", "--use-torch-fsdp2 --recompute-granularity selective"),
        ("bart", "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"),
    ],
)
def test_other_layouts_match_one_process(case, layout, corpus, tmp_path):
    runner, _ = create_classifier_runner(case, corpus, tmp_path)
    assert_runs_match(runner.run_finetuning_job(2, layout), runner.run_finetuning_job(0))


def test_deberta_dropout_keeps_tensor_ranks_in_sync_and_recomputes_exactly(corpus, tmp_path):
    runner, _ = create_classifier_runner("deberta-v2", corpus, tmp_path)
    # Each run also checks that the ranks' replicated parameters are identical.
    expected = runner.run_finetuning_job(2, f"{TENSOR_2} {DROPOUT}")
    actual = runner.run_finetuning_job(2, f"{TENSOR_2} {DROPOUT} --recompute-granularity full")
    assert_runs_match(actual, expected, tolerance=1e-6)


@pytest.mark.parametrize("is_emulated", [True, False], ids=["emulated", "native"])
def test_deberta_bf16_attention_avoids_emulated_gemms(is_emulated, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "_list_emulated_dtypes", lambda: (torch.bfloat16,) * is_emulated)
    save_case("deberta-v3", "Model", tmp_path, corpus)
    model = open_model(tmp_path).build().requires_grad_()
    batch = pack_bert_batch([{"tokens": sample["tokens"]} for sample in SAMPLES], Packer(32))
    expected = model(batch)
    model.bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = model(batch)
        actual.sum().backward()
    gemm_dtypes = {event.input_dtypes[0] for event in profile.events() if event.name == "aten::bmm"}
    assert gemm_dtypes == {"float" if is_emulated else "c10::BFloat16"}
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_split_after_the_deberta_convolution_matches_one_process(corpus, tmp_path):
    model = split.create_huggingface_classifier("DebertaV2", **CASES["deberta-v2"][1])
    flags = f"{split.create_job_flags(tmp_path, corpus, model)} --epochs 1"
    expected = split.run_job(flags, entry_point=split.run_unsplit)
    assert_runs_match(split.run_job(f"{flags} --split-layer 1"), expected)


def test_split_rejects_bart(corpus, tmp_path):
    model = split.create_huggingface_classifier(
        "Bart", **CASES["bart"][1] | {"num_hidden_layers": 2}
    )
    flags = f"{split.create_job_flags(tmp_path, corpus, model)} --split-layer 1"
    assert "runs a decoder" in split.get_error_message(flags)


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.gpu_smoke_case("deberta-v2-fp32")
@gpus.parametrize_precision
@pytest.mark.parametrize("case", CASES)
def test_gpu_classifier_matches_the_cpu(case, precision, corpus, tmp_path):
    runner, _ = create_classifier_runner(case, corpus, tmp_path)
    loss_scale = "--loss-scale 128" if precision == "--fp16" else ""
    actual = runner.run_finetuning_job(0, f"--device cuda {precision} {loss_scale}", seconds=600)
    expected = runner.run_finetuning_job(0)
    for key in ("loss", "grad_norm"):
        assert_logs_match(
            [{key: value} for value in actual.column(key)],
            [{key: value} for value in expected.column(key)],
            gpus.TOLERANCES[precision],
        )
