"""Tiny encoder-decoders, and reference searches without a KV cache."""

import random

import numpy as np
import torch

from megatron_ext.data.glm_batch import pack_glm_batch
from megatron_ext.data.packing import Packer
from megatron_ext.generation import DecodingConfig
from megatron_ext.models import GlmModel, ModelConfig
from megatron_ext.models.stage_model import initialize_normal
from megatron_ext.parallel.shards import get_local_region, get_local_storage
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.wordpiece import read_wordpiece

START_ID = 2
END_ID = 3
DECODING_CONFIGS = {
    "greedy": DecodingConfig(beam_size=1, max_new_tokens=20),
    "beam": DecodingConfig(beam_size=5, max_new_tokens=20),
    "sampling": DecodingConfig(temperature=1.5, top_k=10, top_p=0.95, max_new_tokens=20),
}
ARCHITECTURES = {
    "learned": {},
    "rotary": {"position_embedding_type": "rope", "post_norm": True, "gated_mlp": True},
    "relative": {
        "position_embedding_type": "relative",
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 12,
        "normalization": "RMSNorm",
        "unscaled_attention": True,
        "disable_bias_linear": True,
    },
}


def create_tokenizer(directory, word_count=20):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(word_count))]
    (directory / "vocab.txt").write_text("\n".join(tokens) + "\n")
    return Tokenizer(read_wordpiece(directory / "vocab.txt", True))


def create_model(vocab_size=24, architecture="relative", stage=None, seed=2, **fields):
    """Return a model with layout-independent weights, whose outputs vary in content and length."""
    sizes = {"num_layers": 2, "decoder_num_layers": 4, "hidden_size": 32, "num_attention_heads": 2}
    config = ModelConfig(
        **sizes | ARCHITECTURES[architecture] | fields,
        vocab_size=vocab_size,
        max_position_embeddings=48,
        no_lm_head=True,
        bert_no_binary_head=True,
        untie_embeddings_and_output_weights=True,
    )
    model = GlmModel(config, stage).requires_grad_(False).eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            std = 1.0 if "words" in name or "positions" in name else 1.5 * weight.shape[1] ** -0.5
            initialize_normal(weight, std, random.Random(f"{seed}{name}").getrandbits(32))
    return model


def scale_logits_from(model, first_id):
    """Scale up the logits of the tokens from `first_id` on, so that one of them is the argmax."""
    if model.stage.is_last:
        weight = model.output.weight
        rows = range(weight.shape[0])[get_local_region(weight)[0]]
        get_local_storage(weight)[max(first_id - rows.start, 0) :] *= 20
    return model


def create_sources(count=12, word_count=20):
    rng = random.Random(0)
    rows = (rng.choices(range(4, 4 + word_count), k=rng.randint(0, 30)) for _ in range(count))
    return [[START_ID, *row, END_ID] for row in rows]


def compute_next_log_probs(model, source, prefixes, size=None):
    """Return next-token log-probabilities [prefixes, size], from the training forward pass."""
    samples = [
        {"tokens": np.array(source), "decoder_tokens": np.array([START_ID, *prefix])}
        for prefix in prefixes
    ]
    last_rows = np.cumsum([len(prefix) + 1 for prefix in prefixes]) - 1
    with torch.no_grad():
        logits = model.logits(pack_glm_batch(samples, Packer(48)))
    return logits[last_rows, :size].log_softmax(1)


def has_repeated_ngram(ids, size):
    ngrams = [tuple(ids[index : index + size]) for index in range(len(ids) - size + 1)]
    return size > 0 and len(set(ngrams)) < len(ngrams)


def extend_hypotheses(model, source, unfinished, config):
    """Return every allowed extension of the (log_prob, ids) pairs, in descending order."""
    scores = compute_next_log_probs(model, source, [ids for _, ids in unfinished]).tolist()
    candidates = [
        (log_prob + score, [*ids, token])
        for (log_prob, ids), row in zip(unfinished, scores, strict=True)
        for token, score in enumerate(row)
        if (token != END_ID or len(ids) >= (config.min_new_tokens or 0))
        and not has_repeated_ngram([START_ID, *ids, token], config.no_repeat_ngram_size or 0)
    ]
    return sorted(candidates, reverse=True)


def compute_score(hypothesis, config):
    log_prob, ids = hypothesis
    return log_prob / len(ids) ** (1.0 if config.length_penalty is None else config.length_penalty)


def select_best_hypothesis(hypotheses, config):
    score, ids = max((compute_score(pair, config), pair[1]) for pair in hypotheses)
    return [token for token in ids if token != END_ID], score


def search_exhaustively(model, source, config):
    unfinished = [(0.0, [])]
    finished = []
    for _ in range(config.max_new_tokens):
        candidates = extend_hypotheses(model, source, unfinished, config)
        finished += [candidate for candidate in candidates if candidate[1][-1] == END_ID]
        unfinished = [candidate for candidate in candidates if candidate[1][-1] != END_ID]
    return select_best_hypothesis(finished + unfinished, config)


def run_reference_beam_search(model, source, config):
    """Run beam search for one source, with the default stopping rule of `transformers`."""
    beam_size = config.beam_size
    unfinished = [(0.0, [])]
    finished = []
    for _ in range(config.max_new_tokens):
        candidates = extend_hypotheses(model, source, unfinished, config)
        finished += [pair for pair in candidates[:beam_size] if pair[1][-1] == END_ID]
        unfinished = [pair for pair in candidates if pair[1][-1] != END_ID][:beam_size]
        scores = sorted((compute_score(pair, config) for pair in finished), reverse=True)
        if len(scores) >= beam_size and scores[beam_size - 1] >= compute_score(
            unfinished[0], config
        ):
            return select_best_hypothesis(finished, config)
    return select_best_hypothesis(finished + unfinished, config)


def assert_results_match(actual, expected, tolerance=1e-4):
    assert [text for text, _ in actual] == [text for text, _ in expected]
    scores = [[score for _, score in side] for side in (actual, expected)]
    np.testing.assert_allclose(*scores, rtol=tolerance, atol=tolerance)
