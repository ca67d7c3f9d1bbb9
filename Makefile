# Each target does its own set-up. Away from a CUDA machine, PyTorch's CPU build is far smaller:
#   make demo TORCH_INDEX=https://download.pytorch.org/whl/cpu
PYTHON ?= python3
TORCH_INDEX ?=
ARGS ?=
BIN := .venv/bin
NCCL_BIN := .venv-nccl/bin
FRAMEWORKS_BIN := .venv-frameworks/bin
NATIVE := client/integrations/pytorch/native/source

.PHONY: demo test test-fast test-nccl test-frameworks test-slurm lint

demo: .venv/.installed
	$(BIN)/rankwatch demo $(ARGS)

test: .venv/.installed-dev
	@.ci/install-system-packages chromium g++ iproute2 postgresql
	@.ci/install-minio
	@# The tests start a thousand processes, which may be forbidden to cache what they compile.
	$(BIN)/python -m compileall -q client collectives migrations rankwatch server
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/nccl $(ARGS)

# The tests that start no job, server or browser.
test-fast: .venv/.installed-dev
	$(BIN)/python -m compileall -q client collectives migrations rankwatch server
	$(BIN)/pytest --fast -q -rfE -n 2 --dist worksteal --ignore tests/nccl $(ARGS)

# On the rig of docs/rig.md. It needs no GPU, but PyTorch's CUDA build, which takes 5.5 GB.
test-nccl: .venv-nccl/.installed
	@.ci/install-system-packages g++
	$(NCCL_BIN)/python -m compileall -q client collectives migrations rankwatch server
	$(NCCL_BIN)/pytest tests/nccl $(ARGS)

# Real Trainer, DeepSpeed and Ray Train jobs, in namespaces with no route out.
test-frameworks: .venv-frameworks/.installed
	@.ci/install-system-packages g++ iproute2
	$(FRAMEWORKS_BIN)/python -m compileall -q client collectives migrations rankwatch server
	unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
		$(FRAMEWORKS_BIN)/pytest tests/frameworks $(ARGS)

# A real Slurm of three nodes, and mpirun, in namespaces with no route out. It needs root.
test-slurm: .venv/.installed-dev
	@.ci/install-system-packages iproute2 munge openmpi-bin slurm-wlm
	$(BIN)/python -m compileall -q client collectives migrations rankwatch server
	unshare --net --uts --ipc --pid --fork --kill-child --mount-proc \
		$(BIN)/pytest tests/slurm $(ARGS)

lint: .venv/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)/*.h $(NATIVE)/*.cpp tests/client/integrations/pytorch/native/*.cpp
	$(BIN)/clang-format --dry-run --Werror client/integrations/nccl/source/* tests/nccl/plugin/*.c*
	$(BIN)/clang-format --dry-run --Werror tests/rig/*/*.h tests/rig/*/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.frontend.api_types
	node_modules/.bin/tsc

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# torch goes first and alone, so that no other requirement chooses its version or its index.
.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -e '.[dev]'
	touch $@

$(NCCL_BIN)/pip:
	$(PYTHON) -m venv .venv-nccl

.venv-nccl/.torch: Makefile | $(NCCL_BIN)/pip
	$(NCCL_BIN)/pip install torch==2.14.1
	touch $@

.venv-nccl/.installed: pyproject.toml .venv-nccl/.torch
	$(NCCL_BIN)/pip install -e '.[rig]'
	touch $@

$(FRAMEWORKS_BIN)/pip:
	$(PYTHON) -m venv .venv-frameworks

.venv-frameworks/.installed: pyproject.toml | $(FRAMEWORKS_BIN)/pip
	$(FRAMEWORKS_BIN)/pip install $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	$(FRAMEWORKS_BIN)/pip install -e '.[frameworks]'
	touch $@

node_modules/.package-lock.json: package.json package-lock.json
	npm ci
