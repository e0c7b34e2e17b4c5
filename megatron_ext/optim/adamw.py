"""AdamW on torch's fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.base.training_config import OptimizerConfig
from megatron_ext.ops.copies import to_host
from megatron_ext.optim.deepspeed_adam import DeepSpeedAdam
from megatron_ext.optim.optimizer import Optimizer, ParameterShard

# The names under which checkpoints store Adam's moments.
_EXP_AVG = "mean"
_EXP_AVG_SQ = "variance"


@dataclass(frozen=True)
class _ParameterGroup:
    shards: list[ParameterShard]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    weight_decay: float
    deepspeed: DeepSpeedAdam | None


class AdamW(Optimizer):
    """AdamW whose fused kernel unscales, clips and skips non-finite steps without a host sync."""

    state_names = (_EXP_AVG, _EXP_AVG_SQ)

    def __init__(
        self,
        shards: Sequence[ParameterShard],
        config: OptimizerConfig,
        options: None,
        device: torch.device,
    ) -> None:
        super().__init__(shards, config, options, device)
        indices_by_decay: dict[float, list[int]] = {}
        for index, shard in enumerate(shards):
            if shard.values.numel():
                indices_by_decay.setdefault(self.get_weight_decay(shard), []).append(index)
        self._groups = [
            self._create_group(indices, decay) for decay, indices in indices_by_decay.items()
        ]

    def update_shards(self, learning_rate: float, grad_divisor: Tensor, found_inf: Tensor) -> None:
        config = self.config
        for group in self._groups:
            grads = [shard.grad for shard in group.shards]
            if config.optimizer_cpu_offload:
                pending_copies = [to_host(grad) for grad in grads]
                grads = [wait_for_copy() for wait_for_copy in pending_copies]
            if group.deepspeed:
                if not found_inf:
                    step_count = int(self.step_count)
                    group.deepspeed.step(grads, learning_rate, step_count, float(grad_divisor))
                continue
            # The public `adamw` increments one step counter per tensor; these tensors share one.
            torch._fused_adamw_(
                [shard.values for shard in group.shards],
                grads,
                group.exp_avgs,
                group.exp_avg_sqs,
                [],
                [self.step_count] * len(grads),
                lr=learning_rate,
                beta1=config.adam_beta1,
                beta2=config.adam_beta2,
                weight_decay=group.weight_decay,
                eps=config.adam_eps,
                amsgrad=False,
                maximize=False,
                grad_scale=grad_divisor,
                found_inf=found_inf,
            )

    def _create_group(self, indices: list[int], weight_decay: float) -> _ParameterGroup:
        shards = [self.shards[index] for index in indices]
        states = [self.get_local_state(index) for index in indices]
        exp_avgs = [state[_EXP_AVG] for state in states]
        exp_avg_sqs = [state[_EXP_AVG_SQ] for state in states]
        deepspeed = None
        if self.config.cpu_adam == "deepspeed":
            values = [shard.values.detach() for shard in shards]
            deepspeed = DeepSpeedAdam(values, exp_avgs, exp_avg_sqs, weight_decay, self.config)
        return _ParameterGroup(shards, exp_avgs, exp_avg_sqs, weight_decay, deepspeed)
