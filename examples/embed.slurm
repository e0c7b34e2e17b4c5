#!/bin/bash
#SBATCH --job-name=embed
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Embed a corpus with one task per GPU, and enough CPU cores per task for tokenization:
#
#   sbatch --nodes 4 examples/embed.slurm --load MODEL --input shards/*.jsonl --output vectors --bf16
#
# A requeued or resubmitted job computes only the missing blocks, on any number of nodes.
set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch [OPTIONS] embed.slurm --load MODEL --input FILE... --output DIR" >&2
    exit 2
fi
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    megatron-ext dump-embeddings "$@"
