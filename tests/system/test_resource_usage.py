"""psboot reports a run's memory and CPU use, and explains a kill for memory."""

from tests.lab.hosts import wait_for

PLAIN = "--framework=plain"


def test_memory_and_cpu_count_the_children_and_lead_to_a_suggestion(slurm):
    probe = slurm.probe("""
        if child := os.fork():
            block = b"x" * (100 << 20)
            sys.exit(os.wait()[1])
        block = b"x" * (200 << 20)
        while time.process_time() < 0.5:
            pass
        await_file("go")
    """)
    run = slurm.launch(PLAIN, "--gres=gpu:1", "--mem=8G", "--gpu_log_interval=0.2", *probe)
    slurm.wait_for_state("running")
    wait_for(lambda: (slurm.status()["tasks"][0]["peak_memory"] or 0) > 300 << 20, every=0.3)
    (slurm.folder / "go").touch()
    result, status = run.wait(), slurm.status()
    slurm.psboot("report", "x")

    assert 300 << 20 < status["tasks"][0]["peak_memory"] < 350 << 20
    assert 0.5 <= status["tasks"][0]["cpu_seconds"] < 3
    view = slurm.view()
    assert abs(sum(status["seconds"].values()) - (view.updated_at - view.submitted_at)) < 0.01
    assert "suggestion: --mem=1G would do: the fullest node used 3" in result.text
    assert "--mem=1G would do" in slurm.path("report.html").read_text()


def test_slurms_kill_for_memory_is_reported_with_its_figures(own_slurm):
    options = (
        "JobAcctGatherType=jobacct_gather/linux",
        "JobAcctGatherParams=OverMemoryKill",
        "JobAcctGatherFrequency=1",
        "SelectTypeParameters=CR_Core_Memory",
    )
    slurm = own_slurm("1", *(word for option in options for word in ("--conf", option)))
    result = slurm.launch(
        PLAIN, "--mem=200M", *slurm.probe("block = b'x' * (300 << 20); forever()")
    ).wait()

    assert (result.code, slurm.status()["state"]) == (1, "failed"), result.text
    assert "Slurm killed the run for memory" in result.text
    assert "the job's limit is 200.0 MiB" in result.text
