#!/bin/bash
#SBATCH --job-name=pretrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Run a training command with one task per GPU. Ten minutes before each time limit, the job saves
# a checkpoint and requeues itself, until training is complete:
#
#   sbatch --nodes 8 examples/pretrain.slurm examples/bert_3.9b.sh DATA CHECKPOINTS [FLAGS...]
#   sbatch examples/pretrain.slurm python my_pretrain.py --save DIR --load DIR FLAGS...
#
# `scancel --batch --signal=USR1 JOB` triggers the save and requeue at any time.
set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch [OPTIONS] pretrain.slurm COMMAND [FLAGS...]" >&2
    exit 2
fi

# One array element's SLURM_JOB_ID equals the array's id, which scancel and scontrol would apply to
# every element.
job_id=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

out_of_time=false
# Signal the ranks directly. On SIGTERM, srun kills them immediately and torchrun after 30 seconds,
# which is too soon to save a large checkpoint.
trap 'out_of_time=true; scancel --signal=TERM "$job_id" || true' USR1
# On cancellation or preemption, SLURM also signals the ranks. Keep running while they save.
trap true TERM

srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true # a trapped signal interrupts the wait
done
status=0
wait "$step" || status=$?

# The signal terminates ranks that are still starting up. Requeue such a job, but not twice in a
# row: a startup that exceeds the time limit would otherwise requeue forever.
unstarted=.pretrain-$SLURM_JOB_ID.unstarted
if ! $out_of_time || ((status <= 128)); then
    rm -f "$unstarted"
elif [[ -e $unstarted ]]; then
    rm "$unstarted"
    echo "error: the time limit cut two start-ups short. Raise --time, or preprocess first." >&2
else
    touch "$unstarted"
    status=0
fi

if $out_of_time && ((status == 0)); then
    scontrol requeue "$job_id"
fi
exit "$status"
