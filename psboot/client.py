"""Optional calls that a trainer can make. They do nothing outside a psboot run."""

import contextlib
import os

__all__ = ["progress", "ready"]


def ready() -> None:
    """Tell psboot that this task is ready; `--ready=notify` waits for it."""
    _send("ready", may_drop=False)


def progress(step: int, total: int | None = None) -> None:
    """Report that training reached `step`, of `total` if known. Cheap enough for every step."""
    _send(f"progress {int(step)} {int(total or 0)}", may_drop=True)


def _send(message: str, *, may_drop: bool) -> None:
    sender, _, path = os.environ.get("PSBOOT_NOTIFY", "").partition(":")
    if not path:
        return
    # A trainer must never fail because its agent is busy or gone.
    with contextlib.suppress(OSError):
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.set_blocking(pipe, not may_drop)
            os.write(pipe, f"{sender} {message}\n".encode())
        finally:
            os.close(pipe)
