"""The inference path that embedding, `infer`, `evaluate` and the predictors share."""

from megatron_ext.inference.prepare import check_int8_support, prepare_for_inference

__all__ = ["check_int8_support", "prepare_for_inference"]
