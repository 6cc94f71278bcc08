"""Starting a cluster: each task's cluster spec, GPUs, ports and arguments, and a clean end."""

import json
import shlex
import socket

import pytest

from tests.lab.hosts import wait_for

DESCRIBE = """
describe()
if ROLE == "ps":
    forever()
await_marks("seen", int(os.environ["PSBOOT_NUM_WORKERS"]) + int(os.environ["PSBOOT_NUM_PS"]))
print("goodbye from", NAME)
"""


def variable(host, name, run="x"):
    return {task: seen["env"].get(name) for task, seen in host.marks("seen", run).items()}


def test_every_task_gets_the_same_spec_and_its_own_gpu(slurm):
    result = slurm.launch("--num_nodes=4", "--num_ps=5", *slurm.probe(DESCRIBE)).wait()

    assert result.code == 0, result.text
    assert "asking for 2 GPUs per node" in result.text
    assert "goodbye from worker-0" in result.text
    assert "goodbye from worker-1" not in result.text
    seen, status = slurm.marks("seen"), slurm.status()
    cluster = json.loads(seen["ps-0"]["env"]["TF_CONFIG"])["cluster"]
    assert [a.split(":")[0] for a in cluster["ps"]] == ["gpu01", "gpu02", "gpu03", "gpu04", "gpu01"]
    assert len({*cluster["ps"], *cluster["worker"]}) == 13 == len(status["tasks"])
    for task in status["tasks"]:
        role, index = task["role"], task["task"]
        env, argv = (seen[f"{role}-{index}"][key] for key in ("env", "argv"))
        assert json.loads(env["TF_CONFIG"]) == {
            "cluster": cluster,
            "task": {"type": role, "index": index},
        }
        assert argv == [
            f"--job_name={role}",
            f"--task={index}",
            "--ps_tasks=5",
            f"--ps_hosts={','.join(cluster['ps'])}",
            f"--worker_hosts={','.join(cluster['worker'])}",
            f"--train_dir={slurm.path('train')}",
        ]
        is_worker = role == "worker"
        assert env["CUDA_VISIBLE_DEVICES"] == (str(index % 2) if is_worker else "")
        assert env["PSBOOT_RANK"] == (str(index) if is_worker else "-1")
        assert env["PSBOOT_ADDRESS"] == task["address"] == cluster[role][index]
        assert env["PSBOOT_NODE"] == env["SLURMD_NODENAME"] == task["node"]
        assert env["SLURM_CPUS_ON_NODE"] == "8"
        assert env["PYTHONUNBUFFERED"] == "1"
        assert task["state"] == ("succeeded" if is_worker else "stopped")
    assert (status["state"], status["failure"], status["attempt"]) == ("succeeded", None, 0)
    assert slurm.path("logs", "worker-5.log").read_text() == "goodbye from worker-5\n"
    assert slurm.path("logs", f"x_gpu03_{status['job_id']}.err").read_text() == ""
    assert slurm.leftovers(2) == []
    wait_for(lambda: not slurm.queue())


@pytest.mark.parametrize("how", [(), ("--detach",)])
def test_uneven_nodes_get_one_worker_for_each_gpu(own_slurm, how):
    slurm = own_slurm("2,2,1")
    slurm.launch("--num_nodes=3", "--slurm_arg=--gpus=5", *how, *slurm.probe(DESCRIBE)).wait()

    assert slurm.wait_for_state("succeeded", "failed").state == "succeeded"
    assert list(variable(slurm, "PSBOOT_GPU").values()) == ["", "0", "1", "0", "1", "0"]
    assert set(variable(slurm, "PSBOOT_NUM_WORKERS").values()) == {"5"}


def test_nodes_whose_names_do_not_resolve(own_slurm):
    slurm = own_slurm("0,0", "--by-address", "--prefix", "a-b")
    result = slurm.launch("--num_nodes=2", *slurm.probe(DESCRIBE)).wait()

    assert result.code == 0, result.text
    assert variable(slurm, "PSBOOT_ADDRESS")["worker-1"] == "10.77.1.2:2221"
    assert variable(slurm, "PSBOOT_NODE")["worker-1"] == "a-b02"


def test_host_suffix(slurm):
    assert (
        slurm.launch("--num_nodes=2", "--host_suffix=-ib", *slurm.probe(DESCRIBE)).wait().code == 0
    )
    assert variable(slurm, "PSBOOT_ADDRESS")["worker-2"].startswith("gpu02-ib:")

    result = slurm.launch("--num_nodes=2", "--host_suffix=-no", "--", "true").wait()
    assert result.code == 1
    assert "-no does not resolve" in result.text


@pytest.mark.parametrize("wrapper", ["salloc", "sbatch", "step"])
def test_inside_an_allocation_only_the_steps_nodes_count(slurm, wrapper):
    inner = ["python", "-m", "psboot", "--run_name=x", "--num_nodes=2", *slurm.probe(DESCRIBE)]
    job = ["-N3", "--gres=gpu:1", "--exclusive"]
    command = {
        "salloc": ["salloc", *job, *inner],
        "sbatch": ["sbatch", *job, f"--wrap={shlex.join(inner)}"],
        "step": ["salloc", *job, "srun", "-N1", "-n1", *inner],
    }[wrapper]
    assert slurm.run(*command).code == 0

    assert slurm.wait_for_state("succeeded", "failed").state == "succeeded"
    assert list(variable(slurm, "PSBOOT_GPU").values()) == ["", "0", "0"]
    assert set(variable(slurm, "SLURM_CPUS_ON_NODE").values()) == {"8"}


def test_detach_from_an_allocation_is_a_new_job_and_odd_names_stay_text(slurm):
    name = "50% $(touch gotcha) 'ü' %j"
    inner = ["python", "-m", "psboot", "--run_name", name, "--num_nodes=2", "--detach"]
    result = slurm.run("salloc", "-Q", "-N1", "--mem=100", *inner, *slurm.probe(DESCRIBE))

    assert slurm.wait_for_state("succeeded", "failed", name=name).state == "succeeded"
    job = slurm.status(name)["job_id"]
    assert result.text.splitlines()[-1] == job
    assert set(variable(slurm, "SLURM_JOB_ID", name).values()) == {job}
    assert set(variable(slurm, "SLURM_JOB_NAME", name).values()) == {name}
    assert set(variable(slurm, "SLURM_CPUS_ON_NODE", name).values()) == {"8"}
    assert slurm.path("logs", "batch.out", name=name).exists()
    assert not list(slurm.folder.rglob("gotcha"))


def test_gpus_that_slurm_did_not_grant_are_not_used(slurm):
    result = slurm.launch("--gres=none", *slurm.probe(DESCRIBE), CUDA_VISIBLE_DEVICES="0,1").wait()

    assert result.code == 0, result.text
    assert variable(slurm, "CUDA_VISIBLE_DEVICES") == {"ps-0": "", "worker-0": ""}


def test_two_runs_share_nodes(slurm):
    probe = slurm.probe("describe(); await_file('go')")
    shared = ("--num_nodes=4", "--noexclusive", "--gres=gpu:1", *probe)
    runs = [slurm.launch(*shared, name=name) for name in "ab"]
    for name in "ab":
        slurm.wait_for_marks("seen", 5, name)
    (slurm.folder / "go").touch()

    assert [run.wait().code for run in runs] == [0, 0]
    addresses = [
        value for name in "ab" for value in variable(slurm, "PSBOOT_ADDRESS", name).values()
    ]
    assert len(set(addresses)) == 10
    assert {variable(slurm, "PSBOOT_GPU", name)["worker-3"] for name in "ab"} == {"0", "1"}


def test_pending_reason_is_shown_and_a_live_run_is_refused(slurm):
    blocker = slurm.run(
        "sbatch", "--parsable", "-N4", "--exclusive", "--wrap=sleep 300"
    ).text.strip()
    wait_for(lambda: slurm.queue() == ["RUNNING"])
    run = slurm.launch("--", "true")
    wait_for(lambda: "pending (Resources)" in run.text)

    assert slurm.status()["state"] == "pending"
    again = slurm.launch("--", "true").wait()
    assert (again.code, "still live" in again.text) == (2, True)
    slurm.run("scancel", blocker)
    assert run.wait().code == 0


def test_local_backend_divides_the_visible_gpus(local, driver):
    env = {**driver, "CUDA_VISIBLE_DEVICES": "4,5,6,7,2", "FAKE_NVML_IDLE": "1"}
    result = local.launch(
        "--num_nodes=2", "--framework=plain", *local.probe(DESCRIBE), **env
    ).wait()

    assert result.code == 0, result.text
    assert list(variable(local, "CUDA_VISIBLE_DEVICES").values()) == ["4", "5", "6", "7", "2"]
    samples = list(map(json.loads, local.path("gpu", "local1.jsonl").read_text().splitlines()))
    assert [(s["task"], s["utilization"], s["uuid"][-2:]) for s in samples[:2]] == [
        ("worker-3", 77, "07"),
        ("worker-4", 72, "02"),
    ]
    assert (samples[0]["memory_used"], samples[0]["power"]) == (8 * 2**30, 200)


def test_gpu_log_goes_on_and_an_idle_gpu_is_pointed_out(slurm):
    probe = slurm.probe("await_file('go')")
    run = slurm.launch("--framework=plain", "--gpu_log_interval=0.1", *probe, FAKE_NVML_IDLE="1")
    log = slurm.path("gpu", "gpu01.jsonl")
    wait_for(lambda: log.exists() and log.read_text().count("\n") >= 10)
    (slurm.folder / "go").touch()
    text = run.wait().text

    assert "gpu01:0  worker-0  70%       1.0 GiB" in text
    assert "1 GPU sat idle (no task, or under 5% busy): gpu01:1" in text
    (node_log,) = slurm.path("logs").glob("x_gpu01_*.out")
    assert node_log.read_text().count("GPU 0 (worker-0): 70% busy") == 1


@pytest.mark.parametrize("has_driver", [True, False])
def test_readings_that_the_driver_lacks_are_null(local, driver, has_driver):
    env = {**driver, "FAKE_NVML_UNSUPPORTED": "1"} if has_driver else {}
    result = local.launch(
        "--framework=plain", "--", "true", CUDA_VISIBLE_DEVICES="1,MIG-ab", **env
    ).wait()

    assert result.code == 0, result.text
    card, mig = map(json.loads, local.path("gpu", "local0.jsonl").read_text().splitlines())
    assert (card["utilization"], card["power"], card["temperature"]) == (None, None, None)
    assert (mig["uuid"], mig["memory_total"]) == ("MIG-ab", None)
    assert "idle" not in result.text


def test_exact_ports(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = local.launch(f"--ps_port={port}", "--", "true").wait()
    assert result.code == 1
    assert f"port {port} is in use. Choose another --ps_port" in result.text

    ports = ("--num_nodes=2", "--ps_port=18100", "--worker_port_min=18200")
    assert local.launch(*ports, *local.probe(DESCRIBE)).wait().code == 0
    used_ports = [address.split(":")[1] for address in variable(local, "PSBOOT_ADDRESS").values()]
    assert used_ports == ["18100", "18200", "18201"]


def test_trainer_flags_and_the_command_arrive_exactly(host):
    (host.folder / "my_flags.py").write_text(
        "from absl import flags\n"
        "flags.DEFINE_multi_string('tag', [], ''); flags.DEFINE_list('layers', ['1'], '')\n"
        "flags.DEFINE_string('title', 'x', ''); flags.DEFINE_string('log_dir', 'x', '')\n"
        "flags.DEFINE_boolean('fast', True, ''); flags.DEFINE_integer('unset', 3, '')\n"
    )
    probe = host.probe("""
        import my_flags
        from absl import flags
        rest = flags.FLAGS(sys.argv, known_only=True)
        mark("flags", {**flags.FLAGS.flag_values_dict(), "rest": rest[1:]})
    """)
    tags = ["a b", "", 'it\'s "x"\n$HOME ', "--fast", "naïve 猫", "{psboot.task}"]
    given = [word for tag in tags for word in ("--tag", tag)]
    given += ["--layers=3,4", "--title=", "--nofast", "--log_dir", "l", "--flag_modules=my_flags"]
    words = ["{x}", "", "a b", "{psboot.share:1001}/{psboot.seed}"]
    sizes = ("--framework=plain", "--workers_per_node=2", "--base_seed=5", "--seed_stride=10")
    result = host.launch(*given, *sizes, *probe, *words).wait()

    assert result.code == 0, result.text
    assert host.marks("flags")["worker-1"] == {
        "tag": tags,
        "layers": ["3", "4"],
        "title": "",
        "log_dir": "l",
        "fast": False,
        "unset": 3,
        "rest": ["{x}", "", "a b", "500/60"],
    }


def test_a_flood_of_output_blocks_nothing_even_if_the_launchers_stdout_is_unread(local):
    probe = local.probe("for _ in range(1600): os.write(1, b'\\xff' + b'x' * 65534 + b'\\n')")
    launch = [
        "python",
        "-m",
        "psboot",
        "--backend=local",
        "--run_name=x",
        "--framework=plain",
        *probe,
    ]
    unread = local.start(
        "sh", "-c", f"{shlex.join(launch)} | (until [ -e go ]; do sleep 0.1; done; cat)"
    )
    wait_for(lambda: (launch := local.view().launch) and launch.outcome)
    (local.folder / "go").touch()

    assert "x succeeded" in unread.wait().text
    assert local.path("logs", "worker-0.log").stat().st_size == 1600 * 65536


def test_a_changed_command_needs_resume(local):
    write = (
        "--framework=plain",
        "--",
        "sh",
        "-c",
        "echo $PSBOOT_ATTEMPT $0 >> $PSBOOT_TRAIN_DIR/f",
    )
    assert local.launch(*write, "a").wait().code == 0
    assert local.launch(*write, "a").wait().code == 0

    refused = local.launch(*write, "b").wait()
    assert refused.code == 2
    assert "  - a\n  + b\nAdd --resume" in refused.text
    assert local.status()["state"] == "succeeded"
    assert local.launch("--resume", *write, "b").wait().code == 0
    assert local.path("train", "f").read_text() == "0 a\n1 a\n2 b\n"


def test_of_two_launchers_at_once_one_is_refused(local):
    probe = local.probe("await_file('go')")
    runs = [local.launch(*probe) for _ in range(2)]
    wait_for(lambda: any(run.popen.poll() == 2 for run in runs))
    (local.folder / "go").touch()

    assert sorted(run.wait().code for run in runs) == [0, 2]
    assert sum("is still live" in run.text for run in runs) == 1
