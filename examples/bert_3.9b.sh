#!/bin/bash
# Pretrain a 3.9B-parameter BERT on several nodes. Run this on each node, or under pretrain.slurm:
#
#   NNODES=8 MASTER_ADDR=node1 examples/bert_3.9b.sh DATA CHECKPOINTS [FLAGS...]
#
# This calls bert_340m.sh with the same arguments, and overrides the settings below.
set -euo pipefail

usage="usage: $0 DATA CHECKPOINTS [FLAGS...]"
exec "$(dirname -- "$0")/bert_340m.sh" "${1:?$usage}" "${2:?$usage}" \
    --num-layers 48 --hidden-size 2560 --num-attention-heads 40 --micro-batch-size 4 \
    --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "${@:3}"
