"""An encoder with a head on every token: token classification and extractive question answering."""

from typing import ClassVar

from torch import Tensor

from megatron_ext.base.model_config import DropoutSite, ModelConfig
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.models.bert import BertModel
from megatron_ext.models.classifier import apply_head_dropout, select_stage_layers
from megatron_ext.models.text_model import LmHead
from megatron_ext.parallel import ColumnParallelLinear, Stage


class TokenClassifierModel(BertModel):
    """One pipeline stage of a token classifier. The arguments are those of `BertModel`.

    The head is dropout and a linear layer. The `modernbert` head type applies the masked-LM
    head's dense layer and norm first.
    """

    dropout_site: ClassVar[DropoutSite] = "token_head"

    def __init__(
        self, config: ModelConfig, stage: Stage | None = None, layers: range | None = None
    ) -> None:
        stage = stage or Stage()
        if layers is None and not config.heads_read_decoder:
            layers = select_stage_layers(config, stage, reads_first_token=False)
        super().__init__(config, stage, layers)
        if not stage.is_last:
            return
        if config.classifier_head == "modernbert":
            self.lm_head = LmHead(config, None)
        self.classifier = ColumnParallelLinear(config.hidden_size, len(config.labels))

    def logits(self, hidden: Tensor, batch: BertBatch | None = None) -> Tensor:
        """Return fp32 [rows, labels] logits.

        Args:
            hidden: [rows, hidden] final hidden states.
            batch: The source of the dropout seed. None disables dropout.
        """
        if self.config.classifier_head == "modernbert":
            hidden = self.lm_head(hidden)
        return self.classifier(apply_head_dropout(self, hidden, batch, self.dropout_site)).float()


class QuestionAnsweringModel(TokenClassifierModel):
    """A token classifier whose two logits score each token as an answer's start and end."""

    dropout_site = "span_head"
