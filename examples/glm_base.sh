#!/bin/bash
# Pretrain an encoder-decoder with PALM-base's dimensions (12 + 12 layers) on the GPUs of one node:
#
#   examples/glm_base.sh DATA CHECKPOINTS [FLAGS...]
#
# Add `--pretrained-checkpoint google-bert/bert-base-uncased` to initialize the encoder from BERT.
set -euo pipefail

data=${1:?usage: $0 DATA CHECKPOINTS [FLAGS...]}
checkpoints=${2:?usage: $0 DATA CHECKPOINTS [FLAGS...]}
here=$(dirname -- "$0")

exec "$here/launch.sh" "$here/../pretrain_glm.py" \
    --encoder-num-layers 12 --decoder-num-layers 12 --hidden-size 768 --num-attention-heads 12 \
    --encoder-seq-length 512 --decoder-seq-length 128 \
    --micro-batch-size 32 --global-batch-size 256 --train-iters 500000 --bf16 \
    --lr 1e-4 --adam-beta2 0.98 --lr-warmup-fraction 0.02 \
    --split 949,50,1 --eval-iters 10 --save-interval 2000 --show-samples 1 \
    --data-path "$data" --save "$checkpoints" --load "$checkpoints" "${@:3}"
