"""Reads the trials of `--sweep_file` from a spreadsheet's .csv or from a .jsonl."""

import io
import json
import os
import re
from collections.abc import Iterator

from msgspec import Struct

from psboot.base.text import decoded, size
from psboot.spec.grid import MAX_TRIALS, NAME
from psboot.spec.value_types import Kind

MAX_BYTES = 16 * 1024 * 1024
# A trial's line number in the file, and its parameters.
_Row = tuple[int, dict[str, str]]


class TrialTable(Struct, frozen=True):
    """The trials of a file. None stands for a parameter that a trial leaves out."""

    names: tuple[str, ...]
    rows: tuple[tuple[str | None, ...], ...]


def read_trials(path: str) -> TrialTable | None:
    """Read a trial file, or return None if `path` is empty. Raises ValueError."""
    if not path:
        return None
    read_rows = {".csv": _csv_rows, ".tsv": _csv_rows, ".jsonl": _json_rows}.get(
        os.path.splitext(path)[1].lower()
    )
    if read_rows is None:
        raise ValueError("it takes a .csv or a .jsonl file; a spreadsheet can save the first")
    lines: dict[frozenset[tuple[str, str]], int] = {}
    rows = []
    for line, row in read_rows(_text_of(os.path.expanduser(path))):
        if (first := lines.setdefault(frozenset(row.items()), line)) != line:
            raise ValueError(f"line {line} repeats line {first}; to repeat a trial, add a seed")
        rows.append(row)
        if len(rows) > MAX_TRIALS:
            raise ValueError(f"it has more than {MAX_TRIALS:,} trials; split it over several runs")
    if not rows:
        raise ValueError("it holds no trial")
    names = tuple(dict.fromkeys(name for row in rows for name in row))
    return TrialTable(names, tuple(tuple(map(row.get, names)) for row in rows))


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {size(MAX_BYTES)}; split it over several runs")
    text = decoded(content)
    if bad := re.search("[\ufffd\0]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8")
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def _name(text: str, line: int) -> str:
    name = text.strip().removeprefix("--")
    if not re.fullmatch(NAME, name):
        raise ValueError(f"{text!r} on line {line} cannot name a flag, as lr or model.depth can")
    return name


def _csv_rows(text: str) -> Iterator[_Row]:
    # Excel reads the separator from a first line such as `sep=;`.
    text = re.sub(r'\A"?sep=."?[,;\t]*\n', "\n", text)
    heading = re.search(r"^.*\w.*$", text, re.MULTILINE)
    separator = max(",;\t", key=heading[0].count) if heading else ","
    records = _records(text, separator)
    line, cells = next(records, (0, []))
    names = [_name(cell, line) if cell else "" for cell in cells]
    if any(re.fullmatch(r"[0-9][0-9.e+-]*", name) for name in names):
        raise ValueError(f"line {line} holds values; the first line must name the flags")
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"line {line} names {duplicates[0]} twice")
    needed = max((column + 1 for column, name in enumerate(names) if name), default=0)
    for line, cells in records:
        stray = [
            cell
            for column, cell in enumerate(cells)
            if cell and not "".join(names[column : column + 1])
        ]
        if stray or len(cells) < needed:
            what = f"{stray[0]!r} under no heading" if stray else "too few cells"
            raise ValueError(f"line {line} has {what}; quote a value that holds {separator!r}")
        for cell in cells if separator != "," else ():
            if re.fullmatch(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?", cell):
                raise ValueError(
                    f"{cell} on line {line} may be a number with a decimal comma; write it with a "
                    "point, or if it is a list, save the file with commas between the cells"
                )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank."""
    import csv

    lines = (re.sub(r"[ \xa0]+$", "", line) for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; check its quotes") from None


def _json_rows(text: str) -> Iterator[_Row]:
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        try:
            # Numbers stay as typed: 1e-4 must not become 0.0001 in a trial's name.
            typed = json.loads(content.strip(), parse_float=str, parse_int=str)
            row = json.loads(content.strip())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {line} is not JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(row, dict) or not row:
            raise ValueError(f'line {line} is not an object such as {{"lr": 0.1}}')
        values = {
            k: typed[k] if isinstance(typed[k], str) else json.dumps(v) for k, v in row.items()
        }
        if re.search("[\0\ud800-\udfff]", "".join(values.values())):
            raise ValueError(f"line {line} holds a character that no argument can")
        yield line, {_name(k, line): v for k, v in values.items() if row[k] is not None}


TRIAL_FILE = Kind(read_trials)
