"""The main of `bazel test`. Without one, a py_test passes having run nothing."""

import sys

import pytest

sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
