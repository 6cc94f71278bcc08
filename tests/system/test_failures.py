"""When a task fails or hangs, or the disk fills, psboot names the cause and restarts or stops."""

import sys

import pytest

from tests.lab.hosts import wait_for

TWO_BY_TWO = ("--num_nodes=2", "--workers_per_node=2")


@pytest.mark.quick
def test_a_failure_stops_all_tasks_and_is_printed_last(host):
    probe = host.probe("""
        mark("up")
        await_marks("up", 5)
        if NAME == "worker-3":
            import no_such_module
        forever()
    """)
    result = host.launch(*TWO_BY_TWO, *probe).wait()

    assert result.code == 1
    status = host.status()
    failure, node = status["failure"], status["tasks"][-1]["node"]
    assert (failure["role"], failure["task"], failure["node"]) == ("worker", 3, node)
    ending = result.text[result.text.index("psboot: root cause") :].splitlines()
    assert ending[0] == f"psboot: root cause: worker-3 on {node} exited with code 1"
    assert ending[-3] == "  | ModuleNotFoundError: No module named 'no_such_module'"
    assert ending[-2] == f"  log: {host.path('logs', 'worker-3.log')}"
    assert ending[-1].startswith("  hint: A Python module is missing")
    assert [task["state"] for task in status["tasks"]] == [*["stopped"] * 4, "failed"]
    assert host.leftovers(2) == []


def test_tasks_that_die_of_a_lost_peer_are_counted_not_blamed(local):
    probe = local.probe("""
        if ROLE == "worker":
            await_marks("up")
            raise ConnectionResetError("Connection reset by peer")
        from psboot.runs.event_log import EventLog
        from psboot.runs.folder import RunFolder
        log, ended = EventLog(RunFolder(os.environ["PSBOOT_RUN_DIR"])), 0
        mark("up")
        while ended < 2:
            ended += sum(type(record.event).__name__ == "TaskEnded" for record in log.read())
        raise MemoryError
    """)
    result = local.launch("--num_nodes=2", *probe).wait()

    assert "root cause: ps-0 on local0 exited with code 1" in result.text
    assert "2 other tasks failed as a result" in result.text
    assert "hint: The host ran out of memory" in result.text


def test_an_agent_that_cannot_start_is_explained_from_slurms_output(slurm):
    # The login host has this interpreter, but each node's own disk hides it.
    hidden = f"{slurm.env['CLUSTER_DIR']}/node/venv"
    slurm.run("ln", "-sfn", sys.prefix, hidden)
    result = slurm.run(
        f"{hidden}/bin/python", "-m", "psboot", "--run_name=x", "--num_nodes=2", "--", "true"
    )

    assert result.code == 1
    assert "root cause: node gpu01 could not start" in result.text
    assert f"execve(): {hidden}/bin/python: No such file" in result.text
    assert "same interpreter" in slurm.status()["failure"]["hint"]


@pytest.mark.quick
def test_each_restart_holds_the_chief_until_the_restarts_are_used_up(host):
    probe = host.probe("""
        print("attempt", ATTEMPT)
        mark(f"up{ATTEMPT}")
        from psboot import client
        client.ready()
        if NAME == "worker-2":
            await_marks(f"up{ATTEMPT}", 5)
            sys.exit(7 + ATTEMPT)
        forever()
    """)
    flags = ("--max_restarts=2", "--synchronous", "--ready=notify")
    result = host.launch(*TWO_BY_TWO, *flags, *probe).wait()

    status = host.status()
    assert (result.code, status["attempt"], status["failure"]["exit_code"]) == (1, 2, 9)
    for attempt in range(3):
        times = host.marks(f"up{attempt}")
        assert all(times["worker-0"] > times[f"worker-{n}"] for n in (1, 2, 3))
    log = host.path("logs", "worker-1.log").read_text().splitlines()
    assert [line for line in log if line.startswith("attempt")] == [
        f"attempt {n}" for n in range(3)
    ]


def test_a_restart_begins_only_when_the_last_attempts_children_are_gone(local):
    probe = local.probe("""
        import fcntl
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if ATTEMPT == 0:
            if os.fork() == 0:
                os.setsid()
                os.set_inheritable(lock.fileno(), True)
                mark("escaped")
                os.execve("/bin/sleep", ["sleep", "300"], {})
            await_marks("escaped")
            sys.exit(1)
    """)
    assert local.launch("--framework=plain", "--max_restarts=1", *probe).wait().code == 0
    assert local.status()["attempt"] == 1


@pytest.mark.quick
def test_a_hang_saves_stacks_and_points_at_the_straggler(host):
    probe = host.probe("""
        def stuck_on_data():
            time.sleep(1000)
        print("step 1")
        stuck_on_data() if NAME == "worker-2" else forever()
    """)
    result = host.launch(*TWO_BY_TWO, "--hang_timeout=3", *probe).wait()

    assert result.code == 1
    failure = host.status()["failure"]
    assert (failure["kind"], failure["role"], failure["task"]) == ("hang", "worker", 2)
    assert "in stuck_on_data" in result.text
    assert "in stuck_on_data" in host.path("logs", "worker-2.attempt0.stacks").read_text()
    assert "in forever" in host.path("logs", "ps-0.attempt0.stacks").read_text()
    assert host.leftovers(2) == []


def test_tasks_that_wait_for_the_ps_keep_their_stacks_when_it_is_aborted(slurm):
    probe = slurm.probe("""
        import socket
        def waiting_for_the_ps(ps):
            ps.recv(1)
        def stuck_on_data():
            time.sleep(1000)
        host, port = json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"][0].split(":")
        if ROLE == "ps":
            server = socket.create_server(("", int(port)))
            mark("listening")
            forever()
        await_marks("listening", 1)
        ps = socket.create_connection((host, int(port)))
        print("step 1")
        stuck_on_data() if TASK == 5 else waiting_for_the_ps(ps)
    """)
    assert slurm.launch("--num_nodes=4", "--hang_timeout=3", *probe).wait().code == 1

    assert slurm.status()["failure"]["task"] == 5
    for worker in (0, 1, 2, 3, 4, 6, 7):
        stacks = slurm.path("logs", f"worker-{worker}.attempt0.stacks").read_text()
        assert "in waiting_for_the_ps" in stacks


def test_progress_from_one_worker_is_no_hang(local):
    probe = local.probe("""
        from psboot import client
        if TASK == 1:
            for step in range(50):
                client.progress(step, 49)
                time.sleep(0.1)
    """)
    assert (
        local.launch("--framework=plain", "--num_nodes=2", "--hang_timeout=2", *probe).wait().code
        == 0
    )
    assert (local.view().progress.step, local.view().progress.total) == (49, 49)


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "failed")])
def test_a_full_disk_neither_hangs_the_run_nor_hides_its_end(own_slurm, code, state):
    slurm = own_slurm("0")  # The lab has a private mount namespace.
    (slurm.folder / "runs").mkdir()
    command = "import sys\nfor _ in range(10000): print('x' * 999)\nprint('last words')\n"
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", slurm.folder / "runs"]
    assert slurm.run(*mount).code == 0
    result = slurm.launch(
        "--backend=local", "--framework=plain", "--", "python", "-c", f"{command}sys.exit({code})"
    ).wait()

    assert result.code == code
    assert "output is being lost" in result.text
    status = slurm.status()
    assert status["state"] == state
    assert code == 0 or status["failure"]["last_lines"][-1] == "last words"


def test_status_after_everything_vanished_and_the_log_is_torn(local):
    local.launch("--num_nodes=2", *local.probe("forever()"))
    local.wait_for_state("running")
    for process in local.processes():
        process.suspend()
    local.close()
    wait_for(lambda: not local.processes())
    with local.path("meta", "events.jsonl").open("a") as log:
        log.write('{"time":1,"launch":"","type":"End')

    status = local.status()
    assert status["state"] == "failed"
    assert "processes were killed before they could record why" in status["failure"]["reason"]
    assert {task["state"] for task in status["tasks"]} == {"stopped"}
    assert local.launch("--num_nodes=2", "--", "true").wait().code == 0
    assert local.status()["state"] == "succeeded"
    assert local.leftovers(2) == []
