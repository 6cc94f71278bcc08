"""The messages of a `psboot.Executor`. The agents pass its pickles on as bytes, and never read them.

caller <--control socket--> coordinator <--gRPC--> agent <--control socket--> worker
"""

from collections.abc import Iterator

from msgspec import Struct

from psboot.base import codec
from psboot.base.codec import Bulk, Tagged
from psboot.protocol.events import CallCounts, Failure

# A message is sent once it holds this much. Even twice as much fits the transport's limit.
PART_BYTES = 256 * 1024
MAX_LINE_BYTES = 4 * PART_BYTES
# What a part adds to a message, beside its data.
_PART_OVERHEAD = 64


class Part(Struct, array_like=True):
    """A piece of the pickle of a call, or of its result."""

    call: int
    data: bytes
    is_last: bool = True
    # In the last part of a result: how long the call took.
    seconds: float = 0

    @property
    def size(self) -> int:
        return len(self.data) + _PART_OVERHEAD


class Calls(Bulk):
    """From the caller: calls for one worker to run in this order."""

    worker: str
    parts: list[Part]


class Close(Tagged):
    """From the caller: all calls have ended, and no more will come."""


class WorkerReady(Tagged):
    """A worker waits for calls."""

    worker: str


class Results(Bulk):
    """A worker's results, and the calls that it gives back because an earlier one takes long."""

    worker: str
    parts: list[Part]
    returned: tuple[int, ...] = ()


class WorkerLeft(Tagged):
    """A worker has ended during `call`. The coordinator adds `failure` if that call is to blame."""

    worker: str
    call: int | None = None
    failure: Failure | None = None


FromCaller = Calls | CallCounts | Close
ToCaller = WorkerReady | Results | WorkerLeft


def worker_id(task: str, attempt: int) -> str:
    """Name one start of a worker, as $PSBOOT_NOTIFY does."""
    return f"{task} {attempt}"


def line(message: FromCaller | ToCaller) -> bytes:
    """Return a message as a line of text, which srun passes on at once and unchanged."""
    return codec.encode(message) + b"\n"


def parts_of(call: int, data: bytes) -> Iterator[Part]:
    for start in range(0, len(data), PART_BYTES):
        yield Part(call, data[start : start + PART_BYTES], start + PART_BYTES >= len(data))
