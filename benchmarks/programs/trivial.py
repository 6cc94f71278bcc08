"""Creates a file whose name holds its start time, and sleeps until it is killed."""

import os
import time


def main() -> None:
    name = f"{os.environ['SLURMD_NODENAME']}-{os.getpid()}-{time.time()}.up"
    os.close(os.open(name, os.O_CREAT))
    time.sleep(600)


if __name__ == "__main__":
    main()
