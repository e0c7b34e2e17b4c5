"""--help starts with an example, and shows the defaults that a run uses."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from megatron_ext.base.flags import format_flag_name
from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.cli.help_text import get_example_flags
from megatron_ext.cli.main import get_commands, main
from megatron_ext.training import startup
from tests.helpers.classifier import create_finetune_runner


def parse_help_defaults(command):
    """Return the default of each flag in the --help of `command`, which must not import torch."""
    argv = [sys.executable, "-X", "importtime", "-m", "megatron_ext", command, "--help"]
    environment = os.environ | {"COLUMNS": "500"}
    result = subprocess.run(
        argv, capture_output=True, text=True, timeout=60, check=True, env=environment
    )
    assert "torch" not in result.stderr
    entries = re.split(r"\n  (?=--)", result.stdout)
    pattern = re.compile(r"([\w-]+).*\(default: (.*)\)", re.DOTALL)
    return dict(match.groups() for entry in entries if (match := pattern.match(entry)))


@pytest.mark.parametrize("task", ["classifier", "seq2seq"])
def test_run_uses_numeric_defaults_listed_in_help(task, corpus, tmp_path_factory, monkeypatch):
    directory = create_finetune_runner(corpus, tmp_path_factory).directory
    flags = f"--device cpu --pretrained-checkpoint {directory}/bert"
    flags += f" --train-data {directory}/train.jsonl"
    flags += " --source-key text --target-key other" * (task == "seq2seq")
    monkeypatch.setattr(startup, "train", lambda *_: None)
    job = run_finetuning(task, flags.split()).job
    configs = filter(None, [job.model, *vars(job.settings).values()])
    used_values = {
        format_flag_name(name): value for config in configs for name, value in vars(config).items()
    }
    help_defaults = parse_help_defaults(f"finetune-{task}")
    numeric_defaults = {
        flag: float(number[0])
        for flag, text in help_defaults.items()
        if flag in used_values and (number := re.match(r"[\d.e-]+(?=,|$)", text))
    }
    required_flags = {"--global-batch-size", "--lr-warmup-fraction", "--log-interval"}
    assert required_flags <= numeric_defaults.keys()
    assert numeric_defaults == {flag: used_values[flag] for flag in numeric_defaults}
    assert str(used_values["--lr"]) in help_defaults["--lr"]
    assert help_defaults["--hidden-dropout"] == "the model's"
    assert "--eval-iters" not in numeric_defaults


@pytest.mark.parametrize("command", get_commands())
def test_help_starts_with_an_example_followed_by_the_common_flags(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    example = shlex.split(text.partition("\n\n")[0].replace("\\\n", ""))
    assert example[0] == "example:"
    assert example[example.index(command) + 1 :] == get_example_flags(command) != []
    if command != "verify-layout":
        heading, first_flag = re.search(r"^(.*):\n  (--[\w-]+)", text, re.MULTILINE).groups()
        assert (heading, first_flag) == ("common flags", get_example_flags(command)[0])
        assert text.count("\n  --config FILE") == 1


def test_split_finetune_shares_classifier_defaults_and_pretraining_does_not():
    classifier_defaults = parse_help_defaults("finetune-classifier")
    split_defaults = parse_help_defaults("split-finetune")
    differing = [flag for flag, text in classifier_defaults.items() if split_defaults[flag] != text]
    assert differing == ["--distributed-backend"]
    assert parse_help_defaults("pretrain-bert")["--log-interval"] == "100"
