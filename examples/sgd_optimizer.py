"""A complete optimizer in one file: SGD with momentum.

python examples/sgd_optimizer.py pretrain-bert --demo --optimizer sgd --lr 0.1
"""

from dataclasses import dataclass

from megatron_ext.base.flags import Config, flag
from megatron_ext.cli.main import main
from megatron_ext.optim.optimizer import Optimizer
from megatron_ext.optim.registry import register_optimizer


@dataclass(frozen=True, kw_only=True)
class SgdConfig(Config):
    sgd_momentum: float = flag(0.9, "Momentum factor", minimum=0, exclusive_maximum=1)


@register_optimizer("sgd", SgdConfig)
class Sgd(Optimizer):
    state_names = ("momentum_buffer",)

    def update_shard(self, shard, grad, state, learning_rate):
        grad.add_(shard.values, alpha=self.get_weight_decay(shard))
        momentum_buffer = state["momentum_buffer"].mul_(self.options.sgd_momentum).add_(grad)
        shard.values.sub_(momentum_buffer, alpha=learning_rate)


if __name__ == "__main__":
    main()
