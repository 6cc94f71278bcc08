PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
QUICK_VENV ?= .venv/quick-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
SUITES ?= trixie forky
LAB_PACKAGES := slurmctld slurmd slurm-client munge iproute2 gcc libc6-dev libjemalloc2 git procps \
  lmod zsh tcsh openssh-server openssh-client slurmdbd mariadb-server

.PHONY: demo test test-quick test-later-slurm test-gpu gpu-bundle lint bench bench-chains bench-faults bench-scale bench-sites lab

demo: .venv/runtime
	"$(BIN)/python" -m psboot --run_name demo --num_nodes 2 --synchronous --backend local

# Most tests wait on other processes, so four at a time suit even two cores.
# They start psboot over and over, so compile it even under PYTHONDONTWRITEBYTECODE.
test: .venv/development lab
	"$(BIN)/python" -m compileall -q psboot train flags
	"$(BIN)/python" -m pytest -n 4 --dist worksteal -rs $(ARGS)

# The Slurm tests again, where Slurm is Debian's 24.11 and 26.05. This needs root and a Python that
# is not Debian's own, and takes too long for CI.
test-later-slurm: .venv/development lab
	apt-get install -qq --yes --no-install-recommends debootstrap libmariadb3
	"$(BIN)/python" -m compileall -q psboot train flags
	for suite in $(SUITES); do \
	  tests/lab/with-slurm $$suite -- "$(BIN)/python" -m pytest -n 4 --dist worksteal -rs -m slurm $(ARGS) || exit; \
	done

# The unit tests and a few runs on the local backend, in a small venv for each $(PYTHON).
# Only files with a quick test are named, since other files import what that venv lacks.
test-quick: $(QUICK_VENV)/installed
	"$(QUICK_VENV)/bin/python" -m compileall -q psboot
	"$(QUICK_VENV)/bin/python" -m pytest -q -n 2 --dist worksteal -m 'quick and not slurm' \
	  $$(grep -l pytest.mark.quick tests/system/*.py) tests/unit $(ARGS)

# On a machine with an NVIDIA card, where $(PYTHON) has PyTorch. It needs no Slurm, root or network.
test-gpu:
	@$(PYTHON) tests/gpu/run.py

# What test-gpu needs beside PyTorch. MACHINE=aarch64 packs it for another processor.
gpu-bundle:
	$(PYTHON) tests/gpu/bundle.py $(MACHINE)

lint: .venv/development
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache --no-logo

bench: .venv/development lab
	"$(BIN)/python" -m benchmarks.peers
	"$(BIN)/python" -m benchmarks.training
	"$(BIN)/python" -m benchmarks.ddp
	"$(BIN)/python" -m benchmarks.recovery
	"$(BIN)/python" -m benchmarks.agent_cost
	"$(BIN)/python" -m benchmarks.scheduling
	"$(BIN)/python" -m benchmarks.executor
	"$(BIN)/python" -m benchmarks.laptop

bench-chains: .venv/development lab
	"$(BIN)/python" -m benchmarks.chains

bench-faults: .venv/development lab
	"$(BIN)/python" -m benchmarks.faults $(ARGS)
	"$(BIN)/python" -m benchmarks.silent_faults

bench-scale: .venv/development lab
	"$(BIN)/python" -m benchmarks.scale
	"$(BIN)/python" -m benchmarks.large_files
	"$(BIN)/python" -m benchmarks.listing
	"$(BIN)/python" -m benchmarks.watching

bench-sites: .venv/development lab
	"$(BIN)/python" -m benchmarks.sites

# The Slurm lab needs root. Without it, its tests skip and say so.
lab:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && \
	    ! dpkg -s $(LAB_PACKAGES) >/dev/null 2>&1; then \
	  apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
	  apt-get install -qq --yes --no-install-recommends $(LAB_PACKAGES); \
	fi

.venv/runtime: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet -r requirements.txt --editable .
	@touch $@

.venv/development: requirements-dev.txt requirements-quick.txt .venv/runtime
	"$(BIN)/python" -m pip install --quiet -r requirements-dev.txt
	@touch $@

$(QUICK_VENV)/installed: requirements-quick.txt pyproject.toml
	$(PYTHON) -m venv "$(QUICK_VENV)"
	"$(QUICK_VENV)/bin/python" -m pip install --quiet -r requirements-quick.txt --editable .
	@touch $@
