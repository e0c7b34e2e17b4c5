"""The classifier task, with one side of a split model in place of the entire model."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.base.finetune_config import ClassifierConfig
from megatron_ext.checkpoint.split_run import EDGE, SERVER
from megatron_ext.data.samples import Sample
from megatron_ext.parallel import Stage
from megatron_ext.split.model import SplitBatch, SplitClassifier
from megatron_ext.tasks.classifier import ClassifierTask
from megatron_ext.training.task import Job


class SideTask(ClassifierTask):
    """The classifier task that builds only the edge's or the server's half of the model.

    Args:
        config: The classifier's flags.
        side: `EDGE` or `SERVER`.
        split_layer: The edge's last block, counted from 1.
    """

    replayable = False

    def __init__(self, config: ClassifierConfig, side: str, split_layer: int) -> None:
        super().__init__(config)
        self._stage_index = (EDGE, SERVER).index(side)
        self._split_layer = split_layer

    def model_provider(self, job: Job, stage: Stage) -> SplitClassifier:
        stage = replace(stage, index=self._stage_index, count=2)
        return SplitClassifier(job.model, stage, self._split_layer)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> SplitBatch:
        lengths = [len(sample["tokens"]) for sample in samples]
        return SplitBatch(**vars(super().get_batch(job, samples)), lengths=lengths)
