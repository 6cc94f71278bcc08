"""`exclusive` keeps hosts apart also where the kernel's lock does not reach them."""

import os
import threading

import pytest

from psboot.base import locks
from tests.lab.hosts import wait_for


@pytest.fixture
def file(tmp_path):
    with open(tmp_path / "file", "ab") as opened:
        yield opened


def test_it_waits_for_another_host_whose_lock_it_cannot_see(file):
    os.symlink("another-host", f"{file.name}.held")
    was_free = []

    def enter():
        with locks.exclusive(file.name, file.fileno(), 600):
            was_free.append(released.is_set())

    released, waiting = threading.Event(), threading.Thread(target=enter)
    waiting.start()
    wait_for(lambda: locks.is_locked(file.name))
    released.set()
    os.unlink(f"{file.name}.held")
    waiting.join()

    assert was_free == [True]


@pytest.mark.parametrize(("holder", "patience"), [(os.uname().nodename, 600), ("another-host", 0)])
def test_a_dead_holder_is_passed(file, tmp_path, holder, patience):
    os.symlink(holder, f"{file.name}.held")
    with locks.exclusive(file.name, file.fileno(), patience):
        assert os.readlink(f"{file.name}.held") == os.uname().nodename
    assert os.listdir(tmp_path) == ["file"]
