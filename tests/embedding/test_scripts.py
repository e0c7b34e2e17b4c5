"""The example launch scripts, with the real torchrun and a mock srun."""

import sys

from tests.cli.test_launch import EXAMPLES, STUB_PROGRAMS, start_process  # noqa: F401
from tests.helpers.embedding import (
    assert_close,
    compute_retro_vectors,
    create_texts,
    read_blocks,
    save_model,
    write_corpus,
)
from tests.helpers.ranks import find_free_port


def test_slurm_script_resumes_output_of_shell_script(tmp_path, start_process):  # noqa: F811
    model = save_model(tmp_path / "a model")
    directory = tmp_path / "a directory"
    texts = create_texts(64)
    corpus = write_corpus(tmp_path / "some texts.jsonl", texts[:32])
    log = tmp_path / "output"
    flags = ["--input", corpus, "--block-size", "16", "--device", "cpu"]
    node = {"NPROC_PER_NODE": "2", "PET_LOCAL_ADDR": "127.0.0.1"}
    script = start_process(EXAMPLES / "embed.sh", model, directory, *flags, **node)
    assert script.wait(60) == 0, log.read_text()

    write_corpus(corpus, texts)
    programs = STUB_PROGRAMS | {"megatron-ext": f'exec "{sys.executable}" -m megatron_ext "$@"'}
    command = [EXAMPLES / "embed.slurm", "--load", model, "--output", directory, *flags]
    job = start_process(
        *command, stub_programs=programs, SLURM_JOB_ID="7", MASTER_PORT=str(find_free_port())
    )
    assert job.wait(60) == 0, log.read_text()
    assert "2 of 4 block(s) to compute" in log.read_text()
    assert_close(read_blocks(directory), compute_retro_vectors(model, texts))
