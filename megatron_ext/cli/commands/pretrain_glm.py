"""The `megatron-ext pretrain-glm` command, which pretrains an encoder-decoder model."""

from collections.abc import Sequence

from megatron_ext.cli.pretrain import parse_pretraining_flags, run_pretraining


def run(argv: Sequence[str]) -> None:
    run_config = parse_pretraining_flags("pretrain-glm", argv, encoder_decoder=True)
    from megatron_ext.tasks import glm

    run_pretraining(glm.TASK, run_config)
