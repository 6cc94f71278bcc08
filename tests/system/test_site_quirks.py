"""Runs work despite a site's quirks: Slurm variables, drained nodes, missing GPUs, firewalls."""

import json
import signal
import socket

import pytest

from tests.lab.hosts import PREEMPTION, wait_for
from tests.lab.sites import Site

PLAIN = "--framework=plain"
MODES = pytest.mark.parametrize("how", [(), ("--detach",)], ids=["foreground", "detached"])
STOPS = ("Ctrl-C", "launcher killed", "scancel")
DISRUPTIVE_VARIABLES = {
    "SBATCH_EXPORT": "NONE",
    "SRUN_EXPORT_ENV": "NONE",
    "SLURM_EXPORT_ENV": "NONE",
    "SBATCH_ARRAY_INX": "1-3",
    "SBATCH_WAIT": "1",
    "SBATCH_NO_REQUEUE": "1",
    "SBATCH_ERROR": "/no/e",
    "SRUN_ERROR": "/no/e",
    "SLURM_STDERRMODE": "/no/e",
    "SLURM_LABELIO": "1",
    "SLURM_DEBUG": "3",
    "SLURM_NTASKS_PER_GPU": "1",
    "SRUN_CPUS_PER_TASK": "1",
    "SLURM_GPU_BIND": "single:1",
    "SLURM_STEP_GRES": "none",
    "SLURM_IMMEDIATE": "1",
    "SLURM_WORKING_DIR": "/no",
    "SLURM_OVERLAP": "1",
    "SLURM_DISTRIBUTION": "arbitrary",
    "SLURM_EXIT_ERROR": "0",
    "SLURM_TIME_FORMAT": "relative",
    "SQUEUE_PARTITION": "none",
    "SQUEUE_STATES": "CD",
    "SINFO_PARTITION": "none",
    "SCANCEL_INTERACTIVE": "1",
    "SCANCEL_PARTITION": "none",
    "ROCR_VISIBLE_DEVICES": "7",
}


@MODES
def test_slurm_variables_in_the_users_shell_do_not_affect_psboots_calls(slurm, how):
    probe = slurm.probe("describe(); forever()")
    run = slurm.launch(PLAIN, "--num_nodes=2", *how, *probe, MINE="here", **DISRUPTIVE_VARIABLES)
    wait_for(lambda: len(slurm.marks("seen")) == 4 or run.popen.poll() or not slurm.view().live)
    envs = [task["env"] for task in slurm.marks("seen").values()]
    assert [(env["MINE"], env["SLURM_CPUS_ON_NODE"]) for env in envs] == [("here", "8")] * 4, (
        run.text
    )
    assert (envs[0]["SBATCH_WAIT"], slurm.queue()) == ("1", ["RUNNING"])
    assert (
        json.loads(slurm.psboot("status", "x", "--json", **DISRUPTIVE_VARIABLES).text)["state"]
        == "running"
    )
    assert slurm.psboot("cancel", "x", **DISRUPTIVE_VARIABLES) == (0, "psboot: x is cancelled\n")


@MODES
def test_a_drained_node_means_waiting_and_a_limit_means_a_refusal(own_slurm, how):
    slurm = own_slurm("2,2", "--partition", "MaxTime=60")
    slurm.drain("gpu02")
    for flag, why in (
        ("--num_nodes=3", "not grant 3"),
        ("--time=61", "allows a job 1 h"),
        ("--gres=gpu:3", "gpu:3"),
    ):
        result = slurm.launch(PLAIN, flag, *how, "--", "true").wait()
        assert (result.code, why in result.text, slurm.queue()) == (2, True, []), result.text

    slurm.launch(PLAIN, "--num_nodes=2", *how, *slurm.probe("describe()"))
    wait_for(lambda: slurm.view().job and "pending (" in slurm.status()["phase"], every=0.3)
    slurm.run("scontrol", "update", "NodeName=gpu02", "State=RESUME")
    assert slurm.wait_for_end().state == "succeeded"
    assert [task["env"]["SLURM_CPUS_ON_NODE"] for task in slurm.marks("seen").values()] == ["8"] * 4


@pytest.mark.parametrize(
    ("site", "cpus"),
    [(("--partition", "DefCpuPerGPU=4"), "4"), ((), "2")],
    ids=["a default", "none"],
)
@MODES
def test_a_shared_node_gives_the_sites_default_or_a_cpu_for_each_task(own_slurm, site, cpus, how):
    slurm = own_slurm("2", *site)
    slurm.launch(
        "--noexclusive", "--gres=gpu:1", *how, *slurm.probe("describe(); await_marks('seen', 2)")
    )
    assert slurm.wait_for_marks("seen", 2)["worker-0"]["env"]["SLURM_CPUS_ON_NODE"] == cpus


@pytest.mark.parametrize("option", ["--threads-per-core=1", "--hint=nomultithread"])
@MODES
def test_one_thread_for_each_core(own_slurm, option, how):
    slurm = own_slurm("2", "--node", "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2")
    run = slurm.launch(PLAIN, f"--slurm_arg={option}", *how, *slurm.probe("describe()"))
    assert (run.wait().code, slurm.wait_for_end().state) == (0, "succeeded"), run.text
    assert len(slurm.marks("seen")) == 2


@pytest.mark.parametrize("fault", ["the driver", "a prolog"])
@MODES
def test_fewer_gpus_than_asked_for_fail_before_any_task_starts(own_slurm, fault, how):
    slurm = own_slurm("2,2")
    flags, cause = [], "the driver shows fewer cards"
    if fault == "the driver":
        slurm.run_on("gpu02", "sh", "-c", "echo 1 > $FAKE_NVML_COUNT_FILE")
    else:
        prolog = slurm.folder / "prolog"
        prolog.write_text(
            "#!/bin/sh\n[ $SLURMD_NODENAME = gpu01 ] || echo export CUDA_VISIBLE_DEVICES=0\n"
        )
        prolog.chmod(0o755)
        flags, cause = [f"--srun_arg=--task-prolog={prolog}"], "Slurm gave the step only some"
    slurm.launch(
        PLAIN, "--num_nodes=2", "--gpus_per_worker=2", *flags, *how, "--", "touch", "ran"
    ).wait()

    failure = slurm.wait_for_end().failure
    assert (failure.node, (slurm.folder / "ran").exists()) == ("gpu02", False)
    assert f"node gpu02 has 1 of the 2 GPUs asked for: {cause}" in failure.reason


@pytest.mark.parametrize(("flag", "count"), [("--gres=none", 2), ("--workers_per_node=1", 1)])
def test_gpus_that_no_task_uses_are_in_the_summary(slurm, flag, count):
    assert (
        slurm.launch(PLAIN, flag, "--", "true").wait().text.count(f"the job holds {count} GPU") == 2
    )


@MODES
def test_no_agent_calls_slurm(own_slurm, how):
    slurm = own_slurm("0,0,0", "--by-address")
    note = 'echo "$SLURM_STEP_ID" >> calls; exec $real "$@"'
    shell = Site(wrappers=tuple((name, note) for name in ("sinfo", "scontrol", "squeue"))).shell_of(
        slurm
    )
    slurm.launch(PLAIN, "--num_nodes=3", *how, "--", "true", **shell).wait()
    assert slurm.wait_for_end().state == "succeeded"
    # Slurm 26.05 gives the batch script the step id -5.
    assert set((slurm.folder / "calls").read_text().splitlines()) - {"-5"} == {""}


@MODES
def test_a_home_whose_target_has_another_name_on_the_nodes(own_slurm, how):
    slurm = own_slurm("0")
    disk = slurm.folder / "disk"
    for folder in (disk / "login", slurm.folder / "node"):
        folder.mkdir(parents=True)
    # On the node the folder is mounted elsewhere, and its name on the login host leads nowhere.
    moved = f"mount --bind {disk}/login {slurm.folder}/node && mount -t tmpfs none {disk}"
    assert slurm.run_on("gpu01", "sh", "-c", moved).code == 0
    links = f"{slurm.env['CLUSTER_DIR']}/node/home"
    slurm.run("ln", "-s", disk / "login", links)
    slurm.run_on("gpu01", "ln", "-s", slurm.folder / "node", links)
    script = f'cd {links} && psboot --run_name=x {PLAIN} "$@" -- touch ran && psboot wait x'
    result = slurm.run("bash", "-c", script, "-", *how)
    assert (result.code, (disk / "login" / "ran").exists()) == (0, True), result.text


def test_the_sites_grace_time_is_used_to_save(own_slurm):
    announced = ("--conf", "SlurmctldParameters=preempt_send_user_signal")
    slurm = own_slurm("1", *PREEMPTION, *announced, "--partition", "GraceTime=60")
    probe = slurm.probe("""
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(3) or mark("saved") or sys.exit())
        mark("up")
        ATTEMPT or forever()
    """)
    slurm.launch(PLAIN, "--detach", "--grace=1", "--time=60", *probe).wait()
    slurm.wait_for_marks("up", 1)
    slurm.add_priority_partition()
    slurm.start("srun", "--partition=hi", "--exclusive", "true")
    wait_for(lambda: slurm.marks("saved"), 30)
    slurm.wait_for_state("pending", attempt=0)
    assert slurm.view().requeues == 0


def test_a_requeued_job_avoids_a_node_only_if_enough_others_can_run(own_slurm):
    slurm = own_slurm("1,1,1,0")
    slurm.drain("gpu03")
    slurm.launch(
        PLAIN, "--detach", "--num_nodes=2", "--max_requeues=1", "--", "sleep", "300"
    ).wait()
    slurm.wait_for_state("running")
    slurm.agents()["gpu02"].kill()
    wait_for(lambda: "cannot avoid gpu02" in "".join(slurm.view().notes))
    assert "ExcNodeList=(null)" in slurm.run("scontrol", "show", "job").text


def test_control_ports(slurm):
    probe = slurm.probe("""
        import socket
        mark("listening", [port for port in range(50000, 50004) if not socket.socket().connect_ex(("gpu01", port))])
    """)
    assert (
        slurm.launch(PLAIN, "--num_nodes=2", "--control_ports=50001-50002", *probe).wait().code == 0
    )
    assert slurm.marks("listening")["worker-3"] in ([50001], [50002])


def test_control_ports_that_are_all_taken(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = local.launch(
            PLAIN, "--num_nodes=2", f"--control_ports={port}-{port}", "--", "true"
        ).wait(60)
    assert (result.code, "widen --control_ports" in result.text, "Traceback" in result.text) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("moment", "ending"),
    [
        *(("pending", ending) for ending in STOPS),
        *(("running", ending) for ending in (*STOPS, "node down", "node cut off")),
    ],
)
def test_a_job_from_salloc_ends_like_any_other(own_slurm, ending, moment):
    slurm = own_slurm("1,2")
    probe = slurm.probe(
        "signal.signal(15, lambda *_: mark('saved') or sys.exit()); mark('up'); forever()"
    )
    later = ["--slurm_arg=--begin=now+600"] if moment == "pending" else ["--slurm_arg=--mpi=none"]
    run = slurm.launch(PLAIN, "--num_nodes=2", "--node_timeout=4", "--grace=2", *later, *probe)
    job = wait_for(lambda: slurm.view().job).job_id
    slurm.wait_for_marks("up", 3 * (moment == "running"))
    {
        "Ctrl-C": lambda: run.process.send_signal(signal.SIGINT),
        "launcher killed": lambda: run.process.kill(),  # noqa: PLW0108
        "scancel": lambda: slurm.run("scancel", job),
        "node down": lambda: slurm.set_down("gpu02"),
        "node cut off": lambda: slurm.set_link("gpu02", "down"),
    }[ending]()

    run.wait(60)
    wait_for(lambda: not {"RUNNING", "PENDING"} & set(slurm.queue()), 30, every=0.2)
    status = slurm.status()
    assert status["state"] == ("failed" if ending.startswith("node") else "cancelled"), run.text
    blamed = status["failure"] and status["failure"]["node"]
    assert blamed == ("gpu02" if ending.startswith("node") else None)
    assert moment == "pending" or "worker-0" in slurm.marks("saved")
    assert slurm.leftovers(30) == []


def test_doctor_describes_the_site_and_finds_a_firewall(own_slurm):
    slurm = own_slurm(
        "2,1,0",
        "--partition",
        "MaxCPUsPerNode=8",
        "--conf",
        "PartitionName=cpu Nodes=gpu03 Default=YES",
    )
    slurm.run(
        "ip", "-n", "gpu02", "rule", "add", "ipproto", "tcp", "dport", "20000-32000", "prohibit"
    )
    result = slurm.psboot("doctor", "--num_nodes=2")
    assert result.code == 1
    assert "partition gpu: 1 node of 2 GPUs and 8 CPUs, 1 node of 1 GPU and 8 CPUs" in result.text
    assert "request: --nodes=2 --gres=gpu:1 --partition=gpu --exclusive --mem=0" in result.text
    assert "FAIL  gpu02: cannot reach the control port of gpu01" in result.text

    result = slurm.psboot("doctor", "--num_nodes=2", "--control_ports=15000-15100")
    assert result.code == 0, result.text
    assert "\n      --partition=gpu\n      --control_ports=15000-15100\n" in result.text
