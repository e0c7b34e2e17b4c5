"""A user's loss over the global batch is independent of the layout and the micro-batch size."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from megatron_ext import load_predictor, pretrain
from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.models import BertModel
from megatron_ext.tasks import bert, registry
from megatron_ext.tasks.global_head_task import GlobalHeadTask
from megatron_ext.training.global_loss import GlobalLossRunner
from tests.helpers.classifier import create_finetune_runner
from tests.helpers.embedding import assert_close
from tests.helpers.runs import (
    assert_logs_match,
    get_weight_shards,
    read_rows,
    run_finetune_command,
    run_pretraining_job,
)


class PairwiseTask(GlobalHeadTask):
    """Orders the samples by their `score`, with the CoSENT loss."""

    head_dropout = 0.0

    def get_input_keys(self):
        return ["text"]

    def get_target_keys(self):
        return ["score"]

    def encode_target(self, record, sample):
        return float(record["score"])

    def create_head(self, model_config):
        linear = nn.Linear(model_config.hidden_size, 1, bias=False)
        return nn.Sequential(nn.Dropout(self.head_dropout), linear)

    def compute_batch_loss(self, outputs, targets):
        return compute_pairwise_loss(outputs[:, 0], targets)

    def compute_metrics(self, outputs, targets):
        return {}

    def format_prediction(self, record, sample, output):
        return {"value": output.item()}


def compute_pairwise_loss(values, targets):
    return ((values[:, None] - values).exp() * (targets[:, None] < targets)).sum().log1p()


def run_pairwise_task(argv):
    if "pairwise" not in registry.get_task_descriptions():
        registry.register_task("pairwise")(PairwiseTask)
    return run_finetune_command(partial(run_finetuning, "pairwise"), argv)


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TASKS", dict(registry._TASKS))


def test_layouts_match_and_validation_loss_covers_the_file(runner, tmp_path):
    run_pairwise_task(runner.build_argv(f"--save {tmp_path}/run --metrics-file {tmp_path}/rows"))
    expected_rows = read_rows(tmp_path / "rows")
    flags = "--pipeline-model-parallel-size 2 --micro-batch-size 1"
    assert_logs_match(runner.run_finetuning_job(4, flags, run_pairwise_task).rows, expected_rows)

    records = read_rows(runner.directory / "valid.jsonl")
    predictor = load_predictor(max((tmp_path / "run").glob("iter_*")), device="cpu")
    values = torch.tensor([row["value"] for row in predictor.predict(records)])
    expected = compute_pairwise_loss(values, torch.tensor([r["score"] for r in records]))
    assert expected_rows[-1]["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_overlap_with_the_training_data_is_reported(runner, capsys):
    flags = f"--valid-data {runner.directory}/train.jsonl --exit-interval 1"
    run_pairwise_task(runner.build_argv(flags))
    assert "overlaps --train-data: the input of 37 of its 37" in capsys.readouterr().out


def test_torch_dropout_has_the_same_masks_in_both_passes(runner, monkeypatch):
    monkeypatch.setattr(PairwiseTask, "head_dropout", 0.5)
    compute_losses = GlobalLossRunner._compute_losses
    first_pass = []

    def record_outputs(self, step, work):
        compute_losses(self, step, work)
        first_pass.append((self, self._outputs[1:].clone()))

    monkeypatch.setattr(GlobalLossRunner, "_compute_losses", record_outputs)
    run_pairwise_task(runner.build_argv("--exit-interval 1 --eval-iters 0 --micro-batch-size 1"))
    ((global_loss, outputs),) = first_pass
    assert_close(global_loss._outputs[1:], outputs)


def pretrain_pairwise_model(argv, has_global_loss=True):
    """Order samples by length. Without `has_global_loss`, a step must have one micro-batch."""

    def get_batch(job, samples):
        batch = bert.get_batch(job, samples)
        batch.counts = {"order_loss": len(samples)}
        batch.extras["lengths"] = torch.tensor([len(sample["tokens"]) for sample in samples])
        return batch

    def forward_step(job, model, batch, received):
        hidden = model(batch, received)
        if not model.stage.is_last:
            return hidden
        values = hidden[batch.first_rows, 0]
        if has_global_loss:
            return values
        lengths = batch.extras["lengths"]
        return {"order_loss": compute_pairwise_loss(values[: len(lengths)], lengths)}

    def compute_global_losses(job, outputs, samples):
        lengths = torch.tensor([len(sample["tokens"]) for sample in samples])
        yield {"order_loss": compute_pairwise_loss(outputs, lengths)}

    def model_provider(job, stage):
        return BertModel(replace(job.model, no_lm_head=True, bert_no_binary_head=True), stage)

    providers = bert.dataset_provider, model_provider, get_batch, forward_step
    callback = compute_global_losses if has_global_loss else None
    return get_weight_shards(pretrain(*providers, compute_global_losses=callback, argv=argv))


def test_pretraining_global_loss_matches_one_micro_batch(corpus):
    flags = "--num-layers 2 --train-iters 5 --adam-eps 1e-5"
    entry = partial(pretrain_pairwise_model, has_global_loss=False)
    expected = run_pretraining_job(0, corpus, f"{flags} --micro-batch-size 8", entry)
    assert min(expected.column("grad_norm")) > 0
    actual = run_pretraining_job(2, corpus, flags, pretrain_pairwise_model)
    assert_logs_match(actual.rows, expected.rows)
