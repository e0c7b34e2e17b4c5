#!/bin/bash
# Go from raw text to a pretrained encoder, an entity tagger, an embedder, a search and two exports:
#
#   examples/journey.sh TEXT ENTITIES PAIRS OUTPUT_DIRECTORY [PRETRAINING FLAGS...]
#
#   TEXT      a record file with a `text` field, to pretrain on and to search
#   ENTITIES  a CoNLL file, or records with `tokens` and `tags`
#   PAIRS     records with `query` and `positive`
#
# With the environment variable MODEL, such as sentence-transformers/all-MiniLM-L6-v2, the script
# starts from that model instead of pretraining one. Rerun the command to resume.
set -euo pipefail

if (($# < 4)) || [[ -n ${MODEL:-} && $# -gt 4 ]]; then
    echo "usage: $0 TEXT ENTITIES PAIRS OUTPUT_DIRECTORY [PRETRAINING FLAGS...]" >&2
    echo "       MODEL=NAME $0 TEXT ENTITIES PAIRS OUTPUT_DIRECTORY" >&2
    exit 2
fi
text=$1 entities=$2 pairs=$3 output=$4
for file in "$text" "$entities" "$pairs"; do
    if [[ ! -f $file ]]; then
        echo "error: $file is not a file. Pass the path of a record file." >&2
        exit 2
    fi
done

finetuning_flags=(--pretrained-checkpoint "${MODEL:-$output/pretrained}")
if [[ -z ${MODEL:-} ]]; then
    echo "== Train a vocabulary, and pretrain an encoder"
    megatron-ext pretrain-bert --recipe fast --data-path "$text" --vocab-size 4096 \
        --num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 64 \
        --global-batch-size 32 --train-iters 1000 \
        --save "$output/pretrained" --load "$output/pretrained" "${@:5}"
    finetuning_flags+=(--lr 1e-3) # the default is too low for such a small model
fi

echo "== Fine-tune an entity tagger"
megatron-ext finetune-token-classifier "${finetuning_flags[@]}" --train-data "$entities" \
    --save "$output/tagger" --load "$output/tagger"

echo "== Fine-tune an embedder"
megatron-ext finetune-embedder "${finetuning_flags[@]}" --train-data "$pairs" \
    --save "$output/embedder" --load "$output/embedder"

echo "== Embed the text, and search it for each query"
megatron-ext dump-embeddings --load "$output/embedder" --input "$text" --output "$output/vectors"
megatron-ext search --embeddings "$output/vectors" --input "$pairs" --top-k 3 \
    --output "$output/results.jsonl"

echo "== Export the tagger for transformers, and the embedder for sentence-transformers"
for name in tagger embedder; do
    if [[ ! -d $output/$name-export ]]; then
        megatron-ext convert-checkpoint --load "$output/$name" --save "$output/$name-export"
    fi
done
