"""Sends the content of files over a channel, and checks the names that the other side gives.

`psboot install` runs this on a login node that has only the standard library.
"""

import os
from collections.abc import Callable, Iterable
from typing import BinaryIO

from psboot.base.digests import EXECUTABLE, LINK
from psboot.base.errors import Refused
from psboot.ssh.link import CHUNK, Channel


def send_content(channel: Channel, file: BinaryIO, most: int = 2**63) -> None:
    """Send a file from where it stands, up to `most` bytes, since a log may keep growing."""
    while chunk := file.read(min(CHUNK, most)):
        channel.send_bytes(chunk)
        most -= len(chunk)
    channel.send_bytes(b"")


def receive_content(channel: Channel, write: Callable[[bytes], object]) -> None:
    while chunk := channel.receive_bytes():
        write(chunk)


def path_below(folder: str, name: str) -> str:
    """Return the path for a name from the other side, and make the folders above it.

    Raises Refused if it would lead out of `folder`, also through a link.
    """
    *parents, last = parts = name.split("/")
    if "\0" in name or {"", ".", ".."} & set(parts):
        raise Refused(f"the other side has sent the name {name!r}, which leads out of {folder}.")
    for part in parents:
        if os.path.islink(folder := os.path.join(folder, part)):
            raise Refused(f"{folder} is a link, and psboot writes through none. Move it away.")
    os.makedirs(folder, exist_ok=True)
    return os.path.join(folder, last)


def receive_files(channel: Channel, tree: str, digests: Iterable[tuple[str, str]]) -> None:
    """Ask the laptop for files of its project, by name and digest, and put them in `tree`."""
    wanted = {name: digest for name, digest in digests if not digest.startswith(LINK)}
    channel.send(["want", list(wanted)])
    for name, digest in wanted.items():
        mode = 0o777 if digest.endswith(EXECUTABLE) else 0o666
        descriptor = os.open(path_below(tree, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            receive_content(channel, file.write)
    channel.receive()  # The laptop has noted that its command may take effect from now on.
