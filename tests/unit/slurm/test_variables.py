"""Every input variable in the manuals of the installed Slurm has been decided on."""

import gzip
import re
from pathlib import Path

import pytest

from psboot.base.errors import Refused
from psboot.slurm import commands
from psboot.slurm.environment import is_hidden, with_choices
from psboot.slurm.job_plan import JobPlan

# Left for Slurm to honour, by the name after the prefix.
HONOURED = {
    # The user's or the site's own choices, which change nothing that psboot relies on.
    *(
        "ACCTG_FREQ",
        "BATCH",
        "BURST_BUFFER",
        "CONTAINER",
        "CORE_SPEC",
        "CPU_FREQ_REQ",
        "DELAY_BOOT",
    ),
    *(
        "DEPENDENCY",
        "EPILOG",
        "GPU_FREQ",
        "GRES_FLAGS",
        "IGNORE_PBS",
        "MPI_TYPE",
        "NETWORK",
        "POWER",
    ),
    *("PROFILE", "PROLOG", "REQ_SWITCH", "RESV_PORTS", "SPREAD_JOB", "TASK_EPILOG", "TASK_PROLOG"),
    *("THREADS", "THREAD_SPEC", "UMASK", "USE_MIN_NODES", "WAIT4SWITCH", "WAIT_ALL_NODES", "CONF"),
    *("PMI_KVS_NO_DUP_KEYS", "BITSTR_LEN", "TOPO_LEN", "CONF_OUT"),
    # An option of ours overrules these, and the job's id is checked.
    *("JOB_ID", "JOB_NAME", "JOB_NUM_NODES", "NNODES", "TIME_FORMAT"),
}


def variables_in(command):
    page = Path(f"/usr/share/man/man1/{command}.1.gz")
    if not page.exists():
        pytest.skip("needs Slurm's manual pages")
    text = gzip.decompress(page.read_bytes()).decode()
    section = re.split(r'\.SH "?(?:INPUT )?ENVIRONMENT VAR', text)[1].split("\n.SH")[0]
    return set(
        re.findall(r"\.TP.*\n\\fB((?:SLURM|SRUN|SBATCH|SALLOC|S[A-Z]+)_[A-Z_0-9]+)", section)
    )


@pytest.mark.parametrize("command", ["srun", "sbatch", "salloc"])
def test_submitting_commands(command):
    names = variables_in(command)
    chosen = {name for name in names if with_choices(JobPlan("x", "/x"), {name: "1"})[1]}
    left = {name for name in names - chosen if not is_hidden(name)}
    assert len(names) > 30
    assert {name for name in left if name.partition("_")[2] not in HONOURED} == set()


@pytest.mark.parametrize("command", ["squeue", "sinfo", "scancel", "scontrol"])
def test_asking_commands(command, monkeypatch):
    names = variables_in(command)
    for name in names:
        monkeypatch.setenv(name, "set")
    seen = {
        line.partition("=")[0]
        for line in commands.ask(["env"]).splitlines()
        if line.endswith("=set")
    }
    assert len(names) > 5
    assert {name for name in seen & names if name.partition("_")[2] not in HONOURED} == set()


def test_a_time_limit_that_cannot_be_read_names_its_variable():
    with pytest.raises(Refused, match="SBATCH_TIMELIMIT"):
        with_choices(JobPlan("x", "/x"), {"SBATCH_TIMELIMIT": "2h"})
