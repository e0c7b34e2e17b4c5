"""`ModelSource`: an opened model of any format, and loading a rank's parameters from it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig, ModelOverrides
from megatron_ext.checkpoint.architecture import ENCODER_MODULES, HEADS, MODEL_KINDS, Architecture
from megatron_ext.checkpoint.formats.generation_config import (
    apply_decoding_flags,
    read_generation_config,
    select_decoding_flags,
)
from megatron_ext.checkpoint.formats.sentence_transformers import (
    SentenceSettings,
    read_sentence_settings,
)
from megatron_ext.checkpoint.lazy_tensor import LazyTensor, Shape
from megatron_ext.checkpoint.overrides import apply_model_overrides
from megatron_ext.data.pretraining.objectives import get_decoder_boundary_ids
from megatron_ext.models import StageModel
from megatron_ext.models.text_model import DiscriminatorHead
from megatron_ext.parallel import Stage
from megatron_ext.parallel.shards import allocate_like, get_local_region, get_local_storage
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Weights with one row per token of the vocabulary.
VOCABULARY_WEIGHTS = ("words.weight", "lm_head.bias", "output.weight", "output_bias.bias")


@dataclass(frozen=True, kw_only=True)
class RunState:
    """The training state that a checkpoint stores beside the model.

    Attributes:
        progress: JSON counters, such as the iteration. The training loop defines the keys.
        settings: JSON values of the run's flags. The training loop defines the keys.
        optimizer: State tensors, under names that the optimizer defines.
        is_megatron: Whether Megatron-LM wrote the checkpoint.
    """

    progress: dict[str, Any]
    settings: dict[str, Any]
    optimizer: Mapping[str, LazyTensor] = field(default_factory=dict)
    is_megatron: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """An opened model. Its weights are read only by `build` and `fill`.

    Attributes:
        name: The path or hub name, for messages.
        architecture: The model's class, config and metadata.
        weights: Unsharded tensors, under native names and in native shapes.
        open_tokenizer: Loads the stored tokenizer.
        run: The training state, if the checkpoint has one.
        parses_special_tokens: Whether `tokenizer` recognises special tokens in input text.
        cache_problem: The error message for sentence-transformers settings if the hub cache may
            lack their files.
        generation_cache_problem: The error message if the cache may lack generation_config.json.
        has_native_names: Whether every weight has its native name. In a foreign format, a weight
            that the name table lacks keeps its foreign name and may belong to the encoder, so
            only the modules in `HEADS` count as heads.
        foreign_heads: A foreign model's other top-level modules outside its encoder, such as
            `qa_outputs`. A training run may drop them.
    """

    name: str
    architecture: Architecture
    weights: Mapping[str, LazyTensor]
    open_tokenizer: Callable[[], Tokenizer]
    run: RunState | None = None
    parses_special_tokens: bool = False
    cache_problem: str | None = None
    generation_cache_problem: str | None = None
    has_native_names: bool = False
    foreign_heads: Collection[str] = ()

    @property
    def config(self) -> ModelConfig:
        return self.architecture.config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The stored tokenizer, checked against the size of the word embedding."""
        tokenizer = self.open_tokenizer()
        tokenizer = tokenizer.without_control_tokens_from(self.config.vocab_size)
        if tokenizer.vocab_size > self.config.vocab_size:
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, but {self.name} has only "
                f"{self.config.vocab_size}. Pass the tokenizer that the model was trained with."
            )
        return tokenizer.with_special_token_parsing(self.parses_special_tokens)

    @property
    def sentence_settings(self) -> SentenceSettings | None:
        """The model's sentence-transformers settings, or None if it declares none."""
        if self.cache_problem:
            raise UserError(self.cache_problem)
        return read_sentence_settings(self.architecture.declared)

    @property
    def is_trained_without_task_record(self) -> bool:
        """Whether this is a training checkpoint of version 0.1.0, or of Megatron-LM."""
        return self.run is not None and self.architecture.task is None

    @property
    def inherited_generation_config(self) -> dict[str, Any]:
        """The generation settings of the Hugging Face model that this one descends from."""
        if self.generation_cache_problem:
            raise UserError(self.generation_cache_problem)
        return read_generation_config(self.architecture.declared)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The inherited generation settings, overridden by the training task's settings."""
        settings = self.inherited_generation_config
        task = self.architecture.task
        if task and (flags := select_decoding_flags(task.settings.get("flags", {}))):
            return apply_decoding_flags(settings, flags)
        if task or self.run:  # Other tasks use the tokenizer's tokens, unless they record one.
            start_id, end_id = get_decoder_boundary_ids(self.tokenizer)
            start_id = task.settings.get("decoder_start_token_id", start_id) if task else start_id
            return settings | {"decoder_start_token_id": start_id, "eos_token_id": end_id}
        return settings

    @property
    def head_names(self) -> set[str]:
        """The stored top-level modules outside the encoder."""
        modules = _get_module_names(self.weights)
        return modules - set(ENCODER_MODULES) if self.has_native_names else modules & set(HEADS)

    def apply_overrides(self, overrides: ModelOverrides) -> ModelConfig:
        """Return the config with `overrides` applied. See `apply_model_overrides`."""
        return apply_model_overrides(self.config, overrides, self.name)

    def build(
        self,
        stage: Stage | None = None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        without: Collection[str] = (),
        layers: range | None = None,
        create_model: Callable[[Stage], StageModel] | None = None,
    ) -> StageModel:
        """Create the model for inference and load its weights. No process group is needed.

        Every stored weight is loaded, except those of the modules in `without`. A BERT encoder
        is built without the heads that its files lack.

        Args:
            stage: The pipeline stage and tensor group to build. Default: the entire model.
            device: The device on which to allocate the parameters.
            dtype: The parameters' dtype.
            without: Top-level modules to neither create nor read. `HEADS` selects every head,
                custom ones included, and leaves the bare encoder.
            layers: The indices of the stage's blocks. Only for a built-in model with no decoder.
            create_model: Creates a stage of the model, in place of the built-in class. It is
                called on the meta device: with `Stage()` to check the weights, then with `stage`.

        Raises:
            UserError: A weight is missing, has another shape, or has no parameter in the model.
        """
        omitted = self._expand_head_names(without)
        if create_model is None:
            source = self._select_builtin_architecture(omitted)
            create_model = partial(source._create_builtin_model, layers=layers)
            shapes = get_shapes(source.build_on_meta().named_parameters())
            if source.architecture.kind == "bert":
                omitted |= _get_module_names(shapes).intersection(HEADS) - self.head_names
                if "pooler" in self.head_names and source.config.bert_no_binary_head:
                    return source._build_with_pooler(stage, device, dtype, omitted, layers)
        elif layers is not None:
            raise TypeError("`layers` does not apply with `create_model`. Pass only one of them.")
        else:
            with torch.device("meta"):
                shapes = get_shapes(create_model(Stage()).named_parameters())
            if set(HEADS) <= omitted:
                omitted |= _get_module_names(shapes) - set(ENCODER_MODULES)
        self.check_shapes(_exclude_modules(shapes, omitted), omitted)

        with torch.device("meta"):
            model = create_model(stage or Stage())
        children = dict(model.named_children()) | dict(model.named_parameters(recurse=False))
        for name in children.keys() & omitted:
            delattr(model, name)
        model._apply(partial(_materialize_tensor, device=device, dtype=dtype))
        self.fill(model.named_parameters())
        return model.requires_grad_(False).eval()

    def build_on_meta(self, stage: Stage | None = None, layers: range | None = None) -> StageModel:
        """Create the built-in model on the meta device. The arguments are those of `build`."""
        with torch.device("meta"):
            return self._create_builtin_model(stage, layers)

    def with_labels(self, labels: tuple[str, ...], resumes: bool = False) -> ModelSource:
        """Return a copy without the head weights that do not apply to a model with `labels`.

        Args:
            labels: The new model's labels; empty if it is not a classifier.
            resumes: Whether the run resumes from this source, so that labels must not change.
        """
        stored_labels = self.config.labels
        if stored_labels == labels:
            return self
        if stored_labels and labels:
            change = (
                f"{self.name} has the labels {_format_labels(stored_labels)}, and this run "
                f"{_format_labels(labels)}"
            )
            if resumes:
                raise UserError(
                    f"{change}. Resume with the original training data, or pass the checkpoint as "
                    "--pretrained-checkpoint, with another --save."
                )
            logger.info(f"{change}, so its classifier is replaced.")
        elif resumes:
            return self  # `adapt_to_shapes` rejects the change of heads.
        # ModernBERT's classifier reuses the masked-LM head, except for its bias.
        stale_prefixes = ("classifier.", "lm_head.bias") if labels else ("lm_head.",)
        weights = {
            name: weight
            for name, weight in self.weights.items()
            if not name.startswith(stale_prefixes)
        }
        return replace(self, weights=weights)

    def without_custom_heads(self) -> ModelSource:
        """Return a copy without the heads that the built-in class lacks, and log their names."""
        if not self.has_native_names or self.architecture.kind not in MODEL_KINDS:
            return self
        # A bare Hugging Face encoder has a pooler that its config does not imply.
        builtin = _get_module_names(get_shapes(self.build_on_meta().named_parameters()))
        if not (custom := self.head_names - builtin - {"pooler"}):
            return self
        logger.warning(f"Omitting the custom heads of {self.name}: {_format_names(custom)}.")
        return replace(self, weights=_exclude_modules(self.weights, custom))

    def adapt_to_shapes(
        self, shapes: Mapping[str, Shape], heads: Collection[str] = HEADS
    ) -> set[str]:
        """Check that a model to be trained can start from these weights, and log the differences.

        Args:
            shapes: The shape of each parameter of the entire model.
            heads: The top-level modules that may be new or dropped. `HEADS` selects every
                module outside the encoder. Pass `()` when resuming, which allows no change.

        Returns:
            The names of the parameters to initialize before `fill`: those of new heads, and those
            with more rows than are stored.
        """
        stored_modules = _get_module_names(self.weights)
        model_modules = _get_module_names(shapes)
        model_heads = model_modules - set(ENCODER_MODULES)
        grown = {name for name in VOCABULARY_WEIGHTS if self._has_fewer_rows(name, shapes)}
        if not heads and (changed := (self.head_names ^ model_heads) | grown):
            raise UserError(
                f"{self.name} was saved by another task: the model differs in "
                f"{_format_names(changed)}. Resume it with the command and --objective that saved "
                "it, or pass it as --pretrained-checkpoint."
            )
        optional = self._expand_head_names(heads)
        if set(HEADS) <= optional:
            optional |= {*model_heads, *self.foreign_heads}
        new = (model_modules - stored_modules) & optional
        dropped = (stored_modules - model_modules) & optional
        stored_shapes = {name: self.weights[name].shape for name in grown}
        self.check_shapes(_exclude_modules(shapes, new) | stored_shapes, dropped)
        if grown:
            logger.info(f"Added rows for the objective's special tokens: {_format_names(grown)}.")
        if new:
            logger.info(
                f"New, with random weights, since {self.name} has none: {_format_names(new)}."
            )
        if dropped:
            logger.info(f"Not used from {self.name}: {_format_names(dropped)}.")
        return {name for name in shapes if _get_module_name(name) in new} | grown

    def check_shapes(
        self, shapes: Mapping[str, Shape], ignored_modules: Collection[str] = ()
    ) -> None:
        """Raise a `UserError` that names each weight that is missing, unused or of another shape.

        Args:
            shapes: The shape of each parameter of the entire model.
            ignored_modules: Top-level modules whose stored weights may be unused. `HEADS` selects
                every head.
        """
        unused = _exclude_modules(self.weights, self._expand_head_names(ignored_modules))
        problems = {
            "missing": shapes.keys() - self.weights,
            "unused": unused.keys() - shapes,
            "shapes": {
                f"{name} is {list(self.weights[name].shape)}, not {list(shape)}"
                for name, shape in shapes.items()
                if name in self.weights and self.weights[name].shape != shape
            },
        }
        details = [f"{kind}: {_format_names(names)}" for kind, names in problems.items() if names]
        if not details:
            return
        fix = "The files must contain exactly the weights of the model's architecture."
        unused_modules = _get_module_names(problems["unused"])
        if len(details) == 1 and unused_modules and unused_modules <= self.head_names:
            fix = (
                "The unused weights belong to a head that this model class lacks. In Python, pass "
                "create_model to build() to load the head, or without=HEADS to omit it."
            )
        raise UserError(
            f"The weights of {self.name} do not match the model ({'; '.join(details)}). {fix}"
        )

    def fill(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Read this rank's local shard of each named parameter. A name may occur twice."""
        load_tensors(self.weights, parameters)

    def _expand_head_names(self, modules: Collection[str]) -> set[str]:
        """Return `modules`, with every stored head added if they include all of `HEADS`."""
        names = set(modules)
        return names | self.head_names if set(HEADS) <= names else names

    def _select_builtin_architecture(self, omitted: set[str]) -> ModelSource:
        """Return a copy of kind "bert" if the decoder or classifier is `omitted`, else `self`."""
        omits_decoder = "decoder" in omitted and self.config.decoder_num_layers
        omits_classifier = "classifier" in omitted and self.config.labels
        if not (omits_decoder or omits_classifier):
            return self
        keeps_decoder = self.config.heads_read_decoder and not omits_decoder
        config = replace(self.config if keeps_decoder else self.config.without_decoder(), labels=())
        return replace(self, architecture=replace(self.architecture, kind="bert", config=config))

    def _build_with_pooler(
        self,
        stage: Stage | None,
        device: torch.device | str,
        dtype: torch.dtype,
        omitted: set[str],
        layers: range | None,
    ) -> StageModel:
        """Build a BERT that stores a pooler but no sentence head, like Hugging Face's BertModel."""
        config = replace(
            self.config, bert_no_binary_head=False, num_tokentypes=self.config.token_types
        )
        source = replace(self, architecture=replace(self.architecture, config=config))
        model = source.build(stage, device, dtype, omitted, layers)
        model.config = self.config
        return model

    def _create_builtin_model(self, stage: Stage | None, layers: range | None) -> StageModel:
        kind = self.architecture.kind
        if kind not in MODEL_KINDS:
            raise UserError(
                f"{self.name} contains a model of the custom class {kind}. Open it with the script "
                "that defines that class or, in Python, pass create_model to build()."
            )
        options = {} if layers is None else {"layers": layers}
        model = MODEL_KINDS[kind](self.config, stage, **options)
        # No task trains this head, so only a loaded model has it.
        if "discriminator.output.weight" in self.weights and kind == "bert" and model.stage.is_last:
            model.discriminator = DiscriminatorHead(self.config)
        return model

    def _has_fewer_rows(self, name: str, shapes: Mapping[str, Shape]) -> bool:
        """Return whether `name` differs from `shapes[name]` only by a smaller vocabulary."""
        if name not in shapes or name not in self.weights:
            return False
        stored_shape = self.weights[name].shape
        is_smaller = stored_shape[0] == self.config.vocab_size < shapes[name][0]
        return is_smaller and stored_shape[1:] == shapes[name][1:]


def load_tensors(stored: Mapping[str, LazyTensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Read this rank's local shard of each of `tensors` from the entry of `stored` with its name.

    Vocabulary rows beyond the stored row count are left unchanged.
    """
    for name, tensor in tensors:
        shard = get_local_storage(tensor)
        region = get_local_region(tensor)
        if name in VOCABULARY_WEIGHTS:
            first_row = region[0].start
            shard = shard[: max(0, stored[name].shape[0] - first_row)]
            region = (slice(first_row, first_row + len(shard)), *region[1:])
        if shard.numel():
            stored[name].read_into(shard, region)


def get_shapes(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Shape]:
    """Return the unsharded shape of each named tensor."""
    return {name: tuple(tensor.shape) for name, tensor in tensors}


def _materialize_tensor(tensor: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
    """Allocate a parameter. A buffer is not stored, so it keeps the values it was created with."""
    if isinstance(tensor, nn.Parameter):
        return allocate_like(tensor, device, dtype)
    return tensor.to(device)


def _get_module_name(weight_name: str) -> str:
    return weight_name.partition(".")[0]


def _get_module_names(weight_names: Iterable[str]) -> set[str]:
    return set(map(_get_module_name, weight_names))


def _exclude_modules[T](by_name: Mapping[str, T], modules: Collection[str]) -> dict[str, T]:
    return {name: value for name, value in by_name.items() if _get_module_name(name) not in modules}


def _format_labels(labels: tuple[str, ...]) -> str:
    return ", ".join(map(repr, labels[:8])) + (", ..." if len(labels) > 8 else "")


def _format_names(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
