"""A model's generation settings, compared with `generate` in `transformers`."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint.families.config_keys import Computed
from megatron_ext.checkpoint.formats.generation_config import KEY_POLICIES
from megatron_ext.cli.main import main
from megatron_ext.generation import (
    DecodingConfig,
    TextGenerator,
    encode_sources,
    generate_ids,
)
from megatron_ext.utils.errors import UserError
from tests.golden.golden_commands import FILES_DIRECTORY
from tests.helpers.generation import create_sources

TOKENS = ["<pad>", "</s>", "<unk>", "<s>", *(f"w{n}" for n in range(20))]
END_ID = 1
TEXTS = [" ".join(TOKENS[i] for i in ids[1:-1]) or "w0" for ids in create_sources(8)]


def save_t5(directory, template="$A </s>", **token_roles):
    """Save a random T5 whose outputs vary in content and length, with a word-level tokenizer."""
    import tokenizers

    vocabulary = {token: i for i, token in enumerate(TOKENS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(TOKENS[:4])
    backend.post_processor = TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 3)])
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"} | token_roles
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **roles
    ).save_pretrained(directory)
    torch.manual_seed(1)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=len(TOKENS),
        decoder_start_token_id=0,
        dropout_rate=0.0,
        tie_word_embeddings=False,
        **sizes,
    )
    model = transformers.T5ForConditionalGeneration(config)
    # With a tied output layer, a random model only repeats its input token.
    model.lm_head.weight = torch.nn.Parameter(0.4 * torch.randn(len(TOKENS), 32))
    model.config.tie_word_embeddings = False
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture(autouse=True)
def use_transformers_length_limit(monkeypatch):
    """The default limit is the one default that differs from transformers' on purpose."""
    monkeypatch.setattr("megatron_ext.generation.settings._DEFAULT_MAX_NEW_TOKENS", 20)


def copy_with_settings(model, directory, settings, file_name="generation_config.json"):
    """Copy `model`, and add `settings` to `file_name`, the only file with generation settings."""
    shutil.copytree(model, directory)
    if file_name == "config.json":
        (directory / "generation_config.json").unlink()
    path = directory / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return directory


def open_generator(model):
    return TextGenerator(model, ParallelConfig(device="cpu"))


def generate_natively(model, **flags):
    generator = open_generator(model)
    sources, _ = encode_sources(TEXTS, generator.tokenizer, generator.seq_length)
    settings = generator.resolve_settings(DecodingConfig(**flags))
    return generate_ids(generator.stages, None, sources, settings, generator.tokenizer)


def generate_with_transformers(directory, **arguments):
    """Return each text's ids without the start and end tokens, and its beam score or None."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    output = model.generate(**inputs, return_dict_in_generate=True, output_scores=True, **arguments)
    end_id = torch.tensor(model.generation_config.eos_token_id).item()
    rows = [[*ids[1:], end_id] for ids in output.sequences.tolist()]
    scores = output.get("sequences_scores")
    return [ids[: ids.index(end_id)] for ids in rows], scores if scores is None else scores.tolist()


def assert_matches_transformers(actual, directory, **arguments):
    expected_ids, expected_scores = generate_with_transformers(directory, **arguments)
    assert [ids for ids, _ in actual] == expected_ids
    if expected_scores:
        assert [score for _, score in actual] == pytest.approx(expected_scores, abs=1e-4)


def convert_checkpoint(model, output, target="huggingface"):
    main(["convert-checkpoint", "--load", str(model), "--save", str(output), "--to", target])
    return output


def test_every_key_of_generation_config_has_a_policy():
    library_keys = vars(transformers.GenerationConfig()).keys()
    # `GenerationConfig` reads this key without storing it.
    assert KEY_POLICIES.keys() == library_keys | {"force_bos_token_to_be_generated"}
    for key, default in transformers.GenerationConfig._get_default_generation_params().items():
        policy = KEY_POLICIES[key]
        if isinstance(policy, Computed) and key != "max_length":  # its default is relative
            assert policy.default == default, key
        assert default in getattr(policy, "unless", [default]), key


def test_default_limit_does_not_truncate_at_20_tokens(t5, monkeypatch):
    monkeypatch.undo()
    actual = generate_natively(t5)
    assert max(len(ids) for ids, _ in actual) > 20
    assert_matches_transformers(actual, t5, max_new_tokens=384)


def test_defaults_match_transformers(t5):
    actual = generate_natively(t5)
    lengths = {len(ids) for ids, _ in actual}
    assert len(lengths) > 2 and max(lengths) == 20
    assert_matches_transformers(actual, t5)
    assert_matches_transformers(generate_natively(t5, beam_size=4), t5, num_beams=4)


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 7},
        {"max_length": 7, "max_new_tokens": 25},
        {"min_length": 12},
        {"min_length": 3, "min_new_tokens": 15},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"repetition_penalty": 2.5},
        {"repetition_penalty": 1.5, "renormalize_logits": True},
        {"bad_words_ids": [[END_ID], [5], *([a, b] for a in range(24) for b in range(12, 18))]},
        {"suppress_tokens": list(range(4, 14))},
        {"begin_suppress_tokens": list(range(20))},
        {"forced_bos_token_id": 7, "begin_suppress_tokens": list(range(20))},
        {"forced_eos_token_id": END_ID, "max_new_tokens": 4},
        {"decoder_start_token_id": 2},
        {"decoder_start_token_id": None, "bos_token_id": 3},
        {"eos_token_id": [9]},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_setting_changes_the_output_as_in_transformers(t5, tmp_path, settings, num_beams):
    model = copy_with_settings(t5, tmp_path / "model", settings | {"num_beams": num_beams})
    actual = generate_natively(model)
    assert_matches_transformers(actual, model)
    assert actual != generate_natively(t5, beam_size=num_beams)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 0.6, 2.0])
def test_length_penalty_and_stopping_rule_match_transformers(
    t5, tmp_path, length_penalty, early_stopping
):
    settings = {"num_beams": 3, "length_penalty": length_penalty, "early_stopping": early_stopping}
    model = copy_with_settings(t5, tmp_path / "model", settings)
    assert_matches_transformers(generate_natively(model), model)


def test_settings_in_config_json_apply_without_generation_config(t5, tmp_path):
    settings = {"num_beams": 2, "max_length": 9, "decoder_start_token_id": 2}
    model = copy_with_settings(t5, tmp_path / "model", settings, "config.json")
    actual = generate_natively(model)
    assert_matches_transformers(actual, model)
    assert_matches_transformers(actual, convert_checkpoint(model, tmp_path / "export"))


@pytest.mark.parametrize("roles", [{}, {"cls_token": "<s>", "sep_token": "</s>"}])
def test_tokenizer_with_start_token_changes_only_the_source(tmp_path, roles):
    model = save_t5(tmp_path, "<s> $A </s>", **roles)
    assert_matches_transformers(generate_natively(model), model)


def test_flags_override_the_settings(t5, tmp_path):
    settings = {"do_sample": True, "max_length": 5, "no_repeat_ngram_size": 1, "min_length": 4}
    model = copy_with_settings(t5, tmp_path / "model", settings | {"repetition_penalty": 3.0})
    flags = {"max_new_tokens": 12, "no_repeat_ngram_size": 0, "min_new_tokens": 0}
    actual = generate_natively(
        model, beam_size=2, repetition_penalty=1.0, early_stopping="never", **flags
    )
    assert_matches_transformers(actual, t5, num_beams=2, early_stopping="never", **flags)


def test_sampling_settings_give_the_distribution_of_transformers(t5, tmp_path):
    settings = {"do_sample": True, "temperature": 3.0, "top_k": 12, "top_p": 0.95, "min_p": 0.4}
    directory = copy_with_settings(t5, tmp_path / "model", settings | {"max_new_tokens": 1})
    generator = open_generator(directory)
    (source,), _ = encode_sources(TEXTS[:1], generator.tokenizer, generator.seq_length)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    output = model.generate(
        torch.tensor([source]), return_dict_in_generate=True, output_scores=True
    )
    expected = output.scores[0][0].softmax(0)
    assert 1 < expected.count_nonzero() < 11
    sample_count = 4000
    samples = generate_ids(
        generator.stages,
        None,
        [source] * sample_count,
        generator.resolve_settings(),
        generator.tokenizer,
    )
    counts = torch.tensor([[*ids, END_ID][0] for ids, _ in samples]).bincount(minlength=len(TOKENS))
    standard_deviations = (sample_count * expected * (1 - expected)).sqrt()
    assert ((counts - sample_count * expected).abs() <= 4 * standard_deviations).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"num_return_sequences": 2},
        {"encoder_no_repeat_ngram_size": 3},
        {"num_beam_groups": 2},
        {"sequence_bias": [[[5], 1.0]]},
        {"typical_p": 0.5, "do_sample": True},
        {"num_beams": 2, "do_sample": True},
        {"eos_token_id": [1, 2]},
        {"forced_bos_token_id": len(TOKENS)},
        {"num_beams": "4"},
        {"early_stopping": "always"},
    ],
    ids=str,
)
def test_unsupported_setting_is_rejected_by_name(t5, tmp_path, settings):
    model = copy_with_settings(t5, tmp_path / "model", settings)
    with pytest.raises(UserError, match=f"{next(iter(settings))}="):
        open_generator(model).generate(TEXTS)


def test_unsupported_warper_is_inert_without_sampling(t5, tmp_path):
    model = copy_with_settings(t5, tmp_path / "model", {"typical_p": 0.5, "temperature": 0})
    assert generate_natively(model) == generate_natively(t5)


def test_settings_survive_conversion_and_export(t5, tmp_path):
    settings = {"num_beams": 4, "max_new_tokens": 50, "no_repeat_ngram_size": 3, "max_time": 9.0}
    model = copy_with_settings(t5, tmp_path / "model", settings)
    native = convert_checkpoint(model, tmp_path / "native", "native")
    exported = transformers.GenerationConfig.from_pretrained(
        convert_checkpoint(native, tmp_path / "export")
    )
    assert {key: getattr(exported, key) for key in settings} == settings
    assert (exported.decoder_start_token_id, exported.eos_token_id) == (0, END_ID)


def test_finetuning_trains_on_the_start_token_and_stores_its_decoding_flags(t5, tmp_path):
    settings = {"decoder_start_token_id": 2, "no_repeat_ngram_size": 2}
    model = copy_with_settings(t5, tmp_path / "model", settings)
    targets = [" ".join(text.split()[:6]) for text in TEXTS]
    rows = (
        {"src_txt": text, "tgt_txt": target} for text, target in zip(TEXTS, targets, strict=True)
    )
    data = tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    metrics = tmp_path / "metrics.jsonl"
    main(
        f"finetune-seq2seq --device cpu --pretrained-checkpoint {model} --train-data {data} "
        f"--train-iters 1 --global-batch-size {len(TEXTS)} --log-interval 1 --beam-size 2 "
        f"--metrics-file {metrics} --save {tmp_path}/run".split()
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, decoder_start_token_id=2)
    labels = tokenizer(targets, padding=True, return_tensors="pt").input_ids
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected_loss = reference(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss.item()
    assert json.loads(metrics.read_text().splitlines()[0])["loss"] == pytest.approx(
        expected_loss, abs=1e-4
    )

    export = convert_checkpoint(tmp_path / "run", tmp_path / "export")
    exported = json.loads((export / "generation_config.json").read_text())
    assert exported.items() >= (settings | {"num_beams": 2, "max_new_tokens": 7}).items()
    assert_matches_transformers(generate_natively(tmp_path / "run"), export)


def test_checkpoint_of_version_0_1_keeps_its_defaults(monkeypatch):
    monkeypatch.undo()
    settings = open_generator(FILES_DIRECTORY / "seq2seq").resolve_settings()
    assert settings == replace(
        settings, beam_size=5, length_penalty=0.6, uses_gnmt_penalty=True, max_new_tokens=24
    )
