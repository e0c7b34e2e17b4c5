"""`pretrain-glm` in every layout, with initialization from and export to other models."""

import functools
import re

import pytest
import torch

from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    DROPOUT,
    FLAN_T5,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    pretrain_glm,
    run_pretraining_job,
)

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE = "--pipeline-model-parallel-size"
OBJECTIVES = ["palm", "blank-infilling", "span-corruption"]


@pytest.fixture(scope="module")
def pretrain_cached(corpus):
    @functools.cache
    def pretrain(world_size, flags):
        return run_pretraining_job(
            world_size, corpus, f"--num-layers 2 --decoder-seq-length 16 {flags}", pretrain_glm
        )

    return pretrain


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (2, TENSOR_2),
        (2, f"{PIPELINE} 2"),
        (3, f"{PIPELINE} 3"),
        (4, f"{PIPELINE} 4"),
        (2, ""),
        (8, f"{TENSOR_2} {PIPELINE} 2 --sequence-parallel --use-distributed-optimizer"),
        (2, f"{PIPELINE} 2 --num-layers-per-virtual-pipeline-stage 1"),
    ],
)
def test_layout_matches_one_process(pretrain_cached, objective, world_size, layout):
    # Merging the ranks' shards also asserts that the tied embedding's replicas are identical.
    flags = f"--objective {objective}"
    assert_runs_match(pretrain_cached(world_size, f"{flags} {layout}"), pretrain_cached(0, flags))


@pytest.mark.parametrize(
    ("model", "world_size", "layout"),
    [
        ("", 3, f"{PIPELINE} 3 --pipeline-model-parallel-split-rank 2"),  # a one-stage decoder
        ("", 8, f"{TENSOR_2} {PIPELINE} 2"),
        ("--post-norm --embedding-norm", 6, f"{TENSOR_2} {PIPELINE} 3 --sequence-parallel"),
        ("--position-embedding-type rope --decoder-num-layers 3", 2, f"{PIPELINE} 2"),
        (FLAN_T5, 8, f"{TENSOR_2} {PIPELINE} 4 --sequence-parallel"),
        (FLAN_T5, 4, f"{PIPELINE} 2 --num-layers-per-virtual-pipeline-stage 1 --use-torch-fsdp2"),
    ],
)
def test_model_variants_and_stage_placements_match_one_process(
    pretrain_cached, model, world_size, layout
):
    assert_runs_match(pretrain_cached(world_size, f"{model} {layout}"), pretrain_cached(0, model))


def test_recomputation_and_resuming_are_exact_with_dropout(pretrain_cached, tmp_path):
    flags = f"--objective span-corruption {DROPOUT} {TENSOR_2}"
    pretrain_cached(2, f"{flags} --recompute-granularity full --save {tmp_path} --exit-interval 4")
    resumed = pretrain_cached(2, f"{flags} --recompute-granularity selective --load {tmp_path}")
    uninterrupted = pretrain_cached(2, flags)
    assert all(
        torch.equal(resumed.weights[name], uninterrupted.weights[name])
        for name in uninterrupted.weights
    )
    assert open_model(tmp_path).tokenizer.token(101) == "<extra_id_0>"


@pytest.mark.parametrize(
    ("flags", "loss_weights", "absent_module"),
    [
        ("--lm-loss-weight 2 --sop-loss-weight 0", {"lm": 2, "decoder": 1}, "sentence_head"),
        ("--lm-loss-weight 0 --decoder-loss-weight 0.5", {"sop": 1, "decoder": 0.5}, "lm_head"),
        ("--decoder-loss-weight 0", {"lm": 1, "sop": 1}, "decoder"),
    ],
)
def test_loss_with_zero_weight_builds_no_head(pretrain_cached, flags, loss_weights, absent_module):
    result = pretrain_cached(0, flags)
    row = result.rows[0]
    assert {key for key in row if key.endswith("_loss")} == {
        f"{name}_loss" for name in loss_weights
    }
    assert row["loss"] == pytest.approx(
        sum(weight * row[f"{name}_loss"] for name, weight in loss_weights.items())
    )
    assert not any(name.startswith(absent_module) for name in result.weights)


@pytest.mark.parametrize("objective", ["palm", "span-corruption"])
def test_bert_checkpoint_initializes_encoder_and_embeddings(
    corpus, pretrain_cached, tmp_path, objective
):
    bert = run_pretraining_job(0, corpus, f"--num-layers 2 --post-norm --save {tmp_path}/bert")
    flags = f"--objective {objective} --pretrained-checkpoint {tmp_path}/bert --lr 0"
    glm = pretrain_cached(4, f"{flags} {TENSOR_2} {PIPELINE} 2 --save {tmp_path}/glm")
    for name, weight in bert.weights.items():
        if objective == "palm" or name.startswith(("words", "embeddings", "encoder")):
            assert torch.equal(glm.weights[name][: len(weight)], weight), name
    assert_runs_match(glm, pretrain_cached(0, flags))
    assert re.search("New, with random weights.*decoder", glm.output)
    assert re.search("will not export.*--post-norm.*iteration +1/", glm.output, re.DOTALL)
    with pytest.raises(SystemExit, match="--post-norm"):
        main(
            [
                "convert-checkpoint",
                f"--load={tmp_path}/glm",
                f"--save={tmp_path}/out",
                "--to=huggingface",
            ]
        )
    # In the other direction, the encoder-decoder checkpoint's encoder initializes a BERT.
    restored_bert = run_pretraining_job(
        0, corpus, f"--num-layers 2 --pretrained-checkpoint {tmp_path}/glm --lr 0"
    )
    assert torch.equal(
        restored_bert.weights["encoder.blocks.1.qkv.weight"],
        bert.weights["encoder.blocks.1.qkv.weight"],
    )


def extract_sample_lines(output):
    return re.findall(r"^(?:sample \d|  (?:en|de)coder .*)$", output, re.MULTILINE)


def test_samples_are_shown_once_and_identically_in_every_layout(corpus, pretrain_cached):
    flags = "--show-samples 2 --eval-interval 10"
    lines = extract_sample_lines(pretrain_cached(0, flags).output)
    assert len(lines) == 2 * 7
    assert re.fullmatch(r"  encoder input: +\[CLS\].*\[SEP\]", lines[1])
    assert re.fullmatch(r"  decoder labels: .*\[SEP\]", lines[5])
    assert len(lines[5].split()) == len(lines[6].split())
    assert (
        extract_sample_lines(pretrain_cached(8, f"{flags} {TENSOR_2} {PIPELINE} 2").output) == lines
    )
    assert (
        len(extract_sample_lines(run_pretraining_job(2, corpus, f"{flags} {PIPELINE} 2").output))
        == 2 * 4
    )


def test_verify_layout_and_dry_run(corpus):
    flags = create_tiny_flags(corpus, f"--objective span-corruption {PIPELINE} 2")
    assert (
        "matches one process"
        in launch_ranks(2, main, ["verify-layout", "pretrain-glm", *flags]).output
    )
    split_flags = "--pipeline-model-parallel-split-rank=1", "--decoder-num-layers=1", "--dry-run"
    output = launch_ranks(0, main, ["pretrain-glm", *flags, *split_flags]).output
    assert re.search(r"\n0 +0-0 +4 .*\n1 +1-1 +1 ", output), output


def test_megatron_t5_script_flags_train(corpus):
    flags = (
        "--encoder-num-layers 2 --decoder-num-layers 2 --kv-channels 16 --ffn-hidden-size 48 "
        "--encoder-seq-length 32 --decoder-seq-length 8 --max-position-embeddings 32 --bf16 "
        "--lr-decay-iters 10 --min-lr 0.00001 --lr-decay-style linear --weight-decay 1e-2 "
        "--lr-warmup-fraction .01 --vocab-extra-ids 100 --init-method-std 0.015 "
        "--transformer-impl transformer_engine --attention-backend auto --distributed-backend nccl "
        "--tokenizer-type BertWordPieceCase --split 99982,9,9 --save-interval 500"
    )
    losses = run_pretraining_job(0, corpus, flags, pretrain_glm).column("decoder_loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decoder-loss-weight 0 --lm-loss-weight 0 --sop-loss-weight 0", "Every loss is off"),
        ("--objective span-corruption --decoder-loss-weight 0", "Every loss is off"),
        ("--objective span-corruption --lm-loss-weight 1", "only the decoder's loss"),
        (f"{PIPELINE} 2 --pipeline-model-parallel-split-rank 2", "Choose from 1 to 1"),
        (f"{PIPELINE} 2 --pipeline-model-parallel-split-rank 0", "Choose from 1 to 1"),
        (
            "--max-position-embeddings 32 --decoder-seq-length 40",
            "--decoder-seq-length 40 is beyond",
        ),
        ("--objective span-corruption --vocab-extra-ids 1", "--vocab-extra-ids 1 is too few"),
        ("--objective blank-infilling --position-embedding-type rope", "does not encode"),
        ("--objective blank-infilling --position-embedding-type relative", "does not encode"),
    ],
)
def test_invalid_flags_produce_one_error_message(corpus, flags, message):
    assert message in get_error_message(2, corpus, flags, pretrain_glm)
