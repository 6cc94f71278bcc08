"""The laptop's side of one command: it sends the request, and answers what the cluster asks."""

import contextlib
import os
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from psboot.base.errors import Refused
from psboot.spec.flag_files import (
    SSH_FLAGS,
    Word,
    flag_name,
    last_value,
    read_file,
    split_command,
    with_defaults,
)
from psboot.ssh.connection import Connection, ConnectionLostError
from psboot.ssh.messages import Code, Request
from psboot.ssh.project import Project, root_of
from psboot.ssh.target import Target, files_named_in

if TYPE_CHECKING:
    from psboot.ssh.tokens import Token


class Session:
    """One request. Making it runs the checks that need no login, and raises Refused.

    With `sends_code` the project goes along, and with `submits` the request never takes effect twice.
    """

    def __init__(
        self, target: Target, arguments: Sequence[str], *, sends_code: bool, submits: bool = False
    ) -> None:
        root = root_of(target)
        self.project = Project(root) if sends_code else None
        # What to do with each kind of message that only some commands expect.
        self.handlers: dict[str, Callable[..., object]] = {}
        self._target, self._submits, self._submitted_run = target, submits, ""
        self._token: Token | None = None
        arguments = list(map(self.project.for_cluster, arguments) if self.project else arguments)
        self._flags = flags = split_command(arguments)[0]
        self.request = Request(
            arguments,
            [],
            target.host,
            os.path.relpath(os.getcwd(), root),
            _plain(with_defaults([])),
            {path: _plain(read_file(path)) for path in files_named_in(flags)},
            list(target.typed_flags),
            sends_code,
        )

    def run(self, connection: Connection) -> int:
        """Return the command's exit status. Raises Refused or ConnectionLostError."""
        with contextlib.suppress(EOFError):
            connection.channel.send(self.request)
            if self.project:
                connection.channel.send(self._code(self.project))
            while True:
                self._answer(connection)
        try:
            status = connection.wait()
        except ConnectionLostError as error:
            raise ConnectionLostError(f"{error}{self._after_loss()}") from None
        # After any other status, Slurm may have a job that it has not confirmed.
        if self._token and status in (0, 2):
            self._token.forget()
        return status

    def _code(self, project: Project) -> Code:
        from psboot.base.git import code_version
        from psboot.ssh.dependencies import read_dependencies
        from psboot.ssh.tokens import Token

        if self._submits:
            self._token = Token([self._target[:2], project.root, self.request[:4]])
        token, is_repeat = (self._token.text, self._token.is_repeat) if self._token else ("", False)
        dependencies = ""
        with contextlib.suppress(Refused):  # Only `install` needs them to be readable.
            dependencies = read_dependencies(project.root).digest
        return Code(
            project.files(), code_version(self.request.arguments), dependencies, token, is_repeat
        )

    def _answer(self, connection: Connection) -> None:
        channel = connection.channel
        try:
            match channel.receive():
                case ["want", [*names]] if self.project:
                    self.project.send(channel, names)
                    if self._token:
                        self._token.remember()
                    channel.send("go on")
                case ["submitted", str(name)] if self._token:
                    self._submitted_run = name
                    self._token.forget()
                case [str(kind), *values] if kind in self.handlers:
                    self.handlers[kind](*values)
                case _:
                    raise ValueError("a message of no known kind")  # noqa: TRY301
        except (TypeError, ValueError) as error:
            raise Refused(
                f"the answer from {self._target.host} makes no sense ({error}). Type `psboot install`."
            ) from None

    def _after_loss(self) -> str:
        """Return what the user can do about a lost connection, as the end of a sentence."""
        if name := self._submitted_run:
            where = shlex.join([name, *self._base_folder_flags(), *self._target.typed_flags])
            return (
                f", and {name} goes on. `psboot logs {where} --follow` shows all of its log, and "
                f"`psboot wait {where}` how it ends."
            )
        if self._token and self._token.is_sent:
            return (
                " before the answer came, so the run may have been submitted. Type the same "
                "command again: it will not run twice."
            )
        if self._token:
            return ", and nothing was submitted. Try again."
        return ". That harms no run: type the command again."

    def _base_folder_flags(self) -> list[str]:
        folder = last_value(list(map(Word, self._flags)), "base_folder", "")
        return [f"--base_folder={folder}"] if folder else []


def _plain(words: Sequence[Word]) -> list[Any]:
    return [word[:3] for word in words if flag_name(word.text) not in SSH_FLAGS]
