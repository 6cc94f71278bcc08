"""The verbs `list`, `logs`, `status --watch`, `report` and `doctor`."""

import html
import json
import os
import pty
import subprocess
import sys

import pytest

from psboot.base.text import printable
from tests.lab.hosts import wait_for

PLAIN = ("--framework=plain", "--num_nodes=2")


def test_list(user):
    assert "There are no runs" in user.psboot("list").text
    for name, command in (("good", "true"), ("bad", "false"), ("damaged", "true")):
        user.launch(*PLAIN, "--", command, name=name).wait()
    user.path("meta", "settings.json", name="damaged").write_text("{")

    rows = [line.split()[:2] for line in user.psboot("list").text.splitlines()[1:]]
    assert rows == [["damaged", "unreadable"], ["good", "succeeded"], ["bad", "failed"]]
    assert json.loads(user.psboot("list", "--json").text)[1]["num_nodes"] == 2
    result = user.psboot("status", "god")
    assert (result.code, "Did you mean good?" in result.text) == (2, True)


def test_logs(user):
    probe = user.probe(r"""
        os.write(1, b"one\ntwo \xff\nlast of %d" % TASK)
        mark("printed")
        await_marks("printed", 2)
        sys.exit(TASK)
    """)
    user.launch(*PLAIN, "--workers_per_node=1", *probe).wait()

    def logs(*flags):
        return user.psboot("logs", "x", *flags).text

    assert logs() == "one\ntwo \ufffd\nlast of 0"
    assert logs("--task", "worker-1", "--tail", "1") == logs("--failed", "--tail=1") == "last of 1"
    assert logs("--all", "--tail=1") == "[worker-0] last of 0\n[worker-1] last of 1\n"
    assert "The tasks are: worker-0, worker-1" in logs("--task=ps-0")
    with user.path("logs", "worker-0.log").open("r+b") as log:
        log.seek(2**40)  # Sparse: reading all of it would never end.
        log.write(b"\nthe end\n")
    assert logs("--tail=1") == "the end\n"
    user.path("logs", "worker-0.log").unlink()


def test_follow_and_watch_end_with_the_run(user):
    user.launch(
        *PLAIN,
        "--workers_per_node=1",
        *user.probe("print('before'); await_file('go'); print('after')"),
    )
    user.wait_for_state("running")
    follow = user.start("psboot", "logs", "x", "--follow")
    watch = user.start("psboot", "status", "x", "--watch")
    wait_for(lambda: follow.text == "before\n" and "running 2 tasks" in watch.text)
    (user.folder / "go").touch()

    assert follow.wait() == (0, "before\nafter\n")
    assert watch.wait().code == 0
    assert "x: succeeded" in watch.text
    assert "\x1b" not in watch.text


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_the_live_view(local, driver, no_color):
    probe = local.probe("from psboot import client; client.progress(3, 9); await_file('go')")
    env = {
        **local.env,
        **driver,
        "CUDA_VISIBLE_DEVICES": "0,1",
        "TERM": "xterm",
        "NO_COLOR": no_color,
    }
    screen, terminal = pty.openpty()
    argv = [sys.executable, "-m", "psboot", "--run_name=x", "--backend=local", *PLAIN, *probe]
    with subprocess.Popen([*local.enter, *argv], stdout=terminal, env=env) as run:
        shown, awaited = "", ["all tasks are running"] if no_color else ["step 3 of 9", "71%"]
        while not all(words in shown for words in awaited):
            shown += os.read(screen, 65536).decode(errors="replace")
        (local.folder / "go").touch()
        while "x succeeded" not in shown:
            shown += os.read(screen, 65536).decode(errors="replace")

    assert run.returncode == 0
    assert ("\x1b" in shown) == ("2.0 / 32.0 GiB" in printable(shown)) == (not no_color)


def test_report(local, driver):
    name, message = "<b>&$x$", "</pre><script>alert(1)</script>"
    probe = local.probe(f"TASK or sys.exit({message!r}); forever()")
    gpus = {**driver, "CUDA_VISIBLE_DEVICES": "0,1"}
    local.launch(*PLAIN, "--max_restarts=1", *probe, name=name, **gpus).wait()

    assert local.psboot("report", name) == (0, f"{local.path('report.html', name=name)}\n")
    page = local.path("report.html", name=name).read_text()
    assert all(text not in page and html.escape(text) in page for text in (name, message))
    assert page.count('src="data:image/png') == page.count("src=") == 3
    for words in ("Root cause", "Recovered from", "GPU-hours held", "--max_restarts=1"):
        assert words in page


def test_doctor_passes_on_a_sound_cluster(host):
    result = host.psboot("doctor", "--num_nodes=3", *([] if host.cluster else ["--backend=local"]))

    assert result.code == 0, result.text
    assert result.text.count("reaches 2 other nodes") == 3
    assert result.text.count("2 GPUs granted") == (3 if host.cluster else 0)
    assert not (host.folder / "runs").exists()
    assert host.leftovers(5) == []


@pytest.mark.parametrize(
    ("flag", "finding"),
    [
        (
            "--base_folder={}/node/runs",
            "is not shared with this node\n      Choose a --base_folder",
        ),
        ("--host_suffix=-nowhere", "FAIL  gpu02: gpu02-nowhere does not resolve"),
        ("--base_folder=/etc/hosts/runs", "/etc/hosts is not a folder"),
        ("--partition=none", "there is no partition 'none'"),
    ],
)
def test_doctor_says_what_to_do(user, flag, finding):
    user.as_user().run("chmod", "1777", f"{user.env['CLUSTER_DIR']}/node")
    result = user.psboot("doctor", "--num_nodes=2", flag.format(user.env["CLUSTER_DIR"]))

    assert result.code == 1
    assert finding in result.text


def test_doctor_finds_nodes_that_cannot_reach_each_other(user_slurm):
    slurm = user_slurm("0,0")
    slurm.as_user().run("ip", "-n", "gpu01", "route", "add", "prohibit", "10.77.1.2")
    slurm.as_user().run("ip", "-n", "gpu02", "route", "add", "prohibit", "10.77.1.1")
    result = slurm.psboot("doctor", "--num_nodes=2")

    assert result.code == 1
    assert "FAIL  gpu01: cannot reach gpu02" in result.text


def test_a_flag_file_with_accents_works_in_an_ascii_locale(user):
    (user.folder / "psboot.flags").write_bytes("--base_folder=résultats\n".encode())
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    assert user.launch(*PLAIN, "--", "true", **locale).wait().code == 0
    assert (user.folder / "résultats" / "x" / "logs" / "worker-1.log").exists()
    assert "x: succeeded" in user.psboot("status", "x", **locale).text
    assert user.psboot("report", "x", **locale).code == 0
    assert "x: succeeded" in user.psboot("status", "x").text
