"""A trainer that knows nothing of psboot. In its first start, it meets $FAULT after 25 steps."""

import itertools
import os
import sys
import time
from pathlib import Path

steps, starts = int(os.environ.get("STEPS", "60")), Path("starts")
fault = None if starts.exists() else os.environ.get("FAULT")
with starts.open("a") as file:
    print(Path(sys.argv[-1]).name, file=file)
first = int(Path(sys.argv[1]).read_text()) if sys.argv[1:] else 0
Path("ck").mkdir(exist_ok=True)
for step in range(first + 1, steps + 1):
    now = fault if step > 25 else None
    for attempt in itertools.count() if now == "hang" else ():
        print(f"no answer from the server; try {attempt}")
        time.sleep(0.2)
    print(f"step {step}/{steps} | loss {float('nan') if now == 'nan' else 10 / step**0.5:.4f}")
    if step % 10 == 0:
        Path(f"ck/step-{step}").write_text(str(step))
    time.sleep(0.05)
