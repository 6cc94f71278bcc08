"""A run outlives a lost worker, node or GPU: lone restarts, spares and shrinking."""

import json

import pytest

from tests.lab.hosts import pids_named, wait_for

STEADY = """
seen = {k: os.environ[f"PSBOOT_{k.upper()}"] for k in ("node", "address", "gpu", "num_workers", "num_nodes")}
mark(f"up{ATTEMPT}.{os.environ['PSBOOT_RESTARTS']}", {**seen, "pid": os.getpid()})
forever() if ROLE == "ps" else await_file("go")
"""
MODES = ["foreground", "detached", "allocation"]


def launch_in(slurm, mode, header, *arguments):
    if mode != "allocation":
        return slurm.launch(*(["--detach"] if mode == "detached" else []), *arguments)
    return slurm.start("salloc", *header.split(), "psboot", "--run_name=x", *arguments)


def finish(host):
    (host.folder / "go").touch()
    view = host.wait_for_end()
    assert view.state == "succeeded", view.failure
    return view


def test_a_worker_restarts_alone_until_its_count_is_used_up(host):
    flags = ("--num_nodes=2", "--workers_per_node=2", "--max_worker_restarts=1", "--max_restarts=1")
    run = host.launch(*flags, "--preload=json", *host.probe(STEADY))
    first = host.wait_for_marks("up0.0", 5)

    host.process(first["worker-2"]["pid"]).kill()
    again = host.wait_for_marks("up0.1", 1)["worker-2"]
    tasks = wait_for(lambda: (t := host.status()["tasks"])[3]["pid"] == again["pid"] and t)

    assert {**again, "pid": 0} == {**first["worker-2"], "pid": 0}
    assert [task["restarts"] for task in tasks] == [0, 0, 0, 1, 0]
    assert all(host.process(mark["pid"]) for name, mark in first.items() if name != "worker-2")

    host.process(again["pid"]).kill()
    host.wait_for_marks("up1.0", 4)
    finish(host)
    text = run.wait().text
    assert "was killed by SIGKILL; restarting it alone (1 of 1)" in text
    assert "with --max_worker_restarts=2 or more, worker-2 could have restarted alone" in text
    assert host.leftovers(5) == []


@pytest.mark.parametrize("mode", MODES)
def test_a_spare_takes_over_and_then_the_cluster_shrinks(own_slurm, mode):
    slurm = own_slurm("1,1,1,1")
    flags = ("--num_nodes=3", "--spare_nodes=1", "--min_nodes=2", "--framework=torch")
    flags += ("--grace=999",)  # Only a node that is cut off is waited for that long.
    run = launch_in(slurm, mode, "-N4 --gres=gpu:1 --no-kill", *flags, *slurm.probe(STEADY))
    slurm.wait_for_marks("up0.0", 3)

    slurm.set_down("gpu02")
    with_spare = slurm.wait_for_marks("up1.0", 3)
    slurm.agents()["gpu03"].kill()
    smaller = slurm.wait_for_marks("up2.0", 2)
    view = finish(slurm)

    assert [mark["node"] for mark in with_spare.values()] == ["gpu01", "gpu04", "gpu03"]
    assert [(m["node"], m["num_workers"], m["num_nodes"]) for m in smaller.values()] == [
        ("gpu01", "2", "2"),
        ("gpu04", "2", "2"),
    ]
    assert [failure.node for failure in view.earlier_failures] == ["gpu02", "gpu03"]
    assert (len(view.launches), run.wait().code) == (1, 0)
    assert "--slurm_arg=--exclude=gpu02,gpu03" in slurm.psboot("status", "x").text
    wait_for(lambda: not slurm.queue(), 30)


def test_a_spare_takes_over_from_a_node_that_goes_down_before_any_agent_has_started(own_slurm):
    slurm = own_slurm("1,1,1")
    prolog = slurm.folder / "prolog"
    prolog.write_text(
        "#!/bin/sh\ntouch $SLURMD_NODENAME\nuntil [ -e go-$SLURMD_NODENAME ]; do sleep 0.05; done\n"
    )
    prolog.chmod(0o755)
    flags = ("--framework=plain", "--spare_nodes=1", f"--srun_arg=--task-prolog={prolog}")
    slurm.launch("--num_nodes=2", *flags, *slurm.probe(STEADY))
    wait_for(lambda: len(list(slurm.folder.glob("gpu0?"))) == 3)

    slurm.set_down("gpu02")
    wait_for(lambda: len(pids_named(slurm.processes(), "prolog")) == 2)
    for node in ("gpu01", "gpu03"):
        (slurm.folder / f"go-{node}").touch()

    assert [mark["node"] for mark in slurm.wait_for_marks("up0.0", 2).values()] == [
        "gpu01",
        "gpu03",
    ]
    assert finish(slurm).earlier_failures[0].reason == "node gpu02 was lost: Slurm set it DOWN"


def test_an_asynchronous_cluster_carries_on_without_a_node_that_is_cut_off(own_slurm):
    slurm = own_slurm("1,1,1")
    flags = ("--num_nodes=3", "--min_nodes=2", "--node_timeout=3", "--grace=1")
    run = slurm.launch(*flags, *slurm.probe(STEADY))
    slurm.wait_for_marks("up0.0", 4)
    slurm.wait_for_state("running")

    slurm.set_link("gpu03", "down")
    wait_for(lambda: "going on with 2 nodes" in run.text)

    assert finish(slurm).attempt == 0
    assert run.wait().code == 0
    assert slurm.leftovers(20) == []


def test_a_run_whose_batch_host_is_lost_fails_and_names_that_node(own_slurm):
    slurm = own_slurm("1,1,1")
    slurm.launch("--num_nodes=2", "--spare_nodes=1", "--detach", *slurm.probe(STEADY)).wait()
    slurm.wait_for_marks("up0.0", 3)

    slurm.set_down("gpu01")
    result = slurm.psboot("wait", "x")

    assert (result.code, "root cause: node gpu01" in result.text) == (1, True), result.text
    failure = slurm.status()["failure"]
    assert (failure["kind"], failure["node"]) == ("node", "gpu01")


def test_a_sweep_runs_a_lost_nodes_trials_elsewhere(own_slurm):
    slurm = own_slurm("1,1,1,1")
    flags = ("--num_nodes=3", "--spare_nodes=1", "--min_nodes=1", "--sweep=n=0,1,2,3,4,5")
    run = slurm.launch(*flags, *slurm.probe(STEADY))
    slurm.wait_for_marks("up0.0", 3)

    slurm.set_down("gpu02")
    # The spare takes a new trial at once, since the lost one must first be known to be dead.
    assert slurm.wait_for_marks("up0.0", 4)["trial-3"]["node"] == "gpu04"
    slurm.set_down("gpu03")
    wait_for(lambda: "going on with 2 nodes" in run.text)
    finish(slurm)

    assert run.wait().code == 0
    assert [trial["state"] for trial in slurm.status()["trials"]] == ["succeeded"] * 6
    again = {name: mark["node"] for name, mark in slurm.marks("up1.0").items()}
    assert (list(again), set(again.values()) <= {"gpu01", "gpu04"}) == (
        ["trial-1", "trial-2"],
        True,
    )


def test_an_unhealthy_gpu_fails_a_run_unless_a_spare_or_a_sweep_can_avoid_it(own_slurm):
    slurm = own_slurm("2,2,2")
    slurm.set_card("gpu01", "sick_1")
    slurm.set_card("gpu02", "ecc_0")
    slurm.set_card("gpu02", "other_1")
    probe = slurm.probe("print('from', NAME); mark('node', os.environ['PSBOOT_NODE'])")
    plain = ("--num_nodes=2", "--framework=plain")

    failed = slurm.launch(*plain, *probe, name="failed").wait()
    spared = slurm.launch(*plain, "--spare_nodes=1", *probe, name="spared").wait()
    swept = slurm.launch("--sweep=n=1,2,3", *probe, name="swept").wait()

    assert (failed.code, slurm.marks("node", "failed")) == (1, {})
    assert "root cause: node gpu01 is unhealthy: GPU 1 asks for a reset" in failed.text
    assert "--slurm_arg=--exclude=gpu01" in failed.text
    assert spared.code == 0, spared.text
    assert list(slurm.marks("node", "spared").values()) == ["gpu03", "gpu03", "gpu02", "gpu02"]
    assert "from worker-0" in spared.text
    assert spared.text.count("GPU 0 of gpu02 has had 3 uncorrectable ECC errors") == 2
    assert "GPU 1 of gpu02 has 1.0 GiB held by other processes (1)" in spared.text
    assert swept.code == 0, swept.text
    assert {task["gpu"] for task in slurm.status("swept")["tasks"]} == {"0"}


def test_a_gpu_that_turns_unhealthy_is_found_before_the_restart_and_avoided_by_the_requeue(
    own_slurm,
):
    slurm = own_slurm("1,1,1")
    flags = ("--num_nodes=2", "--framework=plain", "--max_restarts=1", "--max_requeues=1")
    slurm.launch(*flags, "--detach", *slurm.probe(STEADY)).wait()
    first = slurm.wait_for_marks("up0.0", 2)

    slurm.set_card("gpu02", "sick_0")
    slurm.process(first["worker-0"]["pid"]).kill()

    assert [m["node"] for m in slurm.wait_for_marks("up1.0", 2).values()] == ["gpu01", "gpu03"]
    assert "gpu02 is unhealthy" in finish(slurm).earlier_failures[-1].reason


def test_a_restart_waits_for_a_dead_tasks_memory(local, driver):
    held = local.folder / "cards.held_0"
    probe = local.probe(f"""
        mark(f"held{{ATTEMPT}}", os.path.exists("{held}"))
        if ATTEMPT == 0:
            open("{held}", "w")
            sys.exit(1)
    """)
    cards = {"CUDA_VISIBLE_DEVICES": "0", "FAKE_NVML_COUNT_FILE": str(local.folder / "cards")}
    run = local.launch("--framework=plain", "--max_restarts=1", *probe, **driver, **cards)
    local.wait_for_state("starting", attempt=1)

    assert local.status()["tasks"][0]["state"] == "waiting"
    held.unlink()
    assert run.wait().code == 0
    assert local.marks("held1") == {"worker-0": False}


def test_a_restart_does_not_wait_for_unified_memory_to_fall(local, driver):
    (local.folder / "cards.unified_0").touch()
    probe = local.probe('open("cards.held_0", "w"); sys.exit(ATTEMPT == 0)')
    cards = {"CUDA_VISIBLE_DEVICES": "0", "FAKE_NVML_COUNT_FILE": str(local.folder / "cards")}
    result = local.launch("--framework=plain", "--max_restarts=1", *probe, **driver, **cards).wait()
    assert (result.code, "still holds" in result.text) == (0, False), result.text


def test_each_worker_has_its_own_step_and_rate(local):
    probe = local.probe("""
        from psboot import client
        for step in range(10**6):
            client.progress(step)
            time.sleep(0.2 if TASK == 2 else 0.02)
            if os.path.exists("go"):
                break
    """)
    local.launch("--framework=plain", "--workers_per_node=3", *probe)
    local.wait_for_state("running")

    wait_for(lambda: (local.status()["tasks"][2]["step"] or 0) > 5, every=0.3)
    quick, _, slow = local.status()["tasks"]
    finish(local)

    assert quick["step"] > 3 * slow["step"] > 0
    assert 2 < slow["steps_per_second"] < 6 < quick["steps_per_second"]
    assert json.loads(local.path("usage", "local0.jsonl").read_text().splitlines()[0])["memory"] > 0
