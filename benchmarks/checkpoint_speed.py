"""Measures how long a checkpoint save blocks training, and the peak memory of loading a model.

    python benchmarks/checkpoint_speed.py stall
    python benchmarks/checkpoint_speed.py memory
    torchrun --nproc_per_node 2 benchmarks/checkpoint_speed.py memory --tensor-model-parallel-size 2

Both use --model, BERT-base by default. `memory` requires Linux.
"""

import argparse
import statistics
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import read_memory_status, time_call, write_text_records

from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import get_local_storage
from megatron_ext.tasks import bert
from megatron_ext.training.startup import set_up_training
from megatron_ext.training.trainer import create_loader


def measure_save_stall(options: Namespace, directory: Path) -> None:
    text = "The ferry left at dawn. By noon the islands were gone. " * 20
    write_text_records(directory / "text.jsonl", 8 * [text])
    argv = [
        f"--pretrained-checkpoint={options.model}",
        f"--train-data-path={directory}/text.jsonl",
        f"--data-cache-path={directory}",
        f"--save={directory}/run",
        "--keep-last=1",
        "--seq-length=128",
        "--micro-batch-size=2",
        "--train-iters=99",
        "--lr=1e-5",
    ]
    run_config = parse_pretraining_flags("checkpoint_speed.py", argv)
    trainer, (samples, _, _), checkpoints = set_up_training(bert.TASK, run_config)
    batches = create_loader(trainer, samples)[1, range(2)]
    state = [weight.values for weight in trainer.weights.all]
    state += [tensor for _, tensor in trainer.optimizer.named_state()]
    trainer.run_step(batches)
    rounds = []
    for _ in range(options.rounds):
        times = {"step": time_call(trainer.run_step, batches)[0]}
        times["save stall"] = time_call(checkpoints.start_save, trainer)[0]
        times["step during the write"] = time_call(trainer.run_step, batches)[0]
        times["remaining write time"] = time_call(checkpoints.wait_for_save)[0]
        times["torch.save"] = time_call(torch.save, state, directory / "state.pt")[0]
        (directory / "state.pt").unlink()
        rounds.append(times)
    print(f"{sum(tensor.nbytes for tensor in state) / 1e9:.2f} GB. Seconds in each round:")
    for name in rounds[0]:
        print(f"{name:<26}" + "".join(f"{times[name]:7.2f}" for times in rounds))
    ratios = [times["save stall"] / times["torch.save"] for times in rounds]
    print(f"stall / torch.save: median {statistics.median(ratios):.2f}, max {max(ratios):.2f}")


def measure_load_memory(options: Namespace) -> None:
    mesh = Mesh(build_config(ParallelConfig, vars(options) | {"device": "cpu"}))
    tokenizer = build_config(TokenizerConfig, vars(options))
    # Open the model once beforehand, to trigger the lazy imports of torch and huggingface_hub.
    (stage,) = mesh.get_stages(1)
    mesh.run_rank_zero_first(lambda: open_model(options.model, tokenizer)).build_on_meta(stage)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak RSS
    initial_bytes = read_memory_status("VmRSS")
    elapsed, model = time_call(lambda: open_model(options.model, tokenizer).build(stage))
    peak_bytes = read_memory_status("VmHWM") - initial_bytes
    weight_bytes = sum(get_local_storage(parameter).nbytes for parameter in model.parameters())
    print(
        f"rank {mesh.rank}: {weight_bytes / 1e6:.0f} MB of weights, peak {peak_bytes / 1e6:.0f} MB "
        f"({peak_bytes / weight_bytes:.2f}x), {elapsed:.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["stall", "memory"])
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--tokenizer-model", help="Tokenizer to use with a Megatron-LM checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--directory", help="Directory on the disk to measure (default: the temporary directory)"
    )
    parser.add_argument("--tensor-model-parallel-size", type=int, default=1)
    parser.add_argument("--pipeline-model-parallel-size", type=int, default=1)
    options = parser.parse_args()
    if options.measure == "memory":
        measure_load_memory(options)
    else:
        with TemporaryDirectory(dir=options.directory) as directory:
            measure_save_stall(options, Path(directory))
