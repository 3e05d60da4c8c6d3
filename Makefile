# Every target but `gpu` works in its own virtual environment, which it sets up as needed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*.cpp csrc/*/*)

.PHONY: demo test lint bench test-slow sanitize gpu

demo: $(VENV)/installed
	$(BIN)/rsfast demo

test: $(VENV)/with-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/with-bench
	$(BIN)/python -m pytest benchmarks --benchmark-quiet --report docs/results

# Installs from an sdist, a wheel and a git URL, and runs tensors of over 2^31 elements.
test-slow: $(VENV)/with-test
	$(BIN)/python -m pytest --slow -m slow

# The C++ under AddressSanitizer. It builds a second copy of the package, and tests that.
sanitize: $(VENV)/with-test
	rm -rf build/sanitize
	RSFAST_SANITIZE=1 $(BIN)/pip install --quiet --no-deps --target build/sanitize .
	cp -r tests pyproject.toml build/sanitize
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest tests/ops --capture=sys -k "not (interpreter or gpu or features)"

# Tests, compute-sanitizer and benchmarks on a GPU. It uses the current Python and downloads nothing.
SANITIZED = $(PYTHON) -m pytest -q tests/ops -k "cuda and test_accuracy and not NCHW"
gpu:
	RSFAST_CUDA=1 $(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m pytest -q -n 8 tests/ops tests/models/test_loss.py -k "cuda or test_gpu.py"
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 $(SANITIZED)
	compute-sanitizer --tool racecheck --error-exitcode 1 --kernel-name regex='^[a-z_]+_kernel' $(SANITIZED)
	$(PYTHON) -m pytest -q benchmarks --device cuda --benchmark-quiet --report $(or $(OUT),docs/results)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e ".[$*]"
	touch $@ $(VENV)/installed
