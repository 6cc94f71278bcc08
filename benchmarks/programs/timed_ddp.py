"""A plain DDP trainer. Each process leaves a file with the time of its first step."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**9):
    optimizer.zero_grad()
    model(torch.randn(32, 8)).square().mean().backward()
    optimizer.step()
    if step == 0:
        os.close(os.open(f"{time.time()}-{dist.get_rank()}-{os.getpid()}.step", os.O_CREAT))
    time.sleep(0.02)
