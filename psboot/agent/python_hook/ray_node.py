"""Starts one node of a Ray cluster, for `--framework ray`, and exits when that node is lost.

This file runs in the driver's interpreter, which may not have psboot. `plan/ray_cluster.py` builds
its arguments.
"""

import contextlib
import hashlib
import os
import shutil
import socket
import sys
import time

_FIRST_WITH_TOKENS = (2, 52)
# The programs without which a node is useless.
_ESSENTIAL = ("gcs_server", "raylet")
_LOG_LINES = 15
# Ray refuses a larger store that does not fit in /dev/shm.
_MAX_STORE_ON_DISK = 10**10


def _tell_agent(notice: str) -> None:
    sender, _, path = os.environ["PSBOOT_NOTIFY"].partition(":")
    with open(path, "w", encoding="utf-8") as pipe:
        pipe.write(f"{sender} {notice}\n")


def _write_token(key_path: str, token_path: str) -> None:
    """Derive Ray's token from the run's key, so that all nodes get the same one."""
    with open(key_path, "rb") as key:
        token = hashlib.sha256(b"ray " + key.read()).hexdigest()
    with open(os.open(token_path, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="ascii") as file:
        file.write(token)


def _wait_for_head() -> None:
    address = os.environ["PSBOOT_MASTER_ADDR"], int(os.environ["PSBOOT_MASTER_PORT"])
    while True:
        with contextlib.suppress(OSError), socket.create_connection(address):
            return
        time.sleep(0.1)


def _link_to(folder: str, prefix: str, rank: int) -> str:
    """Return a short name for the folder, since the path of a socket is limited to 107 bytes."""
    os.makedirs(folder, exist_ok=True)
    own, heads = f"{prefix}{rank}", f"{prefix}0"
    # An older Ray uses the head's path on every node, so that one must exist too.
    for link in (own, heads):
        if os.path.lexists(link) and os.lstat(link).st_uid != os.getuid():
            sys.exit(f"psboot: {link} belongs to another user. Submit the run again.")
        if link == own or not os.path.exists(link):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(folder, link)
    return own


def _wait_for_loss(folder: str) -> None:
    """Exit as soon as an essential program does. `ray start --block` overlooks a SIGTERM."""
    while True:
        pid = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid  # type: ignore[union-attr]
        with open(f"/proc/{pid}/comm", encoding="utf-8") as file:
            program = file.read().strip()
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if program in _ESSENTIAL:
            _print_logs(folder, program)
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            print(f"RuntimeError: Ray's {program} {how}", flush=True)
            os._exit(1)


def _print_logs(folder: str, program: str) -> None:
    """Show the end of a program's logs, which are removed with the node's folder."""
    for suffix in ("out", "err"):
        path = os.path.join(folder, "session_latest", "logs", f"{program}.{suffix}")
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            print("".join(file.readlines()[-_LOG_LINES:]), end="")


def _fitted_to_shared_memory(option: str) -> str:
    """Shrink the object store to what /dev/shm has free, as Ray does with a size of its own."""
    name, _, size = option.partition("=")
    if name != "--object-store-memory":
        return option
    free = int(shutil.disk_usage("/dev/shm").free * 0.95)  # noqa: S108
    return f"{name}={min(int(size), max(free, _MAX_STORE_ON_DISK))}"


def main() -> None:
    key_path, token_path, folder, link_prefix, *options = sys.argv[1:]
    options = list(map(_fitted_to_shared_memory, options))
    rank = int(os.environ["PSBOOT_RANK"])
    _write_token(key_path, token_path)
    import ray
    from ray.scripts.scripts import start

    if tuple(map(int, ray.__version__.split(".")[:2])) < _FIRST_WITH_TOKENS:
        _tell_agent(
            f"warning Ray {ray.__version__} has no token authentication, so whoever can reach "
            "the nodes can run code as you; install Ray 2.52 or later"
        )
    if rank:
        _wait_for_head()
    host = os.environ["PSBOOT_ADDRESS" if rank else "RAY_ADDRESS"].rpartition(":")[0].strip("[]")
    options.append(f"--node-ip-address={socket.getaddrinfo(host, None)[0][4][0]}")
    link = _link_to(folder, link_prefix, rank)
    options.append(f"--temp-dir={link}")
    # An older Ray, which has these options, gives the nodes on one host the same socket names.
    known = {option for parameter in start.params for option in parameter.opts}
    for name in ("raylet", "plasma-store"):
        if f"--{name}-socket-name" in known:
            options.append(f"--{name}-socket-name={link}/{name}-{os.getpid()}")
    try:
        # This returns once the node has joined, and leaves Ray's programs as our children.
        start.main(options, "ray start", standalone_mode=False)
    except Exception:
        for program in _ESSENTIAL:
            _print_logs(folder, program)
        raise
    _tell_agent("ready")
    _wait_for_loss(folder)


if __name__ == "__main__":
    main()
