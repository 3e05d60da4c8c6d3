# All targets but the GPU ones work in a virtual environment, which they set up as needed.
PYTHON ?= python3
VENV ?= .venv
REPORT ?= docs/results/local
BIN := $(VENV)/bin
# One install for both extras, since each compiles the extension.
DEVELOPING := $(VENV)/with-test,lint
SOURCES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: demo test lint bench overfit test-slow sanitize gpu gpu-build gpu-test gpu-sanitize gpu-bench

demo: $(VENV)/installed
	$(BIN)/rsfast demo

test: $(DEVELOPING)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/with-bench
	$(BIN)/python -m pytest benchmarks --benchmark-quiet --report $(REPORT)

# Every model on a few real images.
overfit: $(DEVELOPING)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --slow -rP tests/models/test_learning.py

# Installs from an sdist, a wheel and a git URL, and runs tensors of over 2^31 elements.
test-slow: $(DEVELOPING)
	$(BIN)/python -m pytest --slow -m slow

# The C++ under AddressSanitizer. It builds a second copy of the package, and tests that.
sanitize: $(DEVELOPING)
	rm -rf build/sanitize
	RSFAST_SANITIZE=1 $(BIN)/pip install --quiet --no-deps --target build/sanitize .
	cp -r tests csrc pyproject.toml build/sanitize
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest tests/ops --capture=sys -k "not (interpreter or gpu or features)"

# On a GPU. These use the current Python and download nothing.
gpu: gpu-test gpu-sanitize gpu-bench

gpu-build:
	RSFAST_CUDA=1 $(PYTHON) setup.py --quiet build_ext --inplace

gpu-test: gpu-build
	$(PYTHON) -m pytest -q -n auto --dist loadgroup tests/ops tests/integrations tests/pipeline \
	  tests/inference/test_for_inference.py --ignore tests/pipeline/test_scenes.py \
	  -k "cuda or test_gpu.py or test_for_inference.py"

# A recording counts a kernel's parameters by asking the driver for one too many.
SANITIZER = compute-sanitizer --report-api-errors no --error-exitcode 1 --kernel-name regex=_kernel
KERNEL_TESTS = $(PYTHON) -m pytest -q tests/ops -k "cuda and (test_accuracy or test_map_sizes or test_folded.py)"
gpu-sanitize: gpu-build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool memcheck $(KERNEL_TESTS)
	$(SANITIZER) --tool racecheck $(KERNEL_TESTS)

gpu-bench: gpu-build
	$(PYTHON) -m pytest -q benchmarks --device cuda --benchmark-quiet --report $(REPORT)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e ".[$*]"
	touch $@ $(VENV)/installed
