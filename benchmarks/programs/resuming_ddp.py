"""A plain DDP trainer that saves every 20 steps and resumes. Rank 0 notes the time of each step."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model, first = torch.nn.Linear(8, 1), 0
if os.path.exists("model.pt"):
    weights, first = torch.load("model.pt")
    model.load_state_dict(weights)
parallel = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with open(f"pid{dist.get_rank()}", "w", encoding="ascii") as file:
    print(os.getpid(), file=file)
for step in range(first + 1, 10**9):
    began = time.time()
    optimizer.zero_grad()
    parallel(torch.randn(32, 8)).square().mean().backward()
    optimizer.step()
    time.sleep(0.1)
    if dist.get_rank() == 0:
        job = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
        with open("steps", "a", encoding="ascii") as file:
            print(job, step, began, time.time(), file=file)
        if step % 20 == 0:
            torch.save((model.state_dict(), step), "model.tmp")
            os.replace("model.tmp", "model.pt")
