"""Launches and verbs from a laptop, over a real sshd."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.lab.hosts import ON_CUE, wait_for
from tests.lab.terminal import Terminal

WORDS = ["it's", "a  b", "$HOME", "!x", "two\nlines", "2>&1", "", "\u00e9"]
SHOW = """
import json, os, sys
import helper
seen = dict(argv=sys.argv[1:], code=helper.TEXT, data=open("data/rows").read(), files=os.listdir())
json.dump(seen | {"env": dict(os.environ)}, open(os.environ["PSBOOT_TRAIN_DIR"] + "/result.json", "w"))
print("trained")
"""


def test_a_launch_has_the_laptops_code_and_the_clusters_data(laptop):
    laptop.write({"show.py": SHOW, "helper.py": "TEXT = 'committed'", "out/.gitkeep": ""})
    laptop.commit()
    laptop.write({"helper.py": "TEXT = 'edited'", ".env": "secret", "data/rows": "laptop's"})
    laptop.write({"psboot.flags": f"--ssh=hpc:{laptop.there}\n--env=BOTH=laptop\n--grace=7"})
    theirs = {
        "helper.py": "TEXT = 'old'",
        "data/rows": "7",
        "psboot.flags": "--env=BOTH=hpc\n--env=OWN=hpc\n--grace=9",
    }
    laptop.write(theirs, on_cluster=True)

    result = laptop.launch(
        "--framework=plain",
        "--gres=gpu:1",
        "--",
        sys.executable,
        laptop.folder / "show.py",
        *WORDS,
        PRIVATE="1",
    ).wait()

    assert result.code == 0, result.text
    assert "\ntrained\n" in result.text
    assert not {"Welcome", "Quota"} & set(result.text.split())
    seen = laptop.login.result()
    assert (seen["argv"], seen["code"], seen["data"]) == (WORDS, "edited", "7")
    assert (".env" in seen["files"], "out" in seen["files"]) == (False, True)
    assert [seen["env"].get(name) for name in ("BOTH", "OWN", "PRIVATE")] == ["laptop", "hpc", None]
    assert json.loads(laptop.login.path("meta", "settings.json").read_text())["grace"] == 7
    assert {name: (laptop.there / name).read_text() for name in theirs} == theirs
    assert laptop.login.status()["commit"] == laptop.run("git", "rev-parse", "HEAD").text.strip()
    assert (laptop.logins(), laptop.on_login_node(), os.listdir(laptop.home / "tmp")) == (1, [], [])


def test_verbs_answer_as_on_the_login_node(laptop):
    laptop.write({"sub/t.sh": "echo first; exec sleep 999"})
    job = laptop.submit("--detach", "--", "sh", "sub/t.sh").wait().text.split()[-1]
    wait_for(lambda: laptop.psboot("logs", "x").text == "first\n")

    assert laptop.status()["job_id"] == job
    below = laptop.run("sh", "-c", "cd sub && echo typed | psboot status x --json && cat")
    assert json.loads(below.text)["state"] == "running"
    piped = ("sh", "-c", "echo typed | psboot exec x -- sh -c 'cat; exit 7' 2>/dev/null")
    assert laptop.run(*piped) == (7, "typed\n")
    laptop.write({"sub/t.sh": "echo second; exec sleep 999"})
    assert "keeps its code" in laptop.login.psboot("restart", "x").text
    assert "as attempt 2" in laptop.psboot("restart", "x").text
    wait_for(lambda: laptop.psboot("logs", "x").text.endswith("second\n"))
    assert laptop.psboot("cancel", "x") == (0, "psboot: x is cancelled\n")
    for words in (["wait", "x"], ["list"], ["logs", "x", "--attempt=1"], ["status", "y"]):
        assert laptop.psboot(*words) == laptop.login.psboot(*words)
    assert "Type `psboot resume` on the laptop" in laptop.login.psboot("resume", "x").text
    # A clone on the login node has the same psboot.flags.
    laptop.write({"psboot.flags": f"--ssh=hpc:{laptop.there}"}, on_cluster=True)
    assert laptop.login.status()["state"] == "cancelled"
    assert laptop.login.launch("--dry_run", "--", "true", name="y").wait().code == 0
    assert laptop.run("sh", "-c", "echo y | psboot rm x").code == 0
    assert not laptop.login.path().exists()


def test_sweeps_after_rerun_and_resume(laptop):
    laptop.write(
        {"t.sh": 'echo "old $1"', "grid.csv": "lr\n1\n2\n", "more.flags": "--sweep_file=grid.csv"}
    )
    sweep = ("--flagfile", "more.flags", "--", "sh", "t.sh")
    assert "Would run 2 trials" in laptop.submit("--dry_run", *sweep).wait().text
    assert not laptop.login.path().parent.exists()
    assert laptop.submit("--detach", *sweep).wait().code == 0

    assert "old y" in laptop.submit("--after=x", "--", "sh", "t.sh", "y", name="y").wait().text
    assert [trial["state"] for trial in laptop.status()["trials"]] == ["succeeded"] * 2
    laptop.write({"t.sh": 'echo "new $1"; exit 3'})
    assert "old y" in laptop.psboot("rerun", "y", "--run_name=z", "--after=").text
    resumed = laptop.psboot("resume", "y")
    assert (resumed.code, "old y" in resumed.text) == (1, False)
    assert "root cause: worker-0" in resumed.text
    assert "new y" in resumed.text


def test_an_unattended_run_goes_on_in_the_next_job(laptop):
    laptop.write(
        {
            "t.sh": "mkdir -p out; echo 1 >out/step-$PSBOOT_ATTEMPT; [ $# = 1 ] || exec sleep 999; echo $1"
        }
    )
    saving = ("--checkpoint=out/step-*", "--resume_arg={psboot.checkpoint_name}")
    submitted = laptop.submit("--unattended", *ON_CUE, *saving, "--", "sh", "t.sh").wait()
    assert "follow it with: psboot status x --watch" in submitted.text
    wait_for(laptop.login.path("code", "out", "step-0").exists)

    laptop.login.reach_time_limit(0)

    assert laptop.psboot("wait", "x").code == 0
    assert laptop.psboot("logs", "x", "--tail=1").text == "step-0\n"


def test_a_silent_laptop_is_left_although_output_waits_for_it(laptop):
    launcher = laptop.submit("--", "sh", "-c", "seq 3000000; exec sleep 999")
    wait_for(lambda: "\n1\n" in launcher.text)
    for process in laptop.processes():
        if process.name() == "ssh":
            process.suspend()

    wait_for(lambda: not laptop.on_login_node(), every=1)

    assert laptop.login.status()["state"] == "running"


def test_a_terminal_gets_a_shell_and_ctrl_c_cancels(laptop):
    stubborn = "trap 'echo asked' TERM; echo ready; while :; do sleep 1; done"
    flags = ("--run_name=x", "--framework=plain", "--gres=gpu:1", "--grace=300")
    launcher = Terminal(laptop, "psboot", *flags, "--", "sh", "-c", stubborn)
    launcher.expect("x (running")
    wait_for(lambda: "ready" in laptop.login.psboot("logs", "x").text)

    shell = Terminal(laptop, "psboot", "exec", "x", "--", "sh")
    shell.type("test -t 0 && echo on-$(hostname); exit 5\n")
    shell.expect("on-gpu0")
    assert shell.process.wait(60) == 5

    launcher.type("\x03")
    launcher.expect("asked")
    launcher.type("\x03")
    launcher.expect("x was cancelled")
    assert launcher.process.wait(60) == 130


def test_attach_reaches_a_breakpoint(laptop):
    laptop.write({"t.py": "answer = 41\nbreakpoint()\nprint('answer', answer)"})
    launcher = laptop.submit("--", "python", "t.py")
    wait_for(lambda: "waits in breakpoint()" in launcher.text)

    prompt = Terminal(laptop, "psboot", "attach", "x")
    prompt.expect("(Pdb) ")
    prompt.type("answer += 1\n")
    prompt.expect("(Pdb) ")
    prompt.type("c\n")

    assert (prompt.process.wait(60), launcher.wait().code) == (0, 0)
    assert "answer 42" in launcher.text


@pytest.mark.parametrize("end", ["connection", "psboot"])
def test_a_run_outlives_the_laptop(laptop, end):
    script = f"echo before; until [ -e {laptop.there}/go ]; do sleep 0.1; done; echo after"
    launcher = laptop.submit("--", "sh", "-c", script)
    wait_for(lambda: "before" in launcher.text)

    if end == "connection":
        laptop.cut_connection()
        assert launcher.wait().code == 255
        assert "x goes on. `psboot logs x --follow`" in launcher.text
    else:
        launcher.process.send_signal(signal.SIGHUP)
    wait_for(lambda: not laptop.on_login_node())
    (laptop.there / "go").touch()

    assert laptop.psboot("logs", "x", "--follow") == (0, "before\nafter\n")
    assert laptop.login.status()["state"] == "succeeded"


def test_a_submission_whose_answer_is_lost_does_not_run_twice(laptop):
    slow = f"touch {laptop.there}/asked; until [ -e {laptop.there}/go ]; do sleep 0.1; done"
    laptop.login.stand_in(sbatch=f'[[ $* == *test-only* ]] || {{ {slow}; }}; exec $real "$@"')
    with (laptop.home / ".profile").open("a") as profile:
        profile.write(f"PATH={laptop.there}/bin:$PATH\n")
    command = ("--", "sh", "-c", f"echo ran >>{laptop.there}/count")
    first = laptop.submit(*command)
    wait_for((laptop.there / "asked").exists)
    laptop.cut_connection()
    assert "it will not run twice" in first.wait().text
    (laptop.there / "go").touch()
    laptop.login.wait_for_end()

    repeat = laptop.submit(*command).wait()

    assert (repeat.code, "nothing new is submitted" in repeat.text) == (0, True)
    assert (laptop.there / "count").read_text() == "ran\n"
    assert laptop.submit(*command).wait().code == 0
    assert (laptop.there / "count").read_text() == "ran\nran\n"


def test_a_second_launch_sends_only_what_has_changed(laptop):
    (laptop.folder / "table.bin").write_bytes(os.urandom(3_000_000))
    laptop.set_ssh(f'tee {laptop.own}/sent | "${{real[@]}}" "$@"')
    for name, most in (("x", 4_000_000), ("y", 20_000)):
        laptop.write({"t.sh": f"echo {name}; wc -c <table.bin"})

        assert f"{name}\n3000000\n" in laptop.submit("--", "sh", "t.sh", name=name).wait().text
        assert (laptop.own / "sent").stat().st_size < most


def test_fetch_and_report(laptop):
    script = (
        "cd $PSBOOT_TRAIN_DIR; echo '{}' >result.json; seq 200000 >step-1.pt; echo step 1 loss 2"
    )
    assert laptop.submit("--", "sh", "-c", script).wait().code == 0
    here, checkpoint = laptop.path(), laptop.login.path("train", "step-1.pt")

    assert laptop.psboot("fetch", "x").code == 0
    for name in ("logs/worker-0.log", "metrics.jsonl", "report.html", "train/result.json"):
        assert (here / name).read_bytes() == laptop.login.path(name).read_bytes()
    assert not (here / "train/step-1.pt").exists()
    (here / "train/step-1.pt.psboot-partial").write_bytes(checkpoint.read_bytes()[:-1000])
    assert "fetched 1 file (1000 B)" in laptop.psboot("fetch", "x", "train").text
    assert (here / "train/step-1.pt").read_bytes() == checkpoint.read_bytes()
    assert "fetched 0 files" in laptop.psboot("fetch", "x", "train/*.pt", "report.html").text
    assert laptop.psboot("fetch", "x", "../../psboot.flags").code == 2
    assert laptop.psboot("report", "x") == (0, f"{here}/report.html\n")


def test_the_python_api(laptop):
    laptop.write({"t.py": "import sys; print(*sys.argv[1:])"})
    result = laptop.as_on_a_mac("""
import pathlib, sys, psboot
flags = dict(run_name="x", gres="gpu:1", sweep={"lr": [0.1]}, command=[sys.executable, pathlib.Path("t.py")])
assert "sbatch" in str(psboot.dry_run(**flags))
status = psboot.submit(**flags).wait()
assert (status.state, status.trials[0].parameters) == ("succeeded", {"lr": 0.1}), status
assert [run.name for run in psboot.list_runs()] == ["x"]
assert psboot.open_run("x").logs("trial-0") == "--lr=0.1\\n"
_REFUSED = ()  # This lets like_a_mac.py import the Executor, and with it the cluster's modules.
for call in (lambda: psboot.open_run("y"), lambda: psboot.Executor(run_name="y")):
    try:
        call()
    except psboot.Refused as error:
        print(error)
""")

    assert result.code == 0, result.text
    assert "there is no run 'y'" in result.text
    assert "an Executor cannot work on hpc" in result.text


def test_the_command_line_needs_nothing_of_linux(laptop):
    launch = ("--run_name=x", "--framework=plain", "--gres=gpu:1", "--", "true")
    main = "import psboot.ssh.installing, psboot.__main__; psboot.__main__.main()"
    for words in (launch, ("status",), ("fetch", "x"), ("--help",)):
        result = laptop.as_on_a_mac(main, *words)

        assert result.code == 0, result.text


def test_what_is_wrong_with_the_set_up_is_named(laptop):
    other = laptop.home / "other" / "psboot"
    other.mkdir(parents=True)
    (other / "__main__.py").write_text("print('\\npsboot answers as version 0.0.1')")
    (other / "__init__.py").touch()
    problems = {
        f"--ssh=hpc:{other.parent}": "has psboot 0.0.1, and this is psboot",
        "--ssh=nowhere.invalid:project": "Could not resolve hostname nowhere.invalid",
        "--ssh=stranger@hpc:project": "Check your user name and key with `ssh stranger@hpc`",
        "--ssh=hpc:~/missing": "make it: ssh hpc 'mkdir -p missing'",
        "--ssh=-oProxyCommand=x:y": "it takes HOST:FOLDER",
        "--ssh_python=/usr/bin/python3": "has no psboot. Type `psboot install`",
        "--ssh_python=~/python": "has no Python ~/python",
        "--backend=local": "a run over --ssh is a Slurm job",
    }
    for flag, message in problems.items():
        result = laptop.submit(flag, "--", "true").wait()

        assert (result.code, result.text.count("\n")) == (2, 1), result.text
        assert message in result.text
    assert not laptop.login.path().parent.exists()
    assert laptop.psboot("doctor").text.startswith("ok    connection: ")


@pytest.mark.parametrize(
    ("folder", "message"), [("tmp", "on the login node is full"), ("project/runs", "No space left")]
)
def test_a_full_disk_leaves_nothing_half_made(laptop, folder, message):
    full = laptop.home / folder
    full.mkdir(exist_ok=True)
    sshd = laptop.sshd.process
    subprocess.run(
        [
            "nsenter",
            "-m",
            "-p",
            f"-t{sshd.pid}",
            "mount",
            "-t",
            "tmpfs",
            "-o",
            "size=1m",
            "tmpfs",
            full,
        ],
        check=True,
    )
    (laptop.folder / "table.bin").write_bytes(bytes(2_000_000))

    result = laptop.submit("--", "true").wait()

    assert result.code == 2
    assert message in result.text
    assert os.listdir(f"/proc/{sshd.pid}/root/{full}") == []


def test_too_much_is_refused_before_a_login(laptop):
    with (laptop.folder / "weights.bin").open("wb") as file:
        file.truncate(2**30)

    result = laptop.submit("--", "true").wait()

    assert (result.code, laptop.logins()) == (2, 0)
    assert "The largest are weights.bin (1.0 GiB)" in result.text
