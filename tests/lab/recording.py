"""Records what a Slurm release answers to psboot's queries, for the unit tests to replay.

tests/lab/with-slurm forky -- .venv/bin/python -m tests.lab.recording
"""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from unittest import mock

from psboot.slurm import commands
from tests.lab import hosts
from tests.unit.slurm.reading import RECORDINGS, read

_LIMITS = ("MaxWall=30", "MaxTRESPerJob=cpu=8,gres/gpu=2", "MaxTRESPerUser=mem=20G")
_JOBS = {
    "whole": "--exclusive --gres=gpu:2",
    "shared": "-c2 --gres=gpu:1",
    "held": "--hold",
    "too long": "--time=60",
}


def _print_answers(job_ids: Mapping[str, str]) -> None:
    answers, call = {}, commands.call

    def call_and_keep(argv: Sequence[str], env: Mapping[str, str], timeout: float) -> str:
        answers[shlex.join(argv)] = (output := call(argv, env, timeout=timeout)).splitlines()
        return output

    with mock.patch.object(commands, "call", call_and_keep):
        read(job_ids)
    print(json.dumps(dict(sorted(answers.items()))))


def _record(user: hosts.Host) -> None:
    user.set_qos(*_LIMITS)
    sbatch = (
        "sbatch",
        "--parsable",
        "--mem=1G",
        "--wrap=srun sh -c 'touch $SLURM_JOB_ID; sleep 99'",
    )
    jobs = {name: user.run(*sbatch, *more.split()).text.strip() for name, more in _JOBS.items()}
    hosts.wait_for(lambda: all((user.folder / jobs[name]).exists() for name in ("whole", "shared")))
    hosts.wait_for(lambda: "QOSMaxWall" in user.run("squeue", "--format=%r").text, every=0.2)
    inside = (sys.executable, "-m", "tests.lab.recording", json.dumps(jobs))
    answers = json.loads(user.run(*inside, PYTHONPATH=str(hosts.REPOSITORY)).text)

    user.run("scancel", jobs["shared"])
    hosts.wait_for(lambda: len(user.queue()) < len(jobs), every=0.2)
    cancelled = (user.folder / f"slurm-{jobs['shared']}.out").read_text().splitlines()
    release = user.run("sinfo", "--version").text.split()[-1].rpartition(".")[0]
    text = json.dumps({"jobs": jobs, "cancelled": cancelled, "answers": answers}, indent=1)
    (RECORDINGS / f"{release}.json").write_text(
        text.replace(user.env["CLUSTER_DIR"], "/lab") + "\n"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        _print_answers(json.loads(sys.argv[1]))
    else:
        memory = ("--conf", "SelectTypeParameters=CR_Core_Memory")
        with hosts.cluster("2,2", *hosts.ACCOUNTING, *memory) as lab:
            _record(hosts.Host.of_plain_user(lab))
