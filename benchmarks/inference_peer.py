"""Baseline for inference.py: a `transformers` BERT or ViT as two stages on padded batches.

The stages run in megatron_ext's pipeline, so only the model code differs.
"""

import json
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ext.edge import open_sharded
from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.partition.placement import StagePlacement
from megatron_ext.edge.pipeline import Pipeline
from megatron_ext.ops.device import choose_device
from megatron_ext.transport.channel import Peers


class HalfModel(nn.Module):
    """The first or second half of the model's blocks, with the embeddings or the head."""

    def __init__(self, name: str, takes_text: bool, is_first: bool) -> None:
        from transformers import BertModel, ViTForImageClassification

        super().__init__()
        self.model = (BertModel if takes_text else ViTForImageClassification).from_pretrained(name)
        blocks = next(
            module for module in self.model.modules() if isinstance(module, nn.ModuleList)
        )
        middle = len(blocks) // 2
        self.blocks = blocks[:middle] if is_first else blocks[middle:]
        self.is_first = is_first

    @torch.inference_mode()
    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, *mask = tensors
        base_model = self.model.base_model
        x = base_model.embeddings(x) if self.is_first else x
        for block in self.blocks:
            x = block(x, *(attention_mask[:, None, None] for attention_mask in mask))
        if self.is_first:
            return x, *mask
        return (
            base_model.pooler(x) if mask else self.model.classifier(base_model.layernorm(x[:, 0])),
        )


def run_baseline(
    name: str, path: Path, batch_sizes: list[int]
) -> dict[str, tuple[float, np.ndarray]]:
    """Return the throughput and outputs of each batch size and input order.

    The baseline uses megatron_ext's allocator setting, and writes no output file.
    """
    from transformers import AutoTokenizer

    device = choose_device("cpu")
    takes_text = path.is_file()
    if takes_text:
        tokenizer = AutoTokenizer.from_pretrained(name)
        items = [json.loads(line)["text"] for line in path.read_text().splitlines()]
        orders = {"": range(len(items)), ", sorted by length": np.argsort([*map(len, items)])}
    else:
        model = open_sharded(name)
        items = sorted(path.iterdir())
        orders = {"": range(len(items))}

    def iterate_batches(ordered_items: list, batch_size: int) -> Iterator[MicroBatch]:
        for start in range(0, len(ordered_items), batch_size):
            batch_items = ordered_items[start : start + batch_size]
            if takes_text:
                padded = tokenizer(batch_items, padding=True, truncation=True, return_tensors="pt")
                tensors = padded["input_ids"], padded["attention_mask"].bool()
            else:
                (batch,) = model.batches(batch_items, batch_size)
                tensors = (model.preprocessing.normalize_pixels(batch.tensors[0], torch.float32),)
            yield MicroBatch(tensors=tensors, targets=[None] * len(batch_items))

    def collect_output(_batch: MicroBatch, output: Tensor) -> None:
        outputs.append((time.perf_counter(), output))

    runs = {}
    stages = [StagePlacement(0, 1, 1, 0), StagePlacement(1, 2, 2, 0)]
    outputs = []
    with Peers(device, timedelta(minutes=1)) as peers:
        half_model = HalfModel(name, takes_text, peers.rank == 0)
        settings = [("warm-up", range(2), 1)]
        settings += [("", orders[""], batch_size) for batch_size in batch_sizes]
        settings += [(title, order, 16) for title, order in orders.items() if title]
        for title, order, batch_size in settings:
            pipeline = Pipeline(peers, stages, 0)
            if peers.rank:
                pipeline.run_stage(half_model, device)
                continue
            source = iterate_batches([items[index] for index in order], batch_size)
            flow = pipeline.run_batches(source, collect_output, half_model, device)
            times, batch_outputs = zip(*outputs, strict=True)
            # These runs are short, so the time to fill the pipeline is excluded.
            throughput = max(
                len(order) / flow.seconds, (len(order) - batch_size) / (times[-1] - times[0])
            )
            ordered_outputs = torch.cat(batch_outputs).numpy()[np.argsort(order)]
            runs[f"transformers, batch size {batch_size}{title}"] = throughput, ordered_outputs
            outputs.clear()
    return dict(list(runs.items())[1:])
