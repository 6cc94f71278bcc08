"""The command that runs one of psboot's modules in an interpreter that may not have psboot."""

import os

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def module_arguments(module: str) -> list[str]:
    """Return interpreter arguments that call `main()` of psboot.agent.MODULE."""
    code = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); "
        f"__import__('psboot.agent.{module}', fromlist='_').main()"
    )
    return ["-c", code, PACKAGE_ROOT]
