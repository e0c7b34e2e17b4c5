"""--recipe fast trains every objective, yields to explicit flags, and exports as ModernBERT."""

import shlex

import pytest
from transformers import AutoModelForMaskedLM

from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.training.jobs import build_model_config
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    assert_logits_match,
    compute_huggingface_logits,
    compute_native_logits,
    convert_checkpoint,
    create_mixed_length_samples,
)
from tests.helpers.runs import assert_logs_match, pretrain_glm, run_pretraining_job

RECIPE = "--recipe fast --num-layers 2"


def parse_recipe(flags=""):
    length = "" if "--train-samples" in flags else "--train-iters 1000"
    sizes = "--hidden-size 384 --num-attention-heads 6 --seq-length 128 --micro-batch-size 8"
    run_config = parse_pretraining_flags("test", shlex.split(f"{RECIPE} {sizes} {length} {flags}"))
    return run_config.settings, build_model_config(run_config, vocab_size=100)


def test_bert_resumes_and_exports_as_modernbert(corpus, tmp_path):
    run = tmp_path / "run"
    expected = run_pretraining_job(0, corpus, RECIPE)
    flags = f"{RECIPE} --save {run} --load {run}"
    run_pretraining_job(0, corpus, f"{flags} --exit-interval 4")
    resumed = run_pretraining_job(2, corpus, f"{flags} --tensor-model-parallel-size 2")
    assert_logs_match(resumed.rows, expected.rows[4:])
    model = AutoModelForMaskedLM.from_pretrained(convert_checkpoint(run, tmp_path / "export"))
    assert type(model).__name__ == "ModernBertForMaskedLM"
    samples = create_mixed_length_samples(types=1)
    assert_logits_match(
        compute_native_logits(run, samples), compute_huggingface_logits(model, samples)
    )


@pytest.mark.parametrize("objective", ["palm", "blank-infilling", "span-corruption"])
def test_every_objective_learns(corpus, objective):
    flags = f"{RECIPE} --objective {objective} --num-layers 1 --train-iters 40 --lr 1e-2"
    losses = run_pretraining_job(0, corpus, flags, pretrain_glm).column("decoder_loss")
    assert sum(losses[-10:]) / 10 < losses[0] - 0.1


@pytest.mark.parametrize(
    ("flags", "group", "field", "expected"),
    [
        ("", "optimizer", "optimizer", "muon"),
        ("--lr 0.5", "optimizer", "lr", 0.5),
        ("--optimizer adam", "optimizer", "optimizer", "adam"),
        ("--muon-momentum 0", "optimizer_options", "muon_momentum", 0),
        ("--lr-decay-style cosine", "optimizer", "lr_decay_style", "cosine"),
        ("--lr-wsd-decay-samples 80", "optimizer", "lr_wsd_decay_iters", None),
        ("--train-samples 800", "optimizer", "lr_wsd_decay_iters", None),
        ("--lr-warmup-iters 7", "optimizer", "lr_warmup_fraction", None),
        ("--mask-prob 0.2", "data", "mask_prob", 0.2),
        ("--attention-window 4", "model", "window_rotary_base", 10),
        ("--attention-window 64", "model", "window_rotary_base", None),
        ("--post-norm", "model", "post_norm", True),
        ("--bert-binary-head", "model", "bert_no_binary_head", False),
        ("--ffn-hidden-size 40", "model", "mlp_size", 40),
        ("--hidden-dropout 0.1", "model", "hidden_dropout", 0.1),
    ],
)
def test_explicit_flags_take_precedence(flags, group, field, expected):
    settings, model = parse_recipe(flags)
    assert getattr(model if group == "model" else getattr(settings, group), field) == expected


def test_skip_train_requires_no_run_length(tmp_path):
    flags = f"{RECIPE} --seq-length 8 --micro-batch-size 2 --pretrained-checkpoint {tmp_path}"
    run_config = parse_pretraining_flags("test", shlex.split(f"{flags} --skip-train"))
    assert run_config.settings.optimizer.lr_decay_style == "WSD"
    with pytest.raises(UserError, match="Missing --train-iters"):
        parse_pretraining_flags("test", shlex.split(flags))


def test_wider_models_get_lower_learning_rates_and_keep_their_mlp_parameter_count():
    rates = []
    for hidden_size in (128, 384, 768, 1024, 2560):
        settings, model = parse_recipe(f"--hidden-size {hidden_size} --num-attention-heads 2")
        assert 3 * model.mlp_size == pytest.approx(8 * hidden_size, rel=0.02)
        rates.append(settings.optimizer.lr)
    assert rates == sorted(set(rates), reverse=True)
