#!/bin/bash
# A job that goes back into the queue when it is pre-empted or its time is nearly up, and then goes
# on from its last checkpoint. Submit it from the repository's root:
#
#     sbatch examples/slurm.sbatch VIDEOS CHECKPOINT [EPOCHS]
#
#SBATCH --job-name=dali-pipes
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -eu

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# In the background, because bash runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \
    examples/train_distributed.py "$@" &
wait $!
