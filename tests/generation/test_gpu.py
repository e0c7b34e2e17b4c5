"""Generation on a GPU, with CUDA graphs and deferred completion checks, compared with the CPU."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
import torch

from megatron_ext.cli.main import main
from megatron_ext.generation import generate_ids
from tests.generation import test_command as command_tests
from tests.helpers import gpus
from tests.helpers.generation import (
    ARCHITECTURES,
    DECODING_CONFIGS,
    END_ID,
    assert_results_match,
    compute_next_log_probs,
    create_model,
    create_sources,
    create_tokenizer,
)
from tests.helpers.ranks import run_on_ranks

pytestmark = gpus.MARKS

MAX_NEW_TOKENS = 40  # the cache grows twice, and each size is captured and replayed


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fp32_matches_cpu(tmp_path, architecture):
    tokenizer = create_tokenizer(tmp_path)
    sources = create_sources(24)
    cpu_model = create_model(27, architecture)
    gpu_model = create_model(27, architecture).cuda()
    for mode in [
        *DECODING_CONFIGS.values(),
        replace(DECODING_CONFIGS["beam"], no_repeat_ngram_size=3, repetition_penalty=1.5),
    ]:
        config = replace(mode, max_new_tokens=MAX_NEW_TOKENS)
        expected = generate_ids([cpu_model], None, sources, config, tokenizer)
        assert_results_match(
            generate_ids([gpu_model], None, sources, config, tokenizer, 16), expected
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_scores_match_fp32_rescoring(tmp_path, dtype):
    """Rounding can change the selected tokens, so each output is rescored in fp32."""
    tokenizer = create_tokenizer(tmp_path, 996)
    sources = create_sources(12, 996)
    cpu_model = create_model(1000, unscaled_attention=False).to(dtype).float()
    gpu_model = create_model(1000, unscaled_attention=False).to("cuda", dtype)
    config = replace(
        DECODING_CONFIGS["beam"], max_new_tokens=MAX_NEW_TOKENS, min_new_tokens=MAX_NEW_TOKENS // 2
    )
    actual = generate_ids([gpu_model], None, sources, config, tokenizer)
    for source, (ids, score) in zip(sources, actual, strict=True):
        ids = [*ids, END_ID][:MAX_NEW_TOKENS]
        scores = compute_next_log_probs(
            cpu_model, source, [ids[:index] for index in range(len(ids))]
        )
        expected = scores[range(len(ids)), ids].sum().item() / len(ids)
        assert score == pytest.approx(expected, rel=2 * torch.finfo(dtype).eps)


@pytest.mark.gpu_smoke
def test_generation_is_thread_safe_during_graph_capture(tmp_path):
    tokenizer = create_tokenizer(tmp_path)
    sources = create_sources(2)
    gpu_model = create_model().cuda()
    futures = []

    def run_generation(model=gpu_model):
        return generate_ids([model], None, sources, DECODING_CONFIGS["beam"], tokenizer)

    def generate_during_capture(*_):
        if torch.cuda.is_current_stream_capturing() and not futures:
            futures.append(executor.submit(run_generation))
            wait(futures, timeout=2)

    expected = run_generation(create_model())
    with (
        ThreadPoolExecutor(1) as executor,
        gpu_model.decoder.register_forward_hook(generate_during_capture),
    ):
        assert_results_match(run_generation(), expected)
        assert_results_match(futures[0].result(), expected)


def run_command(directory, world_size, flags):
    if not (directory / "model").exists():
        command_tests.save_checkpoint(
            create_model(architecture="learned"),
            "glm",
            create_tokenizer(directory),
            directory / "model",
        )
        command_tests.write_rows(directory / "in.jsonl", command_tests.TEXTS)
    run_on_ranks(world_size, main, command_tests.build_argv(directory, flags), seconds=500)
    rows = command_tests.read_results(directory)
    (directory / "out/rows.jsonl").unlink()
    return rows


@pytest.mark.gpu_smoke_case("fp32")
@gpus.parametrize_precision
def test_command_matches_cpu(tmp_path, precision):
    """In half precision, rounding can break near ties differently and change some texts."""
    expected = run_command(tmp_path, 0, "")
    rows = run_command(tmp_path, 0, f"--device cuda {precision}")
    matching_rows = [pair for pair in zip(rows, expected, strict=True) if pair[0][0] == pair[1][0]]
    assert len(matching_rows) >= (len(rows) / 2 if precision else len(rows))
    assert_results_match(*zip(*matching_rows, strict=True), gpus.TOLERANCES[precision])


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_command_on_two_ranks_matches_cpu(tmp_path, kind, backend):
    layout = f"--device cuda --distributed-backend {backend} --{kind}-model-parallel-size 2"
    expected = run_command(tmp_path, 0, "")
    assert_results_match(run_command(tmp_path, 2, layout), expected)
