"""A Megatron-LM checkpoint gives megatron-core's logits, and its files are never modified."""

import dataclasses
import io
import os
import re
import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.formats.megatron_arguments import REJECTED_ARGUMENTS, classify_argument
from megatron_ext.checkpoint.formats.pickles import load_torch_record
from megatron_ext.cli.main import main
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    TENSOR_2,
    assert_logits_match,
    compute_huggingface_logits,
    compute_native_logits,
    create_mixed_length_samples,
    get_vocab_file,
)
from tests.helpers.megatron_writer import (
    UNSUPPORTED_FLAGS,
    create_common_state,
    create_interleaved_chunk,
    save_rank,
    to_legacy_state_dict,
    write_sharded_checkpoints,
    write_unsharded_checkpoints,
)
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import get_error_message, run_pretraining_job

SAMPLES = create_mixed_length_samples()


@pytest.fixture(scope="module")
def megatron(tmp_path_factory, corpus):
    directory = tmp_path_factory.mktemp("megatron")
    ((weights, logits, erf_logits, rotary_logits),) = run_on_ranks(
        1, write_unsharded_checkpoints, directory, SAMPLES
    )
    run_on_ranks(4, write_sharded_checkpoints, directory, weights)
    state = create_common_state(Namespace(num_attention_heads=4, bias_gelu_fusion=True))
    save_rank(
        directory / "one file", "mp_rank_00", state | {"model": to_legacy_state_dict(weights)}
    )
    for stage in range(2):
        chunks = {f"model{n}": create_interleaved_chunk(weights, 2 * n + stage) for n in range(2)}
        save_rank(directory / "interleaved", f"mp_rank_00_{stage:03d}", state | chunks)
    tokenizer = TokenizerConfig(vocab_file=get_vocab_file(corpus))
    return SimpleNamespace(
        directory=directory,
        weights=weights,
        logits=logits,
        erf_logits=erf_logits,
        rotary_logits=rotary_logits,
        tokenizer=tokenizer,
    )


@pytest.mark.parametrize(
    "layout",
    [
        *("version 0", "version 1", "version 3", "one file", "interleaved"),
        *("core names", "torch_dist", "torch_dist by layer", "all arguments"),
    ],
)
def test_each_checkpoint_layout_matches_megatron_logits(layout, megatron):
    # This tolerance distinguishes the erf and tanh forms of GELU.
    logits = compute_native_logits(megatron.directory / layout, SAMPLES, 1, megatron.tokenizer)
    assert_logits_match(logits, megatron.logits, 1e-5)
    with pytest.raises(AssertionError):
        assert_logits_match(logits, megatron.erf_logits, 1e-5)


@pytest.mark.parametrize("layout", ["version 0", "torch_dist"])
def test_checkpoint_loads_at_another_tensor_parallel_size(layout, megatron):
    for logits in run_on_ranks(
        4, compute_native_logits, megatron.directory / layout, SAMPLES, 4, megatron.tokenizer
    ):
        assert_logits_match(logits, megatron.logits, 1e-5)


def test_rotary_positions_match_megatron_logits(megatron):
    logits = compute_native_logits(megatron.directory / "rotary", SAMPLES, 1, megatron.tokenizer)
    assert_logits_match(logits, megatron.rotary_logits, 1e-5)


def test_flags_supply_missing_arguments(megatron, tmp_path):
    bare = megatron.directory / "bare"
    with pytest.raises(UserError, match="--vocab-file or --tokenizer-model"):
        open_model(bare)
    with pytest.raises(UserError, match="--num-attention-heads"):
        open_model(bare, megatron.tokenizer)
    logits = compute_native_logits(bare, SAMPLES, 1, megatron.tokenizer, {"num_attention_heads": 4})
    assert_logits_match(logits, megatron.erf_logits, 1e-5)

    extended_vocabulary = megatron.tokenizer.vocab_file.read_text() + "".join(
        f"x{n}\n" for n in range(50)
    )
    (tmp_path / "vocab.txt").write_text(extended_vocabulary)
    with pytest.raises(UserError, match="151 tokens"):
        open_model(bare, TokenizerConfig(vocab_file=tmp_path / "vocab.txt"))


def test_export_logs_approximate_head_activation(megatron, tmp_path, capsys):
    from transformers import AutoModelForPreTraining

    paths = ["--load", megatron.directory / "version 3", "--save", tmp_path]
    vocabulary = ["--vocab-file", megatron.tokenizer.vocab_file]
    main(["convert-checkpoint", "--to", "huggingface", *map(str, paths + vocabulary)])
    assert "can only approximate" in capsys.readouterr().out
    logits = compute_huggingface_logits(AutoModelForPreTraining.from_pretrained(tmp_path), SAMPLES)
    assert_logits_match(logits[1:], megatron.logits[1:], 1e-5)  # the sentence head has no GELU
    assert_logits_match(logits[:1], megatron.logits[:1], 1e-3)


def test_run_resumes_without_modifying_megatron_files(megatron, corpus, tmp_path):
    run = shutil.copytree(megatron.directory / "version 3", tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    flags = f"--load {run} --save {run} --save-interval 1 --keep-last 1"
    assert "--no-load-optim" in get_error_message(0, corpus, flags)

    first = run_pretraining_job(2, corpus, f"{flags} {TENSOR_2} --no-load-optim --exit-interval 8")
    assert "sample order changes" in first.output
    assert first.column("iteration") == [7, 8] and first.column("consumed_samples") == [56, 64]
    assert "learning rate of 5.000E-04" in first.output  # 40 of 80 samples into the decay
    assert first.column("learning_rate") == pytest.approx([4e-4, 3e-4])
    assert run_pretraining_job(0, corpus, flags).column("iteration") == [9, 10]
    assert sorted(path.name for path in run.glob("iter_*")) == ["iter_0000006", "iter_0000010"]
    assert before == {path: path.read_bytes() for path in before}

    shutil.copytree(run / "iter_0000006", run / "iter_0000012")
    assert "iter_0000012" in get_error_message(0, corpus, f"{flags} --train-iters 20")


def test_resuming_reports_only_the_changed_schedules(megatron, corpus, tmp_path):
    arguments = Namespace(
        num_attention_heads=4,
        lr_decay_style="WSD",
        lr_wsd_decay_iters=4,
        lr_wsd_decay_samples=None,
        lr_wsd_decay_style="exponential",
        global_batch_size=2,
        rampup_batch_size=None,
        step_batch_size_schedule="0:4 1K:8",
    )
    state = create_common_state(arguments) | {"model": to_legacy_state_dict(megatron.weights)}
    save_rank(tmp_path, "mp_rank_00", state)
    flags = f"--load {tmp_path} --no-load-optim --lr-decay-style WSD --lr-wsd-decay-iters 3"
    output = run_pretraining_job(0, corpus, flags).output
    assert re.findall("Changed since the checkpoint: (.*)", output) == [
        "--lr-wsd-decay-iters, from 4 to 3.",
        "--step-batch-size-schedule, from 0:4 1K:8 to None.",
    ]


def test_release_checkpoint_loads_only_weights(megatron, corpus, tmp_path):
    shutil.copytree(megatron.directory / "one file/iter_0000006", tmp_path / "release")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release\n")
    run = run_pretraining_job(0, corpus, f"--load {tmp_path} --train-iters 1 --lr 0")
    assert run.column("iteration") == [1]
    assert torch.equal(run.weights["sentence_head.bias"], megatron.weights["binary_head.bias"])


def test_missing_rank_is_named(megatron, tmp_path):
    run = shutil.copytree(megatron.directory / "version 3", tmp_path / "run")
    for stage in range(2):
        shutil.rmtree(run / f"iter_0000006/mp_rank_01_00{stage}")
    with pytest.raises(UserError, match="mp_rank_01_000"):
        open_model(run, megatron.tokenizer)


def test_unsupported_argument_is_named(megatron, tmp_path):
    state = create_common_state(Namespace(apply_residual_connection_post_layernorm=True))
    save_rank(tmp_path, "mp_rank_00", state | {"model": to_legacy_state_dict(megatron.weights)})
    with pytest.raises(UserError, match="--apply-residual-connection-post-layernorm"):
        open_model(tmp_path, megatron.tokenizer)


@pytest.mark.parametrize("flags", UNSUPPORTED_FLAGS)
def test_stored_argument_that_changes_the_output_is_rejected(flags, megatron):
    with pytest.raises(UserError, match=f"was trained with {flags}, which is not supported"):
        open_model(megatron.directory / flags, megatron.tokenizer)


def list_megatron_model_arguments():
    """Return the names of TransformerConfig's fields and of the "network size" arguments."""
    from megatron.core.transformer import TransformerConfig
    from megatron.training.arguments import add_megatron_arguments

    parser = ArgumentParser(allow_abbrev=False)
    add_megatron_arguments(parser)
    (group,) = (group for group in parser._action_groups if group.title == "network size")
    names = [field.name for field in dataclasses.fields(TransformerConfig)]
    return names + [action.dest for action in group._group_actions]


def test_every_model_argument_of_installed_megatron_is_classified():
    (names,) = run_on_ranks(1, list_megatron_model_arguments)
    assert {"softmax_type", "rotary_percent"} <= set(names)
    assert [name for name in names if classify_argument(name) is None] == []
    assert classify_argument("new_attention_option") is None


@pytest.mark.parametrize("name", [name for name in REJECTED_ARGUMENTS if name != "add_bias_linear"])
def test_each_rejected_argument_is_named(name, megatron, tmp_path):
    state = create_common_state(Namespace(**{name: ["unsupported"]}))
    save_rank(tmp_path, "mp_rank_00", state | {"model": to_legacy_state_dict(megatron.weights)})
    with pytest.raises(UserError, match=f"trained with --{name.replace('_', '-')} "):
        open_model(tmp_path, megatron.tokenizer)


def test_builtin_layer_spec_and_disabled_features_are_accepted(megatron, tmp_path):
    state = create_common_state(Namespace(num_attention_heads=4, spec=["local"], mtp_num_layers=0))
    save_rank(tmp_path, "mp_rank_00", state | {"model": to_legacy_state_dict(megatron.weights)})
    logits = compute_native_logits(tmp_path, SAMPLES, 1, megatron.tokenizer)
    assert_logits_match(logits, megatron.logits, 1e-5)


def test_position_arguments_that_megatron_bert_ignores_are_ignored(megatron, capsys):
    checkpoint = megatron.directory / "ignored rotary positions"
    logits = compute_native_logits(checkpoint, SAMPLES, 1, megatron.tokenizer)
    assert_logits_match(logits, megatron.logits, 1e-5)

    checkpoint = megatron.directory / "ignored rotary base"
    logits = compute_native_logits(checkpoint, SAMPLES, 1, megatron.tokenizer)
    assert_logits_match(logits, megatron.rotary_logits, 1e-5)
    assert "stores --rotary-base 500, which" in capsys.readouterr().out


def test_unsupported_position_encodings_are_rejected(megatron, tmp_path):
    with pytest.raises(UserError, match="--position-embedding-type yarn"):
        open_model(megatron.directory / "yarn", megatron.tokenizer)
    state = create_common_state(
        Namespace(num_attention_heads=4, use_rotary_position_embeddings=True)
    )
    save_rank(tmp_path, "mp_rank_00", state | {"model": to_legacy_state_dict(megatron.weights)})
    with pytest.raises(UserError, match="--use-rotary-position-embeddings and learned positions"):
        open_model(tmp_path, megatron.tokenizer)


def test_openai_gelu_applies_only_to_legacy_models(megatron, tmp_path):
    logits = compute_native_logits(
        megatron.directory / "openai_gelu", SAMPLES, 1, megatron.tokenizer
    )
    assert_logits_match(logits, megatron.erf_logits, 1e-5)

    state = create_common_state(
        Namespace(num_attention_heads=4, openai_gelu=True, bias_gelu_fusion=False)
    )
    save_rank(tmp_path, "mp_rank_00", state | {"model": to_legacy_state_dict(megatron.weights)})
    config = open_model(tmp_path, megatron.tokenizer).config
    assert (config.activation, config.head_activation) == ("gelu_tanh", "gelu_tanh")


def test_run_state_is_read_without_common_pt(megatron):
    checkpoint = megatron.directory / "torch_dist/iter_0000006"
    assert not (checkpoint / "common.pt").exists()
    progress = open_model(checkpoint, megatron.tokenizer).run.progress
    assert progress == {"iteration": 6, "consumed_samples": 48, "scheduled_samples": 40}


def test_truncated_common_state_names_its_file(megatron, tmp_path):
    run = shutil.copytree(megatron.directory / "torch_dist", tmp_path / "run")
    for path in run.rglob("*.distcp"):
        os.truncate(path, 100)
    with pytest.raises(UserError, match=r"Cannot read \S+\.distcp"):
        open_model(run, megatron.tokenizer)


def test_missing_common_pt_is_named(megatron, tmp_path):
    golden = Path(__file__).parents[1] / "golden/files/megatron_core_0.16"
    run = shutil.copytree(golden, tmp_path / "run", ignore=shutil.ignore_patterns("common.pt"))
    with pytest.raises(UserError, match=r"Cannot read \S+common\.pt"):
        open_model(run, megatron.tokenizer)


@pytest.mark.parametrize("is_zip", [True, False])
def test_opening_does_not_run_pickled_code(is_zip, megatron, tmp_path):
    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    state = create_common_state(
        Namespace(num_attention_heads=4, extra=CreatesDirectoryWhenUnpickled())
    )
    save_rank(
        tmp_path, "mp_rank_00", state | {"model": to_legacy_state_dict(megatron.weights)}, is_zip
    )
    assert_logits_match(
        compute_native_logits(tmp_path, SAMPLES, 1, megatron.tokenizer), megatron.logits
    )
    assert not (tmp_path / "created").exists()

    record = io.BytesIO()
    torch.save([state], record, _use_new_zipfile_serialization=is_zip)
    (tmp_path / "records").write_bytes(b"before" + record.getvalue() + b"after")
    (loaded,) = load_torch_record(tmp_path / "records", len(b"before"), len(record.getvalue()))
    assert loaded["args"].num_attention_heads == 4
    assert not (tmp_path / "created").exists()
