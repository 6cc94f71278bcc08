#!/bin/sh
# What srun starts on each of 4 nodes when there is no launcher: 2 workers, and on the first a ps.
workers=gpu01:2221,gpu01:2222,gpu02:2221,gpu02:2222,gpu03:2221,gpu03:2222,gpu04:2221,gpu04:2222
set -- python -u -m psboot.reference --ps_hosts=gpu01:2220 --worker_hosts=$workers --train_dir=out "$@"
[ "$SLURM_NODEID" = 0 ] && CUDA_VISIBLE_DEVICES='' "$@" --job_name=ps &
for gpu in 0 1; do
  CUDA_VISIBLE_DEVICES=$gpu "$@" --task=$((2 * SLURM_NODEID + gpu)) &
done
wait
