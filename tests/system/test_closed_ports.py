"""Only the job's own nodes can reach TensorFlow's servers."""

import pytest

from tests.lab.hosts import REPOSITORY, wait_for

TRAINERS = REPOSITORY / "tests" / "trainers"
SERVING = ("--workers_per_node=1", "--preload=tensorflow", "--", "python", TRAINERS / "serving.py")
NODES = ("gpu01", "gpu02", "gpu03", "gpu04")


def port_of(host, task, attempt=0):
    file = host.folder / f"{task}.{attempt}.up"
    return wait_for(lambda: file.exists() and file.read_text()).rpartition(":")[2]


def on(slurm, node, *argv):
    result = slurm.run("ip", "netns", "exec", node, *argv)
    assert result.code == 0, result.text
    return result.text.split()


def answering(slurm, node, *addresses):
    return on(slurm, node, "python", TRAINERS / "ask_status.py", *addresses)


def test_only_the_jobs_nodes_connect_on_every_network_and_after_a_spare_takes_over(own_slurm, lean):
    slurm = own_slurm("1,1,1,1")
    for number, node in enumerate(NODES, 1):
        on(slurm, node, "ip", "address", "add", f"10.88.0.{number}/24", "dev", "eth0")
        on(slurm, node, "ip", "address", "add", f"fd77::{number}/64", "dev", "eth0", "nodad")
    slurm.launch("--framework=tf_ps", "-N2", "--spare_nodes=1", *SERVING, **lean)
    for attempt, member in enumerate(("gpu02", "gpu03")):
        port = port_of(slurm, "ps-0", attempt)
        addresses = [f"{host}:{port}" for host in ("gpu01", "10.88.0.1", "[fd77::1]")]
        assert answering(slurm, member, *addresses) == addresses
        assert answering(slurm, "gpu04", *addresses) == []
        worker = f"{member}:{port_of(slurm, 'worker-1', attempt)}"
        assert [answering(slurm, node, worker) for node in ("gpu01", "gpu04")] == [[worker], []]
        if not attempt:
            slurm.set_down("gpu02")
    refusals = [note for note in slurm.view().notes if note.startswith("refused")]
    assert len(refusals) == 3
    assert "refused fd77::4: TensorFlow's ports take only the job's nodes" in refusals


@pytest.mark.parametrize(("flag", "is_open"), [("--open_ports", True), ("--noopen_ports", False)])
def test_without_ipv6_the_ports_are_closed_unless_they_are_opened(own_slurm, lean, flag, is_open):
    slurm = own_slurm("1,1")
    on(slurm, "gpu01", "sysctl", "net.ipv6.conf.all.disable_ipv6=1")
    slurm.launch("--framework=tf_mirrored", flag, *SERVING, **lean)
    address = f"gpu01:{port_of(slurm, 'worker-0')}"
    assert answering(slurm, "gpu01", address) == [address]
    assert answering(slurm, "gpu02", address) == [address] * is_open


def test_the_local_backend_takes_only_loopback(slurm, lean):
    slurm.launch("--backend=local", "--gres=none", "--framework=tf_mirrored", *SERVING, **lean)
    port = port_of(slurm, "worker-0")
    asking = ("python", TRAINERS / "ask_status.py", f"127.0.0.1:{port}", f"login:{port}")
    assert slurm.run(*asking).text.split() == [f"127.0.0.1:{port}"]
    assert answering(slurm, "gpu01", f"login:{port}") == []


@pytest.mark.quick
def test_a_python_server_of_the_trainers_own_still_binds_its_port(local):
    task = local.probe("""
        import socket
        with socket.create_server(("", int(os.environ["PSBOOT_PORT"]))) as server:
            client = socket.create_connection(("127.0.0.1", server.getsockname()[1]))
            server.accept()[0].sendall(b"served")
            mark("got", client.recv(9).decode())
    """)
    result = local.launch("--framework=tf_mirrored", *task).wait()
    assert local.marks("got") == {"worker-0": "served"}, result.text


LISTENERS = """
    import psutil
    listening = (c.laddr for c in psutil.net_connections() if c.status == "LISTEN")
    mark("open", sorted({a.port for a in listening if not a.ip.endswith(("127.0.0.1", "::1"))}))
    mark("own", int(os.environ["PSBOOT_MASTER_PORT"]))
"""
STARTS = {
    "torch": "import torch.distributed; torch.distributed.init_process_group('gloo')",
    "jax": "import jax; jax.distributed.initialize()",
    "ray": "import ray; ray.init()",
}


@pytest.mark.parametrize("framework", STARTS)
def test_a_run_of_one_node_listens_on_loopback_but_for_pytorchs_store(own_slurm, framework):
    slurm = own_slurm("1")
    script = "import psutil; print(*(c.laddr.port for c in psutil.net_connections() if c.laddr))"
    slurms_own = set(map(int, on(slurm, "gpu01", "python", "-c", script)))
    task = slurm.probe(f"    {STARTS[framework]}{LISTENERS}")
    result = slurm.launch(f"--framework={framework}", *task).wait()
    assert result.code == 0, result.text
    (open_ports,), (master_port,) = slurm.marks("open").values(), slurm.marks("own").values()
    assert set(open_ports) - slurms_own == ({master_port} if framework == "torch" else set())
