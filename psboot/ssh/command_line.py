"""Runs a `psboot` command line on the cluster, with this terminal."""

import contextlib
import functools
import os
import signal
import sys
import termios
import time
import tty
from collections.abc import Sequence

from psboot.base.version import VERSION
from psboot.spec.flag_files import split_command
from psboot.ssh.connection import Connection, ConnectionLostError
from psboot.ssh.link import write_all
from psboot.ssh.messages import Terminal
from psboot.ssh.session import Session
from psboot.ssh.target import Target, without_ssh

# A launch is the command that has no verb.
_SUBMITTING = ("", "rerun", "resume")
_INTERACTIVE = ("exec", "attach")
_LOST_STATUS = 255  # As with ssh, the outcome is unknown.
_SHOW_CURSOR = b"\x1b[?25h\n"


def run_on_cluster(target: Target, verb: str, arguments: Sequence[str]) -> int:
    """Run a verb or a launch, whose `arguments` begin with the verb. Returns the exit status."""
    flags, _ = split_command(arguments)
    arguments = [*without_ssh(flags), *arguments[len(flags) :]]
    sends_code = verb in (*_SUBMITTING, "restart", "install")
    session = Session(target, arguments, sends_code=sends_code, submits=verb in _SUBMITTING)
    wheel = b""
    if verb == "install":
        from psboot.ssh.installing import prepare_install

        wheel = prepare_install(session)
    screen = _Screen(verb, flags)
    connection = Connection(target, screen.terminal, screen.attach, wheel)
    if verb in ("fetch", "report"):
        from psboot.ssh.downloads import receive_run

        session.handlers["offer"] = functools.partial(receive_run, connection.channel, arguments)
    with contextlib.closing(connection), contextlib.closing(screen):
        screen.pass_signals_to(connection)
        try:
            return session.run(connection)
        except ConnectionLostError as error:
            screen.close()
            if screen.terminal.size:
                write_all(1, _SHOW_CURSOR)
            unheard = " The cluster may not have got your Ctrl-C." if screen.interrupts else ""
            print(f"psboot: {error}{unheard}", file=sys.stderr)
            return _LOST_STATUS


class _Screen:
    """The laptop's terminal and signals, which are passed on to the command on the cluster."""

    def __init__(self, verb: str, flags: Sequence[str]) -> None:
        self._may_ask = verb == "rm" and "--yes" not in flags
        self.interrupts = 0
        self._verb, self._began = verb, time.monotonic()
        self._cooked_mode: list[int | list[bytes | int]] | None = None

    @property
    def terminal(self) -> Terminal:
        if not os.isatty(1):
            return Terminal(is_merged=os.path.sameopenfile(1, 2))
        return Terminal(
            (os.get_terminal_size(1).lines, os.get_terminal_size(1).columns),
            self._verb in _INTERACTIVE and os.isatty(0),
            os.path.sameopenfile(1, 2),
            {name: os.environ[name] for name in ("TERM", "NO_COLOR") if name in os.environ},
        )

    def attach(self, connection: Connection) -> None:
        """Hand over the keyboard, now that ssh has asked for all that it needs."""
        if self._verb == "doctor":
            host, seconds = connection.target.host, time.monotonic() - self._began
            line = f"ok    connection: psboot {VERSION} on {host} answers, in {seconds:.1f} s\n"
            write_all(1, line.encode())
        if self.terminal.is_interactive:
            self._cooked_mode = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
        # Another verb must not eat the input of the script that calls it.
        if self._verb in _INTERACTIVE or self._may_ask:
            connection.forward_input()
        else:
            connection.end_input()

    def pass_signals_to(self, connection: Connection) -> None:
        def interrupt(*_: object) -> None:
            self.interrupts += 1
            if self.interrupts > 2 or not connection.is_logged_in:
                raise KeyboardInterrupt
            connection.interrupt()

        def resize(*_: object) -> None:
            if connection.is_logged_in:
                connection.update(self.terminal)

        def leave(number: int, _frame: object) -> None:
            sys.exit(128 + number)

        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGWINCH, resize)
        signal.signal(signal.SIGTERM, leave)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, leave)

    def close(self) -> None:
        if self._cooked_mode:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._cooked_mode)
