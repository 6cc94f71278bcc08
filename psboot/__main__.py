"""Entry point of `psboot` and `python -m psboot`."""

import gc
import os
import sys


def _fill_closed_streams() -> None:
    """Open /dev/null on closed standard streams, so that no later file takes their numbers."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)  # noqa: FBT003
        name, mode = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))[descriptor]
        setattr(sys, name, open(descriptor, mode, encoding="utf-8"))  # noqa: SIM115
    os.close(descriptor)


def main() -> None:
    _fill_closed_streams()
    try:
        here = os.getcwd()
    except FileNotFoundError:
        print("psboot: the current folder has been removed. Change to another.", file=sys.stderr)
        sys.exit(2)
    # `python -m` puts the user's folder first, where a queue.py would replace the standard one.
    if sys.path[0] == here and __name__ == "__main__":
        sys.path.append(sys.path.pop(0))
    match sys.argv[1:]:
        # Agents skip flag parsing: the launcher did it, and every import is paid on every node.
        case ["--role", "node", "--run_dir", run_dir, "--submission", submission]:
            from psboot.agent.entry import run_node

            run_node(run_dir, submission)
        case ["--role", "batch", "--run_dir", run_dir, "--submission", submission, "--", *srun]:
            from psboot.cli.batch_script import run_batch

            sys.exit(run_batch(run_dir, submission, srun))
        case ["--role", "supervisor", "--run_dir", run_dir, "--submission", submission]:
            gc.set_threshold(50_000)  # Imports make many objects and no garbage.
            from psboot.cli.background import run_background_supervisor

            sys.exit(run_background_supervisor(run_dir, submission))
        case ["--role", "allocate", spec, "salloc", *words]:
            from psboot.backends.allocate import allocate_and_run

            allocate_and_run(spec, ["salloc", *words])
        case ["--role", "visit", question, *folders_by_node] if folders_by_node:
            from psboot.agent.control_client import visit

            sys.exit(visit(question, folders_by_node))
        case ["--role", "ssh", version]:
            from psboot.cli.for_laptop import serve_laptop

            sys.exit(serve_laptop(version))
        case ["--role", "worker"]:
            from psboot.executor.worker import work

            work()
        case ["--role", "flags", "--serve"]:
            from psboot.trainer_flags.in_subprocess import serve

            serve()
        case arguments:
            from psboot.cli.main import run

            sys.exit(run(arguments))


if __name__ == "__main__":
    main()
