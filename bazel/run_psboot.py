"""`bazel run //:psboot`, in the folder that the command was typed in."""

import os

from psboot.__main__ import main

os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
main()
