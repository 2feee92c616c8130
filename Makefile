PYTHON ?= python3
VENV ?= .venv
PINS ?= constraints.txt
BIN := $(VENV)/bin
# With a worker on each core, more threads only spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal
FLASH_ATTN := 2.8.3.post2

.PHONY: bench test test-slow test-thorough test-oldest test-flash-attn lint gpu pytest-benchmark

bench: $(VENV)/installed
	@if $(BIN)/python -c "import torch; exit(not torch.cuda.is_available())"; then $(BIN)/kinetrope tune --routes; fi
	@$(BIN)/kinetrope verify --summary $(filter --long,$(ARGS))
	@$(BIN)/kinetrope bench --summary $(ARGS)

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow and not thorough" $(ARGS)

test-slow: $(VENV)/installed-dev
	$(PYTEST) -m "slow and not thorough" $(ARGS)

test-thorough: $(VENV)/installed-dev
	HYPOTHESIS_PROFILE=seeded $(PYTEST) -m "thorough or hypothesis" $(ARGS)

# `make test` on the oldest torch and Triton that the package accepts, in an environment of their own.
test-oldest:
	mkdir -p $(VENV)
	sed 's/^torch==.*/torch==2.11.0/; s/^triton==.*/triton==3.6.0/' $(PINS) > $(VENV)/oldest.txt
	$(MAKE) test VENV=$(VENV)/oldest PINS=$(VENV)/oldest.txt

# `verify`'s cases and the compile gates on another Triton, as in `make test-triton-3.6.0`.
test-triton-%: $(VENV)/installed-dev
	test -d $(VENV)/triton-$* || $(BIN)/python -m pip install -q --no-deps --target $(VENV)/triton-$* triton==$*
	PYTHONPATH=$(abspath $(VENV))/triton-$* $(BIN)/python -c "import triton; assert triton.__version__ == '$*'"
	PYTHONPATH=$(abspath $(VENV))/triton-$* $(PYTEST) tests/verify/test_cases.py tests/kernels/test_compiled.py \
		tests/kernels/attention/test_hopper_compiled.py --deselect tests/verify/test_cases.py::test_twins $(ARGS)

# Compares with flash-attn's Triton rotary kernel. Without its CUDA build flash-attn cannot be imported, so it goes in a
# folder that is on no path, where it shadows no real one.
test-flash-attn: $(VENV)/installed-dev
	test -d $(VENV)/flash-attn-$(FLASH_ATTN) || FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(BIN)/python -m pip install -q --no-deps --no-build-isolation --target $(VENV)/flash-attn-$(FLASH_ATTN) \
		flash-attn==$(FLASH_ATTN)
	KINETROPE_FLASH_ATTN=$(VENV)/flash-attn-$(FLASH_ATTN) $(BIN)/python -m pytest -q tests/ops/compat/test_upstream.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest-benchmark: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q benchmarks $(ARGS)

# Installs nothing: it takes the machine's own Python.
gpu:
	PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -u scripts/gpu_run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/python -m pip install -q -c $(PINS) -e ".[cpu]"
	touch $@

$(VENV)/installed-dev: pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/python -m pip install -q -c $(PINS) -e ".[dev]"
	touch $@ $(VENV)/installed
