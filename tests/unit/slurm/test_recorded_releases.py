"""psboot reads the real output of later Slurm releases, as tests/lab/recording.py has kept it."""

import json
import os
import shlex

import pytest

from psboot.slurm import commands, srun_messages
from tests.unit.slurm.reading import RECORDINGS, read

PLAIN_UID = 1


@pytest.fixture(params=["24.11", "26.05"])
def recording(request):
    return json.loads((RECORDINGS / f"{request.param}.json").read_text())


@pytest.fixture
def reading(recording, monkeypatch):
    def replay(argv, *_, **__):
        return "\n".join(recording["answers"][shlex.join(argv)])

    monkeypatch.setattr(commands, "call", replay)
    monkeypatch.setattr(os, "geteuid", lambda: PLAIN_UID)
    monkeypatch.setattr("psboot.slurm.accounting.user_name", lambda _: "daemon")
    return read(recording["jobs"])


def test_the_site_and_the_users_limits(reading):
    assert (reading.site.default_partition, reading.site.enforces_limits) == ("gpu", True)
    assert {(kind.gpus, kind.cpus, kind.is_available) for kind in reading.site.kinds} == {
        (2, 8, True)
    }
    assert {(x.name, x.resource, x.value, x.is_certain) for x in reading.limits.all} == {
        ("MaxWall", "time", 1800, True),
        ("MaxTRESPerJob", "cpu", 8, True),
        ("MaxTRESPerJob", "gres/gpu", 2, True),
        ("MaxTRESPerUser", "mem", 20480, True),
    }


def test_only_an_exclusive_job_has_whole_nodes(reading):
    held = [reading.resources[name] for name in ("whole", "shared")]
    assert [(each.has_whole_nodes, each.gpus, each.uid) for each in held] == [
        (True, {"gpu01": 2}, PLAIN_UID),
        (False, {"gpu02": 1}, PLAIN_UID),
    ]
    assert reading.has_step


@pytest.mark.parametrize("source", ["infos", "listed"])
def test_states_and_reasons(reading, source):
    infos = getattr(reading, source)
    assert {name: (info.state, info.reason) for name, info in infos.items() if info.waiting} == {
        "held": ("PENDING", "JobHeldUser"),
        "too long": ("PENDING", "QOSMaxWallDurationPerJobLimit"),
    }
    whole = infos["whole"]
    assert (whole.state, whole.batch_host, whole.preempted) == ("RUNNING", "gpu01", False)


def test_what_a_cancelled_step_prints(recording):
    steps = [line for line in recording["cancelled"] if "STEP" in line]
    assert list(map(srun_messages.stop_cause, steps)) == ["cancelled"]
