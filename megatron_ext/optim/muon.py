"""Muon (Jordan et al. 2024) for the matrices of transformer blocks, and AdamW for the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.base.training_config import MuonConfig, OptimizerConfig
from megatron_ext.models.block import Block
from megatron_ext.ops.copies import to_device, to_host
from megatron_ext.optim.adamw import AdamW
from megatron_ext.optim.matrix_owners import GroupLayout, MatrixSharding, apply_on_owners
from megatron_ext.optim.optimizer import Optimizer, ParameterShard
from megatron_ext.optim.orthogonalization import FusedLayout, compute_updates
from megatron_ext.parallel.shards import get_sharded_dim
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_MOMENTUM = "momentum"  # the state's name in checkpoints
# The number of elements that one rank orthogonalizes at a time. It bounds the temporary memory.
_MAX_ROUND_ELEMENTS = 2**25


@dataclass(frozen=True)
class _Round:
    """Parameters that are updated together."""

    shards: list[ParameterShard]
    momenta: list[Tensor]
    fused_layouts: list[FusedLayout]
    group_layouts: list[GroupLayout]


class Muon(Optimizer):
    """Muon whose update is independent of the layout, and needs no host synchronization.

    `shards` and `state` cover the blocks' matrices. An `AdamW` with the same learning rate
    updates all other parameters.
    """

    state_names = (_MOMENTUM,)

    def __init__(
        self,
        shards: Sequence[ParameterShard],
        config: OptimizerConfig,
        options: MuonConfig,
        device: torch.device,
    ) -> None:
        matrices = [shard for shard in shards if _is_block_matrix(shard)]
        if shards and not matrices and shards[0].model.stage.count == 1:
            # This is not an error, because --demo and --recipe select Muon for any model.
            logger.warning(
                "Muon updates the matrices of megatron_ext.models.block.Block modules, and this "
                "model trains none. AdamW updates all of its parameters."
            )
        # Equal shapes become adjacent, which balances the owners' work and fills their batches.
        matrices.sort(key=lambda shard: (shard.main_param.numel(), shard.main_param.shape))
        super().__init__(matrices, config, options, device)
        others = [shard for shard in shards if not _is_block_matrix(shard)]
        self._adamw = AdamW(others, config, None, device)
        self._adamw.step_count = self.step_count
        self._device = device
        # bf16 would amplify the rounding differences between layouts in an fp32 run, and most
        # CPUs multiply it more slowly than fp32.
        is_half_precision = any(shard.compute_dtype != torch.float32 for shard in shards)
        uses_bf16 = is_half_precision and device.type == "cuda"
        self._dtype = torch.bfloat16 if uses_bf16 else torch.float32
        self._rounds = [self._create_round(indices) for indices in _partition_rounds(matrices)]

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().named_state()
        yield from self._adamw.named_state()

    def update_shards(self, learning_rate: float, grad_divisor: Tensor, found_inf: Tensor) -> None:
        self._adamw.update_shards(learning_rate, grad_divisor, found_inf)
        for current_round in self._rounds:
            directions = self._update_momenta(current_round, grad_divisor, found_inf)
            updates = self._orthogonalize_directions(current_round, directions)
            values = [shard.values for shard in current_round.shards]
            # Without momentum, SGD's weight decay is decoupled.
            _run_fused_sgd(values, updates, learning_rate, found_inf, self.config.weight_decay)

    def _update_momenta(
        self, current_round: _Round, grad_divisor: Tensor, found_inf: Tensor
    ) -> list[Tensor]:
        """Add the gradients to the momenta, and return the directions: zeros in a skipped step."""
        sizes = [momentum.numel() for momentum in current_round.momenta]
        parts = current_round.momenta[0].new_zeros(sum(sizes)).split(sizes)
        directions = [
            part.view_as(momentum)
            for part, momentum in zip(parts, current_round.momenta, strict=True)
        ]
        grads = self._move_to_state_device([shard.grad for shard in current_round.shards])
        # At a learning rate of -1, SGD adds its direction to the zeros.
        _run_fused_sgd(
            directions,
            grads,
            -1.0,
            found_inf,
            momenta=current_round.momenta,
            options=self.options,
            grad_divisor=grad_divisor,
        )
        return directions

    def _orthogonalize_directions(
        self, current_round: _Round, directions: list[Tensor]
    ) -> list[Tensor]:
        def compute_owned_updates(matrices: list[Tensor], indices: range) -> list[Tensor]:
            layouts = [current_round.fused_layouts[index] for index in indices]
            return compute_updates(matrices, layouts, self.options, self._dtype)

        if self.config.optimizer_cpu_offload:
            directions = to_device(directions, self._device)
        updates = apply_on_owners(
            compute_owned_updates, directions, current_round.group_layouts, self._dtype
        )
        return self._move_to_state_device([update.float() for update in updates])

    def _move_to_state_device(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self.config.optimizer_cpu_offload:
            return tensors
        pending_copies = [to_host(tensor) for tensor in tensors]
        return [wait_for_copy() for wait_for_copy in pending_copies]

    def _create_round(self, indices: range) -> _Round:
        shards = [self.shards[index] for index in indices]
        return _Round(
            shards,
            [self.get_local_state(index)[_MOMENTUM] for index in indices],
            [_get_fused_layout(shard, self.options) for shard in shards],
            _create_group_layouts(shards),
        )


def _is_block_matrix(shard: ParameterShard) -> bool:
    path = shard.name.split(".")
    return shard.main_param.ndim == 2 and any(
        isinstance(shard.model.get_submodule(".".join(path[:length])), Block)
        for length in range(1, len(path))
    )


def _get_fused_layout(shard: ParameterShard, options: MuonConfig) -> FusedLayout:
    config = shard.model.config
    if shard.name.endswith(".mlp_up.weight") and config.gated_mlp:
        return FusedLayout(2)
    if shard.name.endswith(".qkv.weight") and not options.muon_no_split_qkv:
        return FusedLayout(3, config.head_size)
    if shard.name.endswith(".cross_key_value.weight") and not options.muon_no_split_qkv:
        return FusedLayout(2, config.head_size)
    return FusedLayout()


def _partition_rounds(matrices: Sequence[ParameterShard]) -> Iterator[range]:
    """Yield each round's indices into `matrices`, which are in ascending order of size."""
    if not matrices:
        return
    mesh = matrices[0].mesh
    owner_count = mesh.data_size * mesh.tensor.size
    start = 0
    element_count = 0
    for index in range(0, len(matrices), owner_count):
        size = matrices[index : index + owner_count][-1].main_param.numel()
        if element_count and element_count + size > _MAX_ROUND_ELEMENTS:
            yield range(start, index)
            start = index
            element_count = 0
        element_count += size
    yield range(start, len(matrices))


def _create_group_layouts(shards: Sequence[ParameterShard]) -> list[GroupLayout]:
    """Return the data group's layout, then the tensor group's: data ranks shard a tensor shard."""
    mesh = shards[0].mesh
    shapes = [tuple(shard.main_param.shape) for shard in shards]
    layouts: list[GroupLayout] = []
    for name in ("tensor", "data"):
        if group := mesh.groups.get(name):
            shardings = [
                MatrixSharding(shape, get_sharded_dim(shard.main_param, name))
                for shape, shard in zip(shapes, shards, strict=True)
            ]
            layouts.insert(0, GroupLayout(group, shardings))
            shapes = [
                sharding.get_shard_shape(group.rank(), group.size()) for sharding in shardings
            ]
    return layouts


def _run_fused_sgd(
    parameters: list[Tensor],
    grads: list[Tensor],
    learning_rate: float,
    found_inf: Tensor,
    weight_decay: float = 0.0,
    momenta: list[Tensor] | None = None,
    options: MuonConfig | None = None,
    grad_divisor: Tensor | None = None,
) -> None:
    """Run torch's fused SGD kernel, which changes nothing if `found_inf` is 1."""
    indices = [index for index, parameter in enumerate(parameters) if parameter.numel()]
    if not indices:
        return
    momentum = options.muon_momentum if options else 0.0
    torch._fused_sgd_(
        [parameters[index] for index in indices],
        [grads[index] for index in indices],
        [momenta[index] for index in indices] if momenta and momentum else [],
        weight_decay=weight_decay,
        momentum=momentum,
        lr=learning_rate,
        dampening=0.0,
        nesterov=bool(options and options.muon_nesterov),
        maximize=False,
        is_first_step=False,
        grad_scale=grad_divisor,
        found_inf=found_inf,
    )
