"""The `transformers` side of tasks.py: padded batches that are grouped by length."""

import math
from functools import partial

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import LengthGroupedSampler

HEADS = {
    "entities": transformers.AutoModelForTokenClassification,
    "multi-label": transformers.AutoModelForSequenceClassification,
    "qa": transformers.AutoModelForQuestionAnswering,
}
TARGET_KEYS = {"entities": "tags", "multi-label": "labels"}
PREDICTION_BATCH_SIZE = 16
WINDOW_OVERLAP = 128
MAX_ANSWER_LENGTH = 30


def encode_records(task, tokenizer, records, max_length):
    """Return a (record index, encoding) pair for each sample."""
    options = {"truncation": True, "max_length": max_length}
    if task == "qa":
        options |= {"truncation": "only_second", "stride": WINDOW_OVERLAP}
        columns = ([record[key] for record in records] for key in ("question", "context"))
        batch = tokenizer(*columns, return_overflowing_tokens=True, **options)
        return list(zip(batch["overflow_to_sample_mapping"], batch.encodings, strict=True))
    key = "tokens" if task == "entities" else "text"
    texts = [record[key] for record in records]
    return list(
        enumerate(tokenizer(texts, is_split_into_words=key == "tokens", **options).encodings)
    )


def find_first_tokens(encoding):
    """Map each word's index to the position of its first token."""
    pairs = reversed(list(enumerate(encoding.word_ids)))
    return {word: position for position, word in pairs if word is not None}


def create_target(task, record, encoding, labels):
    if task == "multi-label":
        return torch.tensor([float(label in record["labels"]) for label in labels])
    if task == "entities":
        target = [-100] * len(encoding)
        for word, position in find_first_tokens(encoding).items():
            target[position] = labels.index(record["tags"][word])
        return torch.tensor(target)
    start = record["answer_start"]
    span = [encoding.char_to_token(c, 1) for c in (start, start + len(record["answer"]) - 1)]
    return torch.tensor([0, 0] if None in span else span)


def pad_inputs(tokenizer, encodings):
    fields = {
        "input_ids": ("ids", tokenizer.pad_token_id),
        "token_type_ids": ("type_ids", 0),
        "attention_mask": ("attention_mask", 0),
    }
    return {
        name: pad_sequence([torch.tensor(getattr(e, field)) for e in encodings], True, padding)
        for name, (field, padding) in fields.items()
        if name in tokenizer.model_input_names
    }


def train_baseline(options, records, max_length):
    """Train as `Trainer` does with length grouping. Return a function from records to rows."""
    task = options.task
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(options.seed)
    labels = sorted({label for r in records for label in r.get(TARGET_KEYS.get(task), ())})
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        options.model, add_prefix_space=task == "entities"
    )
    model = HEADS[task].from_pretrained(options.model, num_labels=len(labels) or 2).train()
    samples = encode_records(task, tokenizer, records, max_length)
    targets = [create_target(task, records[index], encoding, labels) for index, encoding in samples]
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, options.lr, fused=True)
    step_count = options.epochs * math.ceil(len(samples) / options.batch_size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, step_count // 10, step_count)
    sampler = LengthGroupedSampler(options.batch_size, lengths=[len(e) for _, e in samples])
    for _ in range(options.epochs):
        for indices in torch.utils.data.BatchSampler(sampler, options.batch_size, False):
            inputs = pad_inputs(tokenizer, [samples[index][1] for index in indices])
            padded = pad_sequence([targets[index] for index in indices], True, -100)
            if task == "qa":
                inputs |= {"start_positions": padded[:, 0], "end_positions": padded[:, 1]}
            else:
                inputs["labels"] = padded
            model(**inputs).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return partial(predict_rows, task, model.eval(), tokenizer, labels, max_length)


@torch.inference_mode()
def predict_rows(task, model, tokenizer, labels, max_length, records):
    samples = sorted(encode_records(task, tokenizer, records, max_length), key=lambda s: len(s[1]))
    rows = [{"logit": -math.inf} for _ in records]
    for start in range(0, len(samples), PREDICTION_BATCH_SIZE):
        indices, encodings = zip(*samples[start : start + PREDICTION_BATCH_SIZE], strict=True)
        outputs = model(**pad_inputs(tokenizer, encodings))
        all_logits = torch.stack(outputs[:2], 1) if task == "qa" else outputs.logits
        for index, encoding, logits in zip(indices, encodings, all_logits, strict=True):
            if task == "qa":
                row = decode_answer(records[index]["context"], encoding, logits)
                rows[index] = max(rows[index], row, key=lambda row: row["logit"])
            elif task == "entities":
                best = logits.argmax(1).tolist()
                tags = {word: labels[best[i]] for word, i in find_first_tokens(encoding).items()}
                word_count = len(records[index]["tokens"])
                rows[index] = {"tags": [tags.get(word, "O") for word in range(word_count)]}
            else:
                rows[index] = {"labels": [labels[i] for i in (logits > 0).nonzero()[:, 0].tolist()]}
    return rows


def decode_answer(context, encoding, logits):
    positions = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
    starts, ends = logits[:, positions]
    totals = starts[:, None] + ends
    is_allowed = torch.ones_like(totals, dtype=torch.bool).triu().tril(MAX_ANSWER_LENGTH - 1)
    logit, best = totals.masked_fill(~is_allowed, -math.inf).flatten().max(0)
    first, last = (encoding.offsets[positions[i]] for i in divmod(best.item(), len(positions)))
    return {"answer": context[first[0] : last[1]], "logit": logit.item()}
