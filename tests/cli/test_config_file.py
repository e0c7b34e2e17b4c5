"""--config gives the same settings as the equivalent command line."""

import argparse

import pytest

from megatron_ext.cli.main import get_commands, main
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.utils.errors import UserError
from tests.helpers.runs import create_tiny_flags

BASE_TEXT = "num_layers: 2\nseq-length: 32\nmicro_batch_size: 2\ntrain-iters: 10\nlr: 1e-4\n"
BASE_FLAGS = "--num-layers 2 --seq-length 32 --micro-batch-size 2 --train-iters 10 --lr 1e-4"


@pytest.fixture
def parse_config(tmp_path):
    def parse_config(text, flags="", add_flags=None, encoding="utf-8"):
        path = tmp_path / "flags.yaml"
        path.write_text(BASE_TEXT + text, encoding=encoding)
        return parse_pretraining_flags("pretrain", [*flags.split(), f"--config={path}"], add_flags)

    return parse_config


@pytest.mark.parametrize(
    ("text", "flags", "equivalent_flags"),
    [
        ("split: 949,50,1\nseed: 010", "", "--split 949,50,1 --seed 10"),
        ("data_path: [0.3, a b, 0.7, no]", "--data-path c", "--data-path c"),
        ("data_path: no\njson_keys:\n- a\n- b", "", "--data-path no --json-keys a b"),
        ("bf16: true\npost_norm: False\nsave:\njson-keys: []", "", "--bf16"),
        ("bf16: yes\nwarmup: 0.1", "--fp16 --lr-warmup-iters 2", "--fp16 --lr-warmup-iters 2"),
        ("--hidden-size: 96\nswiglu: on\nuse_flash_attn: true", "", "--hidden-size 96 --swiglu"),
        ("", "--batch-size 4", "--micro-batch-size 4"),
    ],
)
def test_config_file_equals_command_line(parse_config, text, flags, equivalent_flags):
    argv = f"{BASE_FLAGS} {equivalent_flags}".split()
    assert parse_config(text, flags) == parse_pretraining_flags("pretrain", argv)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(parse_config, encoding):
    assert parse_config("", encoding=encoding) == parse_config("")


def test_only_changed_flags_are_listed_as_overrides(parse_config, capsys):
    parse_config("bf16: true", "--lr 0.0001 --train-iters=20 --fp16")
    changes = "--train-iters from 10 to 20; --bf16 from set to unset"
    assert capsys.readouterr().out.endswith(f"flags.yaml: {changes}.\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden_size: 8", "has no flag --hiden-size. Did you mean --hidden-size"),
        ("seed: 1.5", "--seed: invalid int value: '1.5'"),
        ("device: tpu", "--device: invalid choice"),
        ("seed: [1, 2]", "--seed takes 1 value"),
        ("bf16: 3", "--bf16 is a switch"),
        ("batch_size: 2", "--micro-batch-size is set twice"),
        ("save: {a: 1}", "without further nesting"),
        ("config: other.yaml", "only on the command line"),
        ("\tseed: 1", "invalid YAML"),
    ],
)
def test_invalid_entry_is_reported_with_its_line(parse_config, text, message):
    with pytest.raises(UserError, match=f"flags.yaml, line 6: .*{message}"):
        parse_config(text)


@pytest.mark.parametrize("command", [name for name in get_commands() if name != "verify-layout"])
def test_every_command_reads_a_config_file(command, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read the config file"):
        main([command, "--config", str(tmp_path / "missing.yaml")])


def test_script_flags_of_any_action_are_read_and_stored(parse_config):
    def add_flags(parser):
        parser.add_argument("--tag", action="append")
        parser.add_argument("--cache", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--sizes", type=lambda text: text.split(","), required=True)

    run_config = parse_config("tag: [a, -b]\ncache: false\nsizes: 1,2", add_flags=add_flags)
    flags = run_config.script_flags
    assert (flags.tag, flags.cache, flags.sizes) == (["a", "-b"], False, ["1", "2"])
    stored = {"--tag": ["a", "-b"], "--no-cache": True, "--sizes": "1,2"}
    assert stored.items() <= run_config.invocation.flags.items()


def test_script_can_define_its_own_config_flag():
    argv = create_tiny_flags("", "--config mine.toml")
    run_config = parse_pretraining_flags("pretrain", argv, lambda p: p.add_argument("--config"))
    assert run_config.script_flags.config == "mine.toml"
