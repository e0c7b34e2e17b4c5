"""A family in one file outside the package loads, trains in any layout and exports."""

import importlib
from dataclasses import replace

import pytest

from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.families import register_family
from megatron_ext.utils.errors import UnknownFamilyError
from tests.checkpoint.families.outputs import (
    assert_outputs_match,
    compute_native_outputs,
    compute_reference_outputs,
    load_reference_model,
)
from tests.helpers.checkpoints import (
    TENSOR_2_PIPELINE_2,
    convert_checkpoint,
    create_huggingface_model,
    save_huggingface_model,
)
from tests.helpers.runs import assert_runs_match, pretrain_bert, run_pretraining_job


def pretrain_with_ernie_registered(argv):
    importlib.import_module("examples.ernie_family")
    return pretrain_bert(argv)


@pytest.mark.parametrize("suffix", ["Model", "ForMaskedLM", "ForSequenceClassification"])
def test_each_head_matches_transformers_after_loading_and_export(
    suffix, ernie_family, corpus, tmp_path
):
    model = create_huggingface_model(f"Ernie{suffix}")
    expected = compute_reference_outputs(model)
    original = save_huggingface_model(model, tmp_path / "original", corpus)
    assert_outputs_match(compute_native_outputs(original), expected)

    native = convert_checkpoint(original, tmp_path / "native", "native")
    assert_outputs_match(compute_native_outputs(native), expected)
    exported = load_reference_model(convert_checkpoint(native, tmp_path / "exported"))
    assert type(exported) is type(model)
    assert_outputs_match(compute_reference_outputs(exported), expected)


def test_parallel_training_matches_single_process_and_exports(request, corpus, tmp_path):
    model = create_huggingface_model("ErnieForMaskedLM")
    original = save_huggingface_model(model, tmp_path / "original", corpus)
    # The key bias has a zero gradient, whose rounding error Adam's default epsilon would amplify.
    flags = f"--pretrained-checkpoint {original} --train-iters 4 --adam-eps 1e-6"
    run_directory = tmp_path / "run"
    parallel_flags = f"{flags} {TENSOR_2_PIPELINE_2} --save {run_directory}"
    expected = run_pretraining_job(0, corpus, flags, pretrain_with_ernie_registered)
    actual = run_pretraining_job(4, corpus, parallel_flags, pretrain_with_ernie_registered)
    assert_runs_match(actual, expected)

    # Until the family is registered, the native checkpoint loads, but it cannot be exported.
    trained_logits = compute_native_outputs(run_directory)
    assert (trained_logits - compute_reference_outputs(model)).abs().max() > 1e-2
    with pytest.raises(UnknownFamilyError, match="ernie"):
        open_model(original)
    with pytest.raises(SystemExit, match=r"ernie, is not registered.*register_family"):
        convert_checkpoint(run_directory, tmp_path / "exported")

    request.getfixturevalue("ernie_family")
    exported = load_reference_model(convert_checkpoint(run_directory, tmp_path / "exported"))
    assert type(exported) is type(model)
    assert_outputs_match(compute_reference_outputs(exported), trained_logits)


def test_registering_a_duplicate_model_type_raises(ernie_family):
    assert register_family(ernie_family) is ernie_family
    with pytest.raises(ValueError, match="model_type bert is already registered"):
        register_family(replace(ernie_family, model_type="bert"))


def test_family_with_a_classifier_must_set_the_head_type(ernie_family):
    with pytest.raises(ValueError, match="must set classifier_head"):
        replace(ernie_family, fixed_fields={})
