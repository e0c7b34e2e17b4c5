"""Native checkpoints, and one loader for native, Hugging Face and Megatron-LM models."""

from megatron_ext.checkpoint.architecture import HEADS, Architecture
from megatron_ext.checkpoint.formats.sentence_transformers import SentenceSettings
from megatron_ext.checkpoint.loader import open_model
from megatron_ext.checkpoint.source import ModelSource

__all__ = ["HEADS", "Architecture", "ModelSource", "SentenceSettings", "open_model"]
