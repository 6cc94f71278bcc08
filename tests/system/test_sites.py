"""The same command works on each kind of site: in the foreground, detached and inside a job."""

import re
import shlex
from collections import Counter

import pytest

from tests.lab.hosts import REPOSITORY, wait_for
from tests.lab.sites import NODES, SITES

RECORD_JOB = """
import subprocess
job = subprocess.getoutput("/usr/bin/scontrol -d show job $SLURM_JOB_ID") if TASK == 0 else ""
mark("seen", {"env": dict(os.environ), "job": job})
"""


@pytest.mark.parametrize("kind", SITES)
def test_every_mode_gets_all_gpus_cpus_and_memory(user_slurm, kind):
    site = SITES[kind]
    slurm = user_slurm(site.gpus, *site.options)
    shell, probe = site.shell_of(slurm), slurm.probe(RECORD_JOB)
    words = (f"--num_nodes={NODES}", "--framework=plain", *probe)
    inner = shlex.join(["psboot", "--run_name=inside", *words])
    for name, command in {
        "foreground": ("psboot", "--run_name=foreground", *words),
        "detached": ("psboot", "--run_name=detached", "--detach", *words),
        "inside": ("sbatch", "-oout", f"-N{NODES}", *site.header.split(), f"--wrap={inner}"),
    }.items():
        result = slurm.run(*command, **shell)
        assert result.code == 0, result.text
        wait_for(lambda: not slurm.queue(), 40, every=0.2)
        status = slurm.psboot("status", name).text
        assert (f"{name}: succeeded" in status, "warning" in status) == (True, False), (
            result.text,
            status,
        )

        seen = slurm.marks("seen", name)
        envs = [task["env"] for task in seen.values()]
        pins = {(env["PSBOOT_NODE"], env[site.pin]) for env in envs}
        assert len(pins) == len(envs), name
        assert all(pin.isdecimal() for _, pin in pins), name
        assert list(Counter(node for node, _ in sorted(pins)).values()) == site.gpu_counts, name
        cpus = {env["PSBOOT_NODE"]: int(env["SLURM_CPUS_ON_NODE"]) for env in envs}
        assert tuple(cpus.values()) == site.cpus, name
        if site.pin != "CUDA_VISIBLE_DEVICES":  # ROCm counts these from 0 again.
            other_pins = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
            assert {env.get(other, "0") for env in envs for other in other_pins} == {"0"}, name
        if site.megabytes and (name != "inside" or "--mem" in site.header):
            assert set(re.findall(r" Mem=(\d+)", seen["worker-0"]["job"])) == {str(site.megabytes)}


def test_the_manual_has_a_row_for_each_site():
    page = (REPOSITORY / "docs" / "sites.md").read_text()
    assert [kind for kind in SITES if f"| {kind} |" not in page] == []
