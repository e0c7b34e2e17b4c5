#!/bin/bash
#SBATCH --job-name=preprocess
#SBATCH --array=0-15
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Tokenize a corpus as a job array, then train on all parts as one dataset:
#
#   sbatch examples/preprocess.slurm --input shards/*.jsonl.gz --output-prefix data/web \
#       --tokenizer-model google-bert/bert-base-cased
#   torchrun ... pretrain_bert.py --data-path data/web_text_sentence ...
#
# On resubmission, complete parts are skipped and interrupted parts resume. To rerun only part 3:
#
#   NUM_PARTS=16 sbatch --array=3 examples/preprocess.slurm ...
set -euo pipefail

exec megatron-ext preprocess-data \
    --split-sentences \
    --workers "${SLURM_CPUS_PER_TASK:-1}" \
    --num-parts "${NUM_PARTS:-${SLURM_ARRAY_TASK_COUNT:?submit this with sbatch, as a job array}}" \
    --part-index "${SLURM_ARRAY_TASK_ID:?submit this with sbatch, as a job array}" \
    "$@"
