"""`infer` reports each error once, and a failed run leaves no file that looks complete."""

import importlib.metadata
import itertools
import os
import signal

import pytest
from PIL import Image

from megatron_ext.edge import infer, pipeline
from megatron_ext.utils.errors import UserError
from tests.helpers.inference import (
    assert_column_matches,
    create_tiny_classifier,
    get_error_message,
    launch_infer,
    read_rows,
    run_infer,
)
from tests.helpers.ranks import launch_ranks


@pytest.mark.parametrize(
    ("flags", "rank_1_flags", "message"),
    [
        ("--partition 1,8,10,20", "", "no stage runs layer 9"),
        ("--memory-mb 0.3", "", "No partition fits in memory: the model's weights take 1.0 MB"),
        ("--partition 1,4,5,20", "--memory-mb 0.5", "take 0.8 MB, but rank 1 has 0.5 MB"),
        ("", "--load {other_model}", "Ranks 0 and 1 opened different models"),
        ("", "--data-rank 1", "Ranks 0 and 1 specify different data ranks"),
        ("--data-rank 2", "", "--data-rank 2 must be less than"),
    ],
)
def test_invalid_job_is_reported_once_and_writes_nothing(tmp_path, flags, rank_1_flags, message):
    flags = f"{create_tiny_classifier().flags} --output {tmp_path / 'out.jsonl'} {flags}"
    rank_1_flags = rank_1_flags.format(other_model=create_tiny_classifier(1).model_directory)
    assert message in get_error_message(2, flags, {1: rank_1_flags})
    assert not list(tmp_path.iterdir())


def run_with_version_by_rank(flags, _flags_by_rank):
    importlib.metadata.version = lambda _name: f"1.{os.environ['RANK']}"
    run_infer(flags)


def test_ranks_with_different_versions_are_rejected(tmp_path):
    flags = f"{create_tiny_classifier().flags} --output {tmp_path / 'out.jsonl'}"
    message = get_error_message(2, flags, entry_point=run_with_version_by_rank)
    assert "different versions: 1.0 and 1.1" in message


def test_exception_on_background_thread_stops_the_run(monkeypatch):
    case = create_tiny_classifier()
    monkeypatch.setattr(pipeline, "PipelineStatistics", None)
    with pytest.raises(UserError, match="has failed: TypeError"):
        infer(case.model_directory, case.texts[:1], [].extend)


def test_output_path_must_be_a_json_lines_file_other_than_the_input(tmp_path):
    case = create_tiny_classifier()
    original_content = case.input_path.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(case.input_path)
    with pytest.raises(SystemExit, match="would overwrite --input"):
        run_infer(f"{case.flags} --output {tmp_path / 'link.jsonl'}")
    assert case.input_path.read_bytes() == original_content
    with pytest.raises(SystemExit, match="not a regular file"):
        run_infer(f"{case.flags} --output .")
    with pytest.raises(SystemExit, match=r"labels\.csv.*\.jsonl"):
        run_infer(f"{case.flags} --output {tmp_path / 'labels.csv'}")


def signal_rank_1_after_40_batches(flags, signal_number):
    batch_indices = itertools.count()
    time_forward = pipeline.time_forward

    def signal_and_forward(*arguments):
        if os.environ["RANK"] == "1" and next(batch_indices) == 40:
            if signal_number == signal.SIGKILL:
                os._exit(0)  # Equally abrupt, but the launcher does not kill the other ranks.
            os.kill(os.getpid(), signal_number)
        return time_forward(*arguments)

    pipeline.time_forward = signal_and_forward
    run_infer(flags)


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [(signal.SIGKILL, "disconnected"), (signal.SIGSTOP, "no message or heartbeat for 3 s")],
)
def test_failed_rank_stops_the_job_and_leaves_only_a_partial_file(tmp_path, signal_number, message):
    case = create_tiny_classifier()
    output_path = tmp_path / "out.jsonl"
    flags = f"{case.flags} --output {output_path} --partition 1,6,7,13,14,20 --micro-batch-size 1"
    flags += " --distributed-timeout-minutes 0.05"
    outcome = launch_ranks(3, signal_rank_1_after_40_batches, flags, signal_number)
    assert outcome.exit_codes[0] == 1 and outcome.output.count("error: ") == 1, outcome.output
    assert "Rank 1, at" in outcome.output
    assert message in outcome.output
    assert not output_path.exists()
    rows = read_rows(tmp_path / "out.jsonl.partial")
    assert_column_matches(rows, "logits", case.expected_logits[: len(rows)])


def test_callback_exception_propagates_to_the_caller():
    case = create_tiny_classifier()
    calls = []

    def raise_key_error(rows):
        calls.append(rows)
        raise KeyError("from the callback")

    with pytest.raises(KeyError, match="from the callback"):
        infer(case.model_directory, itertools.cycle(case.texts), raise_key_error)
    assert len(calls) == 1


def test_image_paths_appear_in_rows_and_in_read_errors(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = ViTConfig(**sizes, num_hidden_layers=2, image_size=32)
    ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    (tmp_path / "vit" / "preprocessor_config.json").write_text('{"size": 32}')
    directory = tmp_path / "images"
    directory.mkdir()
    names = [f"{index}.png" for index in range(9)]
    for index, name in enumerate(names):
        Image.new("RGB", (40, 50), (25 * index, 0, 0)).save(directory / name)
    flags = f"--load {tmp_path / 'vit'} --input {directory} --micro-batch-size 2"
    launch_infer(2, f"{flags} --output {tmp_path / 'complete.jsonl'}")
    assert [row["file"] for row in read_rows(tmp_path / "complete.jsonl")] == names

    assert "would overwrite" in get_error_message(2, f"{flags} --output {directory / '1.png'}")
    (directory / "6.png").write_bytes((directory / "6.png").read_bytes()[:60])
    message = get_error_message(2, f"{flags} --output {tmp_path / 'out.jsonl'} --partition 1,3,4,8")
    assert "6.png" in message
    assert not (tmp_path / "out.jsonl").exists()
    assert [row["file"] for row in read_rows(tmp_path / "out.jsonl.partial")] == names[:6]
