"""Configuration of encoder-decoder pretraining objectives."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from megatron_ext.base.flags import Config, flag
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(Config):
    """The objective, its loss weights and its corruption options."""

    objective: Literal["palm", "blank-infilling", "span-corruption"] = flag(
        "palm", "Text continuation (PALM), blank infilling (GLM) or span corruption (T5)"
    )
    decoder_loss_weight: float = flag(
        1.0, "The weight of the decoder's next-token loss; 0 disables it", minimum=0
    )
    lm_loss_weight: float | None = flag(
        None, "The weight of the encoder's masked-LM loss; palm only (default: 1)", minimum=0
    )
    sop_loss_weight: float | None = flag(
        None, "The weight of the sentence-order loss; palm only (default: 1)", minimum=0
    )
    blank_mix: tuple[float, float, float] = flag(
        (0.5, 0.3, 0.2), "The proportions of samples with short-span, sentence and suffix blanks"
    )
    mean_span_length: float = flag(
        3.0, "The mean token count of short blanks and corrupted spans", minimum=1, maximum=30
    )
    vocab_extra_ids: int | None = flag(
        None,
        "The number of sentinel tokens for span-corruption (default: 100, or more if required)",
        minimum=0,
    )
    # The loaded model's `decoder_start_token_id`, if it is not the tokenizer's start token.
    decoder_start_token_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective != "palm" and (self.lm_loss_weight or self.sop_loss_weight):
            raise UserError(
                f"--objective {self.objective} has only the decoder's loss. Omit --lm-loss-weight "
                "and --sop-loss-weight, or use --objective palm."
            )
        if not self.loss_weights:
            raise UserError(
                "Every loss is off, since all weights are 0. Set --decoder-loss-weight above 0."
            )
        if not (all(0 <= weight < math.inf for weight in self.blank_mix) and any(self.blank_mix)):
            raise UserError("--blank-mix takes three non-negative weights, at least one positive.")

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each enabled loss, by the loss's name in logs."""
        default = float(self.objective == "palm")
        weights = {
            "lm_loss": default if self.lm_loss_weight is None else self.lm_loss_weight,
            "sop_loss": default if self.sop_loss_weight is None else self.sop_loss_weight,
            "decoder_loss": self.decoder_loss_weight,
        }
        return {name: weight for name, weight in weights.items() if weight}

    def get_model_fields(self, decoder_layers: int) -> dict[str, Any]:
        """Return the `ModelConfig` fields that build only the modules of the enabled losses."""
        return {
            "no_lm_head": "lm_loss" not in self.loss_weights,
            "bert_no_binary_head": "sop_loss" not in self.loss_weights,
            "decoder_num_layers": decoder_layers if self.decoder_loss_weight else 0,
            "span_positions": self.objective == "blank-infilling",
        }

    def get_default_decoder_length(self, seq_length: int) -> int:
        """Return the default of --decoder-seq-length for an encoder length of `seq_length`."""
        return seq_length if self.objective == "blank-infilling" else max(4, seq_length // 4)
