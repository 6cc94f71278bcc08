"""A forked PyTorch rank waits a little for rank 0's store."""

import socket
import threading

import pytest

from psboot.agent.preload.torch_store import await_store

FOREVER = 10**6


@pytest.fixture
def store():
    """A socket that has its port, and does not listen yet."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def variables(store, **changes):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.getsockname()[1])}
    return {"TORCHELASTIC_USE_AGENT_STORE": "False", "RANK": "1", **address, **changes}


def waiting_rank(env, seconds=FOREVER):
    rank = threading.Thread(target=await_store, args=(env, seconds), daemon=True)
    rank.start()
    return rank


def test_a_later_rank_waits_until_the_store_listens(store):
    rank = waiting_rank(variables(store))
    rank.join(0.05)
    assert rank.is_alive()

    store.listen()
    rank.join(30)
    assert not rank.is_alive()


@pytest.mark.parametrize(
    ("changes", "seconds"),
    [
        ({}, 0.01),
        ({"RANK": "0"}, FOREVER),
        ({"TORCHELASTIC_USE_AGENT_STORE": ""}, FOREVER),
        ({"MASTER_PORT": "no port"}, FOREVER),
    ],
    ids=["the time is up", "rank 0", "another framework", "a bad address"],
)
def test_a_rank_goes_on_without_the_store(store, changes, seconds):
    rank = waiting_rank(variables(store, **changes), seconds)
    rank.join(30)
    assert not rank.is_alive()
