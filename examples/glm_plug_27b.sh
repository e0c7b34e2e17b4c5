#!/bin/bash
# Pretrain an encoder-decoder with PLUG's dimensions (24 + 6 layers, 27B parameters) on 16 nodes,
# each with eight 80 GB GPUs:
#
#   sbatch --nodes 16 examples/pretrain.slurm examples/glm_plug_27b.sh DATA CHECKPOINTS [FLAGS...]
#
# For a different cluster, first estimate memory with `--dry-run --device cuda --world-size N`.
set -euo pipefail

data=${1:?usage: $0 DATA CHECKPOINTS [FLAGS...]}
checkpoints=${2:?usage: $0 DATA CHECKPOINTS [FLAGS...]}
here=$(dirname -- "$0")

exec "$here/launch.sh" "$here/../pretrain_glm.py" \
    --tensor-model-parallel-size 8 --pipeline-model-parallel-size 2 --sequence-parallel \
    --use-distributed-optimizer --micro-batch-size 4 --global-batch-size 1024 --bf16 \
    --encoder-num-layers 24 --decoder-num-layers 6 --hidden-size 8192 --num-attention-heads 128 \
    --encoder-seq-length 512 --decoder-seq-length 128 --init-method-std 0.008 \
    --train-iters 500000 --lr 5e-5 --adam-beta2 0.98 --lr-warmup-fraction 0.01 \
    --split 9989,10,1 --eval-iters 4 --save-interval 1000 \
    --data-path "$data" --save "$checkpoints" --load "$checkpoints" "${@:3}"
