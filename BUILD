py_library(
    name = "library",
    srcs = glob([
        "psboot/**/*.py",
        "train/*.py",
        "flags/*.py",
    ]),
    data = glob([
        "psboot/**/*.sh",
        "psboot/**/*.toml",
        "train/digits/*",
    ]),
)

# A binary named psboot would collide with the folder.
py_binary(
    name = "run_psboot",
    srcs = ["bazel/run_psboot.py"],
    legacy_create_init = False,
    deps = [":library"],
)

alias(
    name = "psboot",
    actual = ":run_psboot",
)

py_test(
    name = "unit_tests",
    size = "medium",
    srcs = ["bazel/run_pytest.py"] + glob(["tests/**/*.py"]),
    args = ["tests/unit"],
    data = [
        "CHANGELOG.md",
        "README.md",
        "pyproject.toml",
        "requirements.txt",
    ] + glob([
        "docs/*.md",
        "tests/unit/agent/recordings/*",
        "tests/unit/format1/**",
        "tests/unit/slurm/recordings/*",
    ]),
    legacy_create_init = False,
    main = "bazel/run_pytest.py",
    deps = [":library"],
)
