"""Reads the default flag files and `--flagfile`, allowing for quotes and comments."""

import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psboot.base import laptop
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.base.text import decoded

COMMAND_LINE = "the command line"
PROJECT_FILE = "psboot.flags"
SSH_FLAGS = ("ssh", "ssh_python", "psboot_ssh", "psboot_ssh_python")
_FLAG_LINE = re.compile(r"(--?[\w.\-]+)(?:\s*=\s*|\s+|$)(.*)")
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)'|\u201c([^\u201d]*)\u201d)(?:\s+#.*)?""")
_read_pipes: dict[tuple[int, int], bytes] = {}


class Word(NamedTuple):
    """One argument, and where it came from. A higher `layer` overrides a lower one."""

    text: str
    source: str = COMMAND_LINE
    layer: int = 2
    # The flag's value as an earlier run has read it, where reading it again could give another.
    parsed: object = None

    @property
    def is_default(self) -> bool:
        return self.layer < 2

    def error(self, problem: str) -> Refused:
        return Refused(problem if self.source == COMMAND_LINE else f"{self.source}: {problem}")


def split_command(arguments: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Split the arguments at the first `--`, into the flags and the trainer's command."""
    flags = list(itertools.takewhile(lambda word: word != "--", arguments))
    return flags, tuple(arguments[len(flags) + 1 :])


def with_defaults(arguments: Sequence[str]) -> list[Word]:
    """Return the words of the default files and then of `arguments`, flag files expanded."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    project = absolute(PROJECT_FILE) if laptop.served else f"./{PROJECT_FILE}"
    files = enumerate((os.path.join(config, "psboot", "flags"), project))
    words = [
        word for layer, path in files if os.path.exists(path) for word in read_file(path, layer)
    ]
    if laptop.ON_CLUSTER_VARIABLE in os.environ:
        words = [word for word in words if flag_name(word.text) not in SSH_FLAGS]
    if laptop.served:
        sent = [Word(*word) for word in laptop.served.default_flags]
        # The cluster may have a clone of the laptop's file, whose --setup must not run twice.
        texts = {word.text for word in sent}
        words = [w._replace(layer=w.layer - 2) for w in words if w.text not in texts] + sent
    return [*words, *_expand(list(map(Word, arguments)), ())]


def read_file(path: str, layer: int = 2) -> list[Word]:
    """Return the words of one flag file, and of those that it includes. Raises Refused."""
    return list(_expand([Word(f"--flagfile={path}", layer=layer)], ()))


def _expand(words: Sequence[Word], open_files: tuple[str, ...]) -> Iterator[Word]:
    remaining = iter(words)
    for word in remaining:
        flag, equals, path = word.text.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield word
            continue
        path = path if equals else next(remaining, Word("")).text
        if laptop.served and not word.is_default and path in laptop.served.flag_files:
            yield from (Word(*sent) for sent in laptop.served.flag_files[path])
            continue
        path = os.path.expanduser(path)
        if os.path.realpath(path) in open_files:
            raise word.error(f"the flag file {path} includes itself. Remove this line.")
        try:
            content = _content_of(path)
        except OSError as error:
            raise word.error(f"cannot read the flag file {path!r}: {error.strerror}.") from None
        yield from _expand(_words(content, path, word.layer), (*open_files, os.path.realpath(path)))


def _content_of(path: str) -> bytes:
    """Read a file. A command reads its flag files more than once, which a pipe does not allow."""
    facts = os.stat(path)
    key, is_pipe = (facts.st_dev, facts.st_ino), not stat.S_ISREG(facts.st_mode)
    if is_pipe and key in _read_pipes:
        return _read_pipes[key]
    with open(path, "rb") as file:
        content = file.read()
    if is_pipe:
        _read_pipes[key] = content
    return content


def _words(content: bytes, path: str, layer: int) -> list[Word]:
    text = decoded(content)
    words = []
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text.rstrip("\x1a")), start=1):
        word = Word(raw.replace("\ufeff", "").strip(), f"{path}, line {number}", layer)
        if word.text and not word.text.startswith(("#", "//")):
            # Decoded as Python decodes argv, so that it also works in an ASCII locale.
            words.append(word._replace(text=os.fsdecode(_argument(word).encode())))
    return words


def _argument(line: Word) -> str:
    """Turn one line of a flag file into `--name` or `--name=value`. Raises Refused."""
    if "\ufffd" in line.text or "\0" in line.text:
        raise line.error("this line is not UTF-8. Save the file as UTF-8.")
    text = line.text.removesuffix(" \\").rstrip()  # Pasted from a shell script.
    match = _FLAG_LINE.fullmatch(text)
    if not match or text == "--":
        raise line.error(f"{text!r} is not a flag. Write one --name=value on each line.")
    flag, value = match.groups()
    if quoted := _QUOTED.fullmatch(value):
        return f"{flag}={''.join(filter(None, quoted.groups()))}"
    rest = re.sub(r"(\s\s+#|\s#(?!\S)).*", "", text[len(flag) :])
    if not rest:
        return flag
    value = re.sub(r"^\s*=?\s*", "", rest)
    if re.search(r"\s#|\S\s+--\w", f" {value}" if "=" not in rest else value):
        raise line.error(
            f"{flag} is followed by another flag or an unclear comment. "
            "Give each its own line, or put the value in quotes."
        )
    return f"{flag}={value}"


def site_default(name: str, otherwise: str) -> str:
    """Return the value that the default flag files give a flag, or `otherwise`."""
    return last_value(with_defaults([]), name, otherwise)


def last_value(words: Sequence[Word], name: str, otherwise: str) -> str:
    """Return a flag's value, where that is needed before the words can be parsed as a whole."""
    value = otherwise
    for word, following in zip(words, [*words[1:], Word("")], strict=False):
        if flag_name(word.text) == name:
            value = word.text.partition("=")[2] if "=" in word.text else following.text
    return value


def flag_name(word: str) -> str:
    """Return the name in a word such as `--base-folder=x`, with underscores."""
    return word.partition("=")[0].lstrip("-").replace("-", "_") if word.startswith("-") else ""
