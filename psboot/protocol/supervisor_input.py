"""The message from the Python API to its background supervisor."""

from msgspec import Struct

from psboot.protocol.events import Process


class SupervisorInput(Struct):
    """What the supervisor reads from its stdin, once the run is recorded."""

    caller: Process
    argv: tuple[str, ...]
    # The file descriptor of the run's lock, which the supervisor inherits.
    lock: int
