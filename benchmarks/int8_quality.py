"""Measures what --int8 changes in embeddings, retrieval and classification.

python benchmarks/int8_quality.py --questions xquad_questions.jsonl --sentences dev.tsv

--questions has the fields `question` and `context`, and each question searches all contexts.
--sentences has the columns `sentence` and `label`, whose values are the classifier's label indices.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from megatron_ext import load_predictor
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.embedding import BertEmbedder, EmbedderConfig

PRECISIONS = {"fp32": False, "int8": True}


def read_columns(path: Path, keys: list[str]) -> list[tuple[str, ...]]:
    return list(zip(*(record.values for record in RecordReader(path, keys)), strict=True))


def compare_retrieval(model: str, path: Path) -> None:
    questions, contexts = read_columns(path, ["question", "context"])
    passages, relevant_indices = np.unique(contexts, return_inverse=True)
    vectors = {}
    for precision, int8 in PRECISIONS.items():
        config = EmbedderConfig(load=model, normalize=True, int8=int8)
        embedder = BertEmbedder(config, ParallelConfig(device="cpu"))
        vectors[precision] = torch.from_numpy(
            embedder.embed_text_dataset([*questions, *passages.tolist()])
        )
        scores = vectors[precision][: len(questions)] @ vectors[precision][len(questions) :].T
        is_relevant = scores.topk(10).indices.numpy() == relevant_indices[:, None]
        print(
            f"{model}, {precision}: recall at 1 {is_relevant[:, 0].mean():.2%}, "
            f"at 10 {is_relevant.any(1).mean():.2%}"
        )
    cosines = torch.cosine_similarity(*vectors.values())
    print(f"Cosine similarity to fp32: mean {cosines.mean():.4f}, min {cosines.min():.4f}")


def compare_classification(model: str, path: Path) -> None:
    sentences, labels = read_columns(path, ["sentence", "label"])
    predictions = {}
    for precision, int8 in PRECISIONS.items():
        rows = load_predictor(model, device="cpu", int8=int8).predict(sentences)
        predictions[precision] = np.array([np.argmax(row["logits"]) for row in rows])
        accuracy = np.mean(predictions[precision] == np.array(labels, dtype=int))
        print(f"{model}, {precision}: accuracy {accuracy:.2%}")
    changed_count = np.count_nonzero(predictions["fp32"] != predictions["int8"])
    print(f"{changed_count} of {len(labels)} predictions differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path)
    parser.add_argument("--sentences", type=Path)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    options = parser.parse_args()
    if not (options.questions or options.sentences):
        parser.error("Pass --questions, --sentences or both.")
    if options.questions:
        compare_retrieval(options.embedder, options.questions)
    if options.sentences:
        compare_classification(options.classifier, options.sentences)


if __name__ == "__main__":
    main()
