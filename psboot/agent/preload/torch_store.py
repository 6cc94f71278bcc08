"""Lets PyTorch's rank 0 open its store before the other forked ranks connect to it."""

import contextlib
import socket
import time
from collections.abc import Mapping

# A rank that finds the store closed sleeps for 0.25 to 0.75 s, so a shorter wait here saves time.
_MAX_WAIT_SECONDS = 0.2
_RETRY_SECONDS = 0.005


def await_store(env: Mapping[str, str], seconds: float = _MAX_WAIT_SECONDS) -> None:
    """In a later rank of `--framework torch`, wait a limited time for rank 0 to listen."""
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "False" or env.get("RANK", "0") == "0":
        return
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError, KeyError, ValueError):  # PyTorch reports these itself.
        # Look the name up only once, since every rank of the job does this at the same time.
        family, _, _, _, address = socket.getaddrinfo(env["MASTER_ADDR"], env["MASTER_PORT"])[0]
        while (left := deadline - time.monotonic()) > 0:
            with socket.socket(family) as probe:
                probe.settimeout(left)
                if probe.connect_ex(address) == 0:
                    return
            time.sleep(_RETRY_SECONDS)
