"""Token-classification and question-answering heads, loaded and exported, against transformers."""

import pytest

from megatron_ext.checkpoint import open_model
from tests.checkpoint.families.outputs import (
    assert_outputs_match,
    compute_native_outputs,
    compute_reference_outputs,
    load_reference_model,
)
from tests.helpers.checkpoints import (
    HUGGINGFACE_SETTINGS,
    convert_checkpoint,
    create_huggingface_model,
    save_huggingface_model,
)


@pytest.mark.parametrize("base_class", HUGGINGFACE_SETTINGS)
@pytest.mark.parametrize(
    ("suffix", "problem_type"),
    [("TokenClassification", "token_classification"), ("QuestionAnswering", "question_answering")],
)
def test_token_head_round_trips(base_class, suffix, problem_type, corpus, tmp_path):
    class_name = f"{base_class.partition('For')[0]}For{suffix}"
    model = create_huggingface_model(class_name, **HUGGINGFACE_SETTINGS[base_class])
    directory = save_huggingface_model(model, tmp_path / "original", corpus)
    expected = compute_reference_outputs(model)
    assert open_model(directory).config.problem_type == problem_type
    assert_outputs_match(compute_native_outputs(directory), expected)
    native = convert_checkpoint(directory, tmp_path / "native", to="native")
    exported = load_reference_model(convert_checkpoint(native, tmp_path / "exported"))
    assert type(exported) is type(model)
    assert_outputs_match(compute_reference_outputs(exported), expected)
