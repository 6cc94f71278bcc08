"""Plain-text tables."""

from collections.abc import Sequence

from psboot.base.text import printable


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Align rows in columns. None is an empty cell."""
    cells = [
        ["" if cell is None else printable(str(cell)).replace("\n", " ") for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
