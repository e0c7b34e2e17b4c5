"""Initialization of the low-rank projection of `--split-method svd` and `bottleneck`.

One side computes the weights of both sides, and sends the peer's weights to the peer. Singular
vectors and eigenvectors are unique only up to sign, so factors that two machines computed
separately might not match.
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from megatron_ext.checkpoint import ModelSource
from megatron_ext.split.model import SplitBatch, SplitClassifier
from megatron_ext.training.trainer import Trainer
from megatron_ext.transport.channel import Channel

# Sizes of the calibration data, from which a bottleneck's principal components are estimated.
_MAX_CALIBRATION_SAMPLES = 1024
_MAX_CALIBRATION_ROWS = 16_384
_CALIBRATION_BATCH_SIZE = 32

# Tensors by their names within the split block.
BlockWeights = dict[str, Tensor]


def initialize_projection(trainer: Trainer, source: ModelSource, peer: Channel) -> None:
    """Initialize this side's projection weights.

    Both sides must call this function after loading their other weights.
    The server factorizes the matrix for `svd`. The edge, which has the data, fits a `bottleneck`.

    Args:
        trainer: This side's trainer.
        source: The pretrained model, which has no projection.
        peer: The channel to the other side.
    """
    model = trainer.modules[0].model
    cut = trainer.job.model.cut
    assert cut and isinstance(model, SplitClassifier)
    prefix = f"encoder.blocks.{cut.layer - 1}."
    is_edge = model.stage.is_first
    if is_edge == (cut.method == "svd"):
        tensors, names = peer.receive()
        local_weights = dict(zip(names, tensors, strict=True))
    else:
        if is_edge:
            activations = _collect_activations(trainer, model)
            local_weights, peer_weights = _fit_bottleneck(activations, cut.rank)
        else:
            matrix = source.weights[prefix + "mlp_up.weight"].read()
            peer_weights, local_weights = _factorize_matrix(matrix, cut.rank)
        peer.send(*peer_weights.values(), header=list(peer_weights))
    main_params = {weight.name: weight.values for weight in trainer.weights.all}
    for name, value in local_weights.items():
        main_params[prefix + name].detach().copy_(value)
    trainer.weights.copy_main_params_to_model_params()


def _factorize_matrix(matrix: Tensor, rank: int) -> tuple[BlockWeights, BlockWeights]:
    """Return the edge's and the server's factors of the truncated SVD."""
    u, singular_values, vh = torch.linalg.svd(matrix.float(), full_matrices=False)
    edge_weights = {"narrow.0.weight": vh[:rank], "narrow.1.weight": singular_values[:rank].diag()}
    return edge_weights, {"mlp_up.weight": u[:, :rank]}


def _fit_bottleneck(activations: Iterator[Tensor], rank: int) -> tuple[BlockWeights, BlockWeights]:
    """Return the edge's and the server's weights, which keep `rank` principal components."""
    rows = torch.cat(list(activations))
    mean = rows.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(rows.T.cov(correction=0).double())
    variances = eigenvalues[-rank:].float()
    components = eigenvectors[:, -rank:].float()
    # Quantization adds equal noise to every value. The reconstruction error is lowest when each
    # component is divided by the fourth root of its variance, then mixed by a random rotation.
    scales = ((variances + 1e-12) / (variances.mean() + 1e-12)).clamp_min(1e-3) ** -0.25
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(rank, rank, generator=generator)).Q
    down_projection = rotation @ (components * scales).T
    up_projection = (components / scales) @ rotation.T
    return (
        {"narrow.0.weight": down_projection, "narrow.0.bias": -down_projection @ mean},
        {"widen.weight": up_projection, "widen.bias": mean},
    )


@torch.no_grad()
def _collect_activations(trainer: Trainer, model: SplitClassifier) -> Iterator[Tensor]:
    """Yield the bottleneck's inputs, without padding rows, for a random sample of training data."""
    job = trainer.job
    assert job.finetune_spec and job.model.cut
    projection = model.encoder.blocks[str(job.model.cut.layer - 1)].get_submodule("narrow")
    order = torch.randperm(
        len(job.finetune_spec.training), generator=torch.Generator().manual_seed(0)
    )
    captured: list[Tensor] = []
    total_row_count = 0
    model.eval()
    with projection.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
        for indices in order[:_MAX_CALIBRATION_SAMPLES].split(_CALIBRATION_BATCH_SIZE):
            samples = [job.finetune_spec.training[index] for index in indices.tolist()]
            batch = cast(SplitBatch, trainer.task.get_batch(job, samples)).to(trainer.mesh.device)
            model(batch)
            row_count, _ = model.count_boundary_rows(batch)
            yield captured.pop()[:row_count].float().cpu()
            total_row_count += row_count
            if total_row_count >= _MAX_CALIBRATION_ROWS:
                break
    model.train()
