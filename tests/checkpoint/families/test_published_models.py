"""Published DistilBERT, MPNet and BART models, from text to result, against their libraries."""

import json
import os

import pytest
import torch

from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.embedding import BertEmbedder
from megatron_ext.generation import TextGenerator
from megatron_ext.tokenization.text_encoding import encode_texts
from tests.checkpoint.families.outputs import assert_outputs_match
from tests.helpers.runs import read_rows

needs_large_models = pytest.mark.skipif(
    not os.environ.get("TEST_LARGE_MODELS"), reason="downloads 1.6 GB; set TEST_LARGE_MODELS=1"
)

ARTICLE = (
    "The town council voted on Tuesday to rebuild the harbour wall, which a storm breached in "
    "March. The work will cost 4 million pounds and take two years. Fishermen said that the "
    "closure of the north quay had halved their income, and asked for a temporary landing stage."
)
PAIRS = [("What will the work cost?", ARTICLE), ("Naïve  cafés don't serve tea!", "They do.")]


@pytest.mark.parametrize(
    ("name", "text_keys"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["first"]),
        pytest.param("facebook/bart-large-mnli", ["first", "second"], marks=needs_large_models),
    ],
)
@torch.no_grad()
def test_infer_gives_the_logits_of_transformers(name, text_keys, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    rows = (json.dumps({"first": first, "second": second}) + "\n" for first, second in PAIRS)
    (tmp_path / "input.jsonl").write_text("".join(rows))
    files = ["--input", str(tmp_path / "input.jsonl"), "--output", str(tmp_path / "output.jsonl")]
    main(["infer", "--load", name, "--device", "cpu", *files, "--text-keys", *text_keys])
    actual = torch.tensor([row["logits"] for row in read_rows(tmp_path / "output.jsonl")])
    columns = [list(column) for column in zip(*PAIRS, strict=True)][: len(text_keys)]
    inputs = AutoTokenizer.from_pretrained(name)(*columns, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits
    assert_outputs_match(actual, expected)


@torch.no_grad()
def test_distilbert_span_logits_match_transformers():
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    name = "distilbert/distilbert-base-cased-distilled-squad"
    inputs = AutoTokenizer.from_pretrained(name)(*PAIRS[0], return_tensors="pt")
    outputs = AutoModelForQuestionAnswering.from_pretrained(name)(inputs["input_ids"])
    expected = torch.stack([outputs.start_logits[0], outputs.end_logits[0]], 1)
    source = open_model(name)
    samples, _ = encode_texts(source.tokenizer, PAIRS[:1], 512)
    model = source.build()
    actual = model.logits(model(pack_bert_batch(samples, Packer(512))))
    assert_outputs_match(actual[: len(expected)], expected)


def test_mpnet_embeddings_match_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-mpnet-base-v2"
    texts = [ARTICLE * 3, *PAIRS[1]]  # the first exceeds the last bucket's distance
    expected = SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
    actual = BertEmbedder(name).embed_text_dataset(texts)
    assert_outputs_match(torch.from_numpy(actual), torch.from_numpy(expected))


@needs_large_models
@pytest.mark.timeout(900)
def test_bart_summary_matches_transformers():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "facebook/bart-large-cnn"
    (actual,) = TextGenerator(name).generate([ARTICLE])
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    (ids,) = model.generate(**tokenizer(ARTICLE, return_tensors="pt"))
    assert len(ids) >= model.generation_config.min_length
    assert actual.text == tokenizer.decode(ids, skip_special_tokens=True)
