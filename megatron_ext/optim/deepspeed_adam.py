"""DeepSpeed's CPU Adam, as an alternative kernel for the offloaded optimizer."""

from torch import Tensor

from megatron_ext.base.training_config import OptimizerConfig
from megatron_ext.utils.errors import UserError


class DeepSpeedAdam:
    """Wrapper of `DeepSpeedCPUAdam` that updates `exp_avgs` and `exp_avg_sqs` in place.

    Checkpoints therefore have the same format as with torch's fused kernel.

    Args:
        parameters: The fp32 tensors to update, on the CPU.
        exp_avgs: Each parameter's first moment.
        exp_avg_sqs: Each parameter's second moment.
        weight_decay: The decoupled weight decay of all `parameters`.
        config: Provides `adam_beta1`, `adam_beta2` and `adam_eps`.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        exp_avgs: list[Tensor],
        exp_avg_sqs: list[Tensor],
        weight_decay: float,
        config: OptimizerConfig,
    ) -> None:
        try:
            from deepspeed.ops.adam import DeepSpeedCPUAdam

            self._adam = DeepSpeedCPUAdam(
                parameters,
                betas=(config.adam_beta1, config.adam_beta2),
                eps=config.adam_eps,
                weight_decay=weight_decay,
            )
        except (ImportError, RuntimeError) as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"--cpu-adam deepspeed cannot start: {reason}. It requires `pip install "
                "'megatron-ext[deepspeed]'`, and ninja and a C++ compiler on the PATH. Install "
                "them, or remove the flag."
            ) from None
        self._parameters = parameters
        for parameter, exp_avg, exp_avg_sq in zip(parameters, exp_avgs, exp_avg_sqs, strict=True):
            self._adam.state[parameter] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}

    def step(
        self, grads: list[Tensor], learning_rate: float, step_count: int, grad_divisor: float
    ) -> None:
        """Apply optimizer step `step_count` (1-based), with `grads` divided by `grad_divisor`."""
        self._adam.param_groups[0]["lr"] = learning_rate
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad
            self._adam.state[parameter]["step"] = step_count - 1
        self._adam.step(grad_scale=1 / grad_divisor)
        self._adam.zero_grad()
