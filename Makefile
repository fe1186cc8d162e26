# Every target sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
OPENVINO ?= openvino
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/dev-installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/mypy jitspec
	$(BIN)/lint-imports

bench: $(if $(filter generate jobs learn libraries vision --all-peers,$(ARGS)),.venv/libraries-installed)
bench: $(if $(filter steps recurrent --all-peers,$(ARGS)),.venv/jax-installed)
bench: .venv/bench-installed .venv/openvino-installed
	$(BIN)/python -m bench $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Without its dependencies, which are NumPy and a package that sends telemetry.
.venv/openvino-installed: .venv/bench-installed
	$(BIN)/pip install --quiet --no-deps "$(OPENVINO)"
	touch $@

# torch goes first and pinned: left to the dependency range, pip takes the newest CUDA build.
.venv/%-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@
