"""A resumed run matches an uninterrupted one, in any parallel layout."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from tests.helpers.checkpoints import (
    TENSOR_2,
    TENSOR_2_PIPELINE_2,
    assert_identical,
    assert_logits_match,
    compute_native_logits,
    create_mixed_length_samples,
    get_vocab_file,
    read_stored_weights,
)
from tests.helpers.runs import (
    DROPOUT,
    assert_runs_match,
    get_error_message,
    pretrain_glm,
    run_pretraining_job,
)

LAYOUTS = {
    "one process": (0, ""),
    "data 2": (2, ""),
    "pipeline 3": (3, "--pipeline-model-parallel-size 3"),
    "tensor 2 x pipeline 2": (4, TENSOR_2_PIPELINE_2),
    "tensor 2 x sharded 2": (4, f"{TENSOR_2} --use-torch-fsdp2"),
    "interleaved": (
        2,
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
    ),
}
_SMALL_LAYOUTS = ["one process", "data 2", "pipeline 3"]


@pytest.fixture(scope="module")
def halfway_run(corpus, tmp_path_factory):
    """A function from a layout to the directory of a run that exited after 5 of 10 iterations."""
    directories = {}

    def get_checkpoint_directory(layout="one process"):
        if layout not in directories:
            world_size, flags = LAYOUTS[layout]
            directories[layout] = tmp_path_factory.mktemp("halfway_run")
            run_pretraining_job(
                world_size, corpus, f"{flags} --save {directories[layout]} --exit-interval 5"
            )
        return directories[layout]

    return get_checkpoint_directory


def select_second_half(run):
    return dataclasses.replace(run, rows=[row for row in run.rows if row["iteration"] > 5])


def list_entry_names(directory):
    return sorted(set(os.listdir(directory)) - {".lock", "run_config.yaml", "run_info.json"})


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        *(("tensor 2 x pipeline 2", layout) for layout in _SMALL_LAYOUTS),
        *((layout, "tensor 2 x pipeline 2") for layout in _SMALL_LAYOUTS),
        ("tensor 2 x sharded 2", "interleaved"),
        ("interleaved", "tensor 2 x sharded 2"),
    ],
)
def test_checkpoint_resumes_in_another_layout(saved, resumed, corpus, halfway_run, one_process):
    world_size, flags = LAYOUTS[resumed]
    run = run_pretraining_job(world_size, corpus, f"{flags} --load {halfway_run(saved)}")
    assert_runs_match(run, select_second_half(one_process()))
    assert "iter_0000005" in run.output and "Changed" not in run.output


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [(4, TENSOR_2), (0, "--fp16 --initial-loss-scale 1e6 --hysteresis 1 --loss-scale-window 3")],
)
def test_resuming_with_dropout_is_exact(world_size, flags, corpus, tmp_path):
    uninterrupted = run_pretraining_job(
        world_size, corpus, f"{flags} {DROPOUT} --save {tmp_path} --save-interval 5"
    )
    resumed = run_pretraining_job(
        world_size, corpus, f"{flags} {DROPOUT} --load {tmp_path}/iter_0000005"
    )
    assert_runs_match(resumed, select_second_half(uninterrupted), tolerance=0)
    assert_identical(read_stored_weights(tmp_path), uninterrupted.weights)


def test_replicas_write_balanced_disjoint_shards_without_pickles(halfway_run):
    directory = halfway_run("data 2") / "iter_0000005"
    files = sorted(directory.glob("*.safetensors"))
    first, second = (load_file(path) for path in files)
    assert not first.keys() & second.keys()
    assert 0.9 < files[0].stat().st_size / files[1].stat().st_size < 1.1
    assert {path.suffix for path in directory.rglob("*.*")} == {".safetensors", ".json", ".txt"}
    assert {path.stat().st_mode for path in files} == {
        (directory / "checkpoint.json").stat().st_mode
    }


def test_same_load_and_save_starts_then_resumes_and_keeps_newest_and_best(corpus, tmp_path):
    flags = f"--load {tmp_path} --save {tmp_path} --save-interval 2"
    assert (
        "starting a fresh run"
        in run_pretraining_job(0, corpus, f"{flags} --exit-interval 6").output
    )
    latest = "latest_checkpointed_iteration.txt"
    assert list_entry_names(tmp_path) == ["iter_0000002", "iter_0000004", "iter_0000006", latest]

    (tmp_path / "best_checkpointed_iteration.txt").write_text("4")
    run = run_pretraining_job(
        0, corpus, f"{flags} --keep-last 2 --pretrained-checkpoint ./no-such-model"
    )
    assert run.column("iteration") == [7, 8, 9, 10]
    assert list_entry_names(tmp_path)[1:] == [
        "iter_0000004",
        "iter_0000008",
        "iter_0000010",
        latest,
    ]
    assert (tmp_path / latest).read_text() == "10"
    assert open_model(tmp_path).name.endswith("iter_0000004")


def test_resuming_logs_changed_flags_and_uses_stored_tokenizer(corpus, halfway_run):
    data = corpus.partition(" --vocab-file")[0]
    prefix = data.removeprefix("--data-path ")
    changes = f"--global-batch-size 4 --train-iters 7 --data-path 1 {prefix} 2 {prefix}"
    run = run_pretraining_job(0, data, f"--load {halfway_run()} {changes}")
    assert run.column("consumed_samples") == [44, 48]
    for change in (
        "--global-batch-size, from 8 to 4",
        "--train-iters, from 10 to 7",
        "--data-path",
    ):
        assert f"Changed since the checkpoint: {change}" in run.output


@pytest.mark.parametrize("change", ["path", "content", "seed"])
def test_resuming_warns_if_and_only_if_sample_order_changes(change, corpus, halfway_run, tmp_path):
    prefix = Path(corpus.split()[1])
    for suffix in (".bin", ".idx"):  # without a manifest, like Megatron-LM's files
        shutil.copy(f"{prefix}{suffix}", tmp_path / f"copy{suffix}")
    if change == "content":
        tokens = np.memmap(tmp_path / "copy.bin", np.uint16, "r+")
        tokens[:] = tokens[::-1].copy()
        tokens.flush()
    flags = f"--load {halfway_run()} --data-path {tmp_path}/copy --exit-interval 6"
    output = run_pretraining_job(0, corpus, flags + " --seed 1" * (change == "seed")).output
    causes = re.findall(r"sample order differs .* change in (.*?)\. Training continues", output)
    expected = {"content": ["the fingerprint of the training corpus"], "seed": ["--seed"]}
    assert causes == expected.get(change, [])


def test_resuming_warns_if_mask_rate_changes_the_passages_of_span_corruption(corpus, tmp_path):
    flags = f"--objective span-corruption --num-layers 1 --load {tmp_path} --save {tmp_path}"
    flags += " --exit-interval 1"
    outputs = [
        run_pretraining_job(0, corpus, f"{flags} {changed_flags}", pretrain_glm).output
        for changed_flags in ("", "--short-seq-prob 0", "--mask-prob 0.4")
    ]
    assert ["sample order differs" in output for output in outputs] == [False, False, True]


def test_resuming_completed_run_logs_it_and_changes_nothing(corpus, halfway_run):
    run = run_pretraining_job(
        0, corpus, f"--load {halfway_run()} --save {halfway_run()} --train-iters 5"
    )
    assert "already complete" in run.output and not run.column("iteration")
    assert_identical(run.weights, read_stored_weights(halfway_run()))


def test_finetune_loads_only_the_weights(corpus, halfway_run):
    run = run_pretraining_job(
        0, corpus, f"--load {halfway_run()} --finetune --lr 0 --train-iters 2"
    )
    assert run.column("consumed_samples") == [8, 16]
    assert_identical(run.weights, read_stored_weights(halfway_run()))


def test_no_load_optim_keeps_schedule_and_resets_optimizer(
    corpus, halfway_run, one_process, tmp_path
):
    run_pretraining_job(0, corpus, f"--save {tmp_path} --exit-interval 5 --no-save-optim")
    assert "--no-load-optim" in get_error_message(0, corpus, f"--load {tmp_path}")
    run = run_pretraining_job(0, corpus, f"--load {tmp_path} --no-load-optim")
    uninterrupted = select_second_half(one_process())
    assert run.column("learning_rate") == uninterrupted.column("learning_rate")
    assert run.column("loss")[0] == uninterrupted.column("loss")[0]
    assert run.column("loss")[1] != uninterrupted.column("loss")[1]
    assert_identical(
        run_pretraining_job(0, corpus, f"--load {halfway_run()} --no-load-optim").weights,
        run.weights,
    )


def test_requeued_command_resets_optimizer_only_once(corpus, halfway_run, tmp_path):
    run = shutil.copytree(halfway_run(), tmp_path / "run")
    command = f"--load {run} --save {run} --no-load-optim --exit-interval 7"
    assert "optimizer state is reset" in run_pretraining_job(0, corpus, command).output
    run_with_new_save = run_pretraining_job(0, corpus, f"{command} --save {tmp_path}/new")
    requeued = run_pretraining_job(0, corpus, command)
    assert "optimizer state is reset" in run_with_new_save.output
    assert "optimizer state is kept" in requeued.output
    uninterrupted = run_pretraining_job(0, corpus, f"--load {halfway_run()} --no-load-optim")
    assert_identical(requeued.weights, uninterrupted.weights)


@pytest.mark.parametrize("weights_file", ["model.safetensors", "pytorch_model.bin.index.json"])
def test_saving_to_huggingface_directory_is_rejected(corpus, tmp_path, weights_file):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / weights_file).touch()
    assert "holds a Hugging Face model" in get_error_message(0, corpus, f"--save {tmp_path}")
    assert "not a run" in get_error_message(0, corpus, f"--load {tmp_path} --save {tmp_path}")
    assert list_entry_names(tmp_path) == sorted(["config.json", weights_file])


def test_unrelated_config_json_in_run_directory_is_ignored(corpus, tmp_path):
    (tmp_path / "config.json").write_text('{"experiment": 7}')
    run = run_pretraining_job(0, corpus, f"--load {tmp_path} --save {tmp_path} --train-iters 1")
    assert "starting a fresh run" in run.output and (tmp_path / "iter_0000001").is_dir()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {new}/typo", "{new}/typo holds no checkpoint"),
        ("--load {new}/typo --finetune", "{new}/typo holds no model"),
        ("--pretrained-checkpoint {new}", "{new} holds no model"),
        ("--save {run}", "--save {run} holds checkpoints"),
        ("--save {run} --load {run} --finetune", "--save {run} holds checkpoints"),
        ("--save {run}/latest_checkpointed_iteration.txt/x", "Cannot write"),
        ("--load {run} --num-layers 6 --post-norm", "--num-layers is 4 there, not 6; --post-norm"),
        ("--load {run} --bert-no-binary-head", "--bert-no-binary-head would change"),
        ("--load {run} --seq-length 64", "beyond the 32 positions"),
        ("--load {run} --vocab-file {new}/vocab.txt", "--vocab-file (101 tokens) has other tokens"),
        ("--load {run} --tokenizer-type BertWordPieceCase", "other casing"),
    ],
)
def test_invalid_checkpoint_flags_are_rejected(flags, message, corpus, halfway_run, tmp_path):
    (tmp_path / "vocab.txt").write_text(get_vocab_file(corpus).read_text().replace("w7", "x7"))
    paths = {"run": halfway_run(), "new": tmp_path}
    assert message.format(**paths) in get_error_message(0, corpus, flags.format(**paths))


def test_resuming_older_checkpoint_over_newer_ones_is_rejected(corpus, halfway_run, tmp_path):
    for name in ("iter_0000005", "iter_0000009"):
        shutil.copytree(halfway_run() / "iter_0000005", tmp_path / name)
    message = get_error_message(0, corpus, f"--load {tmp_path}/iter_0000005 --save {tmp_path}")
    assert "does not resume from the newest" in message


def test_resuming_another_task_is_rejected(corpus, halfway_run):
    message = get_error_message(0, corpus, f"--load {halfway_run()}", pretrain_glm)
    assert "differs in decoder" in message and "--pretrained-checkpoint" in message


def test_missing_best_checkpoint_is_named_and_newest_is_opened(halfway_run, tmp_path, capsys):
    run = shutil.copytree(halfway_run(), tmp_path / "run")
    (run / "best_checkpointed_iteration.txt").write_text("4")
    assert open_model(run).name.endswith("iter_0000005")
    assert "best_checkpointed_iteration.txt names iter_0000004" in capsys.readouterr().out


def test_conversion_rejects_flags_that_would_change_the_model(halfway_run, tmp_path):
    flags = "--to native --num-layers 4 --hidden-dropout 0.3 --bert-no-binary-head"
    with pytest.raises(SystemExit, match=r"Remove --bert-no-binary-head, --hidden-dropout\.$"):
        main(f"convert-checkpoint --load {halfway_run()} --save {tmp_path} {flags}".split())


def test_format_1_opens_and_resumes(corpus):
    """The fixture represents users' existing checkpoints, so it must never be regenerated."""
    fixture = Path(__file__).with_name("format_1")
    expected = json.loads((fixture / "expected.json").read_text())
    logits = compute_native_logits(fixture, create_mixed_length_samples()[1:2])
    assert_logits_match(logits, [torch.tensor(values) for values in expected["logits"]])
    flags = "--num-layers 1 --hidden-size 8 --num-attention-heads 2"
    run = run_pretraining_job(0, corpus, f"{flags} --load {fixture}")
    assert run.column("iteration") == [6, 7, 8, 9, 10]
    assert run.column("learning_rate") == pytest.approx([4e-4, 3e-4, 2e-4, 1e-4, 0])
