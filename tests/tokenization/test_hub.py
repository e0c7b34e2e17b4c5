"""Revisions, HTTP errors and incomplete caches, against a mock hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, ViTConfig, ViTModel

from megatron_ext.base.embedding_config import EmbedderConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.families.vision import open_vision
from megatron_ext.cli.main import main
from megatron_ext.embedding import BertEmbedder
from megatron_ext.tokenization import hub
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

NAME = "team/encoder"
COMMITS = {"main": "1" * 40, "v1": "2" * 40}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two"]
SENTENCE_FILES = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "sentence_bert_config.json": {"max_seq_length": 8},
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
}


def save_model(directory, vocabulary, model_class=BertModel):
    torch.manual_seed(len(vocabulary))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(vocabulary), intermediate_size=8, **sizes)
    model_class(config).save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(vocabulary))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A directory for each commit. Revision v1 has one more token."""
    root = tmp_path_factory.mktemp("repository")
    for revision, vocabulary in {"main": VOCABULARY, "v1": [*VOCABULARY, "three"]}.items():
        directory = root / COMMITS[revision]
        save_model(directory, vocabulary)
        (directory / "1_Pooling").mkdir()
        for name, content in SENTENCE_FILES.items():
            (directory / name).write_text(json.dumps(content))
    return root


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.failures:
            return self.send_reply(*self.server.failures.pop(0))
        _, _, route = self.path.partition("?")[0].partition(NAME)
        kind, revision, *file_path = (route or "/revision/main").strip("/").split("/")
        commit = COMMITS.get(revision, revision)
        directory = self.server.repository / commit
        if not directory.is_dir():
            return self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self.send_reply(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())
        if kind == "resolve":
            content = directory.joinpath(*file_path).read_bytes()
            headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
            return self.send_reply(200, headers, content)
        entries = [
            {
                "type": "file",
                "path": str(path.relative_to(directory)),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
            }
            for path in directory.rglob("*")
            if path.is_file()
        ]
        return self.send_reply(200, {}, json.dumps(entries).encode())

    do_HEAD = do_GET

    def send_reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(repository, tmp_path, monkeypatch):
    """`failures` holds the next responses' status and headers; `delays` records each retry."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repository = repository
        server.failures = []
        server.delays = []
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        download = partial(huggingface_hub.snapshot_download, cache_dir=tmp_path / "hub", **options)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_commits", {})
        monkeypatch.setattr(hub, "sleep", server.delays.append)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def enable_offline_mode(monkeypatch):
    """Simulate a new process with HF_HUB_OFFLINE=1."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_commits", {})


def create_unlisted_cache(tmp_path, source, absent_files=()):
    """Create a cache entry with no file listing, and return its snapshot directory."""
    entry = tmp_path / "hub" / "models--team--encoder"
    snapshot = shutil.copytree(source, entry / "snapshots" / COMMITS["main"])
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(COMMITS["main"])
    for name in absent_files:
        (snapshot / name).unlink()
    return snapshot


def test_revision_selects_weights_and_tokenizer_online_and_offline(server, monkeypatch):
    expected_sizes = {NAME: 7, f"{NAME}@v1": 8, f"{NAME}@{COMMITS['v1']}": 8}
    for _ in range(2):
        for name, size in expected_sizes.items():
            source = open_model(name)
            assert source.weights["words.weight"].shape[0] == source.tokenizer.vocab_size == size
        enable_offline_mode(monkeypatch)


def test_huggingface_embedder_loads_the_revision(server, repository):
    actual, expected = (
        BertEmbedder(EmbedderConfig(load=name, bert_embedder_type="huggingface")).embed_text("two")
        for name in (f"{NAME}@v1", str(repository / COMMITS["v1"]))
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "name, message",
    [
        (f"{NAME}@v9", "has no revision v9"),
        (f"{NAME}@", "empty revision"),
        ("runs/bert/best", "nor a valid hub name"),
    ],
)
def test_wrong_name_is_rejected(server, name, message):
    with pytest.raises(UserError, match=message):
        open_model(name)


@pytest.mark.parametrize(
    "status, headers, message",
    [
        (401, {}, "HTTP 401.*private model, set HF_TOKEN"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated.*Request access"),
        (403, {}, "HTTP 403.*access token"),
        (404, {"X-Error-Code": "RepoNotFound"}, "HTTP 404.*Check the path or the name"),
    ],
)
def test_client_error_gets_advice_without_retry(server, status, headers, message):
    server.failures = [(status, headers)]
    with pytest.raises(UserError, match=message):
        open_model(NAME)
    assert server.delays == []


def test_transient_errors_are_retried_after_the_requested_delay(server):
    server.failures = [(429, {"Retry-After": 7}), (503, {}), (429, {"Retry-After": 3600})]
    assert open_model(NAME).config.vocab_size == 7
    assert server.delays == [7, 2, 60]


@pytest.mark.parametrize("status, message", [(429, "rate-limiting"), (502, "unavailable")])
def test_persistent_error_ends_the_retries(server, status, message):
    server.failures = [(status, {})] * 5
    with pytest.raises(UserError, match=f"{message}.*HTTP {status}.*Try again later"):
        open_model(NAME)
    assert server.delays == [1, 2, 4, 8]


def test_offline_cache_miss_names_the_cause(server, monkeypatch):
    enable_offline_mode(monkeypatch)
    with pytest.raises(UserError, match="not in the hub cache, and HF_HUB_OFFLINE is set"):
        open_model(NAME)


@pytest.mark.parametrize("absent_file", ["modules.json", "vocab.txt"])
def test_cache_with_listing_names_the_missing_file(server, monkeypatch, absent_file):
    (hub.download_snapshot(NAME, ["*"]) / absent_file).unlink()
    enable_offline_mode(monkeypatch)
    with pytest.raises(UserError, match=f"{absent_file}.*hf download {NAME}"):
        _ = open_model(NAME).tokenizer


@pytest.mark.parametrize("embedder_type", ["megatron", "huggingface"])
@pytest.mark.parametrize("absent_file", SENTENCE_FILES)
def test_cache_without_listing_never_changes_the_pooling(
    server, repository, tmp_path, monkeypatch, absent_file, embedder_type
):
    create_unlisted_cache(tmp_path, repository / COMMITS["main"], [absent_file])
    enable_offline_mode(monkeypatch)
    with pytest.raises(UserError, match=f"no record of {absent_file}"):
        BertEmbedder(EmbedderConfig(load=NAME, bert_embedder_type=embedder_type))


def test_cache_without_listing_reports_unverified_settings(
    server, repository, tmp_path, monkeypatch, capsys
):
    snapshot = create_unlisted_cache(tmp_path, repository / COMMITS["main"])
    enable_offline_mode(monkeypatch)
    tokenizer = open_model(NAME).tokenizer
    output = capsys.readouterr().out
    assert "no record of tokenizer_config.json" in output
    assert "no record of config_sentence_transformers.json" in output
    (snapshot / "tokenizer.json").write_text(tokenizer.backend.to_str())
    with pytest.raises(UserError, match=r"no record of tokenizer_config\.json"):
        Tokenizer.open(NAME)


def test_cache_without_listing_never_changes_the_image_preprocessing(server, tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    ViTModel(ViTConfig(intermediate_size=8, **sizes)).save_pretrained(tmp_path / "vit")
    create_unlisted_cache(tmp_path, tmp_path / "vit")
    enable_offline_mode(monkeypatch)
    with pytest.raises(UserError, match=r"no record of preprocessor_config\.json"):
        open_vision(NAME)


def test_complete_cache_without_listing_opens(server, repository, tmp_path, monkeypatch):
    create_unlisted_cache(tmp_path, repository / COMMITS["main"])
    enable_offline_mode(monkeypatch)
    assert open_model(NAME).sentence_settings.pooling == ("cls",)


def test_file_that_is_recorded_as_absent_is_not_required(server, repository, tmp_path, monkeypatch):
    snapshot = create_unlisted_cache(tmp_path, repository / COMMITS["main"], ["modules.json"])
    no_exist_directory = snapshot.parents[1] / ".no_exist" / snapshot.name
    no_exist_directory.mkdir(parents=True)
    (no_exist_directory / "modules.json").touch()
    enable_offline_mode(monkeypatch)
    assert open_model(NAME).sentence_settings is None


def test_classifier_needs_no_sentence_files(server, tmp_path, monkeypatch):
    save_model(tmp_path / "classifier", VOCABULARY, BertForSequenceClassification)
    create_unlisted_cache(tmp_path, tmp_path / "classifier")
    enable_offline_mode(monkeypatch)
    assert open_model(NAME).sentence_settings is None


def test_training_warns_about_unverified_files(server, repository, tmp_path, monkeypatch, capsys):
    create_unlisted_cache(tmp_path, repository / COMMITS["main"], ["modules.json"])
    enable_offline_mode(monkeypatch)
    data = tmp_path / "train.csv"
    data.write_text("text,label\n" + "one,a\ntwo,b\n" * 10)
    flags = f"--device cpu --pretrained-checkpoint {NAME} --train-data {data} --train-iters 1"
    main(["finetune-classifier", *flags.split()])
    assert "warning: The hub cache has no record of modules.json" in capsys.readouterr().out
