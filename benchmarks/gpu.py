"""Runs every GPU benchmark and its baselines from one command.

    python benchmarks/gpu.py CORPUS.jsonl devset.csv
    python benchmarks/gpu.py CORPUS.jsonl devset.csv --device cpu --tiny

CORPUS is JSON Lines with a `text` field that has one paragraph per line, and devset.csv has E2E's
`mr` and `ref` columns. Models have random weights, so only two tokenizers are downloaded.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from megatron_ext.tokenization.tokenizer import Tokenizer

# For each part: the script with its flags, and the extra flags for --tiny.
_TINY_PRETRAINING = "--cases 1/64/32/2/4/paragraphs --spans 1 --steps 2"
PARTS = {
    "bert": (
        "pretraining.py {corpus} --tokenizer-model {bert} --peers transformers+compile "
        "megatron-core",
        _TINY_PRETRAINING,
    ),
    "glm": (
        "pretraining.py {corpus} --tokenizer-model {bert} --model glm --peers transformers "
        "transformers+compile",
        _TINY_PRETRAINING,
    ),
    "modernbert": (
        "pretraining.py {corpus} --tokenizer-model {bert} --model modernbert",
        _TINY_PRETRAINING,
    ),
    "ranks": (
        "rank_speed.py {corpus} --tokenizer-model {bert} --data-cache-path {scratch}",
        "--num-layers 1",
    ),
    "finetuning": (
        "finetuning.py {pairs} --source-key mr --target-key ref --model {t5}",
        "--batch-size 2",
    ),
    "embedding": (
        "embedding.py {corpus} --model {bert} --bf16",
        "--tokens 2000 --batch-sizes 8 --repeats 1",
    ),
    "generation": (
        "generation.py {pairs} --key mr --model {t5} --bf16",
        "--sources 4 --batch-sizes 4 --new-tokens 4",
    ),
    "precision": (
        "learning.py precision --data-path {corpus} --data-cache-path {scratch} --split 1,0,0 "
        "--tokenizer-model {bert} --num-layers 6 --hidden-size 512 --num-attention-heads 8 "
        "--seq-length 128 --micro-batch-size 32 --lr 3e-4 --train-iters 500",
        "--num-layers 1 --hidden-size 64 --seq-length 32 --micro-batch-size 2 --train-iters 50",
    ),
}


def write_models(options, directory):
    """Save a randomly initialized BERT-base and T5-base, and return their directories."""
    layer_count, head_count = (1, 1) if options.tiny else (12, 12)
    hidden_size = 64 * head_count
    bert_config = transformers.BertConfig(
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
    )
    t5_config = transformers.T5Config(
        d_model=hidden_size,
        d_ff=4 * hidden_size,
        num_layers=layer_count,
        num_heads=head_count,
        decoder_start_token_id=0,
    )
    models = {
        "bert": (transformers.BertModel, bert_config, options.bert_tokenizer),
        "t5": (transformers.T5ForConditionalGeneration, t5_config, options.t5_tokenizer),
    }
    for name, (model_class, config, tokenizer_name) in models.items():
        tokenizer = Tokenizer.open(tokenizer_name)
        config.vocab_size = max(config.vocab_size, tokenizer.vocab_size)
        model_class(config).bfloat16().save_pretrained(directory / name)
        tokenizer.save(directory / name)
    return {name: directory / name for name in models}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument(
        "--tiny", action="store_true", help="Run a smoke test with minimal model and input sizes"
    )
    parser.add_argument("--bert-tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--t5-tokenizer", default="google-t5/t5-small")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("No CUDA device is available. For a smoke test, pass --device cpu --tiny.")
    for path in (options.corpus, options.pairs):
        if not path.is_file():
            parser.error(f"{path} does not exist.")
    transformers.logging.disable_progress_bar()

    start_time = time.monotonic()
    failed_parts = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = vars(options) | write_models(options, Path(scratch)) | {"scratch": scratch}
        for name in options.parts:
            command, tiny_flags = PARTS[name]
            arguments = shlex.split(
                f"{command} {tiny_flags * options.tiny} --device {options.device}"
            )
            script, *flags = (argument.format_map(paths) for argument in arguments)
            print(f"\n== {name}, starting at {time.monotonic() - start_time:.0f} s", flush=True)
            if subprocess.call([sys.executable, Path(__file__).with_name(script), *flags]):
                failed_parts.append(name)  # continue with the remaining parts
    print(f"\n{time.monotonic() - start_time:.0f} seconds in total.")
    sys.exit(f"These parts failed: {', '.join(failed_parts)}." if failed_parts else 0)


if __name__ == "__main__":
    main()
