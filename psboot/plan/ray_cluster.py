"""The roles, commands and variables of `--framework ray`.

Each worker runs one Ray node, the first of them the head. The user's command is the driver.
"""

import os

from msgspec.structs import replace

from psboot.plan.hook import HOOK
from psboot.plan.python_command import parse_python
from psboot.plan.roles import NODE_WORKER, WORKER, Role
from psboot.plan.tasks import Context
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings
from psboot.spec.submission import short_link_prefix

# The options of `ray start` that get a reserved port. The head's own port is that of its task.
_PORT_OPTIONS = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
    "dashboard-port",
    "ray-client-server-port",
)
# Ray's own share and bounds for its object store, and roughly what its daemons need.
_STORE_SHARE, _MIN_STORE_BYTES, _MAX_STORE_BYTES = 0.3, 80 * 2**20, 200 * 10**9
_DAEMON_BYTES = 2**30


def ray_python(settings: Settings) -> tuple[str, ...]:
    """Return the interpreter that runs Ray: the driver's, or else the first on the tasks' PATH."""
    python = parse_python(settings.command)
    return python.interpreter if python else ("python3",)


def ray_nodes(settings: Settings) -> Role:
    return replace(
        NODE_WORKER,
        title="Ray's head",
        command=(*ray_python(settings), os.path.join(HOOK, "ray_node.py")),
        ready="notify",
        runs_trainer_code=True,
        extra_ports=len(_PORT_OPTIONS),
    )


def ray_variables(settings: Settings, context: Context) -> dict[str, str]:
    # The driver sees its node's GPUs too, since a script may ask whether there are any.
    gpus = [gpu for share in context.node_workers for gpu in share]
    gpus = [] if context.task.own_role.is_observer else gpus
    head = context.cluster.of(WORKER)[0]
    variables = {
        "RAY_ADDRESS": head,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "",  # An inherited token would overrule the file.
        "RAY_AUTH_TOKEN_PATH": _token_path(context),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
    }
    if settings.stays_on_loopback and settings.all_nodes == 1:
        # Despite its name, this variable keeps Ray on loopback under Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        variables["RAY_ADDRESS"] = f"127.0.0.1:{head.rpartition(':')[2]}"
    return variables


def ray_arguments(settings: Settings, context: Context) -> list[str]:
    """Return the arguments of ray_node.py, which end with the options of `ray start`."""
    if context.task.role != WORKER.name:
        return []
    head = context.cluster.of(WORKER)[0]
    options = {
        "num-cpus": context.node_cpus,
        "num-gpus": len(context.task.gpus),
        # Ray's default range is the same for every cluster. With 0, Linux picks free ports.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-host": "127.0.0.1",
        **dict(zip(_PORT_OPTIONS, context.extra_ports, strict=False)),
    }
    if context.node_memory:
        options |= _memory_options(context.node_memory)
    as_head = ["--head", f"--port={head.rpartition(':')[2]}"]
    return [
        RunPaths(settings.run_dir).credentials,
        _token_path(context),
        os.path.join(context.scratch_dir, "ray"),
        short_link_prefix(settings.submission),
        *([f"--address={head}"] if context.task.index else as_head),
        *(f"--{name}={value}" for name, value in options.items()),
    ]


def _memory_options(limit: int) -> dict[str, int]:
    """Divide the job's memory as Ray would divide the node's, which is all that it can see."""
    usable = max(limit - _DAEMON_BYTES, limit // 2)
    store = min(max(int(usable * _STORE_SHARE), _MIN_STORE_BYTES), _MAX_STORE_BYTES)
    return {"object-store-memory": store, "memory": max(usable - store, 1)}


def _token_path(context: Context) -> str:
    return os.path.join(context.scratch_dir, "ray-token")
