"""Prints a model's predictions for sample inputs during training, in any parallel layout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.loader import StepBatches
from megatron_ext.data.samples import Sample, Samples
from megatron_ext.models.glm import GlmOutput
from megatron_ext.models.text_model import TextModel
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.training.task import Job
from megatron_ext.training.trainer import Trainer, create_loader

# Maps (model, batch, last stage's output) to text. Every tensor rank of the last stage calls it.
PredictionFormatter = Callable[[Any, Any, Any], str]


def can_display_samples(trainer: Trainer) -> bool:
    """Return whether the model is a built-in model or a subclass, with a known output format."""
    return isinstance(trainer.modules[0].model, TextModel)


def show_samples(trainer: Trainer, samples: Samples, sample_count: int) -> None:
    """Print the inputs, labels and predictions of the first `sample_count` samples."""
    for index in range(sample_count):
        (sample,) = samples.take(np.array([index]))
        step = create_loader(trainer, samples)[0, range(index, index + 1)]
        _print_predictions(trainer, step, partial(_format_sample, trainer.job, sample, index))


def fill_masks(trainer: Trainer, sentences: Sequence[str]) -> None:
    """Print a BERT model's three most probable tokens for the `[MASK]` in each sentence."""
    tokenizer = trainer.job.tokenizer

    def format_predictions(sentence: str, model: Any, batch: Any, hidden: Tensor) -> str:
        logits = model.compute_lm_logits(hidden[batch.masked_rows[:1]])[0]
        probabilities, token_ids = logits.float().softmax(0).topk(3)
        pairs = zip(token_ids.tolist(), probabilities.tolist(), strict=True)
        predictions = ", ".join(
            f"{_get_token_text(tokenizer, token_id)} ({probability:.0%})"
            for token_id, probability in pairs
        )
        return f"{sentence}\n    {predictions}"

    for sentence in sentences:
        # In RoBERTa and SentencePiece vocabularies, the leading space belongs to the masked token.
        prefix_ids, suffix_ids = tokenizer.encode(sentence.split(" [MASK]"))
        tokens = np.array(
            [tokenizer.cls_id, *prefix_ids, tokenizer.mask_id, *suffix_ids, tokenizer.sep_id]
        )
        sample = {"tokens": tokens, "masked_positions": [len(prefix_ids) + 1], "masked_labels": [0]}
        if len(tokens) <= trainer.job.settings.batch.seq_length:
            step = create_loader(trainer, EpochSamples([sample]))[0, range(1)]
            _print_predictions(trainer, step, partial(format_predictions, sentence))


def _print_predictions(
    trainer: Trainer, step: StepBatches, format_predictions: PredictionFormatter
) -> None:
    """Run `step` forward, and print the formatted output on one rank of the last stage.

    `step` has one sample. Its other micro-batches, and those of other data ranks, are empty.
    """
    is_printing_rank = trainer.mesh.data_rank == trainer.mesh.tensor.rank == 0

    def forward_step(job: Job, model: Any, batch: Any, received: Tensor | None) -> Any:
        output = model(batch, received)
        if not model.stage.is_last:
            return output
        text = format_predictions(model, batch, output)
        if is_printing_rank and batch is trainer.modules[-1].work.batches[0]:
            print(text, flush=True)
        return {name: batch.tokens.new_zeros(()) for name in batch.counts}

    trainer.compute_losses([step], forward_step)


def _format_sample(
    job: Job, sample: Sample, index: int, model: Any, batch: Any, output: Any
) -> str:
    tokenizer = job.tokenizer

    def format_tokens(ids: Any) -> str:
        return " ".join(_get_token_text(tokenizer, token_id) for token_id in ids.tolist())

    lines = {"encoder input": tokenizer.decode(sample["tokens"])}
    encoded = output.encoder if isinstance(output, GlmOutput) else output
    if "masked_labels" in sample:
        predictions = model.compute_lm_logits(encoded[batch.masked_rows]).argmax(1)
        lines["encoder labels"] = format_tokens(sample["masked_labels"])
        lines["encoder predictions"] = format_tokens(predictions[: len(sample["masked_labels"])])
    if isinstance(output, GlmOutput):
        predictions = model.compute_output_logits(output.decoder).argmax(1)
        lines["decoder input"] = tokenizer.decode(sample["decoder_tokens"])
        lines["decoder labels"] = format_tokens(sample["decoder_labels"])
        lines["decoder predictions"] = format_tokens(predictions[: len(sample["decoder_labels"])])
    return f"sample {index}" + "".join(
        f"\n  {f'{name}:':<21}{text}" for name, text in lines.items()
    )


def _get_token_text(tokenizer: Tokenizer, token_id: int) -> str:
    """Return a token's text, or `<id>` for an embedding row beyond the tokenizer's vocabulary."""
    return tokenizer.token(token_id) if token_id < tokenizer.vocab_size else f"<{token_id}>"
