"""Runs a command as a person would, in a terminal."""

import os
import pty
import select
import subprocess

import pytest

from tests.lab.hosts import wait_for


class Terminal:
    """A command in a real terminal."""

    def __init__(self, host, *argv):
        self.text, (self._master, slave) = "", pty.openpty()
        words, streams = (
            [*host.enter, "setsid", "--ctty", "--wait", *argv],
            dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        self.process = subprocess.Popen(words, env={**host.env, "TERM": "xterm"}, **streams)

    def expect(self, words):
        def has_appeared():
            if select.select([self._master], [], [], 0.05)[0]:
                self.text += os.read(self._master, 65536).decode(errors="replace")
            return words in self.text

        try:
            wait_for(has_appeared, 60)
        except TimeoutError:
            pytest.fail(f"no {words!r} in {self.text!r}")
        self.text = self.text.partition(words)[2]

    def type(self, text):
        os.write(self._master, text.encode())
