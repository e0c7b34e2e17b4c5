"""Baseline scripts for commands.py: `command_peers.py FUNCTION ARGUMENTS...`.

Each function is the equivalent of one command, written with standard libraries. It imports only
its own dependencies, minimizes padding, and writes the same outputs as the command.
"""

import itertools
import json
import pickle
import random
import struct
import sys
from pathlib import Path

BATCH_TOKENS = 1024  # including padding; larger batches are no faster on a CPU


def read_records(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def read_field(path, key="text"):
    return [record[key] for record in read_records(path)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def group_by_length(lengths):
    """Yield the indices of batches whose samples have similar `lengths`."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        max_length = lengths[order[0]]
        candidates = order[: BATCH_TOKENS // max_length]
        indices = [index for index in candidates if lengths[index] + 16 > 0.7 * max_length]
        order = order[len(indices) :]
        yield indices


def iterate_batches(tokenizer, *columns, max_length=512):
    """Yield (text indices, padded tensors) for one list of texts, or two lists for pairs."""
    encoded = tokenizer(*columns, truncation=True, max_length=max_length)
    for indices in group_by_length(list(map(len, encoded["input_ids"]))):
        rows = {name: [values[index] for index in indices] for name, values in encoded.items()}
        yield indices, tokenizer.pad(rows, return_tensors="pt")


def quantize_to_int8(model):
    import torch

    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)


def preprocess_data(model_name, path, prefix):
    """Write Megatron's .bin and .idx with `tokenizers`, on all cores and without torch."""
    import numpy as np
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(model_name)
    lengths = []
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with open(path, encoding="utf-8") as input_file, open(f"{prefix}.bin", "wb") as token_file:
        while texts := [json.loads(line)["text"] for line in itertools.islice(input_file, 1000)]:
            rows = [row.ids for row in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
            np.fromiter(itertools.chain.from_iterable(rows), np.uint16).tofile(token_file)
            lengths += map(len, rows)
    text_count = len(lengths)
    sizes = np.array(lengths, np.int32)
    with open(f"{prefix}.idx", "wb") as index_file:
        index_file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, text_count, text_count + 1))
        for array in (sizes, 2 * (sizes.cumsum(dtype=np.int64) - sizes), np.arange(text_count + 1)):
            array.tofile(index_file)


def pretrain_model(case_path, output):
    """Train on the model config and per-step samples that are pickled in `case_path`."""
    import peers
    import torch

    config, steps = pickle.loads(Path(case_path).read_bytes())
    model = (peers.TransformersGlm if config.decoder_num_layers else peers.TransformersBert)(config)
    optimizer = peers.MixedPrecisionAdamW(model.train(), 1e-4)
    no_masks = {"masked_positions": [], "masked_labels": []}
    for samples in steps:
        batch = peers.create_padded_batch([no_masks | sample for sample in samples])
        losses = model(*batch)
        # Span corruption has no masked tokens, and only the decoder's loss.
        (losses[1] if config.no_lm_head else sum(losses)).backward()
        optimizer.step()
    torch.save([model.state_dict(), optimizer.optimizer.state_dict()], output)


def load_model(model_name):
    from transformers import AutoModel, AutoTokenizer

    return AutoModel.from_pretrained(model_name), AutoTokenizer.from_pretrained(model_name)


def convert_model(model_name, output):
    for component in load_model(model_name):
        component.save_pretrained(output)


def _finetune_one_epoch(model, tokenizer, samples, batch_size, compute_losses, output):
    """Train and save. `compute_losses` yields the summed loss of each micro-batch of a batch."""
    import peers
    import torch

    optimizer = peers.MixedPrecisionAdamW(model.train(), 1e-4)
    random.Random(0).shuffle(samples)
    for batch in itertools.batched(samples, batch_size, strict=False):
        for loss in compute_losses(batch):
            (loss / len(batch)).backward()
        optimizer.step()
    model.eval().save_pretrained(output)
    tokenizer.save_pretrained(output)
    torch.save(optimizer.optimizer.state_dict(), f"{output}/optimizer.pt")


def finetune_classifier(model_name, train_path, validation_path, output, target):
    """`target` is "label", "labels" for multi-label records, or "binary" for a reranker's pairs."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    keys = ["start", "text"] if target == "binary" else ["text"]
    label_count, get_target = {
        "label": (2, lambda record: record["label"]),
        "labels": (3, lambda record: [float(name in record["labels"]) for name in "abc"]),
        "binary": (1, lambda record: [float(record["label"])]),
    }[target]
    functional = torch.nn.functional
    is_exclusive = target == "label"
    loss = functional.cross_entropy if is_exclusive else functional.binary_cross_entropy_with_logits
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=label_count)

    def compute_losses(records):
        columns = ([record[key] for record in records] for key in keys)
        targets = torch.tensor(list(map(get_target, records)))
        for indices, inputs in iterate_batches(tokenizer, *columns):
            yield loss(model(**inputs).logits, targets[indices], reduction="sum")

    _finetune_one_epoch(model, tokenizer, read_records(train_path), 32, compute_losses, output)
    with torch.inference_mode():
        print(sum(compute_losses(read_records(validation_path))))


def finetune_span_task(model_name, train_path, validation_path, output, task):
    """`task` is "entities" or "qa"."""
    import tasks_peer
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoTokenizer

    tags = ["O", "B-NAME"]
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = tasks_peer.HEADS[task].from_pretrained(model_name)
    records = read_records(train_path)
    samples = [
        (encoding, tasks_peer.create_target(task, records[index], encoding, tags))
        for index, encoding in tasks_peer.encode_records(task, tokenizer, records, 512)
    ]

    def compute_losses(batch):
        for indices in group_by_length([len(encoding) for encoding, _ in batch]):
            inputs = tasks_peer.pad_inputs(tokenizer, [batch[index][0] for index in indices])
            targets = pad_sequence([batch[index][1] for index in indices], True, -100)
            if task == "qa":
                inputs |= {"start_positions": targets[:, 0], "end_positions": targets[:, 1]}
            else:
                inputs["labels"] = targets
            yield model(**inputs).loss * len(indices)

    _finetune_one_epoch(model, tokenizer, samples, 16, compute_losses, output)
    rows = tasks_peer.predict_rows(task, model, tokenizer, tags, 512, read_records(validation_path))
    write_rows(f"{output}/predictions.jsonl", rows)


def finetune_embedder(model_name, train_path, validation_path, output):
    """Train with the in-batch loss, without the padding of sentence-transformers' trainer."""
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(model_name)

    def embed_field(records, key):
        texts = [record[key] for record in records]
        batches = list(iterate_batches(model.tokenizer, texts, max_length=model.max_seq_length))
        vectors = torch.cat([model(dict(inputs))["sentence_embedding"] for _, inputs in batches])
        order = torch.tensor([index for indices, _ in batches for index in indices])
        return vectors[order.argsort()]

    def compute_losses(records):
        scores = embed_field(records, "start") @ embed_field(records, "text").T / 0.05
        yield torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)), reduction="sum")

    records = read_records(train_path)
    _finetune_one_epoch(model, model.tokenizer, records, 64, compute_losses, output)
    with torch.inference_mode():
        print(sum(compute_losses(read_records(validation_path))))


def _run_beam_search(model, tokenizer, texts, new_tokens):
    length_options = dict.fromkeys(["min_new_tokens", "max_new_tokens"], int(new_tokens))
    generated = {}
    for indices, inputs in iterate_batches(tokenizer, texts):
        rows = model.generate(**inputs, num_beams=5, **length_options)
        generated |= zip(
            indices, tokenizer.batch_decode(rows, skip_special_tokens=True), strict=True
        )
    return [generated[index] for index in range(len(texts))]


def _load_seq2seq(model_name):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    return AutoModelForSeq2SeqLM.from_pretrained(model_name), AutoTokenizer.from_pretrained(
        model_name
    )


def generate_texts(model_name, path, new_tokens, output):
    write_rows(output, _run_beam_search(*_load_seq2seq(model_name), read_field(path), new_tokens))


def finetune_seq2seq(model_name, train_path, validation_path, new_tokens, output):
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import corpus_bleu

    model, tokenizer = _load_seq2seq(model_name)

    def compute_losses(records):
        for indices, inputs in iterate_batches(tokenizer, [record["text"] for record in records]):
            targets = [records[index]["start"] for index in indices]
            padded = tokenizer(targets, padding=True, return_tensors="pt")
            labels = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
            yield model(**inputs, labels=labels, use_cache=False).loss * len(indices)

    _finetune_one_epoch(model, tokenizer, read_records(train_path), 16, compute_losses, output)
    generated = _run_beam_search(model, tokenizer, read_field(validation_path), new_tokens)
    expected = read_field(validation_path, "start")
    print(
        corpus_bleu(generated, [expected]),
        *map(RougeScorer(["rougeL"]).score, expected, generated, strict=True),
    )


def fill_masks(model_name, path, output):
    """Apply the head only to the mask tokens, unlike the `fill-mask` pipeline."""
    import torch
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForMaskedLM.from_pretrained(model_name)
    rows = {}
    with torch.inference_mode():
        for indices, inputs in iterate_batches(tokenizer, read_field(path, "masked")):
            is_mask = inputs["input_ids"] == tokenizer.mask_token_id
            logits = model.cls(model.bert(**inputs).last_hidden_state[is_mask])
            for index, scores, ids in zip(indices, *logits.softmax(1).topk(5), strict=True):
                rows[index] = [tokenizer.convert_ids_to_tokens(ids), scores.tolist()]
    write_rows(output, (rows[index] for index in sorted(rows)))


def embed_texts(model_name, path, output, precision="fp32"):
    import numpy as np
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(model_name)
    model = quantize_to_int8(model) if precision == "int8" else model
    np.save(output, model.encode(read_field(path), batch_size=8))


def search_vectors(model_name, vectors_path, path, output):
    import numpy as np
    import torch
    from sentence_transformers import SentenceTransformer, util

    queries = SentenceTransformer(model_name).encode(read_field(path, "start"), batch_size=64)
    vectors = torch.nn.functional.normalize(torch.from_numpy(np.load(vectors_path)))
    write_rows(output, util.semantic_search(queries, vectors, score_function=util.dot_score))


def run_inference(model_name, path, output, precision="fp32"):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(model_name)
    model = quantize_to_int8(model) if precision == "int8" else model
    logits = {}
    with torch.inference_mode():
        for indices, inputs in iterate_batches(
            AutoTokenizer.from_pretrained(model_name), read_field(path)
        ):
            logits |= zip(indices, model(**inputs).logits.tolist(), strict=True)
    write_rows(output, ({"logits": logits[index]} for index in sorted(logits)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
