#!/bin/bash
# Launch this node's ranks of a job:
#
#   examples/launch.sh pretrain_bert.py FLAGS...
#
#   NPROC_PER_NODE  ranks on this node (default: one for each GPU, or 1 without any)
#   NNODES          nodes in the job (default: 1); run the same command on each
#   MASTER_ADDR     with several nodes, the rendezvous host, which all nodes must be able to reach
#   MASTER_PORT     a free port on that host (default: 29500)
#   MAX_RESTARTS    maximum number of restarts after a failure; each resumes from --load (default: 0)
#
# Under srun or mpirun, each task is one rank, and only an MPI job on several nodes needs
# MASTER_ADDR. In an interactive shell from `srun --pty` or salloc, torchrun starts the ranks.
set -euo pipefail

tasks=${SLURM_STEP_NUM_TASKS:-}
if [[ $tasks == 1 && -n ${SLURM_PTY_PORT:-} ]]; then
    tasks=
fi
mpi_ranks=${OMPI_COMM_WORLD_SIZE:-${MV2_COMM_WORLD_SIZE:-${PMI_SIZE:-1}}}
if [[ $mpi_ranks != 1 && -z ${NNODES:-} ]]; then
    tasks=$mpi_ranks
fi
if [[ -n $tasks && -z ${NPROC_PER_NODE:-} ]]; then
    exec python "$@"
fi

nodes=${NNODES:-${SLURM_STEP_NUM_NODES:-1}}
if [[ $mpi_ranks != 1 && -z ${NNODES:-} ]]; then
    nodes=$mpi_ranks  # each MPI rank starts one torchrun
fi
if [[ $nodes == 1 ]]; then
    # Unlike --standalone, these options make torchrun open no port. The ranks use only loopback.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    rendezvous=(--rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "$(mktemp)"
        --local-addr 127.0.0.1)
else
    if [[ -z ${MASTER_ADDR:-} ]]; then
        echo "error: a job on $nodes nodes needs MASTER_ADDR, the name of one of them." >&2
        exit 2
    fi
    rendezvous=(--nnodes "$nodes" --rdzv-backend c10d --rdzv-id pretrain
        --rdzv-endpoint "$MASTER_ADDR:${MASTER_PORT:-29500}")
fi
ranks=${NPROC_PER_NODE:-$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
exec torchrun "${rendezvous[@]}" --max-restarts="${MAX_RESTARTS:-0}" --nproc-per-node "$ranks" "$@"
