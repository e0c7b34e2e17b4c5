"""Classifiers import from `transformers`, produce the same logits, and export unchanged."""

import pytest
import torch
import transformers

from megatron_ext.checkpoint import HEADS, open_model
from megatron_ext.data.classifier_batch import pack_classifier_batch
from megatron_ext.data.packing import Packer
from megatron_ext.parallel import Stage
from tests.helpers.checkpoints import (
    assert_identical,
    convert_checkpoint,
    create_mixed_length_samples,
    pad_samples,
    save_huggingface_model,
)
from tests.helpers.classifier import LABELS, MODERNBERT_SETTINGS, create_huggingface_classifier
from tests.helpers.runs import assert_tensors_match, run_pretraining_job

FAMILIES = [
    ("Bert", {}),
    ("MegatronBert", {}),
    ("Roberta", {}),
    ("XLMRoberta", {}),
    ("ModernBert", MODERNBERT_SETTINGS),
    ("ModernBert", MODERNBERT_SETTINGS | {"classifier_pooling": "mean"}),
]


@torch.no_grad()
def compute_huggingface_logits(model, samples):
    inputs = {"input_ids": pad_samples(samples, "tokens", model.config.pad_token_id)}
    if hasattr(model.config, "type_vocab_size"):
        inputs["token_type_ids"] = pad_samples(samples, "types")
    return model(**inputs, attention_mask=(pad_samples(samples, "tokens", -1) >= 0).long()).logits


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_logits_match_at_every_stage_boundary_and_export_is_identical(
    family, settings, corpus, tmp_path
):
    reference_model = create_huggingface_classifier(family, **settings)
    samples = create_mixed_length_samples()
    source = open_model(save_huggingface_model(reference_model, tmp_path / "in", corpus))
    assert source.config.labels == tuple(LABELS.values())
    batch = pack_classifier_batch(samples, Packer(32), source.config)
    for split_layer in (0, 2, 4):
        first_stage = source.build(Stage(0, 2), layers=range(split_layer))
        last_stage = source.build(Stage(1, 2), layers=range(split_layer, 4))
        assert not last_stage.state_dict().keys() & first_stage.state_dict().keys()
        hidden = first_stage(batch)
        assert len(hidden) == last_stage.input_rows(batch)
        logits = last_stage.logits(last_stage(batch, hidden), batch)
        assert_tensors_match(
            logits[: len(samples)], compute_huggingface_logits(reference_model, samples)
        )

    native_directory = convert_checkpoint(tmp_path / "in", tmp_path / "native", to="native")
    assert open_model(native_directory).config == source.config
    exported_model = transformers.AutoModelForSequenceClassification.from_pretrained(
        convert_checkpoint(native_directory, tmp_path / "out")
    )
    assert (
        type(exported_model) is type(reference_model) and exported_model.config.id2label == LABELS
    )
    assert_identical(exported_model.state_dict(), reference_model.state_dict())
    assert torch.equal(
        compute_huggingface_logits(exported_model, samples),
        compute_huggingface_logits(reference_model, samples),
    )
    encoder = source.build(without=HEADS)
    assert {name for name, _ in encoder.named_children()} == {"words", "embeddings", "encoder"}


def test_multi_label_head_is_loaded_with_its_problem_type(corpus, tmp_path):
    reference_model = create_huggingface_classifier(
        "Bert", problem_type="multi_label_classification"
    )
    source = open_model(save_huggingface_model(reference_model, tmp_path, corpus))
    assert (source.architecture.kind, source.config.problem_type) == ("classifier", "multi_label")


@pytest.mark.parametrize(("family", "settings"), [FAMILIES[0], FAMILIES[-1]])
def test_pretraining_starts_from_a_classifier(family, settings, corpus, tmp_path):
    model = save_huggingface_model(
        create_huggingface_classifier(family, **settings), tmp_path / "in", corpus
    )
    run = run_pretraining_job(
        0, corpus, f"--pretrained-checkpoint {model} --train-iters 1 --save {tmp_path}/run"
    )
    assert "has none: lm_head" in run.output and f"Not used from {model}: classifier" in run.output
    assert not open_model(tmp_path / "run").config.labels
