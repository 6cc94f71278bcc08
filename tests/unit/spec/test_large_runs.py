"""However many nodes a run has, they send the coordinator no more than it can take."""

import pytest

from psboot.launcher.checking.build_settings import settings_from
from psboot.launcher.checking.invocation import read_invocation
from psboot.spec.trainer_flags import NoFlags


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def read(*flags):
        words = ["--run_name=x", *flags, "--", "true"]
        return settings_from(read_invocation(words, lambda *_: NoFlags()))

    return read


@pytest.mark.parametrize(("nodes", "timeout"), [(4, 15), (4000, 15), (16384, 61)])
def test_messages_are_bounded_and_a_node_may_miss_two_heartbeats(settings_of, nodes, timeout):
    settings = settings_of(f"--num_nodes={nodes}")

    assert settings.node_timeout == timeout >= 3 * settings.heartbeat_interval
    assert nodes / settings.heartbeat_interval < 810
    assert nodes / settings.report_interval < 201


def test_a_given_node_timeout_stands(settings_of):
    assert settings_of("--num_nodes=16384", "--node_timeout=15").node_timeout == 15
