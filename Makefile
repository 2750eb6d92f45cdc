PYTHON ?= python3
BIN := .venv/bin
# The folders under their import names, for mypy and for machines where nothing can be installed.
TREE := build/tree/fastecb

.PHONY: install demo test test-slow test-gpu test-oldest lint bench census bench-scaling reproduce gpu-check tree

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --no-compile -e .
	touch $@

.venv/.full: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --no-compile -e '.[dali,deepspeed,onnx,slurm,trackers,dev]'
	touch .venv/.core $@

install: .venv/.full

demo: .venv/.core
	$(BIN)/fastecb train --config demo output=runs/demo

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

test-slow: install
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

# On a GPU, or under the command in RUNNER. ARGS go to pytest.
test-gpu: install
	$(RUNNER) $(BIN)/python -m pytest --require-gpu -m gpu $(ARGS)

# The oldest versions that pyproject.toml allows, in an environment of their own.
OLDEST ?= .venv-oldest
$(OLDEST)/.full: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --no-compile $(shell $(PYTHON) .ci/lower_bounds.py onnx deepspeed) pytest pytest-xdist hypothesis
	touch $@

# The traces, a failed capture, collectives and a whole run. Those on a GPU need one, or RUNNER.
OLDEST_ON_A_GPU := (gpu and (fused_encoders or nccl and not slow or toy and documented_packages))
test-oldest: $(OLDEST)/.full tree
	PYTHONPATH=$(CURDIR)/build/tree $(RUNNER) $(OLDEST)/bin/python -m pytest $(ARGS) \
	    tests/test_parity.py tests/test_whole_run.py tests/engine/execution/test_fallbacks.py \
	    tests/engine/distributed/test_one_rank.py tests/engine/optim/test_layouts.py tests/test_gpu_check.py \
	    -k 'reference_losses or baseline or whole_run or planted_fault or $(OLDEST_ON_A_GPU)'

lint: install tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=build/tree $(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p fastecb -p benchmarks --exclude '(test_.*|conftest)\.py'

bench: install census
	$(BIN)/pytest benchmarks

# Launches and bytes of the captured steps, counted by the GPU emulator in DRYGPU.
DRYGPU ?= ../shared/tools/drygpu/drygpu
census: .venv/.core
ifeq ($(wildcard $(DRYGPU)),)
	@echo "No census: there is no $(DRYGPU). On a GPU, 'fastecb bench' counts the launches."
else
	$(DRYGPU) --census $(BIN)/python -m benchmarks.census
endif

bench-scaling: .venv/.core
	$(BIN)/python -m benchmarks.scaling

# One of the paper's tasks at full size, beside its published figure. See docs/reproducing.md.
PRESET ?= officehome-ssda-3shot
reproduce: .venv/.core
	$(BIN)/fastecb train --config $(PRESET) schedule.oracle=true $(ARGS) output=runs/reproduce/$(PRESET)
	$(BIN)/fastecb report runs/reproduce/$(PRESET) --out runs/reproduce/$(PRESET)/report

gpu-check: tree
	PYTHONPATH=$(CURDIR)/build/tree:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(ARGS)

tree:
	@mkdir -p $(TREE)
	@ln -sfn $(addprefix ../../../,$(wildcard api/*.py) engine kernels data_pipeline configs) $(TREE)
