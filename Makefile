PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# One test process a core. A file's tests stay together, and the long files go first.
PYTEST := $(BIN)/pytest -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder
SUITES := $(addprefix tests/,windows comfyui gpu real service unit)
TYPE_CHECKS := mypy-tools mypy-linux mypy-win32

# Threads that spin while they wait make a model many times slower when tests share its cores.
test test-slow test-marked-slow test-clients test-windows: export OMP_WAIT_POLICY := PASSIVE
# Without its bytecode, ComfyUI takes a third longer at each of its many starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo rig test test-first-tier test-slow test-marked-slow test-clients test-windows unit soak bench workflows
.PHONY: lint ruff $(TYPE_CHECKS)

demo: $(READY)
	@$(BIN)/python -m rig.demo

rig: $(READY)
	$(BIN)/python -m rig.setup

# The checks of the source take the processor time that the rig's downloads and the tests' waits leave.
test: $(READY)
	@$(MAKE) --no-print-directory --jobs 2 test-first-tier lint

test-first-tier: rig
	$(PYTEST) -m "not slow" $(SUITES)

test-slow: test-marked-slow test-clients test-windows soak

test-marked-slow: rig
	$(BIN)/python -m rig.windows --setup
	$(PYTEST) -m slow --ignore tests/real/test_soak.py $(SUITES)

test-clients: rig
	$(BIN)/python -m rig.open_webui
	$(BIN)/python -m rig.silly_tavern
	$(BIN)/pytest tests/clients

test-windows: $(READY)
	$(BIN)/python -m rig.windows

unit: $(READY)
	$(PYTEST) -m "not slow" tests/service tests/unit

lint: ruff $(TYPE_CHECKS)

ruff: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

mypy-tools: $(READY)
	$(BIN)/mypy --explicit-package-bases rig benchmarks

# The pack's root is a package, and the checkout's folder need not have a name that Python allows.
mypy-linux mypy-win32: mypy-%: $(READY)
	@set -e; scratch=$$(mktemp -d); trap 'rm -r "$$scratch"' EXIT; cd "$$scratch"; ln -s "$(CURDIR)" vram_broker_pack; \
	echo "mypy --platform $*"; \
	"$(CURDIR)/$(BIN)/mypy" --config-file vram_broker_pack/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache/$*" \
	  --platform $* $(addprefix vram_broker_pack/,__init__.py nodes server_ext gpu_broker)

soak: $(READY)
	PYTHONPATH=tests $(BIN)/python -m support.sim $(or $(SEEDS),10000)
	SOAK_FAULTS=$(or $(FAULTS),200) SOAK_SEED=$(or $(SEED),1) $(BIN)/pytest -s --timeout 0 tests/real/test_soak.py
	HOLD_S=330 $(BIN)/pytest --timeout 0 tests/real/test_waiting_clients.py

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

workflows: $(READY)
	$(BIN)/python -m rig.templates

$(READY): pyproject.toml
	@echo "Setting up .venv ..."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@touch $@
