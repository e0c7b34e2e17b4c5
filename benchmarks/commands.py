"""Compares each command's and Python API's wall time, including start-up, with a baseline script.

python benchmarks/commands.py PARAGRAPHS.jsonl DOCUMENTS.jsonl [--cases infer] [--sizes small]

PARAGRAPHS has one paragraph per `text` field, preferably in several languages. DOCUMENTS is the
large input of preprocess-data: tens of MB that are not repeated, since repetition would favor the
word cache. Each run is a new process in an empty directory. Models are downloaded beforehand, then
opened by their hub names.
"""

import argparse
import contextlib
import functools
import json
import os
import pickle
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from harness import find_free_port, time_call
from pretraining_worker import load_case
from search import RandomEmbedder

from megatron_ext.checkpoint import open_model
from megatron_ext.embedding import DiskDataParallelBertEmbedder, Embeddings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
PYTHON = shlex.quote(sys.executable)
NATIVE = f"{PYTHON} -m megatron_ext"
TORCHRUN = f"{PYTHON} -m torch.distributed.run --standalone --nproc_per_node 2 -m megatron_ext"
REPOSITORY = Path(__file__).resolve().parents[1]
BASELINE = f"{PYTHON} {shlex.quote(str(REPOSITORY / 'benchmarks/command_peers.py'))}"
PRETRAINING_SCRIPT = f"{PYTHON} {shlex.quote(str(REPOSITORY / 'pretrain_bert.py'))}"
# megatron_ext configures glibc to retain freed memory, so the baselines get the same setting.
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
PRETRAINING_FLAGS = (
    f"--tokenizer-model {MINILM} --num-layers 3 --hidden-size 192 --num-attention-heads 3 "
    "--seq-length 200 --lr 1e-4 --split 1 --eval-iters 0 --micro-batch-size 7 --global-batch-size 7"
)
NEW_TOKENS = 19  # fixed, so that every implementation does the same work
DECODING_FLAGS = f"--beam-size 5 --min-new-tokens {NEW_TOKENS} --max-new-tokens {NEW_TOKENS}"


class Case(NamedTuple):
    input_description: str
    native_command: str
    baseline_call: str | None = None  # a function of command_peers.py, and its arguments


class CaseFactory:
    """Creates each group of cases and writes their input files, which is not timed."""

    def __init__(
        self, paragraphs: list[str], documents_path: Path, directory: Path, is_large: bool
    ) -> None:
        self.paragraphs = paragraphs
        self.documents_path = documents_path
        self.directory = directory
        self.is_large = is_large

    def select_by_size(self, small, large):
        return large if self.is_large else small

    def write_texts(self, text_count: int) -> Path:
        """Write `text_count` records with the fields of every task, and return the file's path.

        Half of the texts are truncated to 1-40 characters, and 1 in 50 has 30 paragraphs.
        """
        rng = random.Random(text_count)
        path = self.directory / f"{text_count}.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for index in range(text_count):
                text = " ".join(rng.choices(self.paragraphs, k=30 if index % 50 == 20 else 1))
                text = text[: rng.randint(1, 40)] if index % 2 else text
                print(json.dumps(create_record(text, index), ensure_ascii=False), file=file)
        return path

    def create_preprocessing_cases(self):
        path = self.select_by_size(self.write_texts(7), self.documents_path)
        size = self.select_by_size("7 texts", f"{path.stat().st_size / 1e6:.0f} MB")
        native = (
            f"{NATIVE} preprocess-data --input {path} --tokenizer-model {MINILM} --output-prefix o"
        )
        return {"preprocess-data": Case(size, native, f"preprocess_data {MINILM} {path} o")}

    def create_pretraining_cases(self):
        step_count = self.select_by_size(3, 19)
        cases = {}
        path = self.write_texts(self.select_by_size(17, 1009))
        flags = f"{PRETRAINING_FLAGS} --data-path {path} --train-iters {step_count}"
        for name, extra_flags in [
            ("pretrain-bert", ""),
            ("pretrain-glm", "--objective palm"),
            ("pretrain-t5", "--objective span-corruption"),
        ]:
            _, model, samples = load_case(
                f"{flags} {extra_flags} --data-cache-path {self.directory}".split()
            )
            config = SimpleNamespace(**vars(model), mlp_size=model.mlp_size)
            (self.directory / name).write_bytes(pickle.dumps((config, samples)))
            native = f"{NATIVE} {name} {flags} {extra_flags} --data-cache-path cache --save o"
            cases[name] = Case(
                f"{step_count} steps", native, f"pretrain_model {self.directory / name} o"
            )
        cases["pretrain()"] = cases["pretrain-bert"]._replace(
            native_command=f"{PRETRAINING_SCRIPT} {flags} --data-cache-path cache --save o"
        )
        step_count = self.select_by_size(1, 3)
        verify_command = f"{flags} --data-cache-path cache --pipeline-model-parallel-size 2"
        verify_command = (
            f"{TORCHRUN} verify-layout pretrain-bert {verify_command} --verify-steps {step_count}"
        )
        return cases | {
            "verify-layout": Case(
                self.select_by_size("1 step", f"{step_count} steps"), verify_command
            )
        }

    def create_conversion_cases(self):
        name, size = self.select_by_size((MINILM, "MiniLM"), (BERT, "BERT-base"))
        time_command(
            f"{NATIVE} convert-checkpoint --load {name} --save native --to native", self.directory
        )
        native = (
            f"{NATIVE} convert-checkpoint --load {self.directory}/native --save o --to huggingface"
        )
        setup = f"from megatron_ext.checkpoint import *; source = open_model({name!r})"
        return {
            "convert-checkpoint": Case(size, native, f"convert_model {name} o"),
            "open_model": Case(
                size,
                format_python_command(setup, "source.build(without=HEADS), source.tokenizer"),
                f"load_model {name}",
            ),
        }

    def create_seq2seq_cases(self):
        text_count = self.select_by_size(5, 23)
        train_path = self.write_texts(text_count)
        validation_path = self.write_texts(self.select_by_size(3, 7))
        native = (
            f"{NATIVE} finetune-seq2seq --pretrained-checkpoint {T5} --train-data {train_path} "
            f"--valid-data {validation_path} --source-key text --target-key start --epochs 1 "
            f"{DECODING_FLAGS} --save o"
        )
        baseline = f"finetune_seq2seq {T5} {train_path} {validation_path} {NEW_TOKENS} o"
        return {"finetune-seq2seq": Case(f"{text_count} pairs", native, baseline)}

    def create_generation_cases(self):
        text_count = self.select_by_size(3, 23)
        path = self.write_texts(text_count)
        call = format_python_command(
            "from megatron_ext.generation import DecodingConfig, TextGenerator",
            "config = DecodingConfig(beam_size=5, "
            f"min_new_tokens={NEW_TOKENS}, max_new_tokens={NEW_TOKENS})",
            f"TextGenerator({T5!r}).generate({format_read_expression(path)}, config)",
        )
        command = f"{NATIVE} generate --load {T5} --input {path} --output o {DECODING_FLAGS}"
        commands = {"generate": command, "TextGenerator": call}
        return create_cases(commands, text_count, f"generate_texts {T5} {path} {NEW_TOKENS} o")

    def create_finetuning_cases(self):
        text_count = self.select_by_size(7, 43)
        train_path = self.write_texts(text_count)
        validation_path = self.write_texts(self.select_by_size(4, 11))
        flags = f"--pretrained-checkpoint {MINILM} --train-data {train_path}"
        flags += f" --valid-data {validation_path} --epochs 1 --save o"
        arguments = f"{MINILM} {train_path} {validation_path} o"
        classifier = f"{NATIVE} finetune-classifier {flags}"
        split_arguments = f"split-finetune {flags} --split-layer 3"
        commands = {
            "finetune-classifier": classifier,
            "split-finetune": format_two_rank_command(split_arguments),
            "split-finetune-torchrun": f"{TORCHRUN} {split_arguments}",
            "finetune()": format_python_command(
                "from megatron_ext import finetune",
                f"finetune('classifier', pretrained_checkpoint={MINILM!r}, epochs=1, save='o', "
                f"train_data={str(train_path)!r}, valid_data={str(validation_path)!r})",
            ),
        }
        cases = create_cases(commands, text_count, f"finetune_classifier {arguments} label")
        for name, native, baseline in [
            (
                "multi-label",
                f"{classifier} --label-key labels",
                f"finetune_classifier {arguments} labels",
            ),
            (
                "reranker",
                f"{classifier} --text-keys start text --label-type binary",
                f"finetune_classifier {arguments} binary",
            ),
            (
                "finetune-token-classifier",
                f"{NATIVE} finetune-token-classifier {flags}",
                f"finetune_span_task {arguments} entities",
            ),
            ("finetune-qa", f"{NATIVE} finetune-qa {flags}", f"finetune_span_task {arguments} qa"),
            (
                "finetune-embedder",
                f"{NATIVE} finetune-embedder {flags} --query-key start --positive-key text",
                f"finetune_embedder {arguments}",
            ),
        ]:
            cases |= create_cases({name: native}, text_count, baseline)
        return cases

    def create_fill_mask_cases(self):
        text_count = self.select_by_size(3, 23)
        path = self.write_texts(text_count)
        native = f"{NATIVE} fill-mask --load {BERT} --input {path} --text-key masked --output o"
        return create_cases({"fill-mask": native}, text_count, f"fill_masks {BERT} {path} o")

    def create_search_cases(self):
        query_count, row_count = self.select_by_size((3, 101), (401, 200_003))
        path = self.write_texts(query_count)
        vectors = self.directory / "vectors"
        writer = DiskDataParallelBertEmbedder(RandomEmbedder(MINILM, row_count))
        writer.embed_text_dataset("random", vectors, [""] * row_count)
        np.save(vectors, Embeddings(vectors))
        flags = f"--embeddings {vectors} --input {path} --query-key start --output o"
        commands = {
            "search": f"{NATIVE} search {flags}",
            "open_searcher": format_python_command(
                "from megatron_ext import open_searcher",
                f"open_searcher({str(vectors)!r}).search({format_read_expression(path, 'start')})",
            ),
        }
        size = f"{query_count} in {row_count:,}"
        baseline = f"search_vectors {MINILM} {vectors}.npy {path} o"
        return {name: Case(size, native, baseline) for name, native in commands.items()}

    def create_embedding_cases(self):
        text_count = self.select_by_size(7, 251)
        path = self.write_texts(text_count)
        setup = f"from megatron_ext.embedding import *; embedder = BertEmbedder({MINILM!r})"
        to_disk = "DiskDataParallelBertEmbedder(embedder).embed_text_dataset('texts', 'o', {})"
        flags = f"--load {MINILM} --input {path} --output o"
        commands = {
            "dump-embeddings": f"{NATIVE} dump-embeddings {flags}",
            "BertEmbedder": format_python_command(
                setup, f"embedder.embed_text_dataset({format_read_expression(path)})"
            ),
            "DiskDataParallelBertEmbedder": format_python_command(
                setup, to_disk.format(format_read_expression(path))
            ),
        }
        baseline = f"embed_texts {MINILM} {path} o"
        int8_commands = {"dump-embeddings-int8": f"{commands['dump-embeddings']} --int8"}
        int8_cases = create_cases(int8_commands, text_count, f"{baseline} int8")
        return create_cases(commands, text_count, baseline) | int8_cases

    def create_inference_cases(self):
        text_count = self.select_by_size(7, 199)
        path = self.write_texts(text_count)
        flags = f"infer --load {RANKER} --input {path} --output o"
        setup = "from megatron_ext.edge import infer, module_shard_factory as shard, open_sharded"
        commands = {
            "infer": f"{NATIVE} {flags}",
            "infer-on-two-ranks": format_two_rank_command(f"{flags} --world-size 2"),
            "infer-torchrun": f"{TORCHRUN} {flags}",
            "evaluate": f"{NATIVE} evaluate --load {RANKER} --valid-data {path}",
            "load_predictor": format_python_command(
                "from megatron_ext import load_predictor",
                f"load_predictor({RANKER!r}).predict({format_read_expression(path)})",
            ),
            "edge.infer": format_python_command(
                setup, f"infer({RANKER!r}, {format_read_expression(path)}, print)"
            ),
            "module_shard_factory": format_python_command(
                setup,
                f"first, last = (shard({RANKER!r}, None, *span) for span in [(1, 11), (12, 24)])",
                f"for batch in open_sharded({RANKER!r}).batches({format_read_expression(path)}):",
                "    last(first(batch.tensors))",
            ),
        }
        baseline = f"run_inference {RANKER} {path} o"
        int8_commands = {"infer-int8": f"{commands['infer']} --int8"}
        int8_cases = create_cases(int8_commands, text_count, f"{baseline} int8")
        return create_cases(commands, text_count, baseline) | int8_cases

    def create_scheduling_cases(self):
        name, size, host_count = self.select_by_size((RANKER, "MiniLM", 3), (BERT, "BERT-base", 61))
        names = ",".join(f"host{index}" for index in range(host_count))
        profile = f"{NATIVE} profile --load {name} --input {self.write_texts(17)} --hosts {names}"
        time_command(profile, self.directory)
        kinds = "models", "device_types", "devices"
        files = (f"--{kind.replace('_', '-')}-file {self.directory / kind}.yml" for kind in kinds)
        return {
            "profile": Case(size, profile),
            "schedule": Case(f"{host_count} hosts", f"{NATIVE} schedule {' '.join(files)}"),
        }


CASE_GROUPS = {
    CaseFactory.create_preprocessing_cases: "preprocess-data",
    CaseFactory.create_pretraining_cases: "pretrain-bert pretrain() pretrain-glm pretrain-t5 "
    "verify-layout",
    CaseFactory.create_finetuning_cases: "finetune-classifier finetune() split-finetune "
    "split-finetune-torchrun multi-label reranker finetune-token-classifier finetune-qa "
    "finetune-embedder",
    CaseFactory.create_seq2seq_cases: "finetune-seq2seq",
    CaseFactory.create_generation_cases: "generate TextGenerator",
    CaseFactory.create_fill_mask_cases: "fill-mask",
    CaseFactory.create_embedding_cases: "dump-embeddings BertEmbedder DiskDataParallelBertEmbedder "
    "dump-embeddings-int8",
    CaseFactory.create_search_cases: "search open_searcher",
    CaseFactory.create_inference_cases: "infer infer-on-two-ranks infer-torchrun evaluate "
    "load_predictor edge.infer module_shard_factory infer-int8",
    CaseFactory.create_conversion_cases: "convert-checkpoint open_model",
    CaseFactory.create_scheduling_cases: "profile schedule",
}


def create_record(text: str, index: int) -> dict[str, object]:
    """Return a record with `text`, and with arbitrary inputs and targets for each task."""
    words = [word[:12] for word in text.split()[:100]]
    return {
        "text": text,
        "start": text[:50],
        "masked": f"[MASK] {text}",
        "label": index % 2,
        "labels": ["a", "b", "c"][index % 3 :],
        "tokens": words,
        "tags": ["O" if position % 3 else "B-NAME" for position in range(len(words))],
        "question": text[:50],
        "context": text,
        "answer": words[0],
        "answer_start": 0,
    }


def create_cases(commands: dict[str, str], text_count: int, baseline: str) -> dict[str, Case]:
    """Return a case for each of `commands`, all with the same input and baseline."""
    return {
        name: Case(f"{text_count} texts", native, baseline) for name, native in commands.items()
    }


def format_two_rank_command(arguments: str) -> str:
    """Return a command that starts two single-threaded ranks by --rank, as on two machines."""
    command = (
        f"OMP_NUM_THREADS=1 {NATIVE} {arguments} --address 127.0.0.1 --port {find_free_port()}"
    )
    return "sh -c " + shlex.quote(f"{command} --rank 1 & {command} --rank 0 && wait $!")


def format_python_command(*lines: str) -> str:
    return f"{PYTHON} -c " + shlex.quote("\n".join(["import json", *lines]))


def format_read_expression(path: Path, key: str = "text") -> str:
    return f"[json.loads(line)[{key!r}] for line in open({str(path)!r}, 'rb')]"


def time_command(command: str, directory: Path | str, **variables: str) -> float:
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    elapsed, result = time_call(
        lambda: subprocess.run(
            shlex.split(command), cwd=directory, env=environment, capture_output=True, text=True
        )
    )
    if result.returncode:
        sys.exit(f"{command}\n{result.stdout}{result.stderr}")
    return elapsed


@functools.cache  # cases with the same baseline and input reuse one measurement
def measure_best_time(command: str, repeats: int, **variables: str) -> float:
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            times.append(time_command(command, directory, **variables))
    return min(times)


def format_table_cells(case: Case, repeats: int) -> str:
    native = measure_best_time(case.native_command, repeats)
    if case.baseline_call is None:
        return f"{case.input_description} | {native:.1f} | |"
    baseline = measure_best_time(f"{BASELINE} {case.baseline_call}", repeats, **ALLOCATOR_VARIABLES)
    return f"{case.input_description} | {native:.1f} | {baseline:.1f} | {baseline / native:.2f}×"


def main() -> None:
    case_names = [name for names in CASE_GROUPS.values() for name in names.split()]
    sizes = ["small", "large"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paragraphs", type=Path)
    parser.add_argument("documents", type=Path)
    parser.add_argument("--cases", nargs="+", choices=case_names, default=case_names)
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument(
        "--repeats", type=int, default=1, help="Runs per case; the fastest is reported"
    )
    options = parser.parse_args()
    lines = options.paragraphs.read_bytes().splitlines()
    paragraphs = [json.loads(line)["text"].strip("\ufeff \n") for line in lines]
    create_factory = functools.partial(CaseFactory, paragraphs, options.documents.resolve())
    for name in (MINILM, RANKER, T5, BERT):
        open_model(name).open_tokenizer()
    # Load the baselines' libraries into the page cache.
    time_command(format_python_command("import sentence_transformers"), ".")

    columns = "megatron_ext, s | Baseline, s | Speedup |"
    print("| Case |", *(f"{size.title()} | {columns}" for size in options.sizes))
    print("|---" * (1 + 4 * len(options.sizes)) + "|")
    for create_group, names in CASE_GROUPS.items():
        if not (selected_names := [name for name in names.split() if name in options.cases]):
            continue
        with tempfile.TemporaryDirectory() as root:
            with contextlib.redirect_stdout(sys.stderr):
                cases_by_size = [
                    create_group(create_factory(Path(tempfile.mkdtemp(dir=root)), size == "large"))
                    for size in options.sizes
                ]
            for name in selected_names:
                row = " | ".join(
                    format_table_cells(cases[name], options.repeats) for cases in cases_by_size
                )
                print(f"| `{name}` | {row} |", flush=True)


if __name__ == "__main__":
    main()
