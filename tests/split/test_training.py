"""Split fine-tuning against single-process training and against `transformers`."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.export import export_huggingface, export_native
from megatron_ext.data.classifier_batch import pack_classifier_batch
from megatron_ext.data.packing import Packer
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import create_huggingface_model, save_huggingface_model
from tests.helpers.runs import (
    DROPOUT,
    FLAN_T5,
    assert_runs_match,
    assert_tensors_match,
    pretrain_glm,
    run_pretraining_job,
)
from tests.helpers.split import (
    LABELS,
    create_huggingface_classifier,
    create_job_flags,
    launch_job,
    run_job,
    run_split_rank,
    run_unsplit,
    write_texts,
)

MODEL_FACTORIES = {
    "bert": lambda: create_huggingface_model("BertForPreTraining"),
    "pre-norm": lambda: create_huggingface_classifier("MegatronBert"),
    "mean": lambda: create_huggingface_model("ModernBertForMaskedLM", classifier_pooling="mean"),
    "classifier": create_huggingface_classifier,
}


@pytest.fixture(scope="module")
def get_job_flags(corpus, tmp_path_factory):
    @functools.cache
    def save_job_files(model_name):
        model = MODEL_FACTORIES[model_name]()
        return create_job_flags(tmp_path_factory.mktemp("job"), corpus, model)

    return save_job_files


@pytest.fixture(scope="module")
def get_unsplit_run(get_job_flags):
    return functools.cache(lambda name: run_job(get_job_flags(name), entry_point=run_unsplit))


@pytest.mark.parametrize(
    ("model_name", "layer"), [("bert", 1), ("bert", 2), ("bert", 4), ("pre-norm", 4), ("mean", 4)]
)
def test_exact_split_matches_single_process(get_job_flags, get_unsplit_run, model_name, layer):
    run = run_job(f"{get_job_flags(model_name)} --split-layer {layer}", server_flags="")
    assert_runs_match(run, get_unsplit_run(model_name))
    edge_names, server_names = run.weight_names_by_rank
    assert not edge_names & server_names
    assert "words.weight" in edge_names
    assert "classifier.weight" in server_names
    edge_blocks = {int(name.split(".")[2]) for name in edge_names if ".blocks." in name}
    assert edge_blocks == set(range(layer))


def test_relative_position_table_is_tied_across_both_sides(corpus, tmp_path):
    run_pretraining_job(
        0, corpus, f"{FLAN_T5} --train-iters 1 --save {tmp_path / 't5'}", pretrain_glm
    )
    path = write_texts(tmp_path / "values.jsonl", 34, 0, [0.5, 1.25, -1.5])
    flags = f"--pretrained-checkpoint {tmp_path / 't5'} --train-data {path} --valid-data {path}"
    run = run_job(f"{flags} --split-layer 2")
    unsplit_run = run_job(flags, entry_point=run_unsplit)
    for row in run.rows + unsplit_run.rows:
        row.pop("pearson", None)
        row.pop("spearman", None)
    assert_runs_match(run, unsplit_run)
    edge_names, server_names = run.weight_names_by_rank
    assert edge_names & server_names == {"encoder.relative_positions.weight"}


class OutputWithoutResidual(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, intermediate, _residual):
        return self.output.LayerNorm(self.output.dense(intermediate))


def factorize_mlp(model, layer, rank):
    """Apply the SVD split of Shi et al. (arXiv:2211.16703) to a `transformers` BERT."""
    block = model.bert.encoder.layer[layer - 1]
    dense = block.intermediate.dense
    u, singular_values, v = torch.linalg.svd(dense.weight.detach(), full_matrices=False)
    factors = [torch.nn.Linear(1, 1, bias=False) for _ in range(3)]
    weights = [v[:rank], singular_values[:rank].diag(), u[:, :rank]]
    for factor, weight in zip(factors, weights, strict=True):
        factor.weight = torch.nn.Parameter(weight.clone())
    factors[2].bias = dense.bias
    block.intermediate.dense = torch.nn.Sequential(*factors)
    block.output = OutputWithoutResidual(block.output)
    return model


def read_huggingface_batch(job_flags, data_flag):
    """Return the token ids of the file at `data_flag`, and its padded `transformers` inputs."""
    arguments = job_flags.split()
    tokenizer = open_model(arguments[1]).tokenizer
    path = Path(arguments[arguments.index(data_flag) + 1])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    encoded_texts = tokenizer.encode([row["text"] for row in rows])
    token_ids = [torch.tensor([tokenizer.cls_id, *ids, tokenizer.sep_id]) for ids in encoded_texts]
    input_ids = torch.nn.utils.rnn.pad_sequence(token_ids, batch_first=True)
    labels = torch.tensor([LABELS.index(row["label"]) for row in rows])
    return token_ids, {"input_ids": input_ids, "attention_mask": input_ids != 0, "labels": labels}


def compute_merged_logits(save_directory, token_ids):
    """Open both sides' checkpoints as one model, and return its logits."""
    source = open_model(save_directory)
    samples = [{"tokens": ids.numpy()} for ids in token_ids]
    batch = pack_classifier_batch(samples, Packer(32), source.config)
    model = source.build()
    return model.logits(model(batch), batch)[: len(token_ids)]


@pytest.mark.parametrize("layer", [2, 4])
def test_svd_split_matches_transformers_with_factorized_mlp(get_job_flags, layer, tmp_path):
    flags = get_job_flags("classifier")
    run = run_job(
        f"{flags} --split-layer {layer} --split-method svd --split-rank 5 --global-batch-size 34 "
        "--epochs 10 --lr-decay-style constant --lr-warmup-fraction 0 --weight-decay 0 "
        f"--save {tmp_path}"
    )
    model = factorize_mlp(create_huggingface_classifier(), layer, rank=5)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6, weight_decay=0)
    _, train_inputs = read_huggingface_batch(flags, "--train-data")
    valid_token_ids, valid_inputs = read_huggingface_batch(flags, "--valid-data")
    for loss, norm in zip(run.column("loss"), run.column("grad_norm"), strict=True):
        expected_loss = model(**train_inputs).loss
        expected_loss.backward()
        expected_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected = [expected_loss.item(), expected_norm.item()]
        assert [loss, norm] == pytest.approx(expected, 1e-4, 1e-4)
        optimizer.step()
        optimizer.zero_grad()
    (tmp_path / "edge/best_checkpointed_iteration.txt").unlink()
    logits = compute_merged_logits(tmp_path, valid_token_ids)
    assert_tensors_match(logits, model(**valid_inputs).logits)


@pytest.mark.parametrize(("model_name", "layer"), [("classifier", 2), ("pre-norm", 4)])
def test_bottleneck_is_initialised_from_principal_components(get_job_flags, model_name, layer):
    flags = get_job_flags(model_name)
    split_flags = f"--split-layer {layer} --split-method bottleneck --split-rank 6"
    weights = run_job(f"{flags} {split_flags} --lr 0 --epochs 1").weights
    model = MODEL_FACTORIES[model_name]()
    _, inputs = read_huggingface_batch(flags, "--train-data")
    block_outputs = []
    block = model.bert.encoder.layer[layer - 1]
    block.register_forward_hook(lambda _module, _inputs, output: block_outputs.append(output))
    model(**inputs)
    hidden = block_outputs[0][0] if isinstance(block_outputs[0], tuple) else block_outputs[0]
    rows = (hidden[:, 0] if layer == 4 else hidden[inputs["attention_mask"]]).detach()
    mean = rows.mean(0)
    components = torch.linalg.svd(rows - mean, full_matrices=False).Vh[:6]
    reconstructed = rows
    for module_name in ("narrow.0", "widen"):
        prefix = f"encoder.blocks.{layer - 1}.{module_name}"
        reconstructed = reconstructed @ weights[f"{prefix}.weight"].T + weights[f"{prefix}.bias"]
    assert_tensors_match(reconstructed, (rows - mean) @ components.T @ components + mean)


def test_exact_run_exports_to_transformers_and_bottleneck_run_to_native(get_job_flags, tmp_path):
    flags = get_job_flags("bert")
    bottleneck_flags = "--split-method bottleneck --split-rank 6"
    token_ids, inputs = read_huggingface_batch(flags, "--valid-data")
    for name, method_flags in [("exact", ""), ("bottleneck", bottleneck_flags)]:
        run = run_job(
            f"{flags} --split-layer 2 {method_flags} {DROPOUT} --epochs 1 --save {tmp_path / name}"
        )
        logits = compute_merged_logits(tmp_path / name, token_ids)
        loss = torch.nn.functional.cross_entropy(logits, inputs["labels"])
        assert loss.item() == pytest.approx(run.column("loss", "valid")[-1], abs=1e-4)

    export_huggingface(open_model(tmp_path / "exact"), tmp_path / "exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported")
    assert list(model.config.id2label.values()) == LABELS
    assert_tensors_match(
        model(**inputs).logits, compute_merged_logits(tmp_path / "exact", token_ids)
    )
    with pytest.raises(UserError, match="bottleneck narrows block 2 to 6 values"):
        export_huggingface(open_model(tmp_path / "bottleneck"), tmp_path / "rejected")

    export_native(open_model(tmp_path / "bottleneck"), tmp_path / "merged")
    continued_flags = f"{flags} --pretrained-checkpoint {tmp_path / 'merged'}"
    assert_runs_match(
        run_job(f"{continued_flags} --split-layer 2 {bottleneck_flags}"),
        run_job(continued_flags, entry_point=run_unsplit),
    )


@pytest.mark.parametrize(
    ("method_flags", "sent_per_token", "received_per_token"),
    [
        ("", 128, 128),
        ("--split-method svd --split-rank 4", 16, 16),
        ("--split-method bottleneck --split-rank 16 --split-bits 4 --split-gradient-bits 2", 10, 6),
    ],
)
def test_byte_counts_match_unpadded_token_counts(
    get_job_flags, method_flags, sent_per_token, received_per_token
):
    run = run_job(f"{get_job_flags('bert')} --split-layer 2 {method_flags}")
    iterations = list(zip(run.column("tokens"), run.traffic, strict=True))
    for token_count, (bytes_sent, bytes_received) in iterations[1:4]:
        # The remainder is logits, sequence lengths and framing.
        assert 0 < bytes_sent - sent_per_token * token_count < 700
        assert 0 < bytes_received - received_per_token * token_count < 700
    assert "The edge sent" in run.output
    assert "times as many" in run.output


def record_server_messages(argv, server_argv):
    """Run with unpickling disabled; return the bytes, dtypes and header of each server message."""
    import pickle

    from megatron_ext.transport import channel

    messages = []
    deserialize_message = channel.deserialize_message

    def record_message(data, device):
        tensors, header = message = deserialize_message(data, device)
        messages.append((data.numpy().tobytes(), [tensor.dtype for tensor in tensors], header))
        return message

    channel.deserialize_message = record_message
    with pytest.MonkeyPatch.context() as patch:
        for name in ("loads", "load", "Unpickler"):
            patch.setattr(pickle, name, None)
        patch.setattr(torch.distributed.distributed_c10d, "_unpickler", None, raising=False)
        run_split_rank(argv, server_argv)
    return messages if os.environ["RANK"] == "1" else None


def test_server_receives_no_text_token_or_label_and_needs_no_tokenizer(
    get_job_flags, corpus, tmp_path
):
    directory = save_huggingface_model(MODEL_FACTORIES["bert"](), tmp_path / "server_model", corpus)
    for path in [*directory.glob("tokenizer*"), *directory.glob("vocab*")]:
        path.unlink()
    outcome = launch_job(
        f"{get_job_flags('bert')} --split-layer 1 --save {tmp_path / 'a'}",
        f"--pretrained-checkpoint {directory} --save {tmp_path / 'b'}",
        record_server_messages,
    )
    assert not any(outcome.exit_codes), outcome.output
    messages = outcome.results[1]
    saved_files = [path.read_bytes() for path in (tmp_path / "b").rglob("*") if path.is_file()]
    server_bytes = b"".join([data for data, *_ in messages] + saved_files)
    assert not any(text.encode() in server_bytes for text in [*LABELS, "train.jsonl", "[CLS]"])
    assert {dtype for _, dtypes, _ in messages for dtype in dtypes} == {torch.float32}
    sample_count = sum(
        len(header[1])
        for *_, header in messages
        if isinstance(header, list) and header[0] == "forward"
    )
    assert sample_count == 2 * (34 + 9)


def test_fp16_skips_the_same_iterations_as_single_process(get_job_flags):
    flags = f"{get_job_flags('bert')} --fp16 --initial-loss-scale 4194304 --hysteresis 1"
    run = run_job(f"{flags} --split-layer 2")
    unsplit_run = run_job(flags, entry_point=run_unsplit)
    assert run.column("skipped_iterations") == unsplit_run.column("skipped_iterations")
    assert 0 < sum(run.column("skipped_iterations")) < 10
    assert run.column("loss") == pytest.approx(unsplit_run.column("loss"), abs=1e-2)
