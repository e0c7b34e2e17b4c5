import functools
import os
import random
import shlex

import pytest
import torch

pytest.register_assert_rewrite("tests.helpers")


def apply_gpu_smoke_case_markers(config, items):
    """Add `gpu_smoke` to the cases that `gpu_smoke_case` names, and reject unknown case ids."""
    expected_ids = set()
    for item in items:
        if marker := item.get_closest_marker("gpu_smoke_case"):
            expected_id = f"{item.parent.nodeid}::{item.originalname}[{marker.args[0]}]"
            expected_ids.add(expected_id)
            if item.nodeid == expected_id:
                item.add_marker(pytest.mark.gpu_smoke)
    missing_ids = expected_ids - {item.nodeid for item in items}
    if missing_ids and config.option.markexpr == "gpu_smoke":
        raise pytest.UsageError(f"gpu_smoke_case names unknown cases: {sorted(missing_ids)}")


def pytest_collection_modifyitems(config, items):
    apply_gpu_smoke_case_markers(config, items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """An extra worker uses the core of a test that waits for a timeout, the disk or the hub."""
    return os.process_cpu_count() + 1


def pytest_collection_finish():
    from tests.helpers.ranks import configure_fork_server

    configure_fork_server()


@pytest.fixture(autouse=True)
def restore_tensor_unpickling(monkeypatch):
    """Importing megatron.core replaces this function with one that rejects pickled tensors."""
    monkeypatch.setattr(torch.storage, "_load_from_bytes", torch.storage._load_from_bytes)


@pytest.fixture(scope="session", autouse=True)
def isolate_secret_file(tmp_path_factory):
    """Keep the tests' secret file out of the user's configuration directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Flags for an indexed corpus of synthetic words. The vocabulary size, 101, is odd."""
    import numpy as np

    directory = tmp_path_factory.mktemp("corpus")
    rng = random.Random(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary += [f"w{n}" for n in range(80)] + [f"##p{n}" for n in range(16)]
    (directory / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    documents = [
        [
            np.array([5 + int(96 * rng.random() ** 2) for _ in range(rng.randint(2, 12))], "<u2")
            for _ in range(rng.randint(2, 7))
        ]
        for _ in range(120)
    ]
    sentences = [sentence for document in documents for sentence in document]
    lengths = np.array([len(sentence) for sentence in sentences])
    np.concatenate(sentences).tofile(directory / "tiny.bin")
    with (directory / "tiny.idx").open("wb") as index_file:
        index_file.write(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([8]))
        np.array([len(sentences), len(documents) + 1], "<u8").tofile(index_file)
        lengths.astype("<i4").tofile(index_file)
        (2 * (lengths.cumsum() - lengths)).astype("<i8").tofile(index_file)
        np.cumsum([0, *map(len, documents)]).astype("<i8").tofile(index_file)
    return shlex.join(
        ["--data-path", str(directory / "tiny"), "--vocab-file", str(directory / "vocab.txt")]
    )


@pytest.fixture(scope="session")
def one_process(corpus):
    """A cached function that trains in a single process: the reference for every layout."""
    from tests.helpers.runs import run_pretraining_job

    return functools.cache(lambda flags="": run_pretraining_job(0, corpus, flags))
