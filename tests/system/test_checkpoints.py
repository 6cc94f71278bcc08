"""A run never resumes from a broken checkpoint, and two tasks never write to one."""

import pytest

from tests.lab.hosts import PREEMPTION, wait_for

FLAGS = ("--framework=plain", "--checkpoint=ck/step-*")
KILLED_IN_SAVE = """
began = os.path.basename(os.environ["PSBOOT_CHECKPOINT"])
mark(f"from{ATTEMPT}", began)
if began:
    sys.exit(open(f"ck/{began}").read() != "whole" or os.path.exists("bug"))
os.mkdir("ck")
for step, text in list({1: "whole", 2: "whole", 3: "wh"}.items())[int(os.environ.get("SKIP", 0)):]:
    time.sleep(0.02)
    with open(f"ck/step-{step}", "w") as file:
        file.write(text)
os.kill(os.getpid(), signal.SIGKILL)
"""


def resumed_from(host):
    return [began for attempt in range(9) for began in host.marks(f"from{attempt}").values()]


@pytest.mark.quick
@pytest.mark.parametrize("flags", [(), ("--sweep=a=1",)])
def test_a_save_that_was_cut_off_costs_one_checkpoint_and_no_restart(local, flags):
    result = local.launch(*FLAGS, *flags, "--max_restarts=1", *local.probe(KILLED_IN_SAVE)).wait()
    assert (result.code, resumed_from(local)) == (0, ["", "step-3", "step-2"]), result.text
    assert f"going back to {local.folder}/ck/step-2" in result.text
    assert f"resuming from {local.folder}/ck/step-3" in result.text
    assert (local.folder / "ck" / "step-3").read_text() == "wh"


@pytest.mark.parametrize("flags", [(), ("--sweep=a=1",)])
def test_an_attempt_that_has_saved_does_not_blame_the_checkpoint_it_began_from(local, flags):
    task = local.probe("""
        mark(f"from{ATTEMPT}", os.path.basename(os.environ["PSBOOT_CHECKPOINT"]))
        os.makedirs("ck", exist_ok=True)
        for step in (2 * ATTEMPT + 1, 2 * ATTEMPT + 2):
            time.sleep(0.02)
            with open(f"ck/step-{step}", "w") as file:
                file.write("whole")
        sys.exit(1) if ATTEMPT else os.kill(os.getpid(), signal.SIGKILL)
    """)
    result = local.launch(*FLAGS, *flags, "--max_restarts=1", *task).wait()
    assert (result.code, resumed_from(local)) == (1, ["", "step-2"]), result.text
    assert ("going back" in result.text, "may be cut off" in result.text) == (False, False)


def test_a_save_that_an_exception_cut_off_is_gone_back_from(local):
    task = local.probe(KILLED_IN_SAVE.replace("os.kill(os.getpid(), signal.SIGKILL)", "1 / 0"))
    result = local.launch(*FLAGS, "--max_restarts=1", *task).wait()
    assert (result.code, resumed_from(local)) == (0, ["", "step-3", "step-2"]), result.text


def test_the_next_submission_knows_that_the_writer_was_killed(local):
    task = local.probe(KILLED_IN_SAVE)
    assert [local.launch(*FLAGS, *task).wait().code for _ in range(2)] == [1, 0]
    assert local.status()["checkpoint"] == f"{local.folder}/ck/step-2"


def test_psboot_goes_back_by_one_only(local):
    (local.folder / "bug").touch()
    assert local.launch(*FLAGS, "--max_restarts=1", *local.probe(KILLED_IN_SAVE)).wait().code == 1
    assert resumed_from(local) == ["", "step-3", "step-2"]


def test_psboot_never_falls_back_to_a_fresh_start(local):
    task = local.probe(KILLED_IN_SAVE)
    result = local.launch(*FLAGS, "--max_restarts=2", "--env=SKIP=2", *task).wait()
    assert (result.code, resumed_from(local)) == (1, ["", "step-3", "step-3"])
    assert "step-3, which may be cut off" in local.status()["failure"]["hint"]

    (local.folder / "ck" / "step-3").write_text("")
    result = local.launch(*FLAGS, "--max_restarts=2", "--env=SKIP=2", *task).wait()
    assert (result.code, len(resumed_from(local))) == (1, 3)
    assert "step-3 is empty, and there is no other" in result.text

    (local.folder / "ck" / "step-3").rename(local.folder / "ck" / "step-4")
    result = local.launch(*FLAGS, "--max_restarts=2", "--env=SKIP=2", *task).wait()
    assert "step-4 is empty, and there is no other" in result.text


@pytest.mark.parametrize("flags", [(), ("--sweep=a=1,2",)])
def test_a_cut_off_worker_is_dead_before_its_replacement_starts(own_slurm, flags):
    slurm = own_slurm("1,1,1")
    task = slurm.probe("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN if TASK else signal.SIG_DFL)
        mark(f"up{ATTEMPT}")
        for _ in range(20 if ATTEMPT else 10**6 if TASK else 10**6 * (ROLE != "trial")):
            with open(f"writes{TASK}", "a") as file:
                file.write(str(ATTEMPT))
            time.sleep(0.05)
    """)
    limits = ("-N2", "--spare_nodes=1", "--node_timeout=3", "--grace=4")
    run = slurm.launch("--framework=plain", *limits, *flags, *task)
    wait_for((slurm.folder / "writes1").exists)
    slurm.set_link("gpu02", "down")
    assert slurm.wait_for_end().state == "succeeded", run.text
    writes = (slurm.folder / "writes1").read_text()
    assert ("01" in writes, "10" in writes) == (True, False)


@pytest.mark.parametrize("mode", ["--detach", "--nodetach"])
def test_a_preempted_trainer_gets_the_sites_grace(own_slurm, mode):
    slurm = own_slurm("1", *PREEMPTION, "--partition", "GraceTime=20")
    task = slurm.probe("""
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(5)
            mark("saved")
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        mark("up")
        forever()
    """)
    slurm.launch("--framework=plain", mode, "--grace=2", *task)
    slurm.wait_for_marks("up", 1)
    slurm.add_priority_partition()
    assert slurm.run("srun", "--partition=hi", "--exclusive", "true").code == 0
    assert list(slurm.marks("saved")) == ["worker-0"]


def test_a_saver_that_loads_from_the_parent_folder_gets_it_and_the_tag(local):
    for step in (9, 10):
        (local.folder / f"ck/global_step{step}").mkdir(parents=True)
        (local.folder / f"ck/global_step{step}/model.pt").write_text("x")
    flags = ("--resume_arg={psboot.checkpoint_dir}", "--resume_arg={psboot.checkpoint_name}")
    task = local.probe('mark("got", sys.argv[1:])')
    assert local.launch("--framework=plain", "--checkpoint=ck/*", *flags, *task).wait().code == 0
    assert local.marks("got") == {"worker-0": [f"{local.folder}/ck", "global_step10"]}


@pytest.mark.parametrize(
    ("pattern", "code"),
    [
        ("ck/*", 2),
        ("ck/{psboot.sweep.a}/*", 2),
        ("ck/{psboot.sweep.a}-{psboot.sweep.b}/*", 0),
        ("{psboot.train_dir}/*", 0),
    ],
)
def test_trials_cannot_share_their_checkpoints(local, pattern, code):
    flags = ("--sweep=a=1,2", "--sweep=b=1,2", f"--checkpoint={pattern}", "--dry_run")
    result = local.launch(*flags, "--", "true").wait()
    assert (result.code, "from another's" in result.text) == (code, bool(code)), result.text


GLOB, RESUME = "--checkpoint=ck/step-*", "--resume_arg={psboot.checkpoint}"
SAVES_ONCE = ("--", "sh", "-c", 'test -n "$1" || (mkdir -p ck; echo $$ >ck/step-1)', "sh")


@pytest.mark.parametrize(
    ("again", "code"),
    [
        (SAVES_ONCE, 2),
        ((GLOB, *SAVES_ONCE), 2),
        ((RESUME, *SAVES_ONCE), 2),
        (("--checkpoint=ck/stpe-*", RESUME, *SAVES_ONCE), 2),
        (("--resume", *SAVES_ONCE, ""), 2),
        (("--framework=tf_ps", "--resume", GLOB, RESUME), 2),
        ((GLOB, RESUME, *SAVES_ONCE), 0),
        ((GLOB, *SAVES_ONCE, "{psboot.checkpoint}"), 0),
        (("--checkpoint=", *SAVES_ONCE, "ck/step-1"), 0),
    ],
)
def test_a_run_that_is_typed_again_never_starts_afresh_over_its_save(local, again, code):
    assert local.launch("--framework=plain", GLOB, RESUME, *SAVES_ONCE).wait().code == 0
    saved = (local.folder / "ck/step-1").read_text()
    result = local.launch("--framework=plain", *again).wait()
    assert (result.code, (local.folder / "ck/step-1").read_text()) == (code, saved), result.text
