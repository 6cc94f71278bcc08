#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gres=gpu:1 --requeue --time=1 --open-mode=append
# Runs the script $1 under torchrun, and requeues after $2 seconds, as on a punctual --signal.
first=$(scontrol show hostnames | head -n 1)
TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 srun torchrun --nnodes=2 --nproc_per_node=1 --max_restarts=3 \
  --rdzv_backend=c10d --rdzv_endpoint="$first:29400" "$1" &
sleep "$2"
scontrol requeue "$SLURM_JOB_ID"
wait
