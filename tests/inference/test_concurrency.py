"""`map_batches`, and the commands that use it, with several threads."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megatron_ext import load_predictor
from megatron_ext.cli.main import main
from megatron_ext.inference.concurrency import MAX_PENDING_BATCHES, map_batches
from megatron_ext.models.block import Block
from tests.helpers import seq2seq
from tests.helpers.embedding import create_texts, run_dump, save_model, write_corpus

CPU = torch.device("cpu")


@pytest.fixture
def set_thread_count():
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)


@pytest.fixture
def forward_threads(monkeypatch):
    """Return the set of threads that have run a block."""
    threads = set()
    run_mlp_up = Block.run_mlp_up
    monkeypatch.setattr(
        Block, "run_mlp_up", lambda *args: threads.add(threading.get_ident()) or run_mlp_up(*args)
    )
    return threads


@pytest.mark.parametrize("thread_count", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("batch_count", [0, 1, 2, 5, 23])
def test_results_are_in_order_and_reading_ahead_is_bounded(
    set_thread_count, thread_count, batch_count
):
    set_thread_count(thread_count)
    read_batches = []
    batches = (read_batches.append(index) or index for index in range(batch_count))
    results = []
    for result in map_batches(lambda index: (index, torch.is_grad_enabled()), batches, CPU):
        assert len(read_batches) - len(results) <= MAX_PENDING_BATCHES
        results.append(result)
    assert results == [(index, False) for index in range(batch_count)]
    assert torch.is_grad_enabled()


def test_workers_share_the_threads_and_the_last_batch_has_all(set_thread_count):
    set_thread_count(6)
    barrier = threading.Barrier(2, timeout=30)

    def get_thread_count(index):
        if index < 4:
            barrier.wait()
        return torch.get_num_threads()

    assert list(map_batches(get_thread_count, range(5), CPU)) == [3, 3, 3, 3, 6]


def test_error_reaches_the_caller_and_the_thread_count_is_restored(set_thread_count):
    set_thread_count(2)
    with pytest.raises(ZeroDivisionError):
        list(map_batches(lambda index: 1 / (index - 3), range(20), CPU))
    assert torch.get_num_threads() == get_default_thread_count() == 2


def get_default_thread_count():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(torch.get_num_threads).result()


def test_thread_started_during_a_call_gets_the_default_thread_count(set_thread_count):
    set_thread_count(2)
    barrier = threading.Barrier(2, timeout=30)  # both workers are running before the first result
    results = map_batches(lambda index: index < 2 and barrier.wait(), range(5), CPU)
    assert [get_default_thread_count() for _ in results] == [2] * 5


def test_call_preserves_a_default_that_differs_from_the_callers_thread_count(set_thread_count):
    set_thread_count(2)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(torch.set_num_threads, 3).result()
    assert list(map_batches(abs, range(5), CPU)) == list(range(5))
    assert get_default_thread_count() == 3


def call_during_next_forward_pass(monkeypatch, function, argument):
    """Make the next block's MLP first wait for `function(argument)` on another thread."""
    run_mlp_up = Block.run_mlp_up

    def call_on_another_thread(*arguments):
        monkeypatch.setattr(Block, "run_mlp_up", run_mlp_up)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(function, argument).result()
        return run_mlp_up(*arguments)

    monkeypatch.setattr(Block, "run_mlp_up", call_on_another_thread)


def test_finished_prediction_does_not_enable_dropout_in_another_thread(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "BertForSequenceClassification")
    predictor = load_predictor(model, device="cpu")
    texts = [text for text in create_texts(400, 15) if text]  # several micro-batches
    expected = predictor.predict(texts)
    call_during_next_forward_pass(monkeypatch, predictor.predict, texts[:1])
    assert predictor.predict(texts) == expected


def test_seq2seq_evaluations_on_two_threads_are_independent(
    corpus, tmp_path_factory, monkeypatch, set_thread_count
):
    set_thread_count(1)
    directory = seq2seq.create_finetune_runner(corpus, tmp_path_factory).directory
    predictor = load_predictor(directory / "t5", device="cpu")
    texts = [text for text in create_texts(200, 15) if text]
    records = [{"src_txt": "w1 w2 " * 10, "tgt_txt": text} for text in texts]
    expected = predictor.evaluate(records).losses
    call_during_next_forward_pass(monkeypatch, predictor.evaluate, records[:1])
    assert predictor.evaluate(records).losses == expected


def test_infer_with_a_memory_limit_runs_one_batch_at_a_time(
    tmp_path, forward_threads, set_thread_count
):
    model = save_model(tmp_path / "model", "BertForSequenceClassification")
    data = write_corpus(tmp_path / "data.jsonl", filter(None, create_texts(20, 15)))
    set_thread_count(2)
    flags = f"--output {tmp_path / 'rows.jsonl'} --device cpu --micro-batch-size 2 --memory-mb 100"
    main(f"infer --load {model} --input {data} {flags}".split())
    assert len(forward_threads) == 1


def run_embedding(model, data, output, precision):
    return run_dump(model, data, output, "--block-size 1000" + " --int8" * (precision == "int8"))


def run_infer(model, data, output, precision):
    flags = ["--int8"] * (precision == "int8")
    main(f"infer --load {model} --input {data} --output {output} --device cpu".split() + flags)
    return [json.loads(line)["logits"] for line in output.read_text().splitlines()]


def run_predictor(model, data, output, precision):
    predictor = load_predictor(model, device="cpu", int8=precision == "int8")
    logits = [row["logits"] for row in predictor.predict(data)]
    return np.append(logits, predictor.evaluate(data).losses["loss"])


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("run_model", [run_embedding, run_infer, run_predictor])
def test_concurrent_batches_match_one_thread(
    tmp_path, forward_threads, set_thread_count, run_model, precision
):
    model = save_model(tmp_path / "model", "BertForSequenceClassification")
    data = tmp_path / "data.jsonl"
    records = [{"text": text, "label": "LABEL_1"} for text in create_texts(900, 15) if text]
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    set_thread_count(1)
    expected = run_model(model, data, tmp_path / "sequential", precision)
    assert len(forward_threads) == 1
    set_thread_count(2)
    actual = run_model(model, data, tmp_path / "concurrent", precision)
    assert len(forward_threads) > 1
    np.testing.assert_allclose(actual, expected, atol=1e-5)
