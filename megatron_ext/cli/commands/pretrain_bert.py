"""The `megatron-ext pretrain-bert` command, which pretrains a BERT encoder."""

from collections.abc import Sequence

from megatron_ext.cli.pretrain import parse_pretraining_flags, run_pretraining


def run(argv: Sequence[str]) -> None:
    run_config = parse_pretraining_flags("pretrain-bert", argv)
    from megatron_ext.tasks import bert

    run_pretraining(bert.TASK, run_config)
