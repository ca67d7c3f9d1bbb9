#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# Trains under rankwatch, and gives the nodes back when the job has been hung for five minutes.
# Submit it with RANKWATCH_SERVER and RANKWATCH_TOKEN in the environment.

export RANKWATCH_JOB="$SLURM_JOB_NAME-$SLURM_JOB_ID"
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

(
    rankwatch status "$RANKWATCH_JOB" --watch --hung-for "${RANKWATCH_HUNG_FOR:-300}"
    # Only 3 means a hang. Trouble with rankwatch itself must not end the training.
    [ $? -eq 3 ] && scancel "$SLURM_JOB_ID"  # or: scontrol requeue "$SLURM_JOB_ID"
) &

srun rankwatch run -- torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$master:29500" \
    train.py "$@"
