"""The chief starts only when all other tasks are ready, under each `--ready` mode."""

import pytest

from tests.lab.hosts import wait_for

BECOME_READY = {
    "log:^up [0-9]$": "print('up', end=' '); print(TASK)",
    "notify": "from psboot import client; client.ready()",
    "server": "server = serve(NAME)",
}
PROBE = """
def serve(name):
    from concurrent.futures import ThreadPoolExecutor
    import grpc
    reply = "/job:%s/replica:0/task:%s/device:CPU:0" % tuple(name.split("-"))
    def status(request, context):
        mark("asked")
        return reply.encode()
    method = {{"GetStatus": grpc.unary_unary_rpc_method_handler(status)}}
    handler = grpc.method_handlers_generic_handler("tensorflow.WorkerService", method)
    shares = os.environ.get("TF_GRPC_REUSE_PORT") == "true"  # As TensorFlow's server does.
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=[("grpc.so_reuseport", shares)])
    server.add_insecure_port("[::]:" + os.environ["PSBOOT_ADDRESS"].split(":")[1])
    server.start()
    return server

mark("started")
if NAME != "worker-0":
    if NAME == "worker-3":
        {last}
    mark("ready")
    {ready}
    await_marks("started", 5)
"""


@pytest.mark.parametrize("mode", BECOME_READY)
def test_the_chief_waits_for_the_last_task_on_another_node(slurm, mode):
    probe = slurm.probe(PROBE.format(last="await_file('go')", ready=BECOME_READY[mode]))
    proxy = {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
    run = slurm.launch("--num_nodes=2", "--synchronous", f"--ready={mode}", *probe, **proxy)
    wait_for(lambda: sum(task.state == "ready" for task in slurm.view().tasks.values()) == 3)

    status = slurm.status()
    assert (status["state"], status["tasks"][1]["state"]) == ("starting", "waiting")
    assert status["phase"] == "holding worker-0; waiting for worker-3 to be ready"
    (slurm.folder / "go").touch()
    assert run.wait().code == 0, run.text
    assert slurm.marks("started")["worker-0"] > slurm.marks("ready")["worker-3"]


def test_a_server_that_answers_as_another_task_is_not_ready(slurm):
    last = "server = serve('worker-30'); forever()"
    probe = slurm.probe(PROBE.format(last=last, ready=BECOME_READY["server"]))
    result = slurm.launch("--num_nodes=2", "--synchronous", "--ready_timeout=8", *probe).wait()

    assert result.code == 1
    assert "not ready within 8 s (--ready=server): worker-3 on gpu02\n" in result.text
    assert "worker-3" in slurm.marks("asked")
    assert "worker-0" not in slurm.marks("started")


def test_a_worker_that_leaves_before_it_is_ready_fails_the_run_at_once(local):
    probe = local.probe("ROLE == 'ps' and forever()")
    result = local.launch("--num_nodes=2", "--synchronous", "--ready=notify", *probe).wait()

    assert result.code == 1
    assert "worker-1 on local1 exited before it was ready" in result.text
