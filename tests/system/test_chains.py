"""A run that goes on from job to job, with --max_jobs."""

import json

import pytest

from tests.lab.hosts import ACCOUNTING, CPU_PARTITION, ON_CUE, PREEMPTION, wait_for

CHAIN = ("--detach", "--framework=plain", "--max_jobs=4")
NO_REQUEUE = ("--job-submit", "job.requeue = 0")
TELL = "--on_end=echo $PSBOOT_STATE >> ends"
SAVES = """
if TASK == 0:
    with open(f"step-{ATTEMPT}", "w") as file:
        file.write("saved")
mark(f"up{ATTEMPT}", {name: os.environ[f"PSBOOT_{name}"] for name in ("NODE", "RUN_ID")})
if ATTEMPT < int(os.environ.get("LAST", 1)):
    forever()
"""


def ends(host):
    """Wait for the run and its jobs to end, and return its status."""
    host.psboot("wait", "x")
    wait_for(lambda: not host.queue(), 40, every=0.1)
    return host.status()


def nodes_of(host, attempt):
    return {mark["NODE"] for mark in host.marks(f"up{attempt}").values()}


def test_a_chain_is_one_run_on_a_site_without_requeues(user_slurm):
    user = user_slurm("1,1,1", *NO_REQUEUE)
    flags = ("-N2", "--checkpoint=step-*", "--env=LAST=2", TELL)
    assert "warning" not in user.launch(*CHAIN, *ON_CUE, *flags, *user.probe(SAVES)).wait().text
    user.wait_for_marks("up0", 2)
    assert sorted(user.queue()) == ["PENDING", "RUNNING"]
    later = ("--detach", "--framework=plain", "--after=x", "--", "test", "-e", "step-2")
    assert user.launch(*later, name="later").wait().code == 0
    for attempt in range(2):
        user.wait_for_marks(f"up{attempt}", 2)
        user.reach_time_limit(attempt)

    status = ends(user)
    assert (status["state"], status["checkpoint"]) == ("succeeded", f"{user.folder}/step-1")
    jobs = status["jobs"]
    assert [job["reason"] for job in jobs] == [*["it reached its time limit"] * 2, "succeeded"]
    assert len({job["job_id"] for job in jobs}) == 3
    assert jobs[0]["ended"] < jobs[1]["started"] < jobs[1]["ended"] < jobs[2]["started"]
    assert len({m["RUN_ID"] for n in range(3) for m in user.marks(f"up{n}").values()}) == 1
    assert (user.folder / "ends").read_text() == "succeeded\n"
    assert user.status("later")["state"] == "succeeded"
    assert user.psboot("report", "x").code == 0
    page = user.path("report.html").read_text()
    assert ("<h2>Jobs</h2>" in page, "Held GPU time spent training" in page) == (True, True)


@pytest.mark.parametrize("how", ["cancel", "scancel", "scancel -s KILL -f", "bug", "successor"])
def test_what_ends_a_chain_leaves_nothing_queued(user, how):
    task = user.probe("mark(f'up{ATTEMPT}'); await_file('fail'); sys.exit(3)")
    user.launch(*CHAIN, *ON_CUE, TELL, *task).wait()
    user.wait_for_marks("up0", 2)
    view = user.view()
    if how == "cancel":
        assert user.psboot("cancel", "x").code == 0
    elif how == "bug":
        (user.folder / "fail").touch()
    elif how == "successor":
        user.run("scancel", view.successor)
        user.reach_time_limit(0)
    else:
        user.run(*how.split(), view.job.job_id)

    state = {"bug": "failed", "successor": "timed_out"}.get(how, "cancelled")
    assert (ends(user)["state"], user.marks("up1")) == (state, {})
    assert (user.folder / "ends").read_text() == f"{state}\n"


def test_a_chain_ends_when_its_jobs_are_used_up(user):
    user.launch(*CHAIN, *ON_CUE, "--max_jobs=2", "--", "sleep", "999").wait()
    for attempt in range(2):
        user.reach_time_limit(attempt)
    status = ends(user)
    assert (status["state"], len(status["jobs"])) == ("timed_out", 2)
    assert "No job is left (--max_jobs=2)" in user.psboot("status", "x").text


@pytest.mark.parametrize(
    ("flag", "why"), [("--checkpoint=*.pt", "saved no checkpoint"), ("--sweep=a=1", "no trial")]
)
def test_two_jobs_without_progress_end_the_chain(user, flag, why):
    user.launch(*CHAIN, *ON_CUE, flag, *user.probe("forever()")).wait()
    for attempt in range(2):
        user.reach_time_limit(attempt)
    status = ends(user)
    assert (status["state"], len(status["jobs"])) == ("failed", 2)
    assert why in status["failure"]["reason"]


def test_a_sweep_chains(user):
    task = user.probe("mark(f'ran{ATTEMPT}'); TASK > 1 and ATTEMPT == 0 and forever()")
    user.launch(*CHAIN, *ON_CUE, "--sweep=a=1,2,3,4", *task).wait()
    user.wait_for_marks("ran0", 4)
    user.reach_time_limit(0)
    status = ends(user)
    assert (status["state"], len(status["jobs"])) == ("succeeded", 2)
    assert sorted(user.marks("ran1")) == ["trial-2", "trial-3"]


@pytest.mark.parametrize("node", ["gpu01", "gpu02"])
def test_a_successor_avoids_the_lost_node(slurm, node):
    slurm.launch(*CHAIN, "-N2", *slurm.probe(SAVES)).wait()
    slurm.wait_for_marks("up0", 4)
    slurm.agents()[node].kill()
    assert ends(slurm)["state"] == "succeeded"
    assert node not in nodes_of(slurm, 1)


@pytest.mark.parametrize("flags", [("-N1",), ("-N2",), ("-N2", "--spare_nodes=1")])
def test_a_first_node_that_is_cut_off_stops_writing_before_the_next_job_starts(own_slurm, flags):
    slurm = own_slurm("1,1,1,1")
    task = slurm.probe("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark(f"up{ATTEMPT}")
        for _ in range(20 if ATTEMPT else 10**6):
            with open("writes", "a") as file:
                file.write(str(ATTEMPT))
            time.sleep(0.05)
    """)
    slurm.launch(*CHAIN, *flags, "--node_timeout=4", "--grace=3", *task).wait()
    slurm.wait_for_state("running")
    slurm.lose_node("gpu01")

    status = ends(slurm)
    assert status["state"] == "succeeded", status
    assert "10" not in (slurm.folder / "writes").read_text()
    assert "gpu01 was lost" in status["jobs"][0]["reason"]


def test_without_a_chain_a_lost_first_node_ends_the_run_and_frees_the_rest(own_slurm):
    slurm = own_slurm("1,1,1")
    flags = ("--detach", "--framework=plain", "-N2", "--spare_nodes=1", "--node_timeout=3")
    slurm.launch(*flags, "--", "sleep", "999").wait()
    slurm.wait_for_state("running")
    slurm.lose_node("gpu01")
    wait_for(lambda: "RUNNING" not in slurm.queue(), 60, every=0.2)
    slurm.psboot("wait", "x")
    status = slurm.status()
    assert (status["state"], status["failure"]["node"]) == ("failed", "gpu01")


def test_a_preempted_chain_goes_on_in_its_successor(own_slurm):
    slurm = own_slurm("1", *PREEMPTION)
    slurm.launch(*CHAIN, *slurm.probe(SAVES)).wait()
    slurm.wait_for_marks("up0", 1)
    slurm.add_priority_partition()
    slurm.run("srun", "--partition=hi", "--exclusive", "true")
    jobs = ends(slurm)["jobs"]
    assert [job["reason"] for job in jobs] == ["it was preempted", "succeeded"]
    assert jobs[0]["job_id"] != jobs[1]["job_id"]


def test_a_chain_requeues_where_it_may_queue_no_second_job(user_slurm):
    forbids = 'if job.name == "fixed" or job.name == "psboot-doctor" then job.requeue = 0 end'
    user = user_slurm("1", *ACCOUNTING, "--job-submit", forbids)
    user.set_qos("MaxSubmitJobsPerUser=1")
    assert "neither --max_jobs nor --max_requeues can work" in user.psboot("doctor").text
    for flag in ("--max_jobs=2", "--max_requeues=2"):
        flags = ("--detach", "--framework=plain", "--slurm_arg=--hold", flag)
        said = user.launch(*flags, "--", "true", name="fixed").wait().text
        assert f"{flag[:-2]} cannot work" in said
        user.psboot("cancel", "fixed")

    user.launch(*CHAIN, *ON_CUE, *user.probe(SAVES)).wait()
    user.wait_for_marks("up0", 1)
    user.reach_time_limit(0)
    status = ends(user)
    assert (status["state"], len({job["job_id"] for job in status["jobs"]})) == ("succeeded", 1)
    assert "the next job could not be queued" in user.psboot("status", "x").text


def test_each_job_takes_as_many_nodes_as_are_free(user):
    other = user.run("sbatch", "--parsable", "-N2", "--exclusive", "--wrap=sleep 999").text.strip()
    wait_for(lambda: user.queue() == ["RUNNING"])
    user.launch(*CHAIN, *ON_CUE, "-N1-3", *user.probe(SAVES)).wait()
    user.wait_for_marks("up0", 4)
    user.run("scancel", other)
    wait_for(lambda: sorted(user.queue()) == ["PENDING", "RUNNING"], every=0.1)
    user.reach_time_limit(0)
    assert [len(job["nodes"]) for job in ends(user)["jobs"]] == [2, 3]
    assert json.loads(user.psboot("list", "--json").text)[0]["num_nodes"] == 3


def test_min_time_takes_a_gap_and_a_pending_run_shows_its_start(own_slurm):
    slurm = own_slurm("1", "--conf", "SchedulerParameters=bf_interval=1,bf_resolution=5")
    gap = "reservationname=r users=bin starttime=now+30minutes duration=60 nodes=ALL"
    slurm.run("scontrol", "create", "reservation", *gap.split())
    flags = ("--detach", "--framework=plain", "--time=120")
    slurm.launch(*flags, "--", "true", name="long").wait()
    start = wait_for(lambda: slurm.status("long")["expected_start"], every=0.5)
    assert start > slurm.view("long").submitted_at + 3600
    assert "Slurm expects it to start at" in slurm.status("long")["phase"]
    slurm.launch(*flags, "--min_time=5", "--", "true").wait()
    assert slurm.psboot("wait", "x").code == 0


def test_two_early_preemptions_do_not_end_a_chain(own_slurm):
    slurm = own_slurm("1", *PREEMPTION)
    task = slurm.probe("mark(f'up{ATTEMPT}'); ATTEMPT < 2 and forever()")
    slurm.launch(*CHAIN, "--checkpoint=step-*", *task).wait()
    slurm.add_priority_partition()
    for attempt in range(2):
        slurm.wait_for_marks(f"up{attempt}", 1)
        slurm.run("srun", "--partition=hi", "--exclusive", "true")
    assert ends(slurm)["state"] == "succeeded"


@pytest.mark.parametrize("who_notices", ["the batch script", "psboot wait"])
def test_a_chain_goes_on_when_the_controller_goes_back_past_a_handover(own_slurm, who_notices):
    slurm = own_slurm("1")
    state, saved = slurm.state_folder(), slurm.folder / "saved"
    slurm.launch(*CHAIN, *ON_CUE, "--env=LAST=2", TELL, *slurm.probe(SAVES)).wait()
    slurm.wait_for_marks("up0", 1)
    slurm.stop_controller()  # This saves its state.
    slurm.run("cp", "-a", state, saved)
    slurm.start_controller()
    slurm.reach_time_limit(0)
    slurm.wait_for_marks("up1", 1)

    slurm.controller().kill()
    slurm.run("cp", "-aT", saved, state)
    if who_notices == "psboot wait":
        slurm.batch_script().suspend()
    slurm.start_controller()
    if who_notices == "the batch script":
        slurm.wait_for_end()

    assert ends(slurm)["state"] == "succeeded"
    assert (slurm.folder / "ends").read_text() == "succeeded\n"


def test_a_new_submission_lets_a_cut_off_worker_die_first(own_slurm):
    slurm = own_slurm("1,1,1")
    task = slurm.probe("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN if TASK else signal.SIG_DFL)
        for _ in range(20 if ATTEMPT else 10**6):
            with open(f"writes{TASK}", "a") as file:
                file.write(str(ATTEMPT))
            time.sleep(0.05)
    """)
    flags = ("--framework=plain", "-N2", "--node_timeout=3", "--grace=60")
    slurm.launch(*flags, "--detach", *task).wait()
    slurm.wait_for_state("running")
    slurm.set_link("gpu02", "down")
    assert slurm.wait_for_end().state == "failed"

    assert slurm.launch(*flags, "--slurm_arg=--exclude=gpu02", *task).wait().code == 0
    assert "10" not in (slurm.folder / "writes1").read_text()


def test_a_chain_of_jobs_with_ps_nodes(own_slurm):
    slurm = own_slurm("1,1,1,0", *CPU_PARTITION)
    flags = ("--detach", "--max_jobs=2", "--ps_nodes=1", "--ps_partition=cpu", *ON_CUE)
    slurm.launch(*flags, *slurm.probe("(ROLE == 'ps' or ATTEMPT == 0) and forever()")).wait()
    slurm.reach_time_limit(0)
    status = ends(slurm)
    assert (status["state"], len(status["jobs"])) == ("succeeded", 2)
