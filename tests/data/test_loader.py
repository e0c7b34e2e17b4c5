"""The data loader's wait for its workers is bounded."""

import time

import pytest

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.base.training_config import BatchConfig
from megatron_ext.data.loader import StepLoader
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.utils.errors import UserError


class StalledSamples:
    def lengths(self, _indices):
        time.sleep(3)


def test_stalled_worker_causes_a_timeout():
    mesh = Mesh(ParallelConfig(device="cpu", distributed_timeout_minutes=0.01))
    config = BatchConfig(micro_batch_size=1, seq_length=8, train_iters=1, num_workers=1)
    loader = StepLoader(StalledSamples(), None, config, mesh)
    with pytest.raises(UserError, match="a worker has stalled"):
        next(loader.iterate_steps([(0, range(1))]))
