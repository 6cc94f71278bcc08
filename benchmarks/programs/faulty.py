"""A trainer with a seeded rhythm and form of output. It meets the silent fault $FAULT, if any."""

import itertools
import os
import random
import sys
import time
from pathlib import Path

FORMS = (
    "step {step}/{total} | loss {loss:.4f} | lr 3e-04\n",
    '{{"step": {step}, "loss": {loss}}}\n',
    "iter {step}: loss {loss:.4f}, time 20.1ms\n",
    " iteration {step:8}/{total:8} | lm loss: {loss:.6E} | loss scale: 1.0 |\n",
    "\r 50%|#####     | {step}/{total} [00:01<00:01, 9.5it/s, loss={loss:.3f}]",
)
rng, fault = random.Random(os.environ["SEED"]), os.environ["FAULT"]
form, pause, every = rng.choice(FORMS), rng.choice([0.03, 0.06, 0.1]), rng.choice([1, 2, 5])
total, onset = 10**6 if fault in ("slowdown", "filling disk") else 120, rng.randrange(55, 75)
is_first = os.environ["PSBOOT_ATTEMPT"] == "0"
habit = "" if fault else rng.choice(["download", "validation", "long save", "skip", "recount"])
first = int(sys.argv[1].rpartition("-")[2]) if sys.argv[1:] and fault != "ignored checkpoint" else 0
counted_from = first if habit == "recount" else 0
began = time.monotonic()


def work(line: str) -> None:
    """Do something other than steps, for longer than the run's hang limit."""
    for count in range(1, 17):
        if line:
            print(line.format(count), end="")
        else:
            with Path("ck/step-0").open("a") as file:
                file.write("x")
        time.sleep(0.5)


if os.environ["PSBOOT_RANK"] != "0":
    time.sleep(onset * pause / 2)
    if os.environ["PSBOOT_NODE"] == "local1":
        sys.exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    sys.exit()
if habit == "download":
    work("\rmodel.bin: {}%|#   | 10.5M/200M [00:01<00:20, 9.5MB/s]")
for step in range(first + 1, total + 1):
    is_faulty = step >= onset
    if step == onset and is_first:
        if fault == "ignored checkpoint" or habit == "recount":
            sys.exit("the data server closed the connection")
        for attempt in itertools.count() if fault == "talking hang" else ():
            print(f"\nno answer from the server; try {attempt}")
            time.sleep(0.3)
        if habit in ("validation", "long save"):
            work("\rValidation: 5%|#  | {}/16 [00:01<00:01, 2.0it/s]" * (habit == "validation"))
    is_nan = (fault == "NaN" and is_faulty) or (habit == "skip" and step == 60)
    loss = float("nan") if is_nan else (1 + 10 / step**0.5) * rng.uniform(0.95, 1.05)
    if step % every == 0:
        print(form.format(step=step - counted_from, total=total - counted_from, loss=loss), end="")
    if step % 10 == 0 and (fault != "filling disk" or step <= 60):
        Path(f"ck/step-{step}").write_bytes(bytes(2**20 if fault == "filling disk" else 1))
    time.sleep(pause * (4 if fault == "slowdown" and time.monotonic() > began + 35 else 1))
