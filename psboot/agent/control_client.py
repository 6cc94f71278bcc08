"""`--role visit`: runs on a node for a verb, and sends one request to the agent there."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from psboot.base.signals import USER_SIGNALS
from psboot.protocol.socket_paths import CONTROL_SOCKET, short_path

if TYPE_CHECKING:
    from psboot.protocol.control_requests import ControlReply

_PROMPT_SECONDS = 2
_RELAY_BYTES = 256 * 1024


def visit(question: str, folders_by_node: Sequence[str]) -> int:
    """Send a request to the agent, and act on its reply. Returns the exit code.

    `folders_by_node` are NODE=FOLDER pairs. If there are several, $SLURMD_NODENAME picks one.
    """
    folders = dict(pair.split("=", 1) for pair in folders_by_node)
    node = os.environ["SLURMD_NODENAME"] if len(folders) > 1 else next(iter(folders))
    purpose = json.loads(question)["purpose"]
    try:
        with _connect(folders[node], CONTROL_SOCKET) as agent, agent.makefile("rb") as replies:
            agent.sendall(question.encode() + b"\n")
            if purpose == "calls":
                return _relay_calls(agent)
            reply = _decode_reply(replies.read())
    except (OSError, ValueError):
        return _fail(f"the agent on {node} does not answer; the run may have just ended.")
    if reply.problem:
        return _fail(reply.problem)
    match purpose:
        case "stacks":
            _print_stacks(reply)
        case "exec":
            return _exec_command(reply)
        case "attach":
            return _relay_prompt(folders[node], reply.prompt)
    return 0


def _decode_reply(data: bytes) -> "ControlReply":
    # These are imported only here, since an Executor's first call waits for this process to start.
    from psboot.base import codec
    from psboot.protocol.control_requests import ControlReply

    reply: ControlReply = codec.decode(data, ControlReply)
    return reply


def _fail(problem: str, status: int = 1) -> int:
    print(f"psboot: {problem}", file=sys.stderr)
    return status


def _connect(folder: str, name: str) -> socket.socket:
    # Once the agent is gone, another user could make a folder of that name.
    if os.stat(folder).st_uid != os.geteuid():
        raise PermissionError(folder)
    connection = socket.socket(socket.AF_UNIX)
    with short_path(folder, name) as path:
        connection.connect(path)
    return connection


def _print_stacks(reply: "ControlReply") -> None:
    """Print short lines that each name their task, because srun mixes the lines of all nodes."""
    for task, processes in reply.stacks.items():
        for number, text in enumerate(processes or [""]):
            for line in text.split("\n"):
                os.write(1, f"{task}\t{number}\t{line[:800]}\n".encode(errors="replace"))


def _exec_command(reply: "ControlReply") -> int:
    terminal = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(reply.folder)
        os.execvpe(reply.argv[0], reply.argv, reply.env | terminal)  # noqa: S606
    except OSError as error:
        return _fail(f"cannot run {reply.argv[0]}: {error.strerror}.", 127)


def _relay_calls(agent: socket.socket) -> int:
    """Copy between the standard streams and the agent, until either side hangs up."""
    for number in USER_SIGNALS:  # `scancel --signal` reaches every step of the job.
        signal.signal(number, signal.SIG_IGN)

    def copy_input() -> None:
        with contextlib.suppress(OSError):
            while received := os.read(0, _RELAY_BYTES):
                agent.sendall(received)
            agent.shutdown(socket.SHUT_WR)

    threading.Thread(target=copy_input, daemon=True).start()
    with contextlib.suppress(ConnectionError), open(1, "wb", closefd=False) as output:
        while received := agent.recv(_RELAY_BYTES):
            output.write(received)
            output.flush()
    return 0


def _relay_prompt(folder: str, name: str) -> int:
    deadline = time.monotonic() + _PROMPT_SECONDS
    while True:
        try:
            prompt = _connect(folder, name)
            break
        except OSError:
            if time.monotonic() > deadline:
                return _fail(
                    "another `psboot attach` has that prompt. Leave it first, with Ctrl-D."
                )
            time.sleep(0.05)
    sources = [0, prompt.fileno()]
    with prompt, contextlib.suppress(ConnectionError, KeyboardInterrupt):
        while True:
            if 0 in (readable := select.select(sources, [], [])[0]):
                if typed := os.read(0, 65536):
                    prompt.sendall(typed)
                else:  # The answers to what was typed are still to come.
                    sources.remove(0)
                    prompt.shutdown(socket.SHUT_WR)
            if prompt.fileno() in readable:
                if not (received := prompt.recv(65536)):
                    break
                os.write(1, received)
    print()
    return 0
