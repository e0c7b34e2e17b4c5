"""PipeEdge's registered model names. Other models of the same families are also supported."""

from typing import NamedTuple


class RegisteredModel(NamedTuple):
    """A model's layer count and output key, which `infer --list-models` prints."""

    layer_count: int
    output_key: str


MODELS = {
    "google/vit-base-patch16-224": RegisteredModel(48, "logits"),
    "google/vit-large-patch16-224": RegisteredModel(96, "logits"),
    "google/vit-huge-patch14-224-in21k": RegisteredModel(128, "embedding"),  # It has no head.
    "bert-base-uncased": RegisteredModel(48, "embedding"),
    "bert-large-uncased": RegisteredModel(96, "embedding"),
    "textattack/bert-base-uncased-CoLA": RegisteredModel(48, "logits"),
    "facebook/deit-base-distilled-patch16-224": RegisteredModel(48, "logits"),
    "facebook/deit-small-distilled-patch16-224": RegisteredModel(48, "logits"),
    "facebook/deit-tiny-distilled-patch16-224": RegisteredModel(48, "logits"),
    "torchvision/resnet18": RegisteredModel(21, "logits"),
    "torchvision/alexnet": RegisteredModel(5, "logits"),
}


def format_model_list() -> str:
    """Return one line for each registered model."""
    return "\n".join(
        f"{name:<44}{model.layer_count:>4} layers, {model.output_key}"
        for name, model in MODELS.items()
    )
