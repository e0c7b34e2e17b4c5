"""The generate command and `TextGenerator`."""

import itertools
import json
import shlex
import subprocess
import sys

import pytest
from tokenizers.pre_tokenizers import Split

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import Architecture, ModelSource
from megatron_ext.checkpoint.export import export_native
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.cli.main import main
from megatron_ext.generation import (
    GeneratorConfig,
    TextGenerator,
    decode_target,
    encode_sources,
    generate_ids,
)
from megatron_ext.models import BertModel
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.wordpiece import train_wordpiece
from tests.helpers.generation import (
    DECODING_CONFIGS,
    assert_results_match,
    create_model,
    create_sources,
    create_tokenizer,
)
from tests.helpers.ranks import launch_ranks, run_on_ranks

TEXTS = [" ".join(f"w{token - 4}" for token in ids[1:-1]) for ids in create_sources(19)]


def save_checkpoint(model, kind, tokenizer, path):
    source = ModelSource(
        name="toy",
        architecture=Architecture(kind, model.config),
        weights={
            name: LazyTensor.from_tensor(weight.detach())
            for name, weight in model.named_parameters()
        },
        open_tokenizer=lambda: tokenizer,
    )
    export_native(source, path)


def write_rows(path, texts, key="src_txt"):
    path.write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generate")
    model = create_model(architecture="learned")
    tokenizer = create_tokenizer(directory)
    save_checkpoint(model, "glm", tokenizer, directory / "model")
    save_checkpoint(
        BertModel(model.config.without_decoder()), "bert", tokenizer, directory / "encoder"
    )
    write_rows(directory / "in.jsonl", TEXTS)
    (directory / "empty.jsonl").touch()
    (directory / "other.csv").write_text("mr,ref\nw1,w2\n")
    (directory / "latin.csv").write_text("text\ncafé\n", "cp1252")
    (directory / "broken.jsonl").write_text('{"src_txt": "w1"}\n{"src_txt": \n')
    return directory


def build_argv(directory, flags=""):
    paths = (
        f"--load {directory}/model --input {directory}/in.jsonl --output {directory}/out/rows.jsonl"
    )
    strategy = "" if "--top-" in flags else "--beam-size 5"
    return shlex.split(f"generate --device cpu --max-new-tokens 20 {strategy} {paths} {flags}")


def read_results(directory):
    lines = (directory / "out/rows.jsonl").read_text().splitlines()
    return [(row["text"], row["score"]) for row in map(json.loads, lines)]


def run_generate(directory, flags=""):
    main(build_argv(directory, flags))
    return read_results(directory)


def test_command_and_python_api_match_generate_ids(directory):
    model = create_model(architecture="learned")
    tokenizer = create_tokenizer(directory)
    hypotheses = generate_ids(
        [model], None, create_sources(19), DECODING_CONFIGS["beam"], tokenizer
    )
    expected = [(" ".join(f"w{i - 4}" for i in ids if i >= 4), score) for ids, score in hypotheses]
    assert len({text for text, _ in expected}) > 10
    assert_results_match(run_generate(directory), expected)
    generator = TextGenerator(directory / "model", ParallelConfig(device="cpu"))
    assert_results_match(generator.generate(TEXTS, DECODING_CONFIGS["beam"]), expected)


@pytest.mark.parametrize(
    "world_size, layout, decoding",
    [
        (2, "--tensor-model-parallel-size 2", ""),
        (2, "--micro-batch-size 1", "--top-p 0.9 --seed 7"),  # the last chunk has three rows
        (4, "--pipeline-model-parallel-size 2 --micro-batch-size 3", ""),
    ],
)
def test_parallel_layout_matches_single_process(directory, world_size, layout, decoding):
    expected = run_generate(directory, decoding)
    (directory / "out/rows.jsonl").unlink()
    run_on_ranks(world_size, main, build_argv(directory, f"{layout} {decoding}"))
    assert_results_match(read_results(directory), expected)


def test_seed_changes_sampled_text(directory):
    assert run_generate(directory, "--top-k 9 --seed 1") != run_generate(
        directory, "--top-k 9 --seed 2"
    )


def test_stream_yields_results_from_infinite_input(directory):
    config = GeneratorConfig(load=str(directory / "model"), micro_batch_size=2)
    generator = TextGenerator(config, ParallelConfig(device="cpu"))
    counter = itertools.count()
    results = generator.stream((TEXTS[n % 19] for n in counter), DECODING_CONFIGS["greedy"])
    assert_results_match(
        list(itertools.islice(results, 19)), generator.generate(TEXTS, DECODING_CONFIGS["greedy"])
    )
    assert next(counter) == 32


def test_source_whitespace_is_stripped(tmp_path):
    tokenizer = create_tokenizer(tmp_path)
    tokenizer.backend.pre_tokenizer = Split(" ", "isolated")  # a space is now the unknown token
    assert encode_sources([" w1 w2\n", " "], tokenizer, 9) == ([[2, 5, 1, 6, 3], [2, 3]], 0)


@pytest.mark.parametrize(
    "text",
    ["今天气温 is 20度，“很好”。我有3个 apples", "これは本です。", "the word 中 means middle"],
)
def test_wordpiece_decodes_chinese_without_spaces(text):
    tokenizer = Tokenizer(train_wordpiece([text], 200, lowercase=False))
    assert decode_target(tokenizer.encode([text])[0], tokenizer) == text


def test_empty_and_truncated_sources_are_counted_and_have_output_rows(directory, tmp_path, capsys):
    texts = ["w1 w2", "", None, "w3 " * 60, " ", "w3 " * 46, "w1 w2"]
    rows = run_generate(directory, f"--input {write_rows(tmp_path / 'in.jsonl', texts, 'text')}")
    assert len(rows) == 7 and rows[0] != rows[1] != rows[3]
    assert_results_match([rows[0], rows[1], rows[3]], [rows[6], rows[4], rows[5]])
    output = capsys.readouterr().out
    assert (
        "3 of 7 source(s) were empty" in output
        and "1 of 7 source(s) were truncated to 48" in output
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--input {}/other.csv", "expected 'src_txt' but found 'mr', 'ref'"),
        ("--source-key body", "expected 'body' but found 'src_txt'"),
        ("--input {}/empty.jsonl", "empty.jsonl holds no records"),
        ("--input {}/absent.jsonl", "absent.jsonl does not exist"),
        ("--input {}/broken.jsonl", "broken.jsonl, line 2"),
        ("--input {}/latin.csv", "line 2: the text is not UTF-8"),
        ("--load {}/encoder", "is an encoder with no decoder"),
        ("--output {}/in.jsonl", "would overwrite --input"),
        ("--output {}", "Cannot write --output"),
        ("--output {}/rows.jsonl.gz", "would hold plain JSON Lines"),
        ("--max-new-tokens 49", "--max-new-tokens 49 is beyond the 48 positions"),
        ("--seq-length 49", "--seq-length 49 is beyond the 48 positions"),
        ("--min-new-tokens 21", "--min-new-tokens 21 must not exceed --max-new-tokens 20"),
        ("--beam-size 3 --top-k 5", "--beam-size 3 searches"),
        ("--temperature 0", "--temperature must be at least 1e-6"),
        ("--temperature 1e-45", "--temperature must be at least 1e-6"),
    ],
)
def test_invalid_flag_gives_one_error_and_preserves_output(directory, tmp_path, flags, message):
    (tmp_path / "old.jsonl").write_text("kept")
    with pytest.raises(SystemExit) as raised:
        main(build_argv(directory, f"--output {tmp_path}/old.jsonl {flags.format(directory)}"))
    assert message in str(raised.value) and "\n" not in str(raised.value)
    assert (tmp_path / "old.jsonl").read_text() == "kept"


def test_unsupported_family_error_suggests_t5(directory, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SystemExit, match=r"gpt2.*only t5 and bart can generate"):
        main(build_argv(directory, f"--load {tmp_path} --output {tmp_path}/out.jsonl"))


def test_t5_hint_depends_on_error_type_not_message(directory, tmp_path):
    with pytest.raises(SystemExit, match=r"holds no model.*hub name\.$"):
        main(build_argv(directory, f"--load {tmp_path}/model_type"))


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv", b"text\n"), ("a.jsonl", b""), ("a.json", b"[")]
)
def test_encoding_error_under_fallback_key_is_reported(directory, tmp_path, name, start):
    (tmp_path / name).write_bytes(start + b'{"text": "caf\xe9"}')
    with pytest.raises(SystemExit, match="the text is not UTF-8"):
        main(build_argv(directory, f"--input {tmp_path / name}"))


def test_distributed_job_rejects_encoder_with_one_error(directory):
    outcome = launch_ranks(2, main, build_argv(directory, f"--load {directory}/encoder"))
    assert all(outcome.exit_codes) and "Traceback" not in outcome.output
    assert outcome.output.count("error: ") == 1 and "no decoder" in outcome.output


def test_non_finite_scores_stop_the_run(directory, tmp_path):
    model = create_model()
    model.decoder.final_norm.weight.fill_(float("nan"))
    save_checkpoint(model, "glm", create_tokenizer(tmp_path), tmp_path / "model")
    with pytest.raises(SystemExit, match="No hypothesis for source 1 has a finite score"):
        run_generate(directory, f"--load {tmp_path}/model")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "megatron_ext", "generate", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "--beam-size" in process.stdout and "torch" not in process.stderr


def test_largely_unknown_sources_are_rejected_before_any_output(directory, tmp_path):
    path = write_rows(tmp_path / "foreign.jsonl", ["один два три четыре"] * 40)
    output_path = tmp_path / "out.jsonl"
    with pytest.raises(SystemExit, match=r"100% .* are the unknown token"):
        main(build_argv(directory, f"--input {path} --output {output_path}"))
    assert not output_path.exists()
