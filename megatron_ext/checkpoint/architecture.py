"""`Architecture`: the description of a model that is stored with its weights."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import DROPOUT_FIELDS, LowRankProjection, ModelConfig
from megatron_ext.checkpoint import schema
from megatron_ext.models import BertModel, ClassifierModel, GlmModel, StageModel
from megatron_ext.models.token_classifier import QuestionAnsweringModel, TokenClassifierModel

MODEL_KINDS: dict[str, type[StageModel]] = {
    "bert": BertModel,
    "glm": GlmModel,
    "classifier": ClassifierModel,
    "token_classifier": TokenClassifierModel,
    "question_answering": QuestionAnsweringModel,
}
# The kind of a model that has labels, by `ModelConfig.problem_type`.
KINDS_BY_PROBLEM_TYPE = {
    "single_label": "classifier",
    "multi_label": "classifier",
    "binary": "classifier",
    "token_classification": "token_classifier",
    "question_answering": "question_answering",
}
# The top-level modules of the encoder. Every other top-level module is a head.
ENCODER_MODULES = ("words", "embeddings", "encoder")
# The heads of the built-in models. Passing `HEADS` also selects a model's custom heads.
HEADS = (
    "lm_head",
    "pooler",
    "sentence_head",
    "decoder",
    "span_positions",
    "output",
    "output_bias",
    "classifier",
    "discriminator",
)
# Fields of ModelConfig that do not affect the output of the encoder's weights at inference.
ADJUSTABLE_FIELDS = (
    *DROPOUT_FIELDS,
    "init_method_std",
    "bert_no_binary_head",
    "no_lm_head",
    "has_output_bias",
    "labels",
    "problem_type",
    "classifier_pooling",
    "pooled_token_id",
    "classifier_head",
    "regression_mean",
    "regression_scale",
)


class SplitMarker(NamedTuple):
    """Identifies a checkpoint as the edge's or the server's half of a split model."""

    layer: int  # The last block on the edge.
    pairing: str  # A random identifier that both halves share.


@dataclass(frozen=True)
class TaskRecord:
    """The task that trained a model."""

    name: str  # A task registry key, unless a script passed custom functions to `pretrain()`.
    settings: dict[str, Any]  # The JSON values that the task needs to evaluate and predict.


@dataclass(frozen=True)
class Architecture:
    """A model's class, config and metadata.

    Attributes:
        kind: A key of `MODEL_KINDS`, or the name of a custom model class.
        config: The sizes and options of the model.
        declared: The JSON files of the Hugging Face model that this one derives from, by
            relative path.
        half: The split marker of an edge or server checkpoint; None for an unsplit model.
        task: The task that trained the model; None for an imported model or checkpoint format 1.
    """

    kind: str
    config: ModelConfig
    declared: dict[str, Any] = field(default_factory=dict)
    half: SplitMarker | None = None
    task: TaskRecord | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the record that `checkpoint.json` stores, in the current format."""
        values = schema.get_field_values(self) | {"config": _encode_model_config(self.config)}
        if self.half:
            values["half"] = schema.encode_list(self.half._asdict(), schema.SPLIT_MARKER_KEYS)
        if self.task:
            task_values = schema.get_field_values(self.task)
            values["task"] = schema.encode_record(task_values, schema.TASK_KEYS)
        return schema.encode_record(values, schema.ARCHITECTURE_KEYS)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Architecture:
        """Decode a `to_json` record. Raises `schema.UnknownKeyError` for an unknown key."""
        values = schema.decode_record(record, schema.ARCHITECTURE_KEYS)
        values["config"] = _decode_model_config(values["config"])
        if half := values.get("half"):
            values["half"] = SplitMarker(**schema.decode_list(half, schema.SPLIT_MARKER_KEYS))
        if task := values.get("task"):
            values["task"] = TaskRecord(**schema.decode_record(task, schema.TASK_KEYS))
        return cls(**values)


def get_model_kind(model: StageModel) -> str:
    """Return the kind of the built-in class that `model` derives from, or else its class name."""
    kinds = {model_class: kind for kind, model_class in MODEL_KINDS.items()}
    inherited_kinds = (kinds[base] for base in type(model).__mro__ if base in kinds)
    return next(inherited_kinds, type(model).__name__)


def resolve_config_values(config: ModelConfig) -> dict[str, Any]:
    """Return each field's effective value: derived defaults filled in, unused bases as None."""
    is_rotary = config.position_embedding_type == "rope"
    is_windowed = config.attention_window is not None
    window_base = config.window_rotary_base or config.rotary_base
    return asdict(config) | {
        "ffn_hidden_size": config.mlp_size,
        "kv_channels": config.head_size,
        "num_tokentypes": config.token_types,
        "disable_bias_norm": config.disable_bias_norm or config.normalization == "RMSNorm",
        "rotary_base": config.rotary_base if is_rotary else None,
        "window_rotary_base": window_base if is_rotary and is_windowed else None,
    }


def find_config_differences(first: ModelConfig, second: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """Return {flag: (first, second)} for each differing field outside `ADJUSTABLE_FIELDS`."""
    first_values = resolve_config_values(first)
    second_values = resolve_config_values(second)
    return {
        format_flag_name(name): (value, second_values[name])
        for name, value in first_values.items()
        if value != second_values[name] and name not in ADJUSTABLE_FIELDS
    }


def _encode_model_config(config: ModelConfig) -> dict[str, Any]:
    values = schema.get_field_values(config)
    if config.cut:
        values["cut"] = schema.encode_list(config.cut._asdict(), schema.CUT_KEYS)
    return schema.encode_record(values, schema.MODEL_CONFIG_KEYS)


def _decode_model_config(record: dict[str, Any]) -> ModelConfig:
    values = schema.decode_record(record, schema.MODEL_CONFIG_KEYS)
    if cut := values.get("cut"):
        values["cut"] = LowRankProjection(**schema.decode_list(cut, schema.CUT_KEYS))
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return ModelConfig(**values)
