"""Started once per node, it spawns one process per visible GPU by itself."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def work(local_rank, per_node):
    nodes, node = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    dist.init_process_group("gloo", rank=node * per_node + local_rank, world_size=nodes * per_node)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    os.write(1, f"sum {total.item()}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    mp.spawn(work, args=(gpus,), nprocs=gpus)
