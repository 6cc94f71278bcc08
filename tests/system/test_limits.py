"""A plain user under a QOS: what psboot adds gives way, and what can never start does not wait."""

import contextlib
import re
import sys

import pytest

from tests.lab import hosts
from tests.lab.hosts import ACCOUNTING, wait_for

PLAIN = "--framework=plain"
MEMORY = ("--conf", "SelectTypeParameters=CR_Core_Memory", "--conf", "DefMemPerCPU=100")
HOLDINGS = """
import re, subprocess
job = subprocess.getoutput("/usr/bin/scontrol -d show job $SLURM_JOB_ID")
mark("seen", [os.environ["SLURM_CPUS_ON_NODE"], re.search(r" Mem=([0-9]+)", job)[1]])
"""
NO_SACCTMGR = {"sacctmgr": "echo 'sacctmgr: error: Connection refused' >&2; exit 1"}
NO_MANAGER = {"scontrol": '[[ $* != *assoc_mgr* ]] && exec $real "$@"'}


@pytest.fixture(scope="module")
def accounting_cluster(shared_cluster):  # noqa: ARG001 - it skips where there can be no lab
    with hosts.cluster("2,2", *ACCOUNTING, *MEMORY) as cluster:
        yield cluster


@pytest.fixture
def site(accounting_cluster):
    with contextlib.closing(hosts.Host.of_plain_user(accounting_cluster)) as host:
        wait_for(lambda: not host.queue(), every=0.1)
        yield host


def run_to_end(site, *flags):
    """Return what the launcher said, and the CPUs and megabytes of each worker's node."""
    result = site.launch(PLAIN, *flags, *site.probe(HOLDINGS)).wait(60)
    assert result.code == 0, result.text
    assert site.psboot("wait", "x").code == 0
    return result.text, list(site.marks("seen").values())


@pytest.mark.parametrize(
    ("limits", "flags", "holdings", "note"),
    [
        ("MaxTRESPerJob=gres/gpu=1", ["--gres=gpu:1"], [["4", "8000"]], "1 GPU for each job"),
        ("MaxTRESPerUser=cpu=6", ["-N2", "--detach"], [["3", "16000"]] * 4, "6 CPUs for all your"),
        ("MaxTRESPerNode=mem=4G", [], [["8", "4096"]] * 2, "4.0 GiB of memory on each node"),
        ("GrpTRES=gres/gpu=3,cpu=5,mem=6G", ["-N2"], [["2", "3072"]] * 2, "3 GPUs for all its"),
        ("MaxTRESPerJob=gres/gpu=0", [], [["8", "16000"]], "no GPUs, since none are allowed"),
    ],
)
def test_psboots_additions_give_way_with_one_note(site, limits, flags, holdings, note):
    site.set_qos(limits, "Flags=DenyOnLimit")
    said, seen = run_to_end(site, *flags)
    assert (seen, said.count(note)) == (holdings, 1), said


def test_what_the_users_other_jobs_hold_is_left_to_them(site):
    site.set_qos("MaxTRESPerUser=cpu=8")
    site.run("sbatch", "-c5", "--wrap=sleep 999")
    wait_for(lambda: site.queue() == ["RUNNING"])
    said, seen = run_to_end(site)
    assert ([cpus for cpus, _ in seen], "with 5 in use" in said) == (["3", "3"], True), said


@pytest.mark.parametrize(
    ("unreadable", "flags", "cpus"),
    [
        (NO_SACCTMGR, [], "4"),
        (NO_SACCTMGR | NO_MANAGER, ["--detach"], "1"),
        (NO_SACCTMGR | NO_MANAGER, ["--slurm_arg=--mem=1G"], "1"),
    ],
)
def test_a_limit_that_shows_only_in_the_queue_gets_a_smaller_request(site, unreadable, flags, cpus):
    site.set_qos("MaxTRESPerJob=gres/gpu=1")
    site.stand_in(**unreadable)
    said, seen = run_to_end(site, "--gres=gpu:1", *flags)
    assert (seen[0][0], "psboot asks again" in said, "root cause" in said) == (cpus, True, False)


def test_the_python_api_asks_again_too(site):
    site.set_qos("MaxTRESPerJob=gres/gpu=1")
    site.stand_in(**NO_SACCTMGR)
    program = "import psboot; print(psboot.submit(run_name='x', framework='plain', command=['true']).wait().state)"
    assert site.run(sys.executable, "-c", program).text.endswith("succeeded\n")


def test_what_the_limits_never_allow_is_refused_before_it_queues(site):
    site.set_qos("MaxWall=10", "MaxTRESPerJob=gres/gpu=1,node=1", "MaxTRESPerUser=cpu=4,mem=2G")
    for flags, words in {
        "--time=60": "10 min 00 s for each job (MaxWall). Lower --time",
        "--gres=gpu:2": "1 GPU for each job (MaxTRESPerJob). Lower --gres",
        "-N2 --gres=none": "1 node for each job (MaxTRESPerJob). Lower --num_nodes",
        "--cpus_per_node=5": "4 CPUs for all your jobs together (MaxTRESPerUser)",
        "--mem=3G --detach": "2.0 GiB of memory for all your jobs",
        "--exclusive": "Leave --exclusive out",
        "--account=nope": "--account. Yours are: lab.",
        "--qos=normal": "with --qos. Account lab has: site",
    }.items():
        result = site.launch(PLAIN, *flags.split(), "--", "true").wait()
        assert (result.code, words in result.text) == (2, True), result.text
        assert "sinfo" not in result.text
    assert not site.path().exists()


@pytest.mark.parametrize("mode", ["--nodetach", "--detach"])
def test_a_job_that_turns_out_never_to_start_is_ended(site, mode):
    site.set_qos("MaxWall=10")
    site.stand_in(**NO_SACCTMGR)
    result = site.launch(PLAIN, mode, "--time=60", "--", "true").wait(60)
    assert (result.code, "10 min 00 s for each job (MaxWall)" in result.text) == (2, True), (
        result.text
    )
    wait_for(lambda: not site.queue(), 10)


def test_waiting_for_a_job_that_can_no_longer_start_ends_it(site):
    site.set_qos()
    assert (
        site.launch(PLAIN, "--detach", "-t60", "--slurm_arg=--hold", "--", "true").wait().code == 0
    )
    job = site.status()["job_id"]
    assert f"`scontrol release {job}` frees it" in site.status()["phase"]
    qos = site.run("squeue", "-ho%q").text.strip()
    site.as_user().run("sacctmgr", "-i", "modify", "qos", qos, "set", "MaxWall=10")
    wait_for(lambda: "MaxWallPJ=10" in site.run("scontrol", "show", "assoc_mgr", f"qos={qos}").text)
    site.run("scontrol", "release", job)
    wait_for(lambda: "can never start" in site.status()["phase"], every=0.5)

    result = site.psboot("wait", "x")
    assert (result.code, "(MaxWall)" in result.text, site.queue()) == (1, True, []), result.text


def test_a_job_waits_where_that_helps_and_says_what_for(site):
    site.set_qos("MaxTRESPerUser=gres/gpu=2", "MaxSubmitJobsPerUser=2")
    other = site.run("sbatch", "--parsable", "--gres=gpu:2", "--wrap=sleep 999").text.strip()
    wait_for(lambda: site.queue() == ["RUNNING"])
    run = site.launch(PLAIN, "--", "true")
    wait_for(lambda: "your other jobs use up a limit" in run.text)
    third = site.launch(PLAIN, "--detach", "--", "true", name="third").wait()
    assert (third.code, "as many jobs in the queue as you may" in third.text) == (2, True), (
        third.text
    )
    site.run("scancel", other)
    assert run.wait().code == 0
    assert len(site.status()["tasks"]) == 2


@pytest.mark.parametrize(
    ("limits", "unreadable", "flags"),
    [
        (
            ("MaxTRESPerNode=gres/gpu=2", "MaxTRESPerUser=gres/gpu=4"),
            {},
            ("--noexclusive", "--gres=gpu:2"),
        ),
        (("MaxTRESPerUser=gres/gpu=4",), NO_SACCTMGR, ()),
    ],
    ids=["beside a limit for each node", "where the limits were unknown"],
)
def test_a_job_that_fits_by_itself_waits_as_it_is(site, limits, unreadable, flags):
    site.set_qos(*limits)
    other = site.run("sbatch", "--parsable", "--gres=gpu:1", "--wrap=sleep 999").text.strip()
    wait_for(lambda: site.queue() == ["RUNNING"])
    site.stand_in(**unreadable)
    result = site.launch(PLAIN, "--detach", "-N2", *flags, "--", "true").wait()
    wait_for(lambda: "your other jobs use up a limit" in site.status()["phase"], 20, every=0.2)
    site.run("scancel", other)

    assert (result.code, "asks again" in result.text) == (0, False), result.text
    assert site.psboot("wait", "x").code == 0
    assert len(site.status()["tasks"]) == 4


def test_doctor_shows_accounts_and_limits(site):
    site.set_qos("MaxWall=90", "MaxTRESPerUser=gres/gpu=3")
    text = site.psboot("doctor").text
    assert re.search(r"account lab: your default; QOS: site\w+ \(default\)", text), text
    assert "1 h 30 min for each job (MaxWall); 3 GPUs for all your jobs together" in text


def test_the_main_job_trains_on_every_gpu_that_it_may_have(user_slurm, lean):
    site = user_slurm("2,2,2,2", *ACCOUNTING, *MEMORY)
    site.set_qos("MaxTRESPerJob=gres/gpu=4,cpu=12,mem=24G", "MaxWall=30")
    result = site.launch("--num_nodes=4", "--synchronous", **lean).wait()
    assert result.code == 0, result.text
    workers = [task for task in site.status()["tasks"] if task["role"] == "worker"]
    assert len({(task["node"], task["gpu"]) for task in workers if task["gpu"]}) == 4
    assert site.result()["gradients_per_worker"] == [300] * 4
    assert site.result()["test_accuracy"] > 0.9


def test_a_coming_maintenance_is_named_with_the_cure(user_slurm):
    site = user_slurm("1")
    reservation = (
        "reservationname=work users=root starttime=now+7days duration=600 nodes=ALL flags=maint"
    )
    site.as_user().run("scontrol", "create", "reservation", *reservation.split())
    said = site.launch(PLAIN, "--detach", "--", "true").wait().text
    assert re.search("a maintenance begins in 16[78] h", said), said
    wait_for(lambda: "a shorter --time may let it start" in site.status()["phase"], every=0.2)
    assert site.launch(PLAIN, "--time=60", "--", "true", name="short").wait().code == 0


def test_after_refuses_a_dependency_with_or(user):
    user.launch(PLAIN, "--detach", "--slurm_arg=--hold", "--", "true", name="first").wait()
    flags = ("--detach", "--after=first", "--slurm_arg=--dependency=after:1?after:2")
    result = user.launch(PLAIN, *flags, "--", "true").wait()
    assert (result.code, "cannot be combined" in result.text) == (2, True)


def test_a_limit_factor_scales_the_limits_of_the_association(site):
    site.set_qos("LimitFactor=2")
    admin, user = site.as_user(), site.run("id", "-un").text.strip()
    limit = ("sacctmgr", "-i", "modify", "user", user, "set")
    admin.run(*limit, "GrpTRES=gres/gpu=1")
    try:
        wait_for(lambda: "gres/gpu=1(" in site.run("scontrol", "show", "assoc_mgr").text)
        too_many = site.launch(PLAIN, "-N2", "--gres=gpu:2", "--", "true").wait()
        assert (too_many.code, "allows 2 GPUs" in too_many.text) == (2, True), too_many.text
        run_to_end(site, "--gres=gpu:2")
    finally:
        admin.run(*limit, "GrpTRES=gres/gpu=-1")


def test_a_job_waits_for_its_reservation_to_begin(own_slurm):
    slurm = own_slurm("1")
    reservation = ("ReservationName=later", "StartTime=now+1hour", "Duration=60", "Nodes=ALL")
    assert slurm.run("scontrol", "create", "reservation", "Users=root", *reservation).code == 0
    flags = ("--detach", "-t5", "--slurm_arg=--reservation=later")
    submitted = slurm.launch(PLAIN, *flags, "--", "true").wait()
    assert submitted.code == 0, submitted.text
    wait_for(lambda: "its reservation to begin" in slurm.status()["phase"], every=0.5)
    assert slurm.run("scontrol", "update", "ReservationName=later", "StartTime=now").code == 0
    assert slurm.psboot("wait", "x").code == 0
