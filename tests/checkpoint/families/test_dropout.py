"""Each family applies each dropout probability at the sites where `transformers` does."""

from dataclasses import replace

import pytest
import torch

from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.export import export_huggingface
from megatron_ext.models import block, dropout
from megatron_ext.models.disentangled import DisentangledAttention
from megatron_ext.ops.attention import attention
from megatron_ext.ops.residual import Branch, add_and_norm
from tests.checkpoint.families.outputs import (
    END_ID,
    SAMPLES,
    assert_outputs_match,
    compute_native_outputs,
    compute_reference_outputs,
    load_reference_model,
    read_config,
)
from tests.helpers.checkpoints import (
    DEBERTA_V2,
    DEBERTA_V3,
    TENSOR_2,
    convert_checkpoint,
    randomize_weights,
    save_huggingface_model,
)
from tests.helpers.runs import DROPOUT, assert_runs_match, pretrain_glm, run_pretraining_job

SIZES = {"vocab_size": 101, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = {"intermediate_size": 24, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2}
MODERNBERT = {
    "intermediate_size": 24,
    "embedding_dropout": 0.1,
    "attention_dropout": 0.2,
    "mlp_dropout": 0.3,
    "classifier_dropout": 0.4,
    **{f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")},
}
T5 = {"d_kv": 4, "d_ff": 24, "num_decoder_layers": 2, "dropout_rate": 0.3}
DISTILBERT = {"hidden_dim": 24, "attention_dropout": 0.3, "qa_dropout": 0.4}
DEBERTA = BERT | DEBERTA_V2 | {"pooler_dropout": 0.3, "cls_dropout": 0.4}
BART = {
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 24),
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "attention_dropout": 0.2,
    "activation_dropout": 0.3,
    "classifier_dropout": 0.4,
    "eos_token_id": END_ID,
}
HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
CASES = [
    ("BertForSequenceClassification", BERT),
    ("BertForSequenceClassification", BERT | {"classifier_dropout": 0.4}),
    ("BertForSequenceClassification", BERT | {"classifier_dropout": 0.0}),
    ("MegatronBertForSequenceClassification", BERT | {"classifier_dropout": 0.4}),  # not read
    ("RobertaForSequenceClassification", BERT),
    ("XLMRobertaForSequenceClassification", BERT | {"classifier_dropout": 0.4}),
    ("ModernBertForSequenceClassification", MODERNBERT),
    ("ModernBertForMaskedLM", MODERNBERT),
    ("T5ForConditionalGeneration", T5),
    ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    *((f"DistilBertFor{head}", DISTILBERT) for head in HEADS),
    *((f"MPNetFor{head}", BERT) for head in HEADS),
    *((f"ElectraFor{head}", BERT | {"classifier_dropout": 0.4}) for head in HEADS),
    *((f"DebertaV2For{head}", DEBERTA) for head in HEADS),
    ("DebertaV2ForSequenceClassification", BERT | DEBERTA_V3),
    ("BartForConditionalGeneration", BART),
    ("BartForSequenceClassification", BART),
    ("BartForQuestionAnswering", BART),
]


def save_model(class_name, settings, corpus, directory):
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = randomize_weights(model_class(model_class.config_class(**SIZES | settings)))
    return save_huggingface_model(model, directory, corpus)


def perturb_values(values, probability):
    """A deterministic replacement for dropout. It is nonlinear, so no two sites are equivalent."""
    return values + probability * torch.sin(3 * values)


def run_reference_with_perturbation(directory, monkeypatch):
    """Return the outputs in training mode, and the probability of each attention call."""
    attention_probabilities = []

    def replace_dropout(values, p=0.5, training=True, inplace=False):
        if values.ndim == 4:  # attention weights
            attention_probabilities.append(p)
            return values
        return perturb_values(values, p)

    monkeypatch.setattr(torch.nn.functional, "dropout", replace_dropout)
    outputs = compute_reference_outputs(load_reference_model(directory).train())
    return outputs, attention_probabilities[: len(attention_probabilities) // len(SAMPLES)]


def run_native_with_perturbation(directory, monkeypatch):
    """Return the native counterpart of `run_reference_with_perturbation`."""
    attention_probabilities = []

    def replace_add_and_norm(x, branch, norm):
        if branch is not None and branch.seed is not None:
            values = branch.values if branch.bias is None else branch.values + branch.bias
            branch = Branch(perturb_values(values, branch.dropout))
        return add_and_norm(x, branch, norm)

    def replace_attention(*arguments, dropout, seed, **options):
        attention_probabilities.append(0.0 if seed is None else dropout)
        return attention(*arguments, **options)

    def replace_weight_dropout(module, weights, seed):
        if module not in disentangled_modules:  # it is called once for each length group
            disentangled_modules.append(module)
            probability = module.config.get_dropout("attention_weights")
            attention_probabilities.append(0.0 if seed is None else probability)
        return weights

    disentangled_modules = []
    monkeypatch.setattr(DisentangledAttention, "drop_attention_weights", replace_weight_dropout)
    monkeypatch.setattr(block, "add_and_norm", replace_add_and_norm)
    monkeypatch.setattr(dropout, "add_and_norm", replace_add_and_norm)
    monkeypatch.setattr(block, "attention", replace_attention)
    return compute_native_outputs(directory, training=True), attention_probabilities


@pytest.mark.parametrize(("class_name", "settings"), CASES)
def test_dropout_sites_match_transformers_after_loading_and_export(
    class_name, settings, corpus, tmp_path, monkeypatch
):
    original = save_model(class_name, settings, corpus, tmp_path / "original")
    native = convert_checkpoint(original, tmp_path / "native", "native")
    exported = convert_checkpoint(native, tmp_path / "exported")
    eval_outputs = compute_native_outputs(original)
    expected, expected_probabilities = run_reference_with_perturbation(original, monkeypatch)
    assert (expected - eval_outputs).abs().max() > 1e-3
    assert expected_probabilities
    for outputs, probabilities in (
        run_native_with_perturbation(native, monkeypatch),
        run_reference_with_perturbation(exported, monkeypatch),
    ):
        assert_outputs_match(outputs, expected)
        assert probabilities == expected_probabilities


@pytest.mark.parametrize("probability", [0.0, 0.25])
def test_hidden_dropout_flag_replaces_every_hidden_probability(probability, corpus, tmp_path):
    labels = {"id2label": {0: "no", 1: "yes"}}
    class_name = "ModernBertForSequenceClassification"
    source = open_model(save_model(class_name, MODERNBERT | labels, corpus, tmp_path / "original"))
    config = source.apply_overrides(ModelOverrides(hidden_dropout=probability))
    source = replace(source, architecture=replace(source.architecture, config=config))
    export_huggingface(source, tmp_path / "exported")
    exported = read_config(tmp_path / "exported")
    keys = ("embedding_dropout", "mlp_dropout", "classifier_dropout")
    assert [exported[key] for key in keys] == [probability] * 3
    assert exported["attention_dropout"] == MODERNBERT["attention_dropout"]
    assert exported["id2label"] == {"0": "no", "1": "yes"}


def test_export_reports_probabilities_that_the_family_cannot_store(corpus, tmp_path, capsys):
    source = open_model(save_model("T5ForConditionalGeneration", T5, corpus, tmp_path / "original"))
    export_huggingface(source, tmp_path / "unchanged")
    assert "dropout" not in capsys.readouterr().out
    config = source.apply_overrides(ModelOverrides(attention_dropout=0.0))
    source = replace(source, architecture=replace(source.architecture, config=config))
    export_huggingface(source, tmp_path / "changed")
    assert "probabilities: attention_weights 0.3, not 0." in capsys.readouterr().out


def test_t5_dropout_keeps_tensor_ranks_in_sync_and_recomputes_exactly(corpus, tmp_path):
    save_model("T5ForConditionalGeneration", T5, corpus, tmp_path)
    flags = (
        f"--objective span-corruption --pretrained-checkpoint {tmp_path} --num-layers 2 "
        f"--hidden-size 16 --num-attention-heads 2 --train-iters 3 {DROPOUT} {TENSOR_2}"
    )
    # Each run also checks that the ranks' replicated parameters are identical.
    expected = run_pretraining_job(2, corpus, flags, pretrain_glm)
    actual = run_pretraining_job(2, corpus, f"{flags} --recompute-granularity full", pretrain_glm)
    assert_runs_match(actual, expected, tolerance=1e-6)


@pytest.mark.parametrize("size", [48, 10240])
def test_secondary_seed_gives_an_independent_mask(size):
    values = torch.ones(2**18 // size, size)
    seed = torch.tensor(7)
    first = dropout.apply_dropout(values, 0.5, seed)
    second = dropout.apply_dropout(values, 0.5, dropout.derive_secondary_seed(seed))
    assert first.shape == values.shape
    assert first.unique().tolist() == [0.0, 2.0]
    assert first.mean().item() == pytest.approx(1.0, abs=0.01)
    assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.01)
