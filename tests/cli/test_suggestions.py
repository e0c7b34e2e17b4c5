"""A new user's mistakes get one error that names the right command or flag."""

import re
from contextlib import suppress

import pytest

import megatron_ext
from megatron_ext.cli.help_text import get_key_flags
from megatron_ext.cli.main import get_commands, main

BATCH_FLAGS = "--seq-length 8 --global-batch-size 4 --train-iters 2"
SIZE_FLAGS = "--num-layers, --hidden-size, --num-attention-heads"


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("pretrain", "Did you mean pretrain-bert or pretrain-glm or pretrain-t5?"),
        ("export", "Did you mean convert-checkpoint?"),
        ("serch", "Did you mean search?"),
        ("finetune-qa --model bert", "Did you mean --pretrained-checkpoint?"),
        ("finetune-qa --learning_rate 1", "Did you mean --lr?"),
        ("infer --model bert", "Did you mean --load?"),
        ("convert-checkpoint --output exported", "Did you mean --save?"),
        ("dump-embeddings --text-key title", "Did you mean --json-keys?"),
        ("pretrain-bert --epochs 1", "Did you mean --train-iters?"),
        (
            "pretrain-bert",
            f"Missing --seq-length, --lr, --train-iters, --global-batch-size, {SIZE_FLAGS}.",
        ),
        (f"pretrain-bert --recipe fast {BATCH_FLAGS}", f"Missing {SIZE_FLAGS}."),
        (f"pretrain-bert --pretrained-checkpoint bert {BATCH_FLAGS}", "Missing --lr."),
        ("infer --load bert --input texts.jsonl", "Missing --output."),
        (
            "dump-embeddings --load bert --input texts.jsonl --output vectors",
            "found 'body'; pass an existing key. Set the keys with --json-keys, --id-key.",
        ),
    ],
)
def test_error_names_the_fix(command_line, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.jsonl").write_text('{"body": "w1"}\n')
    with pytest.raises(SystemExit, match=re.escape(expected)):
        main(command_line.split())


@pytest.mark.parametrize("command", get_commands())
def test_suggested_key_flags_exist(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    defined_flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert defined_flags >= set(get_key_flags(command))


def test_package_lists_its_lazy_functions():
    assert set(dir(megatron_ext)) >= {"finetune", "load_predictor", "open_searcher", "pretrain"}
