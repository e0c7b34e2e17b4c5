"""Encoder-decoder pretraining: next-token, masked-LM and sentence-order losses."""

from collections.abc import Sequence

from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.glm_batch import pack_glm_batch
from megatron_ext.data.pretraining.glm_samples import create_glm_samples
from megatron_ext.data.samples import Sample
from megatron_ext.models import BertModel, GlmModel
from megatron_ext.parallel import Stage
from megatron_ext.tasks.bert import forward_step
from megatron_ext.training.task import Datasets, Job, ProviderTask

# Fixed cost per layer (weight reads and gradient accumulation), as an equivalent input row count.
_FIXED_ROWS = 128


def dataset_provider(job: Job) -> Datasets:
    """Return the training, validation and test samples of --objective."""
    return create_glm_samples(job.required_corpus(), job.tokenizer, job.settings)


def model_provider(job: Job, stage: Stage) -> GlmModel | BertModel:
    """Build one pipeline stage. Stages are balanced by the expected number of decoder tokens."""
    if not job.model.decoder_num_layers:  # --decoder-loss-weight 0
        return BertModel(job.model, stage)
    objective = job.settings.objective
    batch = job.settings.batch
    assert objective and batch.decoder_seq_length
    typical_ratio = 0.4 if objective.objective == "blank-infilling" else 0.25
    token_ratio = min(typical_ratio, batch.decoder_seq_length / batch.seq_length)
    row_count = batch.micro_batch_size * batch.seq_length
    cost_ratio = (token_ratio * row_count + _FIXED_ROWS) / (row_count + _FIXED_ROWS)
    return GlmModel(job.model, stage, cost_ratio)


def get_batch(job: Job, samples: Sequence[Sample]) -> BertBatch:
    """Pack the encoder's and the decoder's tokens, with the weight of each enabled loss."""
    assert job.settings.objective
    weights = job.settings.objective.loss_weights
    if "decoder_loss" in weights:
        batch: BertBatch = pack_glm_batch(
            samples, job.packer, weights, job.settings.batch.decoder_seq_length
        )
    else:
        batch = pack_bert_batch(samples, job.packer, sentence_order=True, scored_rows_only=True)
        batch.counts = {name: batch.counts[name] for name in weights}
    batch.weights = weights
    return batch


TASK = ProviderTask(dataset_provider, model_provider, get_batch, forward_step, replayable=True)
