"""Services, trainers with other cluster flags, and a forgotten --framework."""

import os
import shlex
import sys

import pytest

from tests.system.test_environments import in_container  # noqa: F401 - a fixture

# This server does not set SO_REUSEADDR, and closes each connection first.
SERVER = """
    import socket
    print("loading")
    describe()
    await_file(f"listen{ATTEMPT}")
    server = socket.socket()
    server.bind(("", int(sys.argv[1])))
    server.listen()
    while True:
        server.accept()[0].close()
"""
CLIENT = """
    import socket
    def ask():
        host, port = sys.argv[1].split(":")
        socket.create_connection((host, int(port))).recv(1)
    def save(*_):
        ask()
        mark("saved")
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    ask()
    describe()
    mark(f"asked{ATTEMPT}")
    forever()
"""


def service(host, body=SERVER):
    return f"--service=model={shlex.join(host.probe(body, 'serve.py')[1:])} {{psboot.port}}"


def test_a_service_starts_first_restarts_with_the_attempt_and_outlasts_the_workers(slurm):
    flags = ("-N2", "--framework=torch", "--service_gpus=model=1", "--max_restarts=1")
    run = slurm.launch(*flags, service(slurm), *slurm.probe(CLIENT), "{psboot.service.model}")
    assert list(slurm.wait_for_marks("seen", 1)) == ["service-0"]
    assert slurm.view().tasks["worker-0"].pid is None
    for attempt in (0, 1):
        (slurm.folder / f"listen{attempt}").touch()
    slurm.wait_for_marks("asked0", 3)

    seen = {name: task["env"] for name, task in slurm.marks("seen").items()}
    assert seen["service-0"]["PSBOOT_NODE"] == seen["worker-2"]["PSBOOT_NODE"]
    assert [seen[name]["CUDA_VISIBLE_DEVICES"] for name in ("worker-2", "service-0")] == ["0", "1"]
    assert seen["worker-2"]["WORLD_SIZE"] == "3"
    assert slurm.psboot("logs", "x", "--task=model").text == "loading\n"
    slurm.process(slurm.view().tasks["service-0"].pid).kill()
    slurm.wait_for_marks("asked1", 3)
    assert slurm.marks("saved") == {}
    slurm.run("scancel", slurm.status()["job_id"])

    text = run.wait().text
    assert f"service-0 (model) on {seen['worker-2']['PSBOOT_NODE']} was killed by SIGKILL" in text
    assert "that no task uses" not in text
    assert len(slurm.marks("saved")) == 3
    assert "service" in {task["role"] for task in slurm.status()["tasks"]}
    assert slurm.leftovers(2) == []


def test_a_service_takes_the_one_node_that_is_large_enough(own_slurm):
    slurm = own_slurm("2,1")
    server = "--service=model=python -m http.server {psboot.port}"
    flags = ("-N2", "--framework=torch", server, "--service_gpus=model=2")

    result = slurm.launch(*flags, *slurm.probe("describe()")).wait()

    assert result.code == 0, result.text
    seen = slurm.marks("seen")["worker-0"]["env"]
    assert [seen[name] for name in ("PSBOOT_NODE", "WORLD_SIZE", "GROUP_RANK")] == [
        "gpu02",
        "1",
        "0",
    ]


def test_a_service_that_only_loopback_can_reach_is_never_ready(slurm):
    server = "--service=model=python -m http.server --bind 127.0.0.1 {psboot.port}"

    result = slurm.launch("--framework=plain", "--ready_timeout=4", server, "--", "true").wait()

    assert result.code == 1
    assert "not only on loopback" in result.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--service=a=true --service_gpus=a=3", "fits on no node"),
        ("--service=a=true --service_gpus=a=2", "leaves no GPU for a worker"),
        ("--service=model=true --service_gpus=modle=1", "Did you mean model"),
        ("'--service=a=echo {psboot.prot}' --service=b=true", "unknown placeholder"),
        ("--service=a=true --service_ready=b=port", "no service is called b"),
        ("--service=a=true --service_ready=a=http://host/x", "http:/PATH"),
        ("--service=a=true --service_ready=a=log:(", "not a regular expression"),
        ("--cluster_flags=master", "cannot enter 'true'"),
        ("--cluster_flags=master --framework=torch", "not for --framework=torch"),
        ("--framework=ray --gpus_per_worker=2", "divides the GPUs by itself"),
    ],
)
def test_refusals(slurm, flags, words):
    result = slurm.launch(*shlex.split(flags), "--", "true").wait()

    assert result.code == 2
    assert words in result.text
    assert not slurm.path().exists()


def test_a_forgotten_framework_is_warned_of_before_the_queue_and_at_the_end(local):
    command = local.probe("if 0: import torch.distributed")

    forgotten = local.launch(*command).wait()
    named = local.launch("--framework=tf_ps", *command, name="named").wait()

    assert (forgotten.code, named.code) == (0, 0)
    before, _, after = forgotten.text.partition("starting")
    assert "add --framework torch" in before
    assert "no task ever served its port" in after
    assert "warning" not in named.text


def test_a_ps_that_serves_gets_no_warning(local):
    command = local.probe("""
        import socket
        if ROLE == "ps":
            server = socket.create_server(("", int(os.environ["PSBOOT_PORT"])))
            mark("serving")
            forever()
        await_marks("serving")
    """)

    result = local.launch(*command).wait()

    assert result.code == 0
    assert "warning" not in result.text


COUNTER = """
    import tensorflow.compat.v1 as tf
    from absl import app, flags
    for name in ("master", "train_dir", "lr"):
        flags.DEFINE_string(name, "", "")
    for name in ("task", "ps_tasks"):
        flags.DEFINE_integer(name, 0, "")
    F = flags.FLAGS
    def main(_):
        tf.disable_eager_execution()
        with tf.device(tf.train.replica_device_setter(F.ps_tasks)):
            pid = tf.py_func(os.getpid, [], tf.int64)
            step = tf.train.get_or_create_global_step()
        if F.task:
            await_marks(f"opened{F.lr}")
        with tf.train.MonitoredTrainingSession(F.master, F.task == 0) as session:
            assert session.run(pid) == os.getpid() and "/job:ps" in step.device
            mark(f"opened{F.lr}")
            if F.task and not F.lr and os.environ["PSBOOT_RESTARTS"] == "0":
                os._exit(3)
    if __name__ == "__main__":
        app.run(main)
"""


def test_master_with_a_module_the_gate_preloading_and_a_lone_restart(slurm, lean):
    slurm.probe(COUNTER, "counter.py")
    flags = ("--cluster_flags=master", "--preload=auto", "--max_worker_restarts=1")

    lone = slurm.launch(*flags, "--", "python", "-m", "counter", **lean).wait()
    gated = slurm.launch(
        *flags[:2], "--synchronous", "--", "python", "counter.py", "--lr=1", name="gated", **lean
    ).wait()

    assert (lone.code, gated.code) == (0, 0), lone.text + gated.text
    assert "restarting it alone" in lone.text
    assert slurm.view().tasks["worker-1"].state == "succeeded"
    assert "the others are ready; worker-0 started" in gated.text
    for text in (lone.text, gated.text):
        assert "--preload auto has imported tensorflow" in text
        assert "warning" not in text


def test_master_in_trials(slurm, lean):
    flags = ("--cluster_flags=master", "--preload=auto", "--sweep=lr=1,2", "--workers_per_trial=2")

    result = slurm.launch(*flags, *slurm.probe(COUNTER), **lean).wait()

    assert result.code == 0, result.text
    assert [len(slurm.marks(f"opened{lr}")) for lr in (1, 2)] == [2, 2]


def test_master_in_a_container(slurm, lean, in_container):  # noqa: F811
    folders = {sys.prefix, sys.base_prefix, *filter(os.path.isdir, sys.path), lean["PYTHONPATH"]}
    mounts = [f"--container_mount={folder}" for folder in sorted(folders) if "/usr/" not in folder]
    flags = (*in_container, *mounts, "--framework=tf_ps", "--cluster_flags=master", "--gres=gpu:1")
    script = slurm.probe(f"    assert os.path.exists('/etc/in-image'){COUNTER}")[2]

    result = slurm.launch(*flags, "--", sys.executable, script, **lean).wait()

    assert result.code == 0, result.text
    assert list(slurm.marks("opened")) == ["worker-0"]
