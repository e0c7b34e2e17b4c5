"""The heads that have labels, and the keys of config.json that describe their labels and inputs."""

from collections.abc import Sequence

from megatron_ext.base.model_config import SPAN_LABELS, ProblemType
from megatron_ext.checkpoint.families.family import Head, Json
from megatron_ext.checkpoint.families.weight_names import WeightNames

# The key under which fine-tuning records the text keys and sequence length for `infer`.
TRAINING_INPUTS_KEY = "megatron_ext_inputs"
CROSS_ENCODER_KEY = "sentence_transformers"  # its value names the activation of a `CrossEncoder`

_MULTI_LABEL = "multi_label_classification"
_POOLER_WEIGHTS = ("pooler.dense.weight", "pooler.dense.bias")


def create_token_heads(
    class_prefix: str, weight_names: WeightNames | None = None, span_layer: str = "qa_outputs"
) -> list[Head]:
    """Return a family's token-classification and question-answering heads.

    Args:
        class_prefix: The start of the class names, such as "Bert".
        weight_names: The names of the modules between the encoder and the output layer, if any.
        span_layer: The name of the question-answering class's output layer.
    """
    return [
        Head(
            class_name=f"{class_prefix}{suffix}",
            module="classifier",
            kind=kind,
            weight_names={"classifier": output_layer, **(weight_names or {})},
            ignored_weights=_POOLER_WEIGHTS,  # older releases saved the unused pooler
        )
        for suffix, kind, output_layer in (
            ("ForTokenClassification", "token_classifier", "classifier"),
            ("ForQuestionAnswering", "question_answering", span_layer),
        )
    ]


def read_labels(
    huggingface_config: Json, default_count: int = 2
) -> tuple[tuple[str, ...], ProblemType]:
    """Return the label names and the problem type. A head that is not implemented has no labels."""
    class_names = huggingface_config.get("architectures") or ()
    suffixes = {name.rpartition("For")[2] for name in class_names}
    names = huggingface_config.get("id2label") or {}
    label_count = len(names) or huggingface_config.get("num_labels", default_count)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(label_count))
    problem_type = huggingface_config.get("problem_type")
    if "QuestionAnswering" in suffixes:
        return SPAN_LABELS, "question_answering"
    if "TokenClassification" in suffixes:
        return labels, "token_classification"
    if "SequenceClassification" not in suffixes or (
        label_count > 1 and problem_type == "regression"
    ):
        return (), "single_label"
    if label_count > 1:
        return labels, "multi_label" if problem_type == _MULTI_LABEL else "single_label"
    # Without a problem_type, both `pipeline` and `CrossEncoder` default to a sigmoid.
    return labels, "single_label" if problem_type == "regression" else "binary"


def write_labels(labels: Sequence[str], problem_type: ProblemType) -> Json:
    """Return the keys that declare `labels`, and that select the same loss in `transformers`."""
    problem_types = {
        "single_label": "single_label_classification" if len(labels) > 1 else "regression",
        "multi_label": _MULTI_LABEL,
        "binary": _MULTI_LABEL,  # binary cross entropy on the only logit
    }
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
        "num_labels": len(labels),
        "problem_type": problem_types.get(problem_type),
    }
