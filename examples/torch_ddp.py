"""DistributedDataParallel with checkpoint and resume, written as for torchrun.

psboot --run_name ddp --num_nodes 2 --framework torch --max_restarts 2 -- \
    python examples/torch_ddp.py --out {psboot.train_dir}
"""

import argparse
import json
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--out", default=os.environ.get("PSBOOT_TRAIN_DIR", "."))
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = torch.nn.Linear(8, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
checkpoint, first = os.path.join(args.out, "checkpoint.pt"), 0
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
    print(f"resuming from step {first}")
parallel = DistributedDataParallel(model)


def loss_on_batch(network: torch.nn.Module) -> torch.Tensor:
    x = torch.randn(32, 8, device=device)
    return torch.nn.functional.mse_loss(network(x), x.sum(1, keepdim=True))


for step in range(first + 1, args.steps + 1):
    optimizer.zero_grad()
    torch.autograd.backward(loss_on_batch(parallel))
    optimizer.step()
    if dist.get_rank() == 0 and step % 20 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{checkpoint}.partial")
        os.replace(f"{checkpoint}.partial", checkpoint)  # A kill never leaves half a checkpoint.
        print(f"saved step {step}")

if dist.get_rank() == 0:
    with open(os.path.join(args.out, "result.json"), "w", encoding="utf-8") as file:
        json.dump({"loss": loss_on_batch(model).item(), "workers": dist.get_world_size()}, file)
dist.barrier()
dist.destroy_process_group()
