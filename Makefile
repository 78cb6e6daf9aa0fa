PYTHON ?= python3
VENV ?= .venv
PEERS := $(VENV)-peers
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo quick test lint reference bench

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

quick: $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses auto --dist worksteal -m "not slow"

test: $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.dev
	$(BIN)/python docs/reference.py

bench: $(VENV)/.bench $(PEERS)/.installed
	$(BIN)/python benchmarks/speed.py --jax-python $(PEERS)/bin/python --chart docs/images/speed.png
	$(BIN)/python benchmarks/compiled_envs.py
	$(BIN)/python benchmarks/networks.py
	$(BIN)/python benchmarks/threads.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/learning.py --only "StatelessCartPole-v0 gtrxl" --seeds 1
	$(BIN)/python benchmarks/estimators.py --jax-python $(PEERS)/bin/python --ding $(PEERS)/ding
	$(BIN)/python benchmarks/adapters.py
	$(BIN)/python benchmarks/pool.py
	$(BIN)/python benchmarks/acting.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/start_up.py

# These peers pin other versions than ours.
$(PEERS)/.installed:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet jax==0.10.2 rejax==0.1.3 gymnax==0.0.9 rlax==0.1.9
	$(PEERS)/bin/pip install --quiet --no-deps --target $(PEERS)/ding DI-engine==0.5.3
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	touch $@
