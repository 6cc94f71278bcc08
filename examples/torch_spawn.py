"""A PyTorch script that spawns one process for each GPU of its node.

psboot --run_name spawn -N 2 --framework torch --gpus_per_worker all -- \
    python examples/torch_spawn.py
"""

import json
import os

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

PER_NODE = int(os.environ["PSBOOT_NUM_GPUS"])


def work(local_rank: int) -> None:
    rank = int(os.environ["NODE_RANK"]) * PER_NODE + local_rank
    dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["WORLD_SIZE"]) * PER_NODE)
    count = torch.ones(1)
    dist.all_reduce(count)
    if rank == 0:
        path = os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json")
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"workers": count.item()}, file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    spawn(work, nprocs=PER_NODE)  # type: ignore[no-untyped-call]
