"""DDP with a DataLoader that has workers, and children by fork and by spawn."""

import sys

WAS_PRELOADED = "torch" in sys.modules

import observe
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4) + index


if __name__ == "__main__":
    observe.UNSEEDED.append(torch.rand(1).item())
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model, losses = DistributedDataParallel(torch.nn.Linear(4, 1)), []
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(Noisy(), 4, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        (loss := model(torch.nn.functional.dropout(batch)).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item().hex())
    observe.finish(
        was_preloaded=WAS_PRELOADED,
        losses=losses,
        pools=[torch.get_num_threads(), torch.get_num_interop_threads()],
        children=[observe.in_child("fork"), observe.in_child("spawn")],
    )
    dist.barrier()  # A rank that left would close a socket that the other has yet to count.
    # Only a forked task closes the group's sockets here. In a plain one, PyTorch's late imports keep
    # the group as a default argument.
    del model
    dist.destroy_process_group()
