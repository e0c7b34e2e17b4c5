"""`infer` on a fine-tuned checkpoint reproduces the run's validation predictions."""

import pytest
import torch

from megatron_ext.cli.main import main
from tests.helpers.classifier import create_finetune_runner, write_rows
from tests.helpers.inference import assert_column_matches, read_rows, run_infer
from tests.helpers.runs import read_predictions


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


def finetune_and_infer(runner, directory, flags, input_path=None):
    """Return the validation predictions of a run, and the rows of `infer` on its checkpoint."""
    runner.run_finetuning_job(0, f"--epochs 1 --save {directory}/run {flags}")
    input_path = input_path or runner.directory / "valid.jsonl"
    run_infer(f"--load {directory}/run --input {input_path} --output {directory}/out.jsonl")
    return read_predictions(directory / "run"), read_rows(directory / "out.jsonl")


def test_text_keys_and_seq_length_default_to_those_of_training(runner, tmp_path):
    flags = "--text-keys other text --seq-length 9"
    validation_rows, rows = finetune_and_infer(runner, tmp_path, flags)
    assert [row["label"] for row in rows] == [row["prediction"] for row in validation_rows]
    probabilities = torch.tensor([row["logits"] for row in rows]).softmax(1).amax(1)
    assert_column_matches(validation_rows, "probability", probabilities, 1e-5)

    for format_name in ("native", "huggingface"):
        converted = tmp_path / format_name
        flags = f"--load {tmp_path}/run --save {converted} --to {format_name}"
        main(["convert-checkpoint", *flags.split()])
        output_path = tmp_path / f"{format_name}.jsonl"
        run_infer(
            f"--load {converted} --input {runner.directory}/valid.jsonl --output {output_path}"
        )
        assert read_rows(output_path) == rows

    for file_name, row, message in [
        ("single.jsonl", {"text": "w1"}, "trained on pairs, with --text-keys other text"),
        ("single.txt", "w1", "trained on pairs"),
        ("pair.jsonl", {"text": "w1", "other": []}, "'other' .* a list"),
    ]:
        input_path = write_rows(tmp_path / file_name, [row])
        with pytest.raises(SystemExit, match=message):
            run_infer(f"--load {tmp_path}/run --input {input_path} --output {tmp_path}/out.jsonl")


def test_regression_model_accepts_texts_longer_than_its_training_data(runner, tmp_path, capsys):
    texts = [row["other"] for row in read_rows(runner.directory / "valid.jsonl")]
    path = write_rows(tmp_path / "new.jsonl", [{"text": text} for text in [*texts, "w1 " * 28]])
    flags = f"--text-keys other --label-key score --pretrained-checkpoint {runner.directory}/modern"
    validation_rows, rows = finetune_and_infer(runner, tmp_path, flags, path)
    values = torch.tensor([row["logits"][0] for row in rows[:-1]])
    assert_column_matches(validation_rows, "prediction", values)
    assert "exceeded the maximum sequence length" not in capsys.readouterr().out
