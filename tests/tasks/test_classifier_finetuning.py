"""`finetune-classifier` matches `transformers` in every layout, and resumes and exports."""

import functools

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.data.epochs import EpochSamples
from tests.helpers.checkpoints import (
    convert_checkpoint,
    create_huggingface_model,
    save_huggingface_model,
)
from tests.helpers.classifier import (
    LABELS,
    MODERNBERT_SETTINGS,
    TRAINING_ROW_COUNT,
    create_finetune_runner,
    create_huggingface_classifier,
    generate_rows,
    write_rows,
)
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    DROPOUT,
    FLAN_T5,
    assert_runs_match,
    pretrain_glm,
    read_predictions,
    read_rows,
    run_pretraining_job,
)

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"
NO_DROPOUT_SETTINGS = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


def tokenize_rows(model, directory, rows, keys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    columns = ([row[key] for row in rows] for key in keys)
    has_token_types = getattr(model.config, "type_vocab_size", 0) > 1
    inputs = tokenizer(
        *columns, padding=True, return_tensors="pt", return_token_type_ids=has_token_types
    )
    inputs["input_ids"][inputs["attention_mask"] == 0] = model.config.pad_token_id
    return inputs


@pytest.mark.parametrize(
    ("family", "settings", "label_key"),
    [
        ("Bert", NO_DROPOUT_SETTINGS, "label"),
        (
            "Roberta",
            NO_DROPOUT_SETTINGS | {"type_vocab_size": 1, "id2label": {0: "score"}},
            "score",
        ),
        ("ModernBert", MODERNBERT_SETTINGS | {"classifier_pooling": "mean"}, "label"),
    ],
)
def test_ten_steps_match_transformers(family, settings, label_key, runner, corpus, tmp_path):
    reference_model = create_huggingface_classifier(family, **settings).train()
    directory = save_huggingface_model(reference_model, tmp_path / "in", corpus)
    keys = ("text", "other")
    flags = f"--pretrained-checkpoint {directory} --text-keys text other --label-key {label_key}"
    run = runner.run_finetuning_job(0, f"{flags} --save {tmp_path}/run")
    assert "is trained further" in run.output

    def run_reference_model(rows):
        expected_labels = [row[label_key] for row in rows]
        labels = [{v: k for k, v in LABELS.items()}.get(label, label) for label in expected_labels]
        return reference_model(
            **tokenize_rows(reference_model, directory, rows, keys), labels=torch.tensor(labels)
        )

    param_groups = [
        {
            "params": [p for p in reference_model.parameters() if (p.ndim > 1) == is_decayed],
            "weight_decay": decay,
        }
        for is_decayed, decay in ((True, 0.01), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(param_groups, 1e-3)
    total_samples = 2 * TRAINING_ROW_COUNT
    epochs = EpochSamples(read_rows(runner.directory / "train.jsonl"), seed=1234)
    losses = []
    batch_ends = run.column("consumed_samples")
    for start, end in zip([0, *batch_ends], batch_ends, strict=False):
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * min(
                start / (0.1 * total_samples), (total_samples - start) / (0.9 * total_samples)
            )
        loss = run_reference_model(epochs.take(np.arange(start, end))).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert len(losses) == 10 and run.column("loss") == pytest.approx(losses, abs=1e-4)

    rows = read_rows(runner.directory / "valid.jsonl")
    prediction_rows = read_predictions(tmp_path / "run")
    final_outputs = run_reference_model(rows)
    scores = run.rows[-1]
    assert scores["loss"] == pytest.approx(final_outputs.loss.item(), abs=1e-4)
    expected_labels = [row[label_key] for row in rows]
    predicted = [row["prediction"] for row in prediction_rows]
    assert [row["label"] for row in prediction_rows] == expected_labels
    if label_key == "score":
        assert predicted == pytest.approx(final_outputs.logits[:, 0].tolist(), abs=1e-4)
        assert scores["pearson"] == pytest.approx(np.corrcoef(expected_labels, predicted)[0, 1])
    else:
        assert predicted == [LABELS[index] for index in final_outputs.logits.argmax(1).tolist()]
        assert scores["accuracy"] == pytest.approx(
            metrics.accuracy_score(expected_labels, predicted)
        )


@pytest.fixture(scope="module")
def finetune_cached(runner, tmp_path_factory):
    @functools.cache
    def run_and_read_predictions(world_size, flags):
        directory = tmp_path_factory.mktemp("run")
        return runner.run_finetuning_job(
            world_size, f"{flags} --save {directory}"
        ), read_predictions(directory)

    return run_and_read_predictions


@pytest.mark.parametrize(
    ("world_size", "layout", "task"),
    [
        (0, "--micro-batch-size 1", ""),
        (2, f"{TENSOR_2} --sequence-parallel", ""),
        (4, f"{PIPELINE_2} --num-layers-per-virtual-pipeline-stage 1", ""),
        (3, "--use-distributed-optimizer", "--label-key score"),
        (4, f"{TENSOR_2} {PIPELINE_2} --sequence-parallel", "--pretrained-checkpoint {}/modern"),
    ],
)
def test_layout_does_not_change_losses_weights_or_predictions(
    runner, finetune_cached, world_size, layout, task
):
    # The key bias's gradient is pure rounding error, which the default --adam-eps would amplify.
    task = f"{task.format(runner.directory)} --adam-eps 1e-6"
    run, prediction_rows = finetune_cached(world_size, f"{task} {layout}")
    reference_run, expected_rows = finetune_cached(0, task)
    for row, expected_row in zip(run.rows, reference_run.rows, strict=True):
        if "pearson" in row:
            assert row.pop("pearson") == pytest.approx(expected_row.pop("pearson"), abs=1e-4)
    assert_runs_match(run, reference_run)
    for row, expected_row in zip(prediction_rows, expected_rows, strict=True):
        assert row == pytest.approx(expected_row, abs=1e-4)


def test_tensor_parallel_run_with_dropout_resumes_exactly(runner, tmp_path):
    flags = f"{DROPOUT} {TENSOR_2} --label-key score"
    checkpoint_flags = f"{flags} --save {tmp_path} --load {tmp_path}"
    uninterrupted_run = runner.run_finetuning_job(2, flags)
    stopped_run = runner.run_finetuning_job(2, f"{checkpoint_flags} --exit-interval 7")
    resumed_run = runner.run_finetuning_job(2, checkpoint_flags)
    resumed_run.rows = stopped_run.rows + resumed_run.rows
    assert_runs_match(resumed_run, uninterrupted_run, tolerance=0)
    columns = (uninterrupted_run.column(key, "valid") for key in ("pearson", "iteration"))
    _, best_iteration = max(zip(*columns, strict=True))
    assert (tmp_path / "best_checkpointed_iteration.txt").read_text() == str(best_iteration)
    assert "Resume with the original training data" in runner.get_error_message(
        0, f"--save {tmp_path} --load {tmp_path}"
    )


def test_different_labels_replace_the_head_even_with_equal_class_count(runner, tmp_path):
    rows = [row | {"label": len(row["label"])} for row in generate_rows(20, seed=2)]
    data_flags = f"--train-data {write_rows(tmp_path / 'a.jsonl', rows)} --eval-iters 0"
    run = runner.run_finetuning_job(0, f"{data_flags} --lr 0")
    assert "and this run '1', '2', '9', so its classifier is replaced" in run.output
    initial_weights = open_model(runner.directory / "bert").weights
    changed = {
        name
        for name, weight in run.weights.items()
        if not torch.equal(weight, initial_weights[name].read())
    }
    assert changed == {"classifier.weight", "classifier.bias"}


@pytest.mark.parametrize(
    ("origin", "expected_family"),
    [
        ("native", "MegatronBert"),
        ("XLMRobertaForMaskedLM", "XLMRoberta"),
        ("ModernBertForMaskedLM", "ModernBert"),
    ],
)
def test_pretrained_encoder_exports_as_classifier(
    origin, expected_family, runner, corpus, tmp_path
):
    if origin == "native":
        run_pretraining_job(
            0, corpus, f"--train-iters 1 --bert-no-binary-head --save {tmp_path}/in"
        )
    else:
        save_huggingface_model(create_huggingface_model(origin), tmp_path / "in", corpus)
    flags = f"--pretrained-checkpoint {tmp_path}/in --text-keys text other --epochs 1"
    runner.run_finetuning_job(0, f"{flags} --save {tmp_path}/run")
    directory = convert_checkpoint(tmp_path / "run", tmp_path / "out")
    reference_model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        directory, output_loading_info=True
    )
    assert type(reference_model).__name__ == f"{expected_family}ForSequenceClassification"
    assert not any(loading_info.values())
    prediction_rows = read_predictions(tmp_path / "run")
    inputs = tokenize_rows(reference_model, directory, prediction_rows, ("text", "text_pair"))
    probabilities, class_indices = reference_model(**inputs).logits.softmax(1).max(1)
    assert [row["prediction"] for row in prediction_rows] == [
        reference_model.config.id2label[index] for index in class_indices.tolist()
    ]
    assert [row["probability"] for row in prediction_rows] == pytest.approx(
        probabilities.tolist(), abs=1e-5
    )


def test_encoder_decoder_checkpoint_provides_only_its_encoder(runner, corpus, tmp_path):
    run_pretraining_job(
        0, corpus, f"{FLAN_T5} --num-layers 2 --train-iters 1 --save {tmp_path}", pretrain_glm
    )
    flags = f"--pretrained-checkpoint {tmp_path} --epochs 1"
    reference_run = runner.run_finetuning_job(0, flags)
    assert not any(name.startswith(("decoder", "output")) for name in reference_run.weights)
    assert_runs_match(runner.run_finetuning_job(2, f"{flags} {PIPELINE_2}"), reference_run)


def test_verify_layout_and_dry_run(runner):
    outcome = launch_ranks(
        2, main, ["verify-layout", "finetune-classifier", *runner.build_argv(TENSOR_2)]
    )
    assert "The layout matches one process" in outcome.output, outcome.output
    outcome = launch_ranks(
        0, main, ["finetune-classifier", *runner.build_argv(f"--dry-run {PIPELINE_2}")]
    )
    assert outcome.exit_codes == [0] and "parameters on each rank" in outcome.output, outcome.output


def test_label_only_in_validation_data_produces_one_error_message(runner, tmp_path):
    rows = [*generate_rows(3, seed=0), {"text": "w1", "label": "maybe"}]
    path = write_rows(tmp_path / "valid.jsonl", rows)
    message = runner.get_error_message(2, f"--valid-data {path} --save {tmp_path}/run")
    assert f"{path}, line 4: the label 'maybe' is not in --train-data" in message
    assert not (tmp_path / "run").exists()
