"""Checks convergence: `learning.py CHECK FLAGS...`, where FLAGS are training command flags.

bert       validation loss against the corpus's unigram entropy, and against a `transformers` model
           trained from the same weights on the same batches
glm        both token losses against that entropy, and the decoder loss with mismatched sources
precision  the mean loss of the last 50 steps, in bf16 against fp32
"""

import argparse
import statistics
import tempfile
from itertools import chain

import numpy as np
import torch
from harness import capture_stdout, run_with_metrics
from peers import create_padded_batch

from megatron_ext.cli.main import main
from megatron_ext.cli.pretrain import parse_pretraining_flags, run_pretraining
from megatron_ext.tasks import bert, glm
from megatron_ext.training.trainer import create_loader


def run_training(task, flags):
    """Train `task`, and return the trainer and its metrics rows."""

    def run_argv(argv):
        run_config = parse_pretraining_flags("learning.py", argv, encoder_decoder=task is glm.TASK)
        return run_pretraining(task, run_config)

    return run_with_metrics(run_argv, flags)


def compute_unigram_entropy(job):
    """Return the unigram entropy of the entire corpus, in nats."""
    counts = np.zeros(job.model.vocab_size)
    sources = [source for split in job.corpus.splits for source in split or ()]
    for document_range in chain.from_iterable(source.ranges for source in sources):
        first, stop = (
            document_range.corpus.get_sentence_start(
                document_range.corpus.first_sentences[document]
            )
            for document in (document_range.first, document_range.stop)
        )
        counts += np.bincount(document_range.corpus.tokens[first:stop], minlength=len(counts))
    probabilities = counts[counts > 0] / counts.sum()
    return -(probabilities * np.log(probabilities)).sum()


def train_transformers(trainer, flags):
    """Repeat the run with `transformers`, and return its validation LM loss by iteration."""
    from transformers import MegatronBertForPreTraining

    with tempfile.TemporaryDirectory() as directory:
        no_update_flags = ["--exit-interval=1", "--lr=0", "--min-lr=0", f"--save={directory}/run"]
        run_training(bert.TASK, [*flags, *no_update_flags])
        main(
            [
                "convert-checkpoint",
                f"--load={directory}/run",
                f"--save={directory}/out",
                "--to=huggingface",
            ]
        )
        model = MegatronBertForPreTraining.from_pretrained(f"{directory}/out").to(
            trainer.mesh.device
        )
    settings = trainer.job.settings
    batch_size = trainer.sizes.final_size
    training, validation, _ = bert.dataset_provider(trainer.job)

    def run_forward(samples, step):
        batch = create_padded_batch(
            samples.take(np.arange(step * batch_size, (step + 1) * batch_size))
        )
        tokens, types, attention_mask, labels, order_labels = (
            tensor.to(model.device) for tensor in batch
        )
        return model(
            tokens, attention_mask, types, labels=labels, next_sentence_label=order_labels
        ), labels

    config = settings.optimizer
    validation_losses = {}
    param_groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == is_decayed],
            "weight_decay": config.weight_decay * is_decayed,
        }
        for is_decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(
        param_groups, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps
    )
    for step in range(trainer.progress.iteration):
        for group in param_groups:
            group["lr"] = trainer.schedule.get_learning_rate(step * batch_size)
        model.train().zero_grad()
        run_forward(training, step)[0].loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad)
        optimizer.step()
        if (step + 1) % settings.logging.eval_interval == 0:
            model.eval()
            losses = []
            for index in range(settings.logging.eval_iters):
                with torch.no_grad():
                    output, labels = run_forward(validation, index)
                logits = output.prediction_logits[labels >= 0]
                losses += [
                    torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="none")
                ]
            validation_losses[step + 1] = torch.cat(losses).mean().item()
    return validation_losses


def check_bert(flags):
    trainer, rows = run_training(bert.TASK, flags)
    baseline_losses = train_transformers(trainer, flags)
    print(f"\nunigram entropy {compute_unigram_entropy(trainer.job):.3f}")
    print("iteration  megatron_ext  transformers")
    for row in rows:
        if row["split"] == "valid" and row["iteration"] in baseline_losses:
            iteration = row["iteration"]
            print(f"{iteration:>9}  {row['lm_loss']:>12.3f}  {baseline_losses[iteration]:>12.3f}")


class MismatchedSourceSamples:
    """Pairs each sample's decoder target with the next sample's encoder input."""

    def __init__(self, samples):
        self.samples = samples

    def lengths(self, indices):
        return np.array(
            [len(sample["tokens"]) + len(sample["decoder_tokens"]) for sample in self.take(indices)]
        )

    def take(self, indices):
        pairs = zip(self.samples.take(indices + 1), self.samples.take(indices), strict=True)
        return [
            {
                **source_sample,
                **{key: target_sample[key] for key in target_sample if key.startswith("decoder")},
            }
            for source_sample, target_sample in pairs
        ]


def check_glm(flags):
    trainer, rows = run_training(glm.TASK, flags)
    last_row = [row for row in rows if row["split"] == "valid"][-1]
    batch_size = trainer.sizes.final_size
    batch_count = trainer.job.settings.logging.eval_iters
    loader = create_loader(trainer, MismatchedSourceSamples(glm.dataset_provider(trainer.job)[1]))
    mismatched_losses = trainer.compute_losses(
        loader[0, range(index * batch_size, (index + 1) * batch_size)]
        for index in range(batch_count)
    )
    print(
        f"\nunigram entropy {compute_unigram_entropy(trainer.job):.3f}; "
        f"masked LM {last_row['lm_loss']:.3f}; decoder {last_row['decoder_loss']:.3f}, "
        f"and {mismatched_losses['decoder_loss']:.3f} with mismatched sources"
    )


def check_precision(flags):
    def compute_final_loss(*precision):
        with capture_stdout():
            rows = run_training(bert.TASK, [*flags, *precision, "--log-interval=10"])[1]
        return statistics.mean([row["loss"] for row in rows if row["split"] == "train"][-5:])

    bf16_loss = compute_final_loss("--bf16")
    fp32_loss = compute_final_loss()
    difference = abs(bf16_loss / fp32_loss - 1)
    print(f"bf16 {bf16_loss:.4f}, fp32 {fp32_loss:.4f}: relative difference {difference:.2%}")


if __name__ == "__main__":
    checks = {"bert": check_bert, "glm": check_glm, "precision": check_precision}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("check", choices=checks)
    options, other_flags = parser.parse_known_args()
    checks[options.check](other_flags)
