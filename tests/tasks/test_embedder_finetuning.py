"""`finetune-embedder` matches sentence-transformers in every layout, and resumes and exports."""

import math
import random

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses

from megatron_ext import load_predictor
from megatron_ext.cli.main import main
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.tasks.embedder import loss as contrastive
from megatron_ext.training.global_loss import GlobalLossRunner
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import create_huggingface_model, save_huggingface_model
from tests.helpers.classifier import write_rows
from tests.helpers.embedder import create_embedder_runner, generate_pairs
from tests.helpers.embedding import assert_close, run_dump, write_corpus
from tests.helpers.runs import DROPOUT, assert_logs_match, assert_runs_match, read_rows

FLAGS = "--negative-keys negative other --matryoshka-dims 16 4"
LAYOUT = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
METRIC_NAMES = {
    "recall_at_1": "recall@1",
    "recall_at_10": "recall@10",
    "mrr_at_10": "mrr@10",
    "ndcg_at_10": "ndcg@10",
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return create_embedder_runner(tmp_path_factory)


@pytest.fixture(scope="module")
def expected_run(runner):
    return runner.run_finetuning_job(0, FLAGS)


def export_run(run_directory, output):
    main(["convert-checkpoint", f"--load={run_directory}", f"--save={output}", "--to=huggingface"])
    return SentenceTransformer(str(output), device="cpu")


def compute_reference_loss(model, loss, rows, keys):
    prompts = [model.prompts["query"], *[model.prompts["document"]] * (len(keys) - 1)]
    columns = [
        model.preprocess([row[key] for row in rows], prompt=prompt)
        for key, prompt in zip(keys, prompts, strict=True)
    ]
    return loss(columns, None)


@pytest.mark.parametrize(
    ("name", "negative_keys", "dimensions", "flags"),
    [
        ("bert", [], [], ""),
        ("cls", ["negative"], [], "--negative-keys negative --micro-batch-size 3"),
        ("dense", ["negative", "other"], [16, 4], FLAGS),
    ],
)
def test_five_steps_and_export_match_sentence_transformers(
    runner, tmp_path, name, negative_keys, dimensions, flags
):
    directory = runner.directory / name
    run = runner.run_finetuning_job(
        0, f"{flags} --pretrained-checkpoint {directory} --save {tmp_path}/run"
    )
    model = SentenceTransformer(str(directory), device="cpu").train()
    loss = losses.MultipleNegativesRankingLoss(model)
    loss = losses.MatryoshkaLoss(model, loss, dimensions) if dimensions else loss
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, weight_decay=0)
    epochs = EpochSamples(read_rows(runner.directory / "train.jsonl"), seed=1234)
    keys = ["query", "positive", *negative_keys]
    expected_losses = []
    expected_norms = []
    batch_ends = run.column("consumed_samples")
    for start, end in zip([0, *batch_ends], batch_ends, strict=False):
        value = compute_reference_loss(model, loss, epochs.take(np.arange(start, end)), keys)
        value.backward()
        expected_losses.append(value.item())
        expected_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert len(expected_losses) == 5
    assert run.column("loss") == pytest.approx(expected_losses, abs=1e-4, rel=1e-4)
    assert run.column("grad_norm") == pytest.approx(expected_norms, abs=1e-4, rel=1e-4)
    validation_rows = read_rows(runner.directory / "valid.jsonl")
    if model.truncate_dim is None:
        expected_loss = compute_reference_loss(model, loss, validation_rows, keys).item()
        assert run.column("loss", "valid") == pytest.approx([expected_loss], rel=1e-4)

    texts = [row["query"] for row in validation_rows]
    expected = export_run(tmp_path / "run", tmp_path / "export").encode(texts)
    assert_close(expected, model.encode(texts), 1e-4)
    corpus = write_corpus(tmp_path / "texts.jsonl", texts)
    assert_close(run_dump(tmp_path / "run", corpus, tmp_path / "vectors"), expected)
    rows = load_predictor(tmp_path / "run", device="cpu").predict(texts)
    assert_close([row["embedding"] for row in rows], expected)
    output = tmp_path / "rows.jsonl"
    main(["infer", f"--load={tmp_path}/run", f"--input={corpus}", f"--output={output}"])
    assert_close([row["embedding"] for row in read_rows(output)], expected)


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (0, "--micro-batch-size 1"),
        (2, "--use-torch-fsdp2"),
        (2, "--use-distributed-optimizer --micro-batch-size 2"),
        (8, f"{LAYOUT} --micro-batch-size 1 --sequence-parallel"),
        (8, f"{LAYOUT} --micro-batch-size 8"),
    ],
)
def test_layout_matches_single_process(runner, expected_run, world_size, flags):
    run = runner.run_finetuning_job(world_size, f"{FLAGS} {flags}", seconds=300)
    assert_runs_match(run, expected_run)


def test_run_resumes_in_another_layout(runner, expected_run, tmp_path):
    flags = f"{FLAGS} --save {tmp_path} --load {tmp_path}"
    runner.run_finetuning_job(4, f"{flags} {LAYOUT} --exit-interval 3", seconds=300)
    run = runner.run_finetuning_job(2, flags)
    assert "Changed since" not in run.output
    assert_logs_match(run.rows, expected_run.rows[3:])


def test_both_passes_have_the_same_dropout_masks(runner, monkeypatch):
    compute_losses = GlobalLossRunner._compute_losses
    first_pass = []

    def record_outputs(self, step, work):
        compute_losses(self, step, work)
        first_pass.append((self, self._outputs[1:].clone()))

    monkeypatch.setattr(GlobalLossRunner, "_compute_losses", record_outputs)
    flags = "--exit-interval 1 --eval-iters 0 --micro-batch-size 2"
    for dropout in (DROPOUT, ""):
        runner.run_command(runner.build_argv(f"{flags} {dropout}"))
    (with_dropout, outputs), (_, plain_outputs) = first_pass
    assert_close(with_dropout._outputs[1:], outputs)
    assert (outputs - plain_outputs).abs().max() > 1e-2


@pytest.mark.parametrize("seed", range(5))
def test_chunked_loss_masks_repeated_texts(seed, monkeypatch):
    monkeypatch.setitem(contrastive._SCORES_PER_CHUNK, "cpu", 70)
    rng = random.Random(seed)
    query_ids = [rng.randrange(12) for _ in range(9)]
    passage_ids = [rng.randrange(12) for _ in range(9)] + [rng.randrange(-1, 5) for _ in range(9)]
    torch.manual_seed(seed)
    queries, passages = torch.randn(27, 6).split([9, 18])
    chunks = list(
        contrastive.iterate_contrastive_losses(
            contrastive.Texts(queries, torch.tensor(query_ids)),
            contrastive.Texts(passages, torch.tensor(passage_ids)),
            {"loss": None},
            temperature=0.5,
        )
    )
    expected = 0
    for row, query_id in enumerate(query_ids):
        scores = (torch.cosine_similarity(queries[row, None], passages) / 0.5).tolist()
        negatives = [
            score
            for column, score in enumerate(scores)
            if passage_ids[column] not in (-1, query_id, passage_ids[row])
            and not (column < 9 and query_ids[column] == query_id)
        ]
        expected += math.log(sum(map(math.exp, [scores[row], *negatives]))) - scores[row]
    assert len(chunks) == 3
    assert sum(chunk["loss"].item() for chunk in chunks) == pytest.approx(expected, rel=1e-5)


def test_repeated_passages_and_absent_negatives_add_no_loss(runner, tmp_path):
    rows = [{"query": f"w{index}", "positive": "w50 w51", "negative": ""} for index in range(7)]
    rows.append({"query": "w50 w51", "positive": "w50 w51", "negative": ["w60", "", "w61"]})
    path = write_rows(tmp_path / "train.jsonl", rows)
    flags = f"--train-data {path} --negative-keys negative --temperature 1000 --eval-iters 0"
    run = runner.run_finetuning_job(0, flags)
    # At this temperature all scores are equal, and each query has two negatives.
    assert run.column("loss") == pytest.approx([math.log(3)], abs=2e-3)


def test_evaluate_matches_information_retrieval_evaluator(runner, tmp_path):
    rng = random.Random(0)
    pairs = generate_pairs(25, seed=2)
    rows = [
        {"question": rng.choice(pairs)["query"], "positive": rng.choice(pairs)["positive"]}
        for _ in range(40)
    ]
    path = write_rows(tmp_path / "valid.jsonl", rows)
    directory = runner.directory / "dense"
    metrics_path = tmp_path / "metrics.jsonl"
    flags = [f"--valid-data={path}", f"--metrics-file={metrics_path}", "--query-key=question"]
    main(["evaluate", f"--load={directory}", "--device=cpu", *flags])
    queries = {row["question"]: row["question"] for row in rows}
    evaluator = evaluation.InformationRetrievalEvaluator(
        queries,
        {row["positive"]: row["positive"] for row in rows},
        {query: {row["positive"] for row in rows if row["question"] == query} for query in queries},
    )
    expected = evaluator(SentenceTransformer(str(directory), device="cpu"))
    (actual,) = read_rows(metrics_path)
    for name, library_name in METRIC_NAMES.items():
        assert actual[name] == pytest.approx(expected[f"cosine_{library_name}"], abs=1e-6)


def test_pooling_prompt_and_length_flags_are_exported(runner, tmp_path):
    flags = "--pooling weightedmean --query-prompt 'w7 ' --passage-prompt 'w8 ' --seq-length 9"
    runner.run_command(
        runner.build_argv(
            f"{flags} --pretrained-checkpoint {runner.directory}/bert --save {tmp_path}/run"
        )
    )
    model = export_run(tmp_path / "run", tmp_path / "export")
    assert model.max_seq_length == 9 and model[1].pooling_mode == "weightedmean"
    assert model.prompts == {"query": "w7 ", "document": "w8 "}
    row = read_rows(max((tmp_path / "run").glob("iter_*")) / "predictions.jsonl")[0]
    score = model.similarity(model.encode_query(row["query"]), model.encode(row["prediction"]))
    assert row["score"] == pytest.approx(score.item(), abs=1e-5)


@pytest.mark.parametrize(
    "class_name", ["T5ForConditionalGeneration", "ModernBertForMaskedLM", "RobertaForMaskedLM"]
)
def test_other_families_train_and_export(runner, corpus, tmp_path, class_name):
    save_huggingface_model(create_huggingface_model(class_name), tmp_path / "model", corpus)
    flags = f"--pretrained-checkpoint {tmp_path}/model --save {tmp_path}/run --exit-interval 2"
    runner.run_command(runner.build_argv(flags))
    texts = ["w1 w2 w3", "w4"]
    rows = load_predictor(tmp_path / "run", device="cpu").predict(texts)
    expected = export_run(tmp_path / "run", tmp_path / "export").encode(texts)
    assert_close([row["embedding"] for row in rows], expected)
    assert_close(export_run(tmp_path / "export", tmp_path / "copy").encode(texts), expected)
    rows = load_predictor(tmp_path / "export", device="cpu").predict(texts)
    assert_close([row["embedding"] for row in rows], expected)


def test_dry_run_and_layout_verification_support_the_global_loss(runner, capsys):
    for flag in ("--dry-run", "--verify-layout"):
        with pytest.raises(SystemExit) as stop:
            runner.run_command(runner.build_argv(f"{FLAGS} --micro-batch-size 2 {flag}"))
        assert not stop.value.code
    assert "The layout matches one process" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ("--matryoshka-dims 64", None, "--matryoshka-dims 64 exceeds the dimension"),
        ("--matryoshka-dims 8 8", None, "must be distinct and positive"),
        ("--negative-keys positive", None, "must differ"),
        ("--temperature 0", None, "--temperature 0.0 must be at least"),
        ("--pooling cls", None, "Remove --pooling"),
        ("", [("w1", "w2"), ("w3", " ")], "line 2: 'positive' is empty"),
        ("", [("w1", "w2"), ("w3", "w2")], "only one distinct passage"),
    ],
)
def test_invalid_input_is_rejected(runner, tmp_path, flags, rows, message):
    if rows:
        records = [{"query": query, "positive": positive} for query, positive in rows]
        flags += f" --train-data {write_rows(tmp_path / 'train.jsonl', records)}"
    with pytest.raises(SystemExit, match=message):
        runner.run_command(runner.build_argv(flags))


def test_predictor_applies_seq_length_and_rejects_training_flags(runner):
    directory = runner.directory / "cls"
    texts = [pair["query"] for pair in generate_pairs(4, seed=3)]
    rows = load_predictor(directory, device="cpu", seq_length=5).predict(texts)
    model = SentenceTransformer(str(directory), device="cpu")
    model.max_seq_length = 5
    assert_close([row["embedding"] for row in rows], model.encode(texts))
    with pytest.raises(UserError, match="--pooling applies only to finetune-embedder"):
        load_predictor(directory, pooling="max")


def test_table_cell_holds_a_list_of_negatives(runner, tmp_path):
    rows = [
        {"query": "w1", "positive": "w2", "negative": ["w3 w4", "w5"]},
        {"query": "w6", "positive": "w7", "negative": []},
        {"query": "w8", "positive": "w9", "negative": "[1]"},
    ]
    lines = ('{query},{positive},"{negative}"\n'.format_map(row) for row in rows)
    (tmp_path / "pairs.csv").write_text("query,positive,negative\n" + "".join(lines))
    predictor = load_predictor(runner.directory / "cls", device="cpu", negative_keys=["negative"])
    assert predictor.evaluate(tmp_path / "pairs.csv").losses == predictor.evaluate(rows).losses
