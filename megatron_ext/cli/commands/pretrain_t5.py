"""The `megatron-ext pretrain-t5` command, which pretrains by span corruption."""

from collections.abc import Sequence

from megatron_ext.cli.pretrain import parse_pretraining_flags, run_pretraining


def run(argv: Sequence[str]) -> None:
    run_config = parse_pretraining_flags(
        "pretrain-t5", argv, encoder_decoder=True, objective="span-corruption"
    )
    from megatron_ext.tasks import glm

    run_pretraining(glm.TASK, run_config)
