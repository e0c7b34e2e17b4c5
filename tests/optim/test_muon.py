"""Muon matches torch's implementation, and every layout matches one process."""

import pytest
import torch
import torch.distributed as dist

from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.optim import muon, orthogonalization
from megatron_ext.optim.orthogonalization import orthogonalize_matrices
from megatron_ext.tasks import bert, glm
from megatron_ext.training.startup import set_up_training
from megatron_ext.utils.errors import UserError
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    assert_logs_match,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    pretrain_bert,
    pretrain_glm,
    run_pretraining_job,
)

# Three data ranks shard these matrices unevenly.
MUON = "--optimizer muon --muon-nesterov --gated-mlp --ffn-hidden-size 44 --weight-decay 0.1"
TENSOR_2 = "--tensor-model-parallel-size 2"
ALL_DIMENSIONS = (
    f"{TENSOR_2} --pipeline-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer"
)


def create_trainer(corpus, flags, encoder_decoder=False):
    argv = create_tiny_flags(corpus, f"{flags} --num-layers 1")
    run_config = parse_pretraining_flags("pretrain", argv, encoder_decoder=encoder_decoder)
    return set_up_training(glm.TASK if encoder_decoder else bert.TASK, run_config)[0]


def list_logical_rows(name, row_count, splits_qkv):
    """Return the row indices of each logical matrix, for a head size of 8 and a gated MLP."""
    rows = torch.arange(row_count)
    if "mlp_up" in name:
        return [rows[0::2], rows[1::2]]
    matrix_count = 3 if "qkv" in name else 2 if "key_value" in name else 1
    matrix_count = matrix_count if splits_qkv else 1
    return [rows[rows // 8 % matrix_count == index] for index in range(matrix_count)]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {"adjust_lr_fn": "match_rms_adamw"}),
        ("--muon-nesterov --muon-momentum 0.95", {"nesterov": True, "momentum": 0.95}),
        (
            "--muon-scale-mode shape_scaling --muon-momentum 0",
            {"adjust_lr_fn": None, "momentum": 0},
        ),
        ("--muon-no-split-qkv --muon-num-ns-steps 3", {"ns_steps": 3}),
    ],
)
def test_steps_match_torch_muon_and_adamw(corpus, flags, options):
    model = "--gated-mlp --ffn-hidden-size 80 --weight-decay 0.3 --clip-grad 0"
    trainer = create_trainer(corpus, f"--optimizer muon {model} {flags}", encoder_decoder=True)
    options = {"momentum": 0.9, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"} | options
    references = []
    for weight in trainer.weights.trained:
        is_matrix = ".blocks." in weight.name and weight.values.ndim == 2
        row_groups = [slice(None)]
        if is_matrix:
            row_groups = list_logical_rows(weight.name, len(weight.values), "no-split" not in flags)
        for rows in row_groups:
            parameter = weight.values[rows].clone().requires_grad_()
            optimizer = (
                torch.optim.Muon([parameter], lr=0.01, weight_decay=0.3, **options)
                if is_matrix
                else torch.optim.AdamW([parameter], 0.01, weight_decay=0.3 * (parameter.ndim > 1))
            )
            # torch's Muon iterates in bf16.
            references.append((weight, rows, parameter, optimizer, 0.04 if is_matrix else 1e-4))
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight in trainer.weights.trained:
            weight.parameter.grad = 4 * torch.randn(weight.values.shape, generator=generator)
        previous_values = []
        for weight, rows, parameter, optimizer, _ in references:
            parameter.data.copy_(weight.values[rows])
            previous_values.append(parameter.detach().clone())
            parameter.grad = weight.grad[rows] / 4
            optimizer.step()
        trainer.optimizer.step(0.01, torch.tensor(1.0), loss_scale=4)
        for (weight, rows, expected, _, tolerance), previous in zip(
            references, previous_values, strict=True
        ):
            error = (weight.values[rows] - expected).norm() / (expected - previous).norm()
            assert error < tolerance, weight.name


def test_iteration_applies_the_polynomial_to_the_singular_values():
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(3, 24, 40, generator=generator)
    matrices *= torch.tensor([1e-4, 1, 1e4]).view(3, 1, 1)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left @ values.diag_embed() @ right
    assert (orthogonalize_matrices(matrices, 5) - expected).abs().max() < 1e-5


def test_non_finite_step_changes_neither_weights_nor_state(corpus):
    trainer = create_trainer(corpus, MUON)

    def run_step(value):
        for weight in trainer.weights.trained:
            weight.parameter.grad = torch.full_like(weight.values, value)
        trainer.optimizer.step(0.01, torch.tensor(value), loss_scale=1)
        tensors = [weight.values for weight in trainer.weights.trained]
        tensors += [tensor for _, tensor in trainer.optimizer.named_state()]
        return [tensor.clone() for tensor in (*tensors, trainer.optimizer.step_count)]

    assert all(map(torch.equal, run_step(1.0), run_step(torch.nan), strict=True))


def pretrain_bert_in_small_rounds(argv):
    muon._MAX_ROUND_ELEMENTS = 3000
    return pretrain_bert(argv)


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (0, "--optimizer-cpu-offload"),
        (4, TENSOR_2),
        (4, f"{TENSOR_2} --use-torch-fsdp2 --optimizer-cpu-offload"),
        (2, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"),
    ],
)
def test_layout_matches_one_process(corpus, one_process, world_size, layout):
    run = run_pretraining_job(world_size, corpus, f"{MUON} {layout}", pretrain_bert_in_small_rounds)
    assert_runs_match(run, one_process(MUON))


def test_uneven_shards_of_an_encoder_decoder_match_one_process(corpus):
    flags = f"{MUON} --num-layers 1 --global-batch-size 6 --train-iters 4"
    expected = run_pretraining_job(0, corpus, flags, pretrain_glm)
    run = run_pretraining_job(3, corpus, f"{flags} --use-distributed-optimizer", pretrain_glm)
    assert_runs_match(run, expected)


def test_all_dimensions_match_one_process_and_resume_in_another_layout(
    corpus, one_process, tmp_path
):
    flags = f"{MUON} --train-iters 15"
    expected = one_process(flags)
    first = run_pretraining_job(
        8, corpus, f"{flags} {ALL_DIMENSIONS} --save {tmp_path} --exit-interval 10", seconds=300
    )
    second = run_pretraining_job(2, corpus, f"{flags} --use-torch-fsdp2 --load {tmp_path}")
    for run, iterations in ((first, range(1, 11)), (second, range(11, 16))):
        assert_logs_match(
            [row for row in run.rows if row["split"] == "train"],
            [r for r in expected.rows if r["split"] == "train" and r["iteration"] in iterations],
        )
    for name, weight in expected.weights.items():
        assert (second.weights[name] - weight).abs().max() <= 1e-4, name


def count_orthogonalized_matrices(argv):
    counts = []

    def count_and_orthogonalize(matrices, step_count):
        counts.append(len(matrices))
        return orthogonalize_matrices(matrices, step_count)

    orthogonalization.orthogonalize_matrices = count_and_orthogonalize
    pretrain_bert(argv)
    dist.barrier()
    return sum(counts)


def test_each_matrix_is_orthogonalized_once_in_the_job(corpus):
    argv = create_tiny_flags(corpus, f"{MUON} {TENSOR_2} --train-iters 1")
    outcome = launch_ranks(4, count_orthogonalized_matrices, argv)
    # Four blocks, each with Q, K, V, the attention output, gate, up and down.
    assert outcome.results == [7, 7, 7, 7], outcome.output


def test_fp16_skips_overflowing_steps_and_then_trains(corpus):
    flags = f"{MUON} --num-layers 1 --fp16 --initial-loss-scale 1048576 --hysteresis 1"
    run = run_pretraining_job(2, corpus, f"{flags} --use-distributed-optimizer --train-iters 12")
    norms = run.column("grad_norm")
    assert norms[0] is None and norms[-1] > 0


@pytest.mark.parametrize(
    ("world_size", "flags", "expected"),
    [
        (2, f"{TENSOR_2} --verify-layout", "The layout matches one process"),
        (0, f"{TENSOR_2} --world-size 4 --use-distributed-optimizer --dry-run", "4 cpu rank(s)"),
    ],
)
def test_layout_checks_support_muon(corpus, world_size, flags, expected):
    argv = create_tiny_flags(corpus, f"{MUON} --num-layers 1 {flags}")
    outcome = launch_ranks(world_size, pretrain_bert, argv)
    assert not any(outcome.exit_codes) and expected in outcome.output, outcome.output


def test_adam_state_is_not_resumed_with_muon(corpus, tmp_path):
    run_pretraining_job(0, corpus, f"--train-iters 1 --save {tmp_path}")
    assert "--no-load-optim" in get_error_message(0, corpus, f"--optimizer muon --load {tmp_path}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--muon-nesterov", "--muon-nesterov requires --optimizer muon"),
        (f"{MUON} --muon-momentum 0", "requires a --muon-momentum above 0"),
        (f"{MUON} --muon-num-ns-steps 0", "must be at least 1"),
    ],
)
def test_invalid_flags_are_rejected(corpus, flags, message):
    with pytest.raises(UserError, match=message):
        parse_pretraining_flags("pretrain", create_tiny_flags(corpus, flags))
