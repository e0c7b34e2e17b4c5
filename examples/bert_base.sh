#!/bin/bash
# Pretrain BERT-base (110M parameters) in one process:
#
#   examples/bert_base.sh DATA CHECKPOINTS [FLAGS...]
#
# DATA is a record file or the prefix of an indexed dataset. The run saves to the CHECKPOINTS
# directory, and resumes from it. FLAGS override the settings below.
set -euo pipefail

data=${1:?usage: $0 DATA CHECKPOINTS [FLAGS...]}
checkpoints=${2:?usage: $0 DATA CHECKPOINTS [FLAGS...]}
here=$(dirname -- "$0")

exec python "$here/../pretrain_bert.py" \
    --num-layers 12 --hidden-size 768 --num-attention-heads 12 \
    --micro-batch-size 32 --global-batch-size 256 \
    --seq-length 512 --train-iters 1000000 \
    --lr 1e-4 --min-lr 1e-5 --lr-warmup-fraction 0.01 --bf16 \
    --split 949,50,1 --eval-iters 10 --save-interval 2000 \
    --data-path "$data" --save "$checkpoints" --load "$checkpoints" "${@:3}"
