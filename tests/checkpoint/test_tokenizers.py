"""A tokenizer's added tokens, template and casing are preserved by training and export."""

import json
import shlex

import pytest
import tokenizers
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.decoding_config import GeneratorConfig
from megatron_ext.base.embedding_config import EmbedderConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.embedding import BertEmbedder
from megatron_ext.generation import TextGenerator
from megatron_ext.tokenization.wordpiece import read_wordpiece
from megatron_ext.utils.errors import UserError
from tests.helpers.runs import read_rows

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL_TOKENS, "red", "blue", "fox", "owl", "mask", "e", *".<>[]"]
PRETRAINING_FLAGS = (
    "--device cpu --num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 16 "
    "--micro-batch-size 2 --lr 1e-3 --train-iters 1 --eval-iters 0 --split 1,0,0 --save run"
)
CORPUS_FLAGS = f"{PRETRAINING_FLAGS} --data-path corpus.txt"


@pytest.fixture(autouse=True)
def enter_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "corpus.txt").write_text("Red fox [MASK] owl. Blue owl fox. Red owl.\n" * 8)
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))


def run_command(command_line):
    main(shlex.split(command_line))


def save_classifier(directory, vocabulary=VOCABULARY, extra_row_count=0, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary) + extra_row_count,
        intermediate_size=8,
        initializer_range=0.5,
        **sizes,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(vocabulary))
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def export_tokenizer():
    run_command("convert-checkpoint --load run --save exported --to huggingface")
    return AutoTokenizer.from_pretrained("exported")


def assert_inference_matches(directory, checkpoint, reference, pair, flags=""):
    """Compare `infer` on `checkpoint` with transformers on the directory `reference`."""
    (directory / "input.jsonl").write_text(json.dumps(dict(zip("ab", pair, strict=True))))
    run_command(
        f"infer --device cpu --load {checkpoint} --input input.jsonl --text-keys a b "
        f"--output output.jsonl {flags}"
    )
    (row,) = read_rows(directory / "output.jsonl")
    inputs = AutoTokenizer.from_pretrained(reference)(*pair, truncation=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(reference)(**inputs).logits[0]
    torch.testing.assert_close(torch.tensor(row["logits"]), expected, atol=1e-5, rtol=0)


def test_markers_and_input_names_survive_finetuning_and_export(tmp_path):
    settings = {"additional_special_tokens": ["<e>"], "model_input_names": ["input_ids"]}
    save_classifier(tmp_path / "model", extra_row_count=1, **settings)
    (tmp_path / "train.csv").write_text("text,label\n" + "<e> fox,a\nfox <e>,b\n" * 10)
    run_command(
        "finetune-classifier --device cpu --pretrained-checkpoint model --train-data train.csv "
        "--train-iters 1 --save run"
    )
    pair = ("red <e> fox", "<e> owl")
    inputs = export_tokenizer()(*pair)
    assert inputs.input_ids == AutoTokenizer.from_pretrained("model")(*pair).input_ids
    assert "token_type_ids" not in inputs
    assert_inference_matches(tmp_path, "run", "exported", pair)


def test_infer_and_export_truncate_to_the_same_length(tmp_path):
    save_classifier(tmp_path / "model", model_max_length=8)
    pair = "red fox blue owl " * 3, "owl fox red " * 3
    assert_inference_matches(tmp_path, "model", "model", pair)
    (tmp_path / "train.csv").write_text("text,label\n" + "red fox,a\nblue owl,b\n" * 10)
    run_command(
        "finetune-classifier --device cpu --pretrained-checkpoint model --train-data train.csv "
        "--train-iters 1 --seq-length 12 --save run"
    )
    assert export_tokenizer().model_max_length == 12
    assert_inference_matches(tmp_path, "run", "exported", pair)


def test_infer_parses_special_tokens_on_request(tmp_path):
    save_classifier(tmp_path / "model")
    pair = "red [MASK]", "owl [SEP] fox"
    assert_inference_matches(tmp_path, "model", "model", pair, "--parse-special-tokens")
    with pytest.raises(AssertionError, match="not close"):
        assert_inference_matches(tmp_path, "model", "model", pair)


@pytest.mark.parametrize("embedder_type", ["megatron", "huggingface"])
def test_embedder_follows_parsing_and_truncation_side(tmp_path, embedder_type):
    save_classifier(tmp_path / "model", truncation_side="left")
    config = EmbedderConfig(
        load="model", pooling="cls", seq_length=4, bert_embedder_type=embedder_type
    )
    embedder = BertEmbedder(config, tokenizer=TokenizerConfig(parse_special_tokens=True))
    tokens = ["[CLS]", "[MASK]", "owl", "[SEP]"]
    input_ids = torch.tensor([[VOCABULARY.index(token) for token in tokens]])
    expected = transformers.AutoModel.from_pretrained("model")(input_ids).last_hidden_state[0, 0]
    actual = torch.from_numpy(embedder.embed_text("red fox [MASK] owl"))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert embedder.identity != BertEmbedder(config).identity


@pytest.mark.parametrize("tokenizer_flags", ["--vocab-file vocab.txt", "--vocab-size 60"])
def test_preprocessing_reruns_when_parsing_changes(tmp_path, tokenizer_flags):
    mask_counts = []
    for flag in ("", "--parse-special-tokens"):
        run_command(
            f"preprocess-data --input corpus.txt --output-prefix data --workers 1 {flag} "
            + tokenizer_flags
        )
        tokens = IndexedCorpus(tmp_path / "data_text_document").tokens
        mask_counts.append(int((tokens[:] == VOCABULARY.index("[MASK]")).sum()))
    assert mask_counts == [0, 8]


def test_default_special_token_without_an_embedding_row_is_removed(tmp_path):
    vocabulary = [token for token in VOCABULARY if token != "[MASK]"]
    save_classifier(tmp_path / "model", vocabulary)
    tokenizer = open_model("model").tokenizer
    assert (tokenizer.vocabulary, tokenizer.mask_id) == (vocabulary, None)


def test_marker_without_an_embedding_row_is_rejected(tmp_path):
    save_classifier(tmp_path / "model", additional_special_tokens=["<e>"])
    with pytest.raises(UserError, match=f"has {len(VOCABULARY) + 1} tokens, but model has only"):
        _ = open_model("model").tokenizer


@pytest.mark.parametrize(
    "post_processor, command, expected_tokens, expected_types",
    [
        (None, "pretrain-bert", "[CLS] red [SEP] fox [SEP]", [0, 0, 0, 1, 1]),
        (None, "pretrain-bert --bert-no-binary-head", "[CLS] red [SEP] fox [SEP]", None),
        (None, "pretrain-glm --decoder-seq-length 8", "[CLS] red [SEP] fox [SEP]", None),
        ("roberta", "pretrain-bert", "[CLS] red [SEP] fox [SEP]", [0, 0, 0, 1, 1]),
        ("roberta", "pretrain-bert --bert-no-binary-head", "[CLS] red [SEP] [SEP] fox [SEP]", None),
    ],
)
def test_pretraining_template_is_exported(
    tmp_path, post_processor, command, expected_tokens, expected_types
):
    backend = read_wordpiece(tmp_path / "vocab.txt", lowercase=True)
    roberta = tokenizers.processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.post_processor = roberta if post_processor else None
    (tmp_path / "tokenizer").mkdir()
    backend.save("tokenizer/tokenizer.json")
    run_command(f"{command} {CORPUS_FLAGS} --tokenizer-model tokenizer")
    exported = export_tokenizer()
    assert exported("red").tokens() == ["[CLS]", "red", "[SEP]"]
    assert exported("red", "fox").tokens() == expected_tokens.split()
    assert exported("red", "fox").get("token_type_ids") == expected_types


def test_generator_parses_special_tokens_on_request():
    run_command(f"pretrain-glm {CORPUS_FLAGS} --decoder-seq-length 8 --vocab-file vocab.txt")
    for is_parsed, expected in {False: ["[", "mask", "]"], True: ["[MASK]"]}.items():
        config = GeneratorConfig(load="run", parse_special_tokens=is_parsed)
        tokenizer = TextGenerator(config).tokenizer
        assert [tokenizer.token(i) for i in tokenizer.encode(["[MASK]"])[0]] == expected


@pytest.mark.parametrize(
    "extra_tokens, tokenizer_type, expected_token",
    [(["Red"], "BertWordPieceLowerCase", "red"), ([], "BertWordPieceCase", "[UNK]")],
)
def test_vocabulary_file_casing_is_read_from_data_and_checkpoint(
    tmp_path, capsys, extra_tokens, tokenizer_type, expected_token
):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY + extra_tokens))
    run_command(
        "preprocess-data --input corpus.txt --output-prefix data --split-sentences --workers 1 "
        f"--vocab-file vocab.txt --tokenizer-type {tokenizer_type}"
    )
    for iteration_count in (1, 2):
        run_command(
            f"pretrain-bert {PRETRAINING_FLAGS} --data-path 1 data_text_sentence --load run "
            f"--vocab-file vocab.txt --train-iters {iteration_count}"
        )
    assert "Resuming from" in capsys.readouterr().out
    assert open_model("run").tokenizer.encode(["Red"]) == [[VOCABULARY.index(expected_token)]]


def test_marker_that_only_the_named_tokenizer_has_is_rejected(tmp_path):
    save_classifier(tmp_path / "model")
    save_classifier(tmp_path / "extended", additional_special_tokens=["<e>"])
    with pytest.raises(UserError, match="--tokenizer-model adds the token <e>"):
        open_model("model", TokenizerConfig(tokenizer_model="extended"))
