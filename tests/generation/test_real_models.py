"""Published models from the Hugging Face Hub, compared with decoding in `transformers`."""

import pytest

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.generation import DecodingConfig, TextGenerator, decode_target
from megatron_ext.tokenization.tokenizer import Tokenizer

_SENTENCE = "The ferry left the harbour at dawn, and by noon the islands had sunk behind the haze. "
TEXTS = [
    "translate English to German: The library closes early on Sundays.",
    "translate English to French: Naïve cafés don't serve 2,000 teas!",
    "Answer the question: what do bees make?",
    f"summarize: {_SENTENCE * 9}",  # longer than the maximum relative attention distance
    "cola sentence: The dog barked at.",
    "",
]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_greedy_text_matches_transformers(name):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    ids = model.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), max_new_tokens=24)
    actual = TextGenerator(name, ParallelConfig(device="cpu")).generate(
        TEXTS, DecodingConfig(beam_size=1, max_new_tokens=24)
    )
    assert [text for text, _ in actual] == tokenizer.batch_decode(ids, skip_special_tokens=True)


def test_beam_search_text_and_score_match_transformers():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    output = AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **tokenizer(TEXTS, padding=True, return_tensors="pt"),
        num_beams=4,
        max_new_tokens=384,
        return_dict_in_generate=True,
        output_scores=True,
    )
    generator = TextGenerator(name, ParallelConfig(device="cpu"))
    texts, scores = zip(*generator.generate(TEXTS, DecodingConfig(beam_size=4)), strict=True)
    assert list(texts) == tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
    assert list(scores) == pytest.approx(output.sequences_scores.tolist(), abs=1e-4)


def test_clean_up_tokenization_spaces_survives_saving(tmp_path):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained("google-t5/t5-small")
    ids = reference("Well , it 's odd ! I do n't know ' why ' we 're here . Are you ?").input_ids
    Tokenizer.open("google-t5/t5-small").with_special_tokens(["[NEW]"]).save(tmp_path)
    assert decode_target(ids, Tokenizer.open(tmp_path)) == reference.decode(ids[:-1])
