"""Measures the peak memory and the time of `search`, and compares its results with brute force.

    python benchmarks/search.py --row-count 10000000 --dimension 32

The directory holds random float16 vectors, and needs 2 x rows x dimension bytes of temporary disk
space. The queries are embedded by --model, truncated to --dimension.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import capture_stdout, read_memory_status, run_in_subprocess

from megatron_ext.cli.main import main as run_command
from megatron_ext.embedding import BertEmbedder, BlockConfig, DiskDataParallelBertEmbedder
from megatron_ext.embedding.embedder import EmbeddedSlice

QUERIES = ["Why is the sky blue?", "Who wrote Hamlet?", "My card has not arrived.", "tides"]
TOP_K = 10


class RandomEmbedder(BertEmbedder):
    """Writes random vectors, and keeps each one's float64 cosine similarity to the queries."""

    def __init__(self, model, row_count):
        super().__init__(model)
        queries = BertEmbedder(model).embed_text_dataset(QUERIES)
        self.queries = torch.nn.functional.normalize(torch.from_numpy(queries).double())
        self.scores = torch.empty(len(QUERIES), row_count, dtype=torch.float64)

    def embed_slices(self, slices, dtype, advance_progress):
        for part in slices:
            vectors = torch.randn(len(part.texts), self.dimension).to(dtype)
            unit_vectors = torch.nn.functional.normalize(vectors.double())
            self.scores[:, part.start : part.stop] = self.queries @ unit_vectors.T
            yield EmbeddedSlice(part, 0, lambda vectors=vectors: vectors)


def measure_search(argv):
    start_time = time.process_time()
    run_command(argv)
    return time.process_time() - start_time, read_memory_status("VmHWM")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--row-count", type=int, default=10_000_000)
    parser.add_argument("--dimension", type=int, default=32)
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name, capture_stdout():
        model, vectors, output = (Path(name, part) for part in ("model", "vectors", "rows.jsonl"))
        convert_flags = [f"--load={options.model}", f"--save={model}", "--to=huggingface"]
        run_command(["convert-checkpoint", *convert_flags])
        settings = json.dumps({"truncate_dim": options.dimension})
        (model / "config_sentence_transformers.json").write_text(settings)
        embedder = RandomEmbedder(model, options.row_count)
        writer = DiskDataParallelBertEmbedder(embedder, BlockConfig(output_dtype="float16"))
        writer.embed_text_dataset("random", vectors, [""] * options.row_count)
        flags = [f"--embeddings={vectors}", f"--output={output}", f"--top-k={TOP_K}"]
        seconds, peak = run_in_subprocess(measure_search, ["search", *flags, "--query", *QUERIES])
        rankings = [json.loads(line)["results"] for line in output.read_text().splitlines()]
    expected = embedder.scores.topk(TOP_K)
    is_equal = [[r["index"] for r in ranking] for ranking in rankings] == expected.indices.tolist()
    scores = np.array([[r["score"] for r in ranking] for ranking in rankings])
    print(
        f"{len(QUERIES)} queries in {options.row_count:,} x {options.dimension} vectors: "
        f"{seconds:.1f} CPU seconds, peak {peak / 1e6:,.0f} MB. Same rows as brute force: "
        f"{is_equal}; largest score difference {abs(scores - expected.values.numpy()).max():.1e}."
    )


if __name__ == "__main__":
    main()
