"""Single-process export of a model to the Hugging Face or native format."""

import json
import typing
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from megatron_ext.base.model_config import DropoutSite, ModelConfig
from megatron_ext.checkpoint import directories
from megatron_ext.checkpoint.architecture import HEADS, Architecture, find_config_differences
from megatron_ext.checkpoint.families.classifiers import (
    TRAINING_INPUTS_KEY,
    read_labels,
    write_labels,
)
from megatron_ext.checkpoint.families.config_keys import UnsupportedConfigError
from megatron_ext.checkpoint.families.family import Family, Json
from megatron_ext.checkpoint.families.registry import get_families
from megatron_ext.checkpoint.families.weight_names import to_source_weights
from megatron_ext.checkpoint.formats import generation_config, native, sentence_transformers
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE
from megatron_ext.checkpoint.max_length import get_classifier_max_length
from megatron_ext.checkpoint.source import ModelSource, get_shapes
from megatron_ext.data.pretraining.objectives import get_decoder_boundary_ids
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.outputs import write_output_directory

logger = get_logger(__name__)

# Keys of the original config.json that describe its files rather than the model.
_FILE_KEYS = (
    "auto_map",
    "_name_or_path",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
)
# The kind of model that has each head's dropout site.
_HEAD_DROPOUT_KINDS = {
    "pooler": "classifier",
    "classifier": "classifier",
    "token_head": "token_classifier",
    "span_head": "question_answering",
}
_GELU_VARIANTS = {"gelu", "gelu_tanh"}


def export_native(source: ModelSource, run_directory: Path) -> None:
    """Write the weights and tokenizer of `source` as iteration 0 of a new run."""
    _check_weight_shapes(source, source.head_names if source.has_native_names else ())
    tokenizer = source.tokenizer
    with _create_output_directory(run_directory) as directory:
        temporary_directory = directories.get_temporary_directory(
            directories.get_iteration_directory(directory, 0)
        )
        temporary_directory.mkdir()
        parts = {
            native.MODEL_PREFIX + name: native.TensorShard(
                weight.read(), (0,) * len(weight.shape), weight.shape
            )
            for name, weight in source.weights.items()
        }
        entries = native.write_shards(temporary_directory, 0, parts)
        native.write_manifest(temporary_directory, entries, source.architecture, tokenizer, None)
        directories.commit_checkpoint(directory, 0)


def export_huggingface(source: ModelSource, output_directory: Path) -> None:
    """Write `source` so that `from_pretrained` loads it with no custom code.

    Raises:
        UserError: No family can express the model, or `output_directory` is not empty.
    """
    _check_weight_shapes(source)
    tokenizer = source.tokenizer
    if source.architecture.task and source.config.problem_type == "token_classification":
        tokenizer = tokenizer.space_prefixed  # as in training, which tokenizes single words
    family, huggingface_config = build_huggingface_config(source.architecture, tokenizer)
    exported_config = family.read_config(huggingface_config)
    with _create_output_directory(output_directory) as directory:
        _log_approximations(source.architecture, family, exported_config)
        weights = {name: weight.read() for name, weight in source.weights.items()}
        if len(source.config.labels) == 1 and source.architecture.kind == "classifier":
            weights |= _fold_regression_scaling(weights, source.config)
        modules = {name.partition(".")[0] for name in weights}
        heads = family.get_heads(source.architecture.kind)
        head = next((head for head in heads if head.module in modules), None)
        if head is None:
            raise UserError(
                f"No class of {family.model_type} matches the modules of {source.name}: "
                f"{', '.join(sorted(modules))}."
            )
        huggingface_config |= {
            "architectures": [head.class_name],
            "dtype": str(weights["words.weight"].dtype).removeprefix("torch."),
        }
        tensors = _convert_weights(weights, source.architecture, family, exported_config)
        family.finish_export(tensors, head)
        native.save_tensors(tensors, directory / "model.safetensors")
        tokenizer.save(directory)
        files = _build_settings_files(source, directory, huggingface_config)
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            is_binary = isinstance(content, bytes)
            (directory / name).write_bytes(
                content if is_binary else json.dumps(content, indent=2).encode()
            )


def _fold_regression_scaling(weights: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Return the classifier weights with `regression_scale` and `regression_mean` folded in."""
    scale = config.regression_scale
    return {
        "classifier.weight": weights["classifier.weight"] * scale,
        "classifier.bias": weights["classifier.bias"] * scale + config.regression_mean,
    }


def build_huggingface_config(
    architecture: Architecture, tokenizer: Tokenizer
) -> tuple[Family, Json]:
    """Return the family that a model exports to, and the content of its config.json.

    A model keeps the family that it was loaded from, if that family supports the model's kind.
    Any other model gets the first registered family that can express it.

    Raises:
        UserError: No family can express the model. The message names the fields that differ.
    """
    config = architecture.config
    if cut := config.cut:
        raise UserError(
            f"--split-method {cut.method} narrows block {cut.layer} to {cut.rank} values per "
            "token, which no transformers class can express. Only an exact split can be exported."
        )
    original = architecture.declared.get(CONFIG_FILE, {})
    token_ids = _get_token_ids(config, tokenizer)
    differences_by_type = {}
    for family in _find_candidate_families(architecture.kind, original.get("model_type")):
        if original.get("model_type", family.model_type) == family.model_type:
            inherited = {key: value for key, value in original.items() if key not in _FILE_KEYS}
        else:
            inherited = {
                key: value for key, value in original.items() if key == TRAINING_INPUTS_KEY
            }
        adapted_config = _adapt_config(config, family, architecture.kind)
        huggingface_config = token_ids | family.write_config(adapted_config, inherited)
        inherited_labels = read_labels(inherited, family.default_label_count)
        if config.labels and (config.labels, config.problem_type) != inherited_labels:
            huggingface_config |= write_labels(config.labels, config.problem_type)
        differences = _find_lost_fields(
            adapted_config, family, architecture.kind, huggingface_config
        )
        if not differences:
            return family, huggingface_config
        differences_by_type[family.model_type] = differences
    if not differences_by_type:
        raise UserError(f"No transformers class can express a {architecture.kind}.")
    nearest = min(differences_by_type, key=lambda name: len(differences_by_type[name]))
    raise UserError(
        f"No transformers class can express this model: the nearest family, {nearest}, has "
        f"{'; '.join(differences_by_type[nearest])}."
    )


def _find_candidate_families(kind: str, model_type: str | None) -> list[Family]:
    families = get_families()
    if model_type is not None:
        if model_type not in families:
            raise UserError(
                f"The model's family, {model_type}, is not registered. Run the command from a "
                "script that calls register_family for it."
            )
        if families[model_type].get_heads(kind):
            return [families[model_type]]
    # An encoder-decoder family exports a bare encoder only if the model derives from that family.
    return [
        family
        for family in families.values()
        if family.get_heads(kind) and (kind, family.default_kind) != ("bert", "glm")
    ]


def _get_token_ids(config: ModelConfig, tokenizer: Tokenizer) -> Json:
    """Return the default special token ids for config.json. Inherited ids override them."""
    token_ids = {
        "pad_token_id": tokenizer.pad_id or 0,
        "bos_token_id": tokenizer.cls_id,
        "cls_token_id": tokenizer.cls_id,
        "eos_token_id": tokenizer.sep_id,
        "sep_token_id": tokenizer.sep_id,
    }
    if config.decoder_num_layers:
        start_id, end_id = get_decoder_boundary_ids(tokenizer)
        token_ids |= {"decoder_start_token_id": start_id, "eos_token_id": end_id}
    return token_ids


def _adapt_config(config: ModelConfig, family: Family, kind: str) -> ModelConfig:
    """Return `config` with the token types that the model has after `_convert_weights`."""
    names = family.get_weight_names(config, kind)
    if "embeddings.types" in names:
        return config if config.token_types else replace(config, num_tokentypes=2)  # zero rows
    if kind == "glm" and "embeddings.positions" in names:
        return replace(config, num_tokentypes=0)  # `prepare_export` folds type 0 into positions
    return config


def _find_lost_fields(
    config: ModelConfig, family: Family, kind: str, huggingface_config: Json
) -> list[str]:
    """Read `huggingface_config` back, and describe each field that differs from `config`."""
    try:
        exported_config = family.read_config(huggingface_config)
    except UnsupportedConfigError as error:  # such as a head count that needs --kv-channels
        return [f"a constraint: {str(error).removesuffix('.')}"]
    if kind == "bert":  # T5's config describes a decoder even for a class without one
        config = config.without_decoder()
        exported_config = exported_config.without_decoder()
    differences = find_config_differences(config, exported_config)
    has_lm_head = "lm_head.dense" in family.get_weight_names(config, kind)
    if not has_lm_head or set(differences.get("--head-activation", ())) == _GELU_VARIANTS:
        differences.pop("--head-activation", None)  # unused, or reported as an approximation
    for name in ("classifier_head", "classifier_pooling") if kind == "classifier" else ():
        if getattr(config, name) != getattr(exported_config, name):
            differences[name] = (getattr(config, name), getattr(exported_config, name))
    return [
        f"{name} {exported_value}, not {native_value}"
        for name, (native_value, exported_value) in differences.items()
    ]


def _log_approximations(
    architecture: Architecture, family: Family, exported_config: ModelConfig
) -> None:
    config = architecture.config
    has_lm_head = "lm_head.dense" in family.get_weight_names(config, architecture.kind)
    if has_lm_head and exported_config.head_activation != config.head_activation:
        logger.info(
            "transformers can only approximate this model: its LM head will use "
            f"{exported_config.head_activation}, not {config.head_activation}. Hidden states are "
            "exact."
        )
    if dropout_changes := [
        f"{site} {exported_config.get_dropout(site):g}, not {config.get_dropout(site):g}"
        for site in typing.get_args(DropoutSite)
        if exported_config.get_dropout(site) != config.get_dropout(site)
        and (site != "pooler" or config.classifier_head == "roberta")
        and _HEAD_DROPOUT_KINDS.get(site, architecture.kind) == architecture.kind
    ]:
        logger.info(
            f"{family.model_type} has different dropout sites, so further training in transformers "
            f"will use these probabilities: {'; '.join(dropout_changes)}."
        )


def _convert_weights(
    weights: dict[str, Tensor],
    architecture: Architecture,
    family: Family,
    exported_config: ModelConfig,
) -> dict[str, Tensor]:
    """Return the tensors of model.safetensors. `weights` is emptied, to bound peak memory."""
    config = architecture.config
    names = family.get_weight_names(config, architecture.kind)
    if exported_config.token_types and not config.token_types:
        shape = (exported_config.token_types, config.word_size)
        weights["embeddings.types.weight"] = weights["words.weight"].new_zeros(shape)
    if "sentence_head.weight" in weights and "sentence_head" not in names:
        logger.info(f"{family.model_type} has no sentence-order head, so the export omits it.")
        for name in [name for name in weights if name.startswith(("pooler.", "sentence_head."))]:
            del weights[name]
    if "lm_head.dense.weight" in weights and "lm_head.dense" not in names:
        logger.info(f"{family.model_type} has no masked-LM head, so the export omits it.")
    family.prepare_export(weights)
    tensors: dict[str, Tensor] = {}
    for name in list(weights):
        tensors |= to_source_weights(names, name, weights.pop(name), config)
    prefix = f"{family.base_model_prefix}."
    if architecture.kind == "bert" and all(name.startswith(prefix) for name in tensors):
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}  # no head
    return tensors


def _check_weight_shapes(source: ModelSource, copied_heads: Collection[str] = ()) -> None:
    """Check the stored weight shapes against the built-in model, excluding `copied_heads`.

    Entire heads may be absent.
    """
    absent_heads = set(HEADS) - {name.partition(".")[0] for name in source.weights}
    shapes = {
        name: shape
        for name, shape in get_shapes(source.build_on_meta().named_parameters()).items()
        if name.partition(".")[0] not in absent_heads
    }
    # An unused `classifier`, such as a multiple-choice head, is an error: the export would lose it.
    source.check_shapes(shapes, (set(HEADS) - {"classifier"}).union(copied_heads))


def _build_settings_files(source: ModelSource, directory: Path, huggingface_config: Json) -> Json:
    """Return the JSON content or the bytes of each file by relative path."""
    files = {"tokenizer_config.json": _build_tokenizer_config(source, directory)}
    if source.architecture.kind == "glm":
        files[generation_config.FILE_NAME] = _build_generation_config(source, huggingface_config)
    return files | _build_sentence_transformers_files(source) | {CONFIG_FILE: huggingface_config}


def _build_tokenizer_config(source: ModelSource, directory: Path) -> Json:
    """Return the tokenizer_config.json that is in `directory`, with the model's settings added."""
    settings: Json = {"model_max_length": source.config.max_position_embeddings}
    settings |= json.loads((directory / "tokenizer_config.json").read_bytes())
    if source.config.decoder_num_layers:  # `generate` rejects token_type_ids
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings |= source.architecture.declared.get("tokenizer_config.json", {})
    if source.config.labels:
        settings["model_max_length"] = get_classifier_max_length(source)
    return settings


def _build_sentence_transformers_files(source: ModelSource) -> Json:
    if source.architecture.task and source.config.problem_type == "binary":
        return {}  # `CrossEncoder` would apply the pretrained model's modules and activation
    if source.cache_problem:
        raise UserError(source.cache_problem)
    files, omitted_names = sentence_transformers.build_export_files(source.architecture.declared)
    if omitted_names:
        problem = f"the sentence-transformers module(s) {', '.join(omitted_names)}"
        # Only warn for a model trained by megatron_ext, which could otherwise never be exported.
        if not (source.run or source.architecture.task or source.config.labels):
            raise UserError(f"Cannot export {source.name}: {problem} would be lost.")
        logger.warning(f"The export omits {problem}, so its embeddings will differ.")
    return files


def _build_generation_config(source: ModelSource, huggingface_config: Json) -> Json:
    """Return generation_config.json, the only source of token ids for `generate`."""
    settings = source.generation_config
    keys = ["pad_token_id", "eos_token_id"]
    if "bos_token_id" not in settings:
        keys.append("decoder_start_token_id")
    # With `_from_model_config`, `transformers` would regard the settings as derived defaults.
    metadata_keys = ("_from_model_config", "transformers_version")
    settings = {key: value for key, value in settings.items() if key not in metadata_keys}
    return {key: huggingface_config[key] for key in keys} | settings


@contextmanager
def _create_output_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, which becomes `path` if the block succeeds."""
    with write_output_directory(path) as directory, directories.report_write_errors(path):
        yield directory
