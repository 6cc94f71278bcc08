"""Entry point of `psboot` and `python -m psboot`."""

import os
import sys


def main() -> None:
    # `python -m` puts the user's folder first, where a queue.py would replace the standard one.
    if sys.path[0] == os.getcwd() and __name__ == "__main__":
        sys.path.append(sys.path.pop(0))
    match sys.argv[1:]:
        # Agents skip flag parsing: the launcher did it, and every import is paid on every node.
        case ["--role", "node", "--run_dir", run_dir, "--submission", submission]:
            from psboot.node.main import run_node

            run_node(run_dir, submission)
        case ["--role", "batch", "--run_dir", run_dir, "--submission", submission, "--", *srun]:
            from psboot.launch.batch import run_batch

            sys.exit(run_batch(run_dir, submission, srun))
        case arguments:
            from psboot.cli.main import run

            sys.exit(run(arguments))


if __name__ == "__main__":
    main()
