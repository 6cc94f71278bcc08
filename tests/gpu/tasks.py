"""The trainers of the checks: `tasks.py NAME`. Each prints what it has found as lines of JSON."""

import sys

WAS_PRELOADED = "torch" in sys.modules

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

if os.environ.get("TEST_GPU_REHEARSAL"):
    import stand_in_card as card
else:
    import real_card as card

ATTEMPT = int(os.environ.get("PSBOOT_ATTEMPT", "0"))


def tell(**found):
    print("found", json.dumps({"time": time.time(), "is_forked": WAS_PRELOADED, **found}))


def compute():
    """Return this process's id, once the card has got a sum right."""
    assert torch.ones(8, device=card.DEVICE).sum().item() == 8
    return os.getpid()


def access_illegally():
    card.access_illegally()


def identify():
    compute()
    tell(uuids=card.visible_uuids(), cpus=sorted(os.sched_getaffinity(0)))


def keep_busy():
    held = torch.ones(2**28 if card.DEVICE == "cuda" else 1, device=card.DEVICE)
    matrix = torch.ones((4096, 4096) if card.DEVICE == "cuda" else (1, 1), device=card.DEVICE)
    while True:
        (matrix @ matrix).sum().item()
        tell(held=held.nbytes)
        time.sleep(0 if card.DEVICE == "cuda" else 0.1)


def stay_idle():
    compute()
    for step in range(10**6):
        print(f"step {step} loss 0.5")
        time.sleep(0.2)


def all_reduce():
    card.choose(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(card.BACKEND)
    dist.all_reduce(total := torch.ones(1, device=card.DEVICE))
    assert total.item() == dist.get_world_size()


def die_once():
    all_reduce()
    tell(ranks=dist.get_world_size())
    dist.barrier()
    if ATTEMPT == 0:
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        signal.pause()
    dist.destroy_process_group()


def run_out_of_memory():
    card.exhaust_memory()


def fail_once():
    if ATTEMPT == 0:
        access_illegally()
    compute()


def read_flight_recorder():
    all_reduce()
    dump = getattr(torch._C._distributed_c10d, card.FLIGHT_RECORDER)  # noqa: SLF001
    with ThreadPoolExecutor() as side_thread:
        tell(groups=json.loads(side_thread.submit(dump).result()).get("pg_status"))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
