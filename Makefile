PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# Byte-compiling every module would take longer than the rest of the installation.
PIP_INSTALL := -m pip install --disable-pip-version-check --only-binary :all: --no-compile
# What `make run` installs: `cuda` on a machine with an NVIDIA GPU, otherwise `base`.
VARIANT ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),cuda,base)

.PHONY: run test lint load fuzz gpu exports lock check-python test-programs

run: .venv/.installed-$(VARIANT)
	$(BIN)/gazeserve serve $(ARGS)

test: test-programs .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	npm run check

load: .venv/.installed-dev
	$(BIN)/python -m loadtests $(ARGS)

fuzz: .venv/.installed-fuzz
	for target in images containers uploads dates stream_messages; do $(BIN)/python -m fuzz $$target $(ARGS) || exit; done

gpu: .venv/.installed-dev
	$(BIN)/python -m loadtests.pipeline $(ARGS)

# Regenerates the ONNX exports in model_store from the weights.
exports: .venv/.installed-dev
	$(BIN)/python -m gazeserve.models.onnx_export --force model_store

# Pins the newest versions that pyproject.toml allows.
lock: check-python
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/python $(PIP_INSTALL) --editable '.[dev]'
	build/lock/bin/python -m pip list --format=freeze --exclude-editable --exclude pip > requirements.lock

check-python:
	@$(PYTHON) --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || { \
	echo 'gazeserve needs Python $(PYTHON_VERSION): run `uv python install $(PYTHON_VERSION)`, or set PYTHON= to its path.' >&2; \
	exit 1; }

test-programs:
	@.ci/require-programs chromium git nginx:nginx-light openssl redis-server strace
	@.ci/require-node

# The target's name has the version, so an environment of another Python version is replaced.
$(BIN)/python$(PYTHON_VERSION):
	@$(MAKE) --no-print-directory check-python
	$(PYTHON) -m venv --clear .venv

.venv/.installed-%: pyproject.toml requirements.lock | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python $(PIP_INSTALL) --constraint requirements.lock --editable '.$(if $(filter-out base,$*),[$*])'
	@# The tests start hundreds of processes, which would each compile their imports under PYTHONDONTWRITEBYTECODE.
	$(if $(filter dev,$*),$(BIN)/python -m compileall -qq -j0 .venv/lib service || true)
	touch $@ .venv/.installed-base $(if $(filter dev,$*),.venv/.installed-cuda)

node_modules/.package-lock.json: package.json package-lock.json
	@.ci/require-node
	npm ci
