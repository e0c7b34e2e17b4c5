"""The transformer block, and the models that are built from it."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.models.bert import BertModel
from megatron_ext.models.classifier import ClassifierModel, label_loss
from megatron_ext.models.glm import GlmModel
from megatron_ext.models.stage_model import StageModel

__all__ = ["BertModel", "ClassifierModel", "GlmModel", "ModelConfig", "StageModel", "label_loss"]
