"""Commands avoid slow imports, redundant requests and spurious output at start-up and exit."""

import subprocess
import sys

from huggingface_hub import HfApi

from megatron_ext.checkpoint import open_model
from tests.helpers.runs import create_tiny_flags

SLOW_MODULES = {"sympy", "torch._dynamo", "torch.distributed.tensor", "transformers"}


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "megatron_ext", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_single_process_imports_no_slow_modules(corpus, tmp_path):
    run_directory = tmp_path / "run"
    input_path = tmp_path / "texts.txt"
    input_path.write_text("w1 w2\n")
    for arguments in (
        ["pretrain-bert", *create_tiny_flags(corpus, "--train-iters 1"), "--save", run_directory],
        [
            "dump-embeddings",
            "--device=cpu",
            "--load",
            run_directory,
            "--input",
            input_path,
            "--output",
            tmp_path,
        ],
    ):
        modules = list_imported_modules(*arguments)
        assert "torch" in modules
        assert not modules & SLOW_MODULES


def run_with_freeze_count(*arguments):
    """Run a command. Return its standard error, and how many objects were frozen at exit."""
    script = (
        "import atexit, gc; atexit.register(lambda: print(gc.get_freeze_count())); "
        "from megatron_ext.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stderr, int(result.stdout.splitlines()[-1])


def test_exit_skips_garbage_collection(corpus):
    stderr, freeze_count = run_with_freeze_count("pretrain-bert", *create_tiny_flags(corpus))
    assert stderr == ""
    assert freeze_count > 100_000


def test_dry_run_prints_no_leak_report_at_exit(corpus):
    """A dry run imports Triton, whose extension reports the objects that are alive at exit."""
    stderr, _ = run_with_freeze_count("pretrain-bert", *create_tiny_flags(corpus, "--dry-run"))
    assert stderr == ""


def test_hub_model_info_is_requested_once(monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    requested_repos = []
    repo_info = HfApi.repo_info

    def record_request(*args, **options):
        requested_repos.append(options["repo_id"])
        return repo_info(*args, **options)

    monkeypatch.setattr(HfApi, "repo_info", record_request)
    monkeypatch.setattr("megatron_ext.tokenization.hub._commits", {})
    assert open_model(name).tokenizer.vocab_size == 30522
    assert requested_repos == [name]


def test_garbage_collection_resumes_after_imports(corpus):
    script = (
        "import gc; from megatron_ext.cli.main import main; expected = gc.get_threshold(); main(); "
        "print(gc.get_threshold() == expected, gc.get_freeze_count() > 100_000, gc.callbacks)"
    )
    command = [sys.executable, "-c", script, "pretrain-bert", *create_tiny_flags(corpus)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "True True []"
