"""Compares GPU training runs with CPU runs. Kernel tests are in tests/ops/test_ops.py."""

from functools import partial

import pytest
import torch

from megatron_ext import pretrain
from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.tasks import bert
from megatron_ext.training.trainer import Trainer
from tests.helpers import gpus
from tests.helpers.checkpoints import convert_checkpoint
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    DROPOUT,
    FLAN_T5,
    T5,
    assert_logs_match,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    get_weight_shards,
    pretrain_bert,
    pretrain_glm,
    run_pretraining_job,
)

pytestmark = gpus.MARKS

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"
MODERN_BERT = (
    "--position-embedding-type rope --gated-mlp --attention-window 3 --global-attention-every 3 "
    "--disable-bias-linear"
)


def train_on_gpu(world_size, corpus, flags="", entry=pretrain_bert):
    return run_pretraining_job(world_size, corpus, f"--device cuda {flags}", entry, seconds=500)


def train_without_graphs(argv):
    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, bert.forward_step
    return get_weight_shards(pretrain(*providers, argv=argv))


@pytest.mark.parametrize(
    ("world_size", "model"),
    [(0, ""), (1, ""), (0, "--post-norm --embedding-norm"), (0, MODERN_BERT)],
    ids=["plain", "nccl", "post-norm", "modern"],
)
def test_fp32_matches_cpu(corpus, one_process, world_size, model):
    assert_runs_match(train_on_gpu(world_size, corpus, model), one_process(model))


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "--use-distributed-optimizer",
        TENSOR_2,
        f"{TENSOR_2} --sequence-parallel --recompute-granularity full",
    ],
    ids=["data", "sharded", "tensor", "sequence"],
)
def test_two_ranks_sharing_the_gpu_match_cpu(corpus, one_process, layout):
    assert_runs_match(
        train_on_gpu(2, corpus, f"--distributed-backend gloo {layout}"), one_process()
    )


@pytest.mark.gpu_smoke
def test_gpu_pipeline_with_gloo_is_rejected(corpus):
    message = get_error_message(2, corpus, f"--device cuda --distributed-backend gloo {PIPELINE_2}")
    assert "gloo cannot send" in message


@pytest.mark.parametrize(
    ("model", "precision", "tolerance"),
    [
        ("--objective palm", "", 1e-4),
        ("--objective blank-infilling", "--bf16", 2e-2),
        ("--objective span-corruption", "--fp16", 3e-3),
        (FLAN_T5, "", 1e-4),
        (f"{T5} --scale-logits", "--bf16", 2e-2),
    ],
    ids=["palm", "blanks", "spans", "flan", "t5"],
)
def test_glm_matches_cpu(corpus, model, precision, tolerance):
    flags = f"{model} --num-layers 2 --loss-scale 1024"
    run = train_on_gpu(0, corpus, f"{flags} {precision}", pretrain_glm)
    assert "without CUDA graphs" not in run.output
    expected = run_pretraining_job(0, corpus, flags, pretrain_glm)
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(expected.column(key), rel=tolerance)


def test_bf16_matches_fp32_within_tolerance(corpus, one_process):
    assert_logs_match(train_on_gpu(0, corpus, "--bf16").rows, one_process().rows, tolerance=2e-2)


def test_fp16_matches_fp32_within_tolerance(corpus, one_process):
    run = train_on_gpu(0, corpus, "--fp16 --loss-scale 1024")
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(one_process().column(key), rel=3e-3)


def test_fp16_loss_scale_decreases_until_gradients_are_finite(corpus):
    run = train_on_gpu(0, corpus, "--fp16 --initial-loss-scale 4194304 --train-iters 20")
    assert run.column("grad_norm")[0] is None
    assert run.column("loss_scale")[-1] < 2**22
    assert run.column("loss")[-1] < run.column("loss")[0]


def test_cuda_graphs_and_recomputation_preserve_dropout_masks(corpus):
    eager = train_on_gpu(0, corpus, DROPOUT, train_without_graphs)
    replayed = train_on_gpu(
        0,
        corpus,
        f"{DROPOUT} --recompute-granularity full",
        partial(gpus.report_replays, pretrain_bert),
    )
    assert replayed.output.count("replayed") > 10
    assert_runs_match(replayed, eager)


def train_with_item_call(argv):
    def forward_step(*arguments):
        losses = bert.forward_step(*arguments)
        print(losses["lm_loss"].item())
        return losses

    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step
    pretrain(*providers, replayable=True, argv=argv)


@pytest.mark.gpu_smoke
def test_cuda_graph_capture_error_suggests_disabling_replay(corpus):
    outcome = launch_ranks(
        0, train_with_item_call, create_tiny_flags(corpus, "--device cuda"), seconds=500
    )
    assert all(outcome.exit_codes) and "remove replayable=True" in outcome.output, outcome.output


def train_with_host_value_scale(get_host_value, argv):
    def forward_step(job, model, batch, received):
        losses = bert.forward_step(job, model, batch, received)
        return losses | {"lm_loss": losses["lm_loss"] * get_host_value(batch) / 10}

    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step
    return get_weight_shards(pretrain(*providers, replayable=True, argv=argv))


def get_target_count(batch):
    return batch.counts["lm_loss"]


def get_first_length(batch):
    return int(batch.segments.lengths[0])


@pytest.mark.gpu_smoke
@pytest.mark.parametrize("get_host_value", [get_target_count, get_first_length])
def test_forward_step_reads_current_host_values_of_each_batch(corpus, get_host_value):
    entry = partial(train_with_host_value_scale, get_host_value)
    flags = "--num-layers 1 --train-iters 3"
    assert_runs_match(
        train_on_gpu(0, corpus, flags, entry), run_pretraining_job(0, corpus, flags, entry)
    )


def train_with_sync_check(entry, argv):
    step = Trainer.run_step

    def run_checked_step(trainer, batches):
        # Compilation in the first steps may synchronize.
        torch.cuda.set_sync_debug_mode("error" if trainer.progress.iteration > 1 else "default")
        result = step(trainer, batches)
        torch.cuda.set_sync_debug_mode("default")
        return result

    Trainer.run_step = run_checked_step
    return entry(argv)


@pytest.mark.gpu_smoke
@pytest.mark.parametrize("entry", [pretrain_bert, pretrain_glm])
def test_training_step_never_synchronizes_with_gpu(corpus, entry):
    flags = f"--bf16 {DROPOUT} --num-layers 2 --train-iters 5"
    run = train_on_gpu(0, corpus, flags, partial(train_with_sync_check, entry))
    assert len(run.column("loss")) == 5 and "without CUDA graphs" not in run.output


def train_with_sync_check_between_steps(argv):
    step = Trainer.run_step

    def set_mode_and_run_step(trainer, batches):
        torch.cuda.set_sync_debug_mode("error" if trainer.progress.iteration == 2 else "default")
        return step(trainer, batches)

    Trainer.run_step = set_mode_and_run_step
    return pretrain_bert(argv)


@pytest.mark.gpu_smoke
def test_guards_and_monitoring_synchronize_only_to_log(corpus):
    flags = "--num-layers 1 --global-batch-size 2 --train-iters 4 --log-interval 4 --eval-iters 0"
    flags += " --log-throughput --log-straggler"
    (row,) = train_on_gpu(0, corpus, flags, train_with_sync_check_between_steps).rows
    assert row["tflops_per_device"] > 0 and row["peak_memory_bytes"] > 0
    assert row["slowest_rank"] == 0


@pytest.mark.gpu_smoke
def test_gpu_checkpoint_resumes_on_cpu(corpus, one_process, tmp_path):
    first = train_on_gpu(0, corpus, f"--save {tmp_path} --exit-interval 4")
    second = run_pretraining_job(0, corpus, f"--load {tmp_path}")
    assert_logs_match(first.rows + second.rows, one_process().rows)


def test_resuming_is_exact(corpus, tmp_path):
    flags = f"--bf16 {DROPOUT}"
    train_on_gpu(0, corpus, f"{flags} --save {tmp_path} --exit-interval 4")
    resumed = train_on_gpu(0, corpus, f"{flags} --load {tmp_path}")
    uninterrupted = train_on_gpu(0, corpus, flags)
    assert all(
        torch.equal(resumed.weights[name], uninterrupted.weights[name]) for name in resumed.weights
    )


@gpus.parametrize_precision
def test_gpu_checkpoint_exports_main_parameters(corpus, tmp_path, precision):
    run = train_on_gpu(
        0, corpus, f"--save {tmp_path}/run --train-iters 2 --loss-scale 1024 {precision}"
    )
    exported = open_model(convert_checkpoint(tmp_path / "run", tmp_path / "exported"))
    for name, weight in run.weights.items():
        assert torch.equal(exported.weights[name].read(), weight), name


@gpus.parametrize_precision
def test_verify_layout_passes_on_gpu(corpus, precision):
    flags = f"--device cuda --distributed-backend gloo {TENSOR_2} {precision}"
    outcome = launch_ranks(
        2, main, ["verify-layout", "pretrain-bert", *create_tiny_flags(corpus, flags)], seconds=500
    )
    assert not any(outcome.exit_codes), outcome.output
    assert "The layout matches one process" in outcome.output


def train_with_input_gradient_probe(argv):
    """Call `autograd.grad` on the loss inside the step, as adversarial training does."""

    def forward_step(job, model, batch, received):
        embedded = []
        with model.embeddings.register_forward_hook(lambda *call: embedded.append(call[-1])):
            losses = bert.forward_step(job, model, batch, received)
        if torch.is_grad_enabled():
            torch.autograd.grad(losses["sop_loss"], embedded, retain_graph=True)
        return losses

    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step
    return get_weight_shards(pretrain(*providers, argv=argv))


@pytest.mark.gpu_smoke
def test_autograd_grad_inside_a_step_changes_no_weight_gradient(corpus, one_process):
    flags = "--num-layers 1 --train-iters 2"
    run = train_on_gpu(0, corpus, flags, train_with_input_gradient_probe)
    assert_runs_match(run, one_process(flags))


def train_with_torch_dropout(argv):
    def forward_step(job, model, batch, received):
        hidden = model(batch, received)
        generator = torch.cuda.default_generators[0]
        return model.losses(
            hidden * torch.empty_like(hidden).bernoulli_(generator=generator), batch
        )

    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step
    return get_weight_shards(pretrain(*providers, replayable=True, argv=argv))


def train_with_little_free_memory(argv):
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.mem_get_info = lambda: (1024, total_bytes)
    return pretrain_bert(argv)


@pytest.mark.gpu_smoke
@pytest.mark.parametrize(
    ("entry", "replays"),
    [
        (pretrain_bert, True),
        (train_with_torch_dropout, False),
        (train_with_little_free_memory, False),
    ],
)
def test_graphs_are_captured_only_where_they_are_safe(corpus, entry, replays):
    run = train_on_gpu(
        0, corpus, "--num-layers 1 --train-iters 4", partial(gpus.report_replays, entry)
    )
    assert ("replayed" in run.output) == replays
