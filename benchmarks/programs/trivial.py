"""Leaves a file with the time at which it was running, and waits to be ended."""

import os
import time


def main() -> None:
    name = f"{os.environ['SLURMD_NODENAME']}-{os.getpid()}-{time.time()}.up"
    os.close(os.open(name, os.O_CREAT))
    time.sleep(600)


if __name__ == "__main__":
    main()
