"""Public fine-tuned models and tokenizers give the predictions of their own libraries."""

import unicodedata

import pytest
import transformers

from megatron_ext import finetune, load_predictor
from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.tasks.spans.words import tokenize_texts, tokenize_words
from megatron_ext.tokenization.tokenizer import Tokenizer
from tests.helpers.checkpoints import convert_checkpoint, create_huggingface_model
from tests.helpers.classifier import write_rows
from tests.helpers.inference import run_infer
from tests.helpers.runs import read_rows
from tests.helpers.tasks import assert_rows_match, find_reference_answer

TEXTS = [
    "Ada Lovelace lives in London.",
    "  Zoë Kravchenko-Smith left the U.N. for São Paulo's Petrobras, 😀 in May",
    "nothing here",
]


def convert_pipeline_entities(text, entities):
    return [
        {
            "label": entity["entity_group"],
            "start": entity["start"],
            "end": entity["end"],
            "text": text[entity["start"] : entity["end"]],
            "score": float(entity["score"]),
        }
        for entity in entities
    ]


def test_entity_model_matches_the_pipeline(tmp_path):
    name = "dslim/bert-base-NER"
    path = write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    run_infer(f"--load {name} --input {path} --output {tmp_path}/rows.jsonl")
    pipeline = transformers.pipeline("ner", name, aggregation_strategy="first", device="cpu")
    expected = [{"entities": convert_pipeline_entities(text, pipeline(text))} for text in TEXTS]
    assert len(expected[1]["entities"]) > 2
    assert_rows_match(read_rows(tmp_path / "rows.jsonl"), expected)


def test_reranker_matches_cross_encoder():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Where does Ada live?", text) for text in TEXTS]
    rows = load_predictor(name, device="cpu").predict(pairs)
    logits = CrossEncoder(name, device="cpu").predict(pairs, convert_to_tensor=True)
    assert_rows_match([row["logits"][0] for row in rows], logits.tolist())
    assert_rows_match([row["score"] for row in rows], logits.sigmoid().tolist())


def test_question_answering_model_matches_transformers():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    record = {"question": "Where does Ada live?", "context": " ".join(TEXTS[::-1])}
    (row,) = load_predictor(name, device="cpu").predict([record])
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert (row["start"], row["end"]) == find_reference_answer(model, tokenizer, record, False)
    assert row["answer"] == "London" and 0.5 < row["score"] <= 1


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_words_of_byte_level_and_sentencepiece_tokenizers(name):
    tokenizer = Tokenizer.open(name)
    words = ["Zoë", "left", "(", "Kravchenko", ")", "😀", "</s>"]
    (tokenized,) = tokenize_words(tokenizer, [words[:-1]])
    reference = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    expected = reference(words[:-1], is_split_into_words=True, add_special_tokens=False)
    assert tokenized.token_ids == expected.input_ids
    assert tokenized.first_tokens == [expected.word_ids().index(index) for index in range(6)]
    assert tokenizer.control_ids.isdisjoint(tokenize_words(tokenizer, [words])[0].token_ids)
    text = "Zoë  left (Kravchenko) 😀\n"
    (tokenized,) = tokenize_texts(tokenizer.space_prefixed, [text])
    assert [text[start:end] for start, end in tokenized.spans] == words[:-1]
    text = unicodedata.normalize("NFD", "Zoë in São Tomé नरेंद्र मोदी")
    (tokenized,) = tokenize_texts(tokenizer.space_prefixed, [text])
    assert [text[start:end] for start, end in tokenized.spans] == text.split()


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    """A tiny masked language model with RoBERTa's tokenizer."""
    directory = tmp_path_factory.mktemp("roberta")
    model = create_huggingface_model("RobertaForMaskedLM", vocab_size=50265, num_hidden_layers=1)
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(directory)
    return directory


def test_exported_byte_level_tokenizer_splits_words_as_in_training(roberta, tmp_path):
    words = ["Ada", "lives", "in", "London"]
    records = [{"tokens": words, "tags": ["B-PER", "O", "O", "B-LOC"]}]
    flags = {"save": tmp_path / "run", "train_iters": 1, "device": "cpu"}
    predictor = finetune(
        "token-classifier", pretrained_checkpoint=roberta, train_data=records, **flags
    )
    exported = convert_checkpoint(tmp_path / "run", tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    (expected,) = tokenize_words(open_model(roberta).tokenizer, [words])
    assert tokenizer(words, is_split_into_words=True).input_ids[1:-1] == expected.token_ids
    assert tokenizer(" ".join(words)).input_ids[1:-1] == expected.token_ids
    inputs = [words, " ".join(words)]
    assert load_predictor(exported, device="cpu").predict(inputs) == predictor.predict(inputs)


def test_fill_mask_matches_the_pipeline(roberta, tmp_path):
    texts = ["Paris is the <mask> of <mask>.", "No mask.", "<mask> <mask> there", "<mask> </s>"]
    path = write_rows(tmp_path / "in.jsonl", [{"text": t, "key": n} for n, t in enumerate(texts)])
    flags = f"fill-mask --load {roberta} --input {path} --output {tmp_path}/out.jsonl --device cpu"
    main([*flags.split(), "--top-k", "3", "--id-key", "key"])
    rows = read_rows(tmp_path / "out.jsonl")
    assert rows[1] == {"id": 1, "predictions": []}
    pipeline = transformers.pipeline("fill-mask", str(roberta), top_k=3, device="cpu")
    for index in (0, 2):
        expected = [
            [{"token": p["token_str"], "token_id": p["token"], "score": p["score"]} for p in mask]
            for mask in pipeline(texts[index])
        ]
        assert_rows_match(rows[index]["predictions"], expected, 1e-6)
    main([*flags.split(), "--top-k", "3", "--parse-special-tokens"])
    parsed = read_rows(tmp_path / "out.jsonl")[3]["predictions"][0][0]["score"]
    assert parsed == pytest.approx(pipeline(texts[3])[0]["score"], rel=1e-4)
    assert parsed != pytest.approx(rows[3]["predictions"][0][0]["score"], rel=1e-4)
    for text, message in (("[MASK]", "contains <mask>"), ("a " * 50 + "<mask>", "line 1: trunc")):
        write_rows(path, [{"text": text}])
        with pytest.raises(SystemExit, match=message):
            main(flags.split())
