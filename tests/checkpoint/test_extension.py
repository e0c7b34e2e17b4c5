"""A pretrained model gains a longer context, new rotary bases or new tokens, and exports them."""

import json
import shlex

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from megatron_ext import pretrain
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.checkpoint import open_model
from megatron_ext.cli.main import main
from megatron_ext.tasks import glm
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    TENSOR_2_PIPELINE_2,
    assert_identical,
    convert_checkpoint,
    create_huggingface_model,
    get_vocab_file,
    read_stored_weights,
    save_huggingface_model,
)
from tests.helpers.runs import FLAN_T5, get_error_message, pretrain_glm, run_pretraining_job

# With --lr 0, a checkpoint holds exactly the weights that the run started from.
FROZEN_RUN = "--lr 0 --train-iters 1 --eval-iters 0"
PRETRAIN_COMMAND = (
    f"pretrain-bert {FROZEN_RUN} --device cpu --micro-batch-size 2 --seq-length 16 --split 1,0,0 "
    "--pretrained-checkpoint model --load run --save run"
)
# The pieces of each new token in the test vocabulary. The last has no known piece.
NEW_TOKENS = {"w1p2": ["w1", "##p2"], "w3p4p5": ["w3", "##p4", "##p5"], "okapi": []}


@pytest.fixture(autouse=True)
def enter_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "corpus.txt").write_text("w1 w1p2 w2 okapi w3p4p5 w4 w5 w6\n" * 16)
    (tmp_path / "tokens.txt").write_text("\n".join([*NEW_TOKENS, "", "w7", "W8", "w1p2"]))


def save_model(class_name, corpus, directory, **settings):
    model = create_huggingface_model(class_name, **settings)
    save_huggingface_model(model, directory / "model", corpus)
    return model


def run_command(command_line):
    main(shlex.split(command_line))


@torch.no_grad()
def assert_same_logits(actual_model, expected_model, length):
    input_ids = torch.randint(5, 101, (2, length), generator=torch.Generator().manual_seed(0))
    actual = actual_model(input_ids).logits[..., :101]
    torch.testing.assert_close(actual, expected_model(input_ids).logits[..., :101])


def assert_new_tokens_are_means_of_pieces(original, directory):
    """Compare an export with transformers' own `add_tokens` on the directory `model`."""
    expected_tokenizer = AutoTokenizer.from_pretrained("model")
    piece_ids = [expected_tokenizer.convert_tokens_to_ids(p) for p in NEW_TOKENS.values()]
    expected_tokenizer.add_tokens(list(NEW_TOKENS))
    text = "w2 W1P2 okapi w3p4p5 w7"
    assert AutoTokenizer.from_pretrained(directory)(text) == expected_tokenizer(text)

    exported = AutoModelForMaskedLM.from_pretrained(directory)
    for name in ("bert.embeddings.word_embeddings.weight", "cls.predictions.bias"):
        old = original.get_parameter(name)
        new_rows = torch.stack([old[ids or slice(101)].mean(0) for ids in piece_ids])
        expected = torch.cat([old[:101], new_rows, old[104:]])
        torch.testing.assert_close(exported.get_parameter(name), expected)
    assert_same_logits(exported, original, 20)


def test_rotary_model_gets_longer_context_and_new_base(corpus, tmp_path):
    save_model("ModernBertForMaskedLM", corpus, tmp_path)
    settings_path = tmp_path / "model/tokenizer_config.json"
    settings = json.loads(settings_path.read_text()) | {"model_max_length": 40}
    settings_path.write_text(json.dumps(settings))
    flags = "--seq-length 64 --max-position-embeddings 64 --rotary-base 50"
    run = run_pretraining_job(
        0, corpus, f"{FROZEN_RUN} --pretrained-checkpoint model --save run {flags}"
    )
    assert "Changed --max-position-embeddings of model from 40 to 64." in run.output
    assert "Changed --rotary-base of model from 160000.0 to 50.0." in run.output

    exported = AutoModelForMaskedLM.from_pretrained(convert_checkpoint("run", "exported"))
    assert exported.config.max_position_embeddings == 64
    assert AutoTokenizer.from_pretrained("exported").model_max_length == 64
    config = AutoConfig.from_pretrained("model", max_position_embeddings=64)
    config.rope_parameters["full_attention"]["rope_theta"] = 50.0
    assert_same_logits(exported, AutoModelForMaskedLM.from_pretrained("model", config=config), 64)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_logits(exported, AutoModelForMaskedLM.from_pretrained("model"), 40)


@pytest.mark.parametrize(
    ("class_name", "offset"), [("BertForMaskedLM", 0), ("RobertaForMaskedLM", 2)]
)
def test_learned_positions_are_tiled(class_name, offset, corpus, tmp_path):
    original = save_model(class_name, corpus, tmp_path)
    flags = "--seq-length 90 --max-position-embeddings 90"
    run_pretraining_job(0, corpus, f"{FROZEN_RUN} --pretrained-checkpoint model --save run {flags}")
    exported = AutoModelForMaskedLM.from_pretrained(convert_checkpoint("run", "exported"))
    old = original.base_model.embeddings.position_embeddings.weight
    expected = torch.cat([old, old[offset:], old[offset:]])[: offset + 90]
    assert torch.equal(exported.base_model.embeddings.position_embeddings.weight, expected)
    assert_same_logits(exported, original, 40 - offset)


def test_extension_is_the_same_in_every_layout(corpus, tmp_path):
    save_model("BertForPreTraining", corpus, tmp_path)
    run_command(
        "preprocess-data --input corpus.txt --output-prefix data --workers 1 "
        "--tokenizer-model model --add-tokens tokens.txt"
    )
    flags = (
        f"{FROZEN_RUN} --pretrained-checkpoint model --max-position-embeddings 50 "
        "--add-tokens tokens.txt --bert-no-binary-head"
    )
    data = "--data-path data_text_document"
    expected = run_pretraining_job(0, data, flags).weights
    assert expected["words.weight"].shape[0] == 104
    assert_identical(
        run_pretraining_job(4, data, f"{flags} {TENSOR_2_PIPELINE_2}").weights, expected
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-position-embeddings 36", "--max-position-embeddings is 40 there, not 36"),
        ("--rotary-base 50", "--rotary-base is unused there, not 50"),
    ],
)
def test_shorter_context_and_unused_rotary_base_are_rejected(flags, message, corpus, tmp_path):
    save_model("BertForMaskedLM", corpus, tmp_path)
    assert message in get_error_message(0, corpus, f"--pretrained-checkpoint model {flags}")


def test_resuming_does_not_extend(corpus, tmp_path):
    run_pretraining_job(0, corpus, "--save run --exit-interval 1")
    message = get_error_message(0, corpus, "--load run --max-position-embeddings 64")
    assert "--max-position-embeddings is 32 there, not 64" in message
    message = get_error_message(0, corpus, "--load run --add-tokens tokens.txt")
    assert "--add-tokens lists tokens that run/iter_0000001 lacks" in message


def test_inference_does_not_extend(corpus, tmp_path):
    save_model("BertForMaskedLM", corpus, tmp_path)
    overrides = ModelOverrides(max_position_embeddings=64)
    with pytest.raises(UserError, match="is 40 there, not 64"):
        open_model("model", overrides=overrides).apply_overrides(overrides)


@pytest.mark.parametrize("row_count", [101, 103, 108])  # The embedding may have padding rows.
def test_added_tokens_start_from_their_pieces(row_count, corpus, tmp_path, capsys):
    original = save_model("BertForMaskedLM", corpus, tmp_path, vocab_size=row_count)
    run_command(f"{PRETRAIN_COMMAND} --data-path corpus.txt --add-tokens tokens.txt")
    assert "Added 3 token(s) to the 101 of model." in capsys.readouterr().out
    assert_new_tokens_are_means_of_pieces(original, convert_checkpoint("run", "exported"))


def test_added_vocabulary_entry_becomes_a_single_token(corpus, tmp_path, capsys):
    save_model("BertForMaskedLM", corpus, tmp_path)
    vocabulary = get_vocab_file(corpus).read_text().splitlines()[:-1]
    tokenizer = transformers.BertTokenizer(
        {token: index for index, token in enumerate([*vocabulary, "[unused1]"])}
    )
    tokenizer.save_pretrained("model")
    (tmp_path / "tokens.txt").write_text("[unused1]\n[SEP]\n")
    for _ in range(2):  # The second run resumes.
        run_command(f"{PRETRAIN_COMMAND} --data-path corpus.txt --add-tokens tokens.txt")
    exported = AutoTokenizer.from_pretrained(convert_checkpoint("run", "exported"))
    assert exported.tokenize("[unused1]") == ["[unused1]"] and len(exported) == len(tokenizer)
    assert open_model("run").tokenizer.encode(["[unused1]"]) == [[len(vocabulary)]]
    (tmp_path / "tokens.txt").write_text("cafe\u0301\n")
    open_model("model", TokenizerConfig(add_tokens=tmp_path / "tokens.txt"), allows_extension=True)
    assert "not in Unicode form NFC" in capsys.readouterr().out


def test_longer_context_lifts_the_sentence_transformers_limit(corpus, tmp_path):
    from sentence_transformers import SentenceTransformer

    save_model("BertForMaskedLM", corpus, tmp_path)
    SentenceTransformer("model", device="cpu").save("model", create_model_card=False)
    (tmp_path / "model/sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    run_command(f"{PRETRAIN_COMMAND} --data-path corpus.txt --max-position-embeddings 600")
    exported = SentenceTransformer(str(convert_checkpoint("run", "exported")), device="cpu")
    assert exported.max_seq_length == 600


def test_continued_pretraining_keeps_the_decoder_start_token(corpus, tmp_path):
    flags = "--num-layers 1 --train-iters 1 --decoder-seq-length 16"
    run_pretraining_job(0, corpus, f"{FLAN_T5} {flags} --save {tmp_path}/t5", pretrain_glm)
    model = convert_checkpoint(tmp_path / "t5", tmp_path / "model")
    for path in (model / "config.json", model / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"decoder_start_token_id": 7}))
    argv = shlex.split(f"{PRETRAIN_COMMAND} --data-path corpus.txt --objective span-corruption")[1:]
    providers = glm.dataset_provider, glm.model_provider, glm.get_batch, glm.forward_step
    for _ in range(2):  # The second run resumes.
        job = pretrain(*providers, encoder_decoder=True, argv=argv).job
        (sample,) = glm.dataset_provider(job)[0].take(np.arange(1))
        assert sample["decoder_tokens"][0] == 7
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(convert_checkpoint("run", "out"))
    assert exported.config.decoder_start_token_id == 7
    assert exported.generation_config.decoder_start_token_id == 7


def test_larger_vocabulary_file_extends_the_model(corpus, tmp_path):
    original = save_model("BertForMaskedLM", corpus, tmp_path)
    (tmp_path / "vocab.txt").write_text(get_vocab_file(corpus).read_text() + "\n".join(NEW_TOKENS))
    run_command(f"{PRETRAIN_COMMAND} --data-path corpus.txt --vocab-file vocab.txt")
    assert_new_tokens_are_means_of_pieces(original, convert_checkpoint("run", "exported"))

    cased = TokenizerConfig(vocab_file=tmp_path / "vocab.txt", tokenizer_type="BertWordPieceCase")
    with pytest.raises(UserError, match="other casing"):
        open_model("model", cased, allows_extension=True)


def test_requeued_command_resumes_the_extended_model(corpus, tmp_path, capsys):
    save_model("BertForMaskedLM", corpus, tmp_path)
    command = (
        f"{PRETRAIN_COMMAND} --data-path corpus.txt --vocab-file {get_vocab_file(corpus)} "
        "--add-tokens tokens.txt --max-position-embeddings 64"
    )
    run_command(command)
    run_command(f"{command} --train-iters 2")
    assert "Resuming from run/iter_0000001" in capsys.readouterr().out
    assert_identical(
        read_stored_weights("run/iter_0000002"), read_stored_weights("run/iter_0000001")
    )


def test_finetuning_adds_tokens(corpus, tmp_path):
    save_model("BertForMaskedLM", corpus, tmp_path)
    (tmp_path / "train.csv").write_text("text,label\n" + "w1 okapi,a\nw1p2 w2,b\n" * 10)
    run_command(
        "finetune-classifier --device cpu --pretrained-checkpoint model --train-data train.csv "
        "--train-iters 1 --save run --add-tokens tokens.txt"
    )
    exported = transformers.AutoModel.from_pretrained(convert_checkpoint("run", "exported"))
    assert exported.get_input_embeddings().num_embeddings == 104
    assert AutoTokenizer.from_pretrained("exported").tokenize("okapi w1p2") == ["okapi", "w1p2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vocab-size 60 --add-tokens tokens.txt", "--add-tokens extends an existing tokenizer"),
        ("--tokenizer-model model --add-tokens absent.txt", "Cannot read --add-tokens absent.txt"),
        ("--tokenizer-model model --add-tokens empty.txt", "empty.txt lists no token"),
    ],
)
def test_invalid_add_tokens_is_rejected(flags, message, corpus, tmp_path):
    save_model("BertForMaskedLM", corpus, tmp_path)
    (tmp_path / "empty.txt").write_text("\n \n")
    with pytest.raises(SystemExit, match=message):
        run_command(f"preprocess-data --input corpus.txt --output-prefix data {flags}")
