"""The batched search with a KV cache, compared with full forward passes on one source."""

from dataclasses import replace

import pytest
import torch

from megatron_ext.generation import DecodingConfig, generate_ids, sampling
from megatron_ext.utils.errors import UserError
from tests.helpers.generation import (
    ARCHITECTURES,
    DECODING_CONFIGS,
    END_ID,
    assert_results_match,
    compute_next_log_probs,
    create_model,
    create_sources,
    create_tokenizer,
    has_repeated_ngram,
    run_reference_beam_search,
    scale_logits_from,
    search_exhaustively,
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return create_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_penalty": 4.0},
        {"length_penalty": -1.0, "min_new_tokens": 2},
        {"length_penalty": 4.0, "no_repeat_ngram_size": 1},
        {"min_new_tokens": 4, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_beam_covering_search_space_matches_exhaustive_search(tmp_path, settings):
    model = create_model(6, decoder_num_layers=1)
    sources = create_sources(4, word_count=2)
    config = DecodingConfig(beam_size=6**4, max_new_tokens=4, **settings)
    actual = generate_ids([model], None, sources, config, create_tokenizer(tmp_path, 2))
    assert_results_match(actual, [search_exhaustively(model, source, config) for source in sources])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "settings", [{"beam_size": 1}, {"beam_size": 3, "min_new_tokens": 2, "no_repeat_ngram_size": 2}]
)
def test_beam_search_matches_reference_without_kv_cache(tokenizer, architecture, settings):
    model = create_model(architecture=architecture, decoder_num_layers=2)
    sources = create_sources(5)
    config = DecodingConfig(max_new_tokens=20, **settings)
    actual = generate_ids([model], None, sources, config, tokenizer)
    assert_results_match(
        actual, [run_reference_beam_search(model, source, config) for source in sources]
    )


@pytest.mark.parametrize("mode", DECODING_CONFIGS)
def test_output_is_independent_of_batch_size_and_order(tokenizer, mode):
    model = create_model()
    sources = create_sources()
    config = DECODING_CONFIGS[mode]
    batched = generate_ids([model], None, sources, config, tokenizer)
    assert len({len(ids) for ids, _ in batched}) > 1  # some finish early
    assert_results_match(generate_ids([model], None, sources, config, tokenizer, 1), batched)
    reversed_results = generate_ids(
        [model], None, sources[::-1], config, tokenizer, 5, range(12)[::-1]
    )
    assert_results_match(reversed_results[::-1], batched)


def test_finished_sources_leave_batch_and_cross_attention_kv_is_computed_once(tokenizer):
    model = create_model()
    sources = create_sources()
    rows = []
    projected = []
    block = model.decoder.blocks["0"]
    block.qkv.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    project = block.cross_key_value.apply_to_replicated
    block.cross_key_value.apply_to_replicated = lambda x: projected.append(len(x)) or project(x)
    actual = generate_ids([model], None, sources, DECODING_CONFIGS["greedy"], tokenizer)
    assert rows == [sum(len(ids) >= step for ids, _ in actual) for step in range(len(rows))]
    generate_ids([model], None, sources, DECODING_CONFIGS["beam"], tokenizer)
    assert projected == [projected[0]] * 2


@pytest.mark.parametrize("mode", DECODING_CONFIGS)
def test_unassigned_ids_are_masked_before_softmax(tokenizer, mode):
    model = scale_logits_from(create_model(37), 24)
    sources = create_sources(3)
    assert compute_next_log_probs(model, sources[0], [[]]).argmax() >= 24
    actual = generate_ids([model], None, sources, DECODING_CONFIGS[mode], tokenizer)
    for source, (ids, score) in zip(sources, actual, strict=True):
        assert max(ids, default=0) < 24
        ids = [*ids, END_ID][:20]
        scores = compute_next_log_probs(
            model, source, [ids[:index] for index in range(len(ids))], 24
        )
        log_prob = scores[range(len(ids)), ids].sum().item()
        assert score == pytest.approx(log_prob / len(ids), abs=1e-4)


@pytest.mark.parametrize(
    "settings", [{"temperature": 2.0}, {"top_k": 3}, {"top_p": 0.7}, {"top_k": 5, "top_p": 0.8}]
)
def test_sampling_distribution_matches_transformers(tokenizer, settings):
    import transformers

    model = create_model(num_layers=1, decoder_num_layers=1)
    source = [2, 7, 3]
    sample_count = 4000
    scores = compute_next_log_probs(model, source, [[]])
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP"}
    for name, value in settings.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    config = DecodingConfig(max_new_tokens=1, **settings)
    actual = generate_ids([model], None, [source] * sample_count, config, tokenizer)
    counts = torch.tensor([[*ids, END_ID][0] for ids, _ in actual]).bincount(minlength=24)
    probabilities = scores[0].softmax(0)
    assert (
        (counts - sample_count * probabilities).abs()
        <= 4 * (sample_count * probabilities * (1 - probabilities)).sqrt()
    ).all()


def test_sampling_is_seeded_and_respects_length_and_ngram_constraints(tokenizer):
    config = replace(DECODING_CONFIGS["sampling"], min_new_tokens=6, no_repeat_ngram_size=2)
    first, repeated, other = (
        generate_ids(
            [create_model()], None, create_sources(), replace(config, seed=seed), tokenizer
        )
        for seed in (1, 1, 2)
    )
    assert first == repeated != other
    assert all(6 <= len(ids) <= 20 and not has_repeated_ngram(ids, 2) for ids, _ in first + other)


@pytest.mark.parametrize("size", [3, 640, 768, 5000])
def test_find_top_k_matches_topk(size):
    scores = torch.randn(30, size, generator=torch.Generator().manual_seed(0))
    scores[0, -2:] += 9  # in the last, short block
    scores[1, :3] += 9  # all in one block
    for actual, expected in zip(
        sampling.find_top_k(scores, 5), scores.topk(min(5, size)), strict=True
    ):
        assert torch.equal(actual, expected)


def test_generation_disables_dropout_and_restores_training_mode(tokenizer):
    model = create_model()
    sources = create_sources(3)
    expected = generate_ids([model], None, sources, DECODING_CONFIGS["beam"], tokenizer)
    model.requires_grad_().train()
    assert generate_ids([model], None, sources, DECODING_CONFIGS["beam"], tokenizer) == expected
    assert model.training


def test_blank_infilling_model_is_rejected(tokenizer):
    model = create_model(architecture="learned", span_positions=True)
    with pytest.raises(UserError, match="blank-infilling"):
        generate_ids([model], None, create_sources(), DecodingConfig(), tokenizer)
