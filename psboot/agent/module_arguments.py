"""The command that runs one of psboot's modules in an interpreter that may not have psboot."""

import os

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def module_arguments(module: str) -> list[str]:
    """Return interpreter arguments that call `main()` of psboot.agent.MODULE."""
    # The working folder is left out, where a user's json.py would replace the standard one.
    code = (
        "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; "
        f"__import__('psboot.agent.{module}', fromlist='_').main()"
    )
    return ["-c", code, PACKAGE_ROOT]
