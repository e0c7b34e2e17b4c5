"""Configs for fine-tuning on record files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from megatron_ext.base.decoding_config import DecodingConfig
from megatron_ext.base.flags import Config, flag
from megatron_ext.base.load_config import QuantizableLoadConfig
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_json_lines_name

MICRO_BATCH_TOKENS = 8192  # the default limit for one micro-batch
T5_LEARNING_RATE = 3e-4  # T5's weights have much larger magnitudes than BERT's

LabelType = Literal["classes", "numbers", "multi-label", "binary"]
ClassifierMetric = Literal[
    "accuracy", "f1", "macro_f1", "mcc", "average_precision", "pearson", "spearman", "loss"
]
_THRESHOLD_HELP = "Probability above which a multi-label classifier predicts a label"
_OVERLAP_HELP = "Number of tokens that consecutive windows of a long text share"


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(Config):
    """The data files and the number of epochs, for every fine-tuning task."""

    train_data: Path = flag(help="Record file to train on")
    valid_data: Path | None = flag(None, "Record file to evaluate after each epoch")
    epochs: int = flag(3, "Number of passes over --train-data", minimum=1)
    # --seq-length and --decoder-seq-length, if passed: the truncation lengths of the inputs.
    max_length: int | None = None
    max_decoder_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class TaskConfig(Config):
    """Base class of a fine-tuning task's flags. The class variables are its command's defaults."""

    description: ClassVar[str] = "Fine-tune a model on a custom task"
    default_batch_size: ClassVar[int] = 32
    default_warmup_fraction: ClassVar[float] = 0.1
    default_lr: ClassVar[float] = 5e-5
    # For --help: descriptions of the defaults that the task resolves, by field name.
    help_defaults: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ["decoder_num_layers", "decoder_seq_length"], "no decoder"
    )


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(TaskConfig, DecodingConfig):
    """Settings specific to `finetune-seq2seq`, including how validation texts are generated."""

    default_batch_size = 16
    default_warmup_fraction = 0.05
    default_lr = 1e-4
    help_defaults: ClassVar[Mapping[str, str]] = {
        "lr": f"{T5_LEARNING_RATE} for T5, and otherwise {default_lr}",
        "decoder_num_layers": "the model's; for an encoder, as many as it has",
        "decoder_seq_length": "the longest target, up to the model's positions",
        "max_new_tokens": "the model's, or --decoder-seq-length",
    }

    source_key: str = flag("src_txt", "Field name or 1-based column number of the source")
    target_key: str = flag("tgt_txt", "Field name or 1-based column number of the target")
    label_smoothing: float = flag(
        0.0, "Probability mass spread uniformly over the vocabulary", minimum=0, exclusive_maximum=1
    )
    best_by: Literal["bleu", "rouge_1", "rouge_2", "rouge_l", "loss"] = flag(
        "bleu", "Metric that selects the best checkpoint"
    )


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(TaskConfig):
    """Settings specific to classification and regression."""

    help_defaults: ClassVar[Mapping[str, str]] = {
        **TaskConfig.help_defaults,
        "lr": "5e-05; multi-label: 1e-04 at hidden size 768, and more for a smaller model",
        "epochs": "3; multi-label: up to 20 for a small file",
    }

    text_keys: tuple[str, ...] = flag(
        ("text",), "Field name or 1-based column number of the text; pass two for text pairs"
    )
    label_key: str = flag("label", "Field name or 1-based column number of the label")
    missing_labels: tuple[str, ...] = flag(
        (), "Label values that denote an unlabelled row, such as -1; training skips those rows"
    )
    label_type: LabelType | None = flag(
        None,
        "One class, a number, a list of labels, or a score from 0 to 1 (default: multi-label for "
        "lists, numbers if the labels are fractional, otherwise classes)",
    )
    threshold: float | None = flag(None, _THRESHOLD_HELP + " (default: 0.5)", minimum=0, maximum=1)
    best_by: ClassifierMetric | None = flag(
        None,
        "Metric that selects the best checkpoint (default: accuracy, pearson, f1 or "
        "average_precision, by label type)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.text_keys) > 2:
            raise UserError(f"--text-keys takes one or two keys, but got {len(self.text_keys)}.")
        if self.label_key.casefold() in map(str.casefold, self.text_keys):
            raise UserError(f"--label-key {self.label_key} must not be one of --text-keys.")


@dataclass(frozen=True, kw_only=True)
class WindowedTaskConfig(TaskConfig):
    """Base class of the settings of tasks that divide a long text into overlapping windows."""

    default_batch_size = 16
    help_defaults: ClassVar[Mapping[str, str]] = {
        **TaskConfig.help_defaults,
        "lr": "5e-05 at hidden size 768, and more for a smaller model",
    }

    window_overlap: int | None = flag(
        None,
        _OVERLAP_HELP + " (default: 128, or half of a shorter window)",
        aliases=("--doc-stride",),
        minimum=0,
    )


@dataclass(frozen=True, kw_only=True)
class TokenClassifierConfig(WindowedTaskConfig):
    """Settings specific to token classification."""

    tokens_key: str = flag("tokens", "Field or 1-based column of the words (CoNLL: the first)")
    tags_key: str = flag("tags", "Field or 1-based column of the tags (CoNLL: the last)")
    tag_names: tuple[str, ...] = flag((), "The name of each tag, if the files have tag indices")
    best_by: Literal["f1", "precision", "recall", "accuracy", "loss"] = flag(
        "f1", "Metric that selects the best checkpoint"
    )
    # Whether raw text is tokenized with a leading space. Training sets it.
    adds_prefix_space: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokens_key == self.tags_key:
            raise UserError(f"--tags-key {self.tags_key} must differ from --tokens-key.")


@dataclass(frozen=True, kw_only=True)
class QuestionAnsweringConfig(WindowedTaskConfig):
    """Settings specific to extractive question answering."""

    question_key: str = flag("question", "Field name or 1-based column number of the question")
    context_key: str = flag("context", "Field name or 1-based column number of the context")
    answer_key: str = flag("answer", "Field of the answer or answers; empty if there is none")
    answer_start_key: str = flag("answer_start", "Field of each answer's character offset")
    max_answer_length: int = flag(30, "Maximum number of tokens in a predicted answer", minimum=1)
    allow_no_answer: bool = flag(
        False, "Allow empty answers (default: if --train-data has unanswerable questions)"
    )
    best_by: Literal["f1", "exact_match", "loss"] = flag(
        "f1", "Metric that selects the best checkpoint"
    )


@dataclass(frozen=True, kw_only=True)
class PredictionOverrides(Config):
    """Flags of `infer` and `evaluate`. Each overrides the stored task setting of the same name."""

    tokens_key: str | None = flag(None, "A token classifier's field of words")
    question_key: str | None = flag(None, "A question-answering model's question field")
    context_key: str | None = flag(None, "A question-answering model's context field")
    source_key: str | None = flag(None, "An encoder-decoder's source field")
    threshold: float | None = flag(None, _THRESHOLD_HELP, minimum=0, maximum=1)
    window_overlap: int | None = flag(None, _OVERLAP_HELP, aliases=("--doc-stride",), minimum=0)
    max_answer_length: int | None = flag(None, "Maximum number of tokens in an answer", minimum=1)
    allow_no_answer: bool | None = flag(None, "Allow empty answers, as in SQuAD 2.0")

    def get_overrides(self) -> dict[str, Any]:
        """Return the values that are set, by field name."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class EvaluationOverrides(PredictionOverrides):
    """`PredictionOverrides`, and the stored task settings that describe a labelled file."""

    text_keys: tuple[str, ...] | None = flag(None, "A classifier's one or two text fields")
    label_key: str | None = flag(None, "A classifier's label field")
    label_type: LabelType | None = flag(None, "The meaning of a classifier's outputs")
    missing_labels: tuple[str, ...] | None = flag(None, "Label values that denote no label")
    tags_key: str | None = flag(None, "A token classifier's field of tags")
    tag_names: tuple[str, ...] | None = flag(None, "The name of each tag index")
    answer_key: str | None = flag(None, "A question-answering model's answer field")
    answer_start_key: str | None = flag(None, "The field of each answer's character offset")
    target_key: str | None = flag(None, "An encoder-decoder's target field")
    query_key: str | None = flag(None, "An embedder's query field")
    positive_key: str | None = flag(None, "An embedder's field of the relevant passage")
    negative_keys: tuple[str, ...] | None = flag(None, "An embedder's fields of hard negatives")


@dataclass(frozen=True, kw_only=True)
class PredictorConfig(QuantizableLoadConfig):
    """The fine-tuned model to run, its precision, and its maximum input length."""

    load: str = flag(help="A fine-tuning run, one of its checkpoints, or a Hugging Face model")
    seq_length: int | None = flag(
        None, "Maximum tokens in an input or a window (default: as in training)", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Config):
    """Options of `evaluate`: input file, metrics file and handling of malformed records."""

    valid_data: Path = flag(help="Record file with the same fields as the training data")
    metrics_file: Path | None = flag(None, "JSON Lines file to append the metrics to")
    skip_bad_records: bool = flag(False, "Skip malformed records instead of failing")


@dataclass(frozen=True, kw_only=True)
class FillMaskConfig(QuantizableLoadConfig):
    """Options of `fill-mask`."""

    input: Path = flag(help="Record file of texts that contain the model's mask token")
    output: Path = flag(help="JSON Lines file to write, with one row per input")
    text_key: str = flag("text", "Field name or 1-based column number of the text")
    id_key: str | None = flag(None, "Field to copy to each output row as id")
    top_k: int = flag(5, "Number of predictions for each mask token", minimum=1)
    device: Literal["cpu", "cuda"] | None = flag(
        None, "Device to compute on (default: cuda if available)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_json_lines_name(self.output)
