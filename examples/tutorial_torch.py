"""The tutorial's PyTorch script: DistributedDataParallel, resuming from its last checkpoint.

psboot --run_name ddp -N 2 --framework torch -- \
    python examples/tutorial_torch.py --out {psboot.train_dir}
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
args = parser.parse_args()

dist.init_process_group("gloo")  # The model is tiny, so it stays on the CPU.
model = torch.nn.Linear(8, 1)
checkpoint, done = os.path.join(args.out, "checkpoint.pt"), 0
if os.path.exists(checkpoint):
    weights, done = torch.load(checkpoint)
    model.load_state_dict(weights)
    print(f"resuming from step {done}")
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.005)

for step in range(done + 1, 301):
    time.sleep(0.2)  # This stands in for the work of a real model.
    x = torch.randn(32, 8)
    loss = ((parallel(x) - x.sum(1, keepdim=True)) ** 2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 20 == 0:
        torch.save((model.state_dict(), step), f"{checkpoint}.partial")
        os.replace(f"{checkpoint}.partial", checkpoint)  # A kill never leaves half a checkpoint.
        print(f"saved step {step}: loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
