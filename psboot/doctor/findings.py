"""The result of one check of `psboot doctor`."""

from typing import Literal

from psboot.base.codec import Tagged


class Finding(Tagged):
    """One check's result. `fix` says what to do about a warning or a failure."""

    level: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str
    fix: str = ""

    def line(self) -> str:
        return f"{self.level:<5} {self.subject}: {self.text}" + (
            f"\n      {self.fix}" if self.fix else ""
        )
