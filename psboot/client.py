"""Optional calls that a trainer can make. They do nothing outside a psboot run."""

import contextlib
import json
import os
from typing import SupportsFloat, SupportsInt

__all__ = ["progress", "ready"]

# A notice must fit one write that Linux keeps whole, which is 4,096 bytes.
_MAX_METRICS_BYTES = 3800


def ready() -> None:
    """Tell psboot that this task is ready; `--ready=notify` waits for it."""
    _send("ready", may_drop=False)


def progress(step: SupportsInt, total: SupportsInt | None = None, **metrics: SupportsFloat) -> None:
    """Report that training reached `step`, of `total` if known. Cheap enough for every step.

    A metric is a number, or a scalar of PyTorch, NumPy or JAX. The training loss is `loss`.
    """
    if "PSBOOT_NOTIFY" not in os.environ:
        return
    numbers = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
    while len(text := json.dumps(numbers)) > _MAX_METRICS_BYTES:
        del numbers[next(name for name in reversed(numbers) if name != "loss")]
    _send(f"progress {int(step)} {0 if total is None else int(total)} {text}", may_drop=True)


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
