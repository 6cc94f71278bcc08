"""Remembers the submissions whose answer has not come, so that a repeat does not run twice."""

import contextlib
import hashlib
import json
import os

from psboot.base.user_state import state_path


class Token:
    """The name of one submission. The same request gets the same name until it is answered."""

    def __init__(self, request: object) -> None:
        name = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]
        self._path = state_path("unanswered", name)
        self.is_sent = self.is_repeat = os.path.islink(self._path)
        self.text = os.readlink(self._path) if self.is_repeat else os.urandom(12).hex()

    def remember(self) -> None:
        self.is_sent = True
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(self.text, self._path)  # A link is made whole, or not at all.

    def forget(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
