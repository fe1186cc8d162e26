# Every target sets up what it needs, in .venv or in $(ENVS_DIR).
PYTHON ?= python3
TORCH ?= torch==2.13.0
OPENVINO ?= openvino
BIN := .venv/bin
ALL_TESTS := -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test lint bench test-versions test-emulated test-on-arm test-on-avx2

demo: .venv/dev-installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python $(ALL_TESTS)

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

# Other platforms. For example: make test-versions ENVS="3.14 lowest" ARGS="tests/test_native.py -x"
ENVS_DIR ?= .envs
ENVS ?= 3.12 3.13 3.14 3.15 lowest
CPUS ?= arm avx2
# The last release whose Arm wheel on PyPI needs no CUDA libraries. It is older than jitspec's minimum.
ARM_TORCH ?= torch==2.10.0
ARM_PACKAGES := llvmlite numpy platformdirs safetensors filelock mpmath==1.3.0 networkx sympy typing_extensions \
	hypothesis sortedcontainers pytest iniconfig packaging pluggy pygments
# Without the features that qemu lacks, and would warn of on each new thread.
HASWELL := Haswell-v2,-pcid,-x2apic,-tsc-deadline,-invpcid
ARM := $(abspath $(ENVS_DIR))/arm
UV := $(ENVS_DIR)/uv/bin/uv
# qemu does not follow a test into a new Python.
NATIVE_TESTS = -m pytest -q $(or $(ARGS),tests/test_native.py) \
	--deselect tests/test_native.py::test_a_forked_child_can_use_threads_after_its_parent_did

test-versions: $(ENVS:%=test-on-%)

test-emulated: $(CPUS:%=test-on-%)

test-on-%: $(ENVS_DIR)/%/installed
	PYTHONPATH="$(CURDIR)" $(ENVS_DIR)/$*/bin/python $(ALL_TESTS) $(ARGS)

# These two need Debian's qemu-user, 7.2 or later.
test-on-arm: $(ARM)/installed
	PYTHONHOME=$(ARM)/root/usr PYTHONPATH=$(ARM)/site \
		qemu-aarch64 -cpu neoverse-n1 -L $(ARM)/root $(ARM)/root/usr/bin/python3 $(NATIVE_TESTS)

# Under qemu 7.2, oneDNN's own AVX2 code gives eager a wrong LSTM.
test-on-avx2: .venv/dev-installed
	ONEDNN_MAX_CPU_ISA=AVX qemu-x86_64 -cpu $(HASWELL) $(BIN)/python $(NATIVE_TESTS)

$(UV):
	$(PYTHON) -m venv $(ENVS_DIR)/uv
	$(ENVS_DIR)/uv/bin/pip install --quiet uv

# uv takes each Python from the PATH, or downloads it. With UV_TORCH_BACKEND=cpu it leaves out CUDA.
.PRECIOUS: $(ENVS_DIR)/%/pyvenv.cfg $(ENVS_DIR)/%/installed
$(ENVS_DIR)/%/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --no-project --seed --python $(subst lowest,3.11,$*) $(@D)

# Torch 2.13 has no wheel for Python 3.15.
$(ENVS_DIR)/%/installed: pyproject.toml | $(ENVS_DIR)/%/pyvenv.cfg $(UV)
	$(UV) pip install --quiet --python $(@D) "$(if $(filter 3.15,$*),torch,$(TORCH))" -e ".[dev]"
	touch $@

$(ENVS_DIR)/lowest/installed: pyproject.toml | $(ENVS_DIR)/lowest/pyvenv.cfg $(UV)
	$(UV) pip install --quiet --python $(@D) --upgrade --resolution lowest-direct -r $<
	$(UV) pip install --quiet --python $(@D) -e ".[dev]"
	touch $@

$(ARM)/installed: | $(UV)
	tests/arm_setup.sh $(ARM) $(ENVS_DIR)/uv/bin/pip "$(ARM_TORCH)" $(ARM_PACKAGES)
	touch $@
