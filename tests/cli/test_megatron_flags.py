"""Compatibility with Megatron-LM's command-line flags."""

import argparse
import json
import shlex
import subprocess
import sys

import pytest

from megatron_ext.cli.main import main
from megatron_ext.cli.megatron_tables import IGNORED_FLAGS, UNSUPPORTED_FLAGS
from megatron_ext.cli.parsing import Parser
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.training.jobs import build_model_config
from megatron_ext.utils.errors import UserError
from tests.helpers.ranks import launch_ranks, run_on_ranks
from tests.helpers.runs import create_tiny_flags, pretrain_bert

# The flags of Megatron's example scripts, with smaller sizes.
COMMON_FLAGS = """
    --micro-batch-size 2 --global-batch-size 8 --train-iters 2 --lr 1e-4 --min-lr 1e-5
    --lr-decay-style linear --lr-decay-iters 990000 --lr-warmup-fraction .01 --weight-decay 1e-2
    --clip-grad 1.0 --weight-decay 1e-2 --clip-grad 1.0 --hidden-size 32 --num-attention-heads 4
    --max-position-embeddings 32 --log-interval 100 --save-interval 10000 --eval-interval 1000
    --eval-iters 10 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
"""
BERT_FLAGS = "--num-layers 2 --seq-length 32 --fp16 --split 949,50,1"
# Keyed by the flags that the run must report as ignored.
SCRIPT_FLAGS = {
    "--attention-backend": f"{BERT_FLAGS} --attention-backend auto --tensorboard-dir TMP_DIR/board",
    "--data-impl": f"{BERT_FLAGS} --distributed-backend nccl --data-impl mmap",
    "--transformer-impl, --attention-backend": """
        --encoder-num-layers 2 --encoder-seq-length 32 --kv-channels 8 --ffn-hidden-size 64 --bf16
        --init-method-std 0.015 --transformer-impl transformer_engine --attention-backend auto
        --distributed-backend nccl --tokenizer-type BertWordPieceCase --split 99982,9,9
    """,
}
FLAGS_OF_OLDER_RELEASES = """
    data-impl DDP-impl distribute-checkpointed-activations fp8-e4m3 fp8-hybrid local_rank
    log-batch-size-to-tensorboard mmap-warmup no-async-tensor-model-parallel-allreduce
    no-contiguous-buffers-in-local-ddp no-query-key-layer-scaling
    no-scatter-gather-tensors-in-pipeline overlap-p2p-communication override-lr-scheduler
    use-checkpoint-lr-scheduler use-legacy-models
"""


def parse_flags(flags, add_flags=None):
    """Return the settings, the model config and the script's own arguments for `flags`."""
    run_config = parse_pretraining_flags("pretrain", create_tiny_flags("", flags), add_flags)
    model = build_model_config(run_config, vocab_size=10)
    return run_config.settings, model, run_config.script_flags


@pytest.mark.parametrize("ignored", SCRIPT_FLAGS, ids=["bert-340m", "bert-with-mp", "t5-encoder"])
def test_megatron_example_scripts_train(corpus, tmp_path, ignored):
    flags = (
        f"{COMMON_FLAGS} {SCRIPT_FLAGS[ignored]} --save TMP_DIR/run --load TMP_DIR/run --device cpu"
    )
    argv = [argument.replace("TMP_DIR", str(tmp_path)) for argument in flags.split()]
    outcome = launch_ranks(4, pretrain_bert, argv + shlex.split(corpus))
    assert not any(outcome.exit_codes), outcome.output
    assert outcome.output.count(f"Ignoring flags that have no effect: {ignored}\n") == 1
    assert "validation loss at iteration 2" in outcome.output
    assert (tmp_path / "run" / "latest_checkpointed_iteration.txt").read_text().strip() == "2"


def test_megatron_t5_script_trains_span_corruption(corpus, tmp_path):
    flags = f"{COMMON_FLAGS} {SCRIPT_FLAGS['--transformer-impl, --attention-backend']} {corpus}"
    flags += " --decoder-num-layers 1 --decoder-seq-length 16 --vocab-extra-ids 100 --device cpu"
    flags += " --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
    argv = ["pretrain-t5", *shlex.split(f"{flags} --save {tmp_path} --load {tmp_path}")]
    outcome = launch_ranks(0, main, argv)
    assert outcome.exit_codes == [0] and "--objective" not in outcome.output, outcome.output
    info = json.loads((tmp_path / "run_info.json").read_text())
    assert info["settings"]["objective"] == "span-corruption"
    assert (info["model"]["decoder_num_layers"], info["model"]["no_lm_head"]) == (1, True)
    assert "<extra_id_99>" in next(tmp_path.rglob("tokenizer.json")).read_text()


def test_pretrain_t5_rejects_another_objective():
    with pytest.raises(SystemExit, match="--objective palm requires pretrain-glm"):
        main(["pretrain-t5", *create_tiny_flags("", "--objective palm")])


@pytest.mark.parametrize(
    ("misspelt", "expected"),
    [
        ("--hiden-size 8", "--hidden-size"),
        ("--seq_length=8", "--seq-length"),
        ("-lr 1", "--lr"),
        ("--use-flash-atn", "--use-flash-attn"),
    ],
)
def test_misspelt_flag_gets_a_suggestion(misspelt, expected):
    with pytest.raises(UserError, match=rf"Did you mean {expected}\?"):
        parse_flags(misspelt)


def test_ignored_flags_change_nothing_and_are_logged_in_one_line(capsys):
    flags = "--exit-signal-handler --local-rank=1 --local_rank 1 --optimizer adam --use-flash-attn"
    assert parse_flags(flags) == parse_flags("")
    assert capsys.readouterr().out == (
        "Ignoring flags that have no effect: "
        "--exit-signal-handler, --local-rank, --local_rank, --use-flash-attn\n"
    )


def test_unsupported_flags_are_all_named_in_one_error():
    flags = "--num-experts 8 --use-flash-attn --rotary-percent 0.5 --squared-relu --no-such-flag"
    with pytest.raises(
        UserError, match=r"--num-experts, --rotary-percent, --squared-relu.*--no-such"
    ):
        parse_flags(flags)


@pytest.mark.parametrize(
    "flags",
    ["--softmax-type off-by-one", "--use-mup", "--attn-logit-softcapping 30", "--qk-l2-norm"],
)
def test_flag_that_changes_the_model_is_rejected(flags):
    with pytest.raises(UserError, match=f"not supported: {flags.split()[0]}\\."):
        parse_flags(flags)


def test_checkpoint_flags_and_default_values_are_ignored():
    flags = "--ckpt-fully-parallel-load --auto-detect-ckpt-format --dist-ckpt-strictness log_all"
    assert parse_flags(f"{flags} --softmax-type vanilla --spec local") == parse_flags("")


def list_megatron_options():
    """Return whether each of Megatron-LM's options takes a value, and its default."""
    from megatron.training.arguments import add_megatron_arguments

    parser = argparse.ArgumentParser()
    add_megatron_arguments(parser)
    actions = parser._option_string_actions
    return {option: (action.nargs != 0, str(action.default)) for option, action in actions.items()}


def test_flag_tables_match_and_cover_megatron_parser(monkeypatch):
    (options,) = run_on_ranks(0, list_megatron_options)

    def exit_with_unknown_options(parser, _argv):
        raise SystemExit([option for option in options if not parser.find_action(option)])

    monkeypatch.setattr(Parser, "parse_known_args", exit_with_unknown_options)
    for command in ("pretrain-bert", "pretrain-t5", "finetune-classifier"):
        with pytest.raises(SystemExit) as caught:
            main([command])
        assert caught.value.code == [], command
    removed_upstream = set()
    for entry in [*IGNORED_FLAGS.split(), *UNSUPPORTED_FLAGS.split()]:
        name, separator, neutral_value = entry.partition("=")
        if f"--{name}" not in options:
            removed_upstream.add(name)
            continue
        takes_value, default = options[f"--{name}"]
        assert takes_value == bool(separator), name
        if neutral_value not in ("", "*") and default != "None":
            assert default in (neutral_value, f"{neutral_value}.0"), name
    assert removed_upstream == set(FLAGS_OF_OLDER_RELEASES.split())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--recompute-activations", "--recompute-granularity selective"),
        ("--recompute-activations --recompute-granularity full", "--recompute-granularity full"),
        (
            "--checkpoint-activations --activations-checkpoint-method block "
            "--checkpoint-num-layers 2 --distribute-checkpointed-activations",
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
        ),
        (
            "--batch-size 4 --warmup 0.1 --model-parallel-size 2 --layernorm-epsilon 1e-6",
            "--micro-batch-size 4 --lr-warmup-fraction 0.1 --tensor-model-parallel-size 2 "
            "--norm-epsilon 1e-6",
        ),
        (
            "--swiglu --hidden-size 1024",
            "--gated-mlp --activation silu --hidden-size 1024 --ffn-hidden-size 2688",
        ),
        ("--ffn-hidden-size 96 --swiglu", "--gated-mlp --activation silu --ffn-hidden-size 96"),
        ("--openai-gelu", "--activation gelu_tanh --head-activation gelu_tanh"),
        (
            "--use-rotary-position-embeddings --no-position-embedding",
            "--position-embedding-type rope",
        ),
    ],
)
def test_deprecated_flags_and_shorthands_equal_their_replacements(old, new):
    assert parse_flags(old) == parse_flags(new) != parse_flags("")


def test_script_can_define_an_unsupported_flag():
    *_, script_arguments = parse_flags(
        "--num-experts 8", lambda parser: parser.add_argument("--num-experts", type=int)
    )
    assert script_arguments.num_experts == 8


def test_help_does_not_import_torch():
    script = "from megatron_ext.cli.main import main; import sys; main(['verify-layout', '--help'])"
    command = [sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"]
    assert b"--verify-steps" in subprocess.check_output(command, timeout=30)
