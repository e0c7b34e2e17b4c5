"""BERT pretraining: masked language modeling and sentence-order prediction."""

from collections.abc import Sequence

from torch import Tensor

from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.pretraining.bert_samples import create_bert_samples
from megatron_ext.data.samples import Sample
from megatron_ext.models import BertModel
from megatron_ext.parallel import Stage
from megatron_ext.training.task import Datasets, Job, ProviderTask


def dataset_provider(job: Job) -> Datasets:
    """Return the masked-LM training, validation and test samples of `job.corpus`."""
    return create_bert_samples(
        job.required_corpus(),
        job.settings.data,
        seq_length=job.settings.batch.seq_length,
        seed=job.settings.batch.seed,
        sentence_order=not job.model.bert_no_binary_head,
    )


def model_provider(job: Job, stage: Stage) -> BertModel:
    """Build one pipeline stage of a BERT model."""
    return BertModel(job.model, stage)


def get_batch(job: Job, samples: Sequence[Sample]) -> BertBatch:
    """Pack samples so that the last block computes only the rows that the losses read."""
    sentence_order = not job.model.bert_no_binary_head
    return pack_bert_batch(
        samples, job.packer, sentence_order=sentence_order, scored_rows_only=True
    )


def forward_step(
    job: Job, model: BertModel, batch: BertBatch, received: Tensor | None
) -> Tensor | dict[str, Tensor]:
    """Return the next stage's input or, on the last stage, the summed losses."""
    hidden = model(batch, received)
    return model.losses(hidden, batch) if model.stage.is_last else hidden


TASK = ProviderTask(dataset_provider, model_provider, get_batch, forward_step, replayable=True)
