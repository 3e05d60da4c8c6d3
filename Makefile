# All targets but the GPU ones work in a virtual environment, which they set up as needed.
PYTHON ?= python3
VENV ?= .venv
REPORT ?= docs/results/local
BIN := $(VENV)/bin
# One install for both extras, since each compiles the extension.
DEVELOPING := $(VENV)/with-test,lint
SOURCES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: demo test lint bench bench-avx2 overfit test-slow sanitize
.PHONY: gpu gpu-build gpu-test gpu-sanitize gpu-memcheck gpu-racecheck gpu-warm gpu-bench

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

# The sweep, with both sides held to AVX2.
bench-avx2: $(VENV)/with-bench
	RSFAST_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
	  $(BIN)/python -m pytest benchmarks/test_sweep.py --report $(REPORT)-avx2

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
	cp -r tests benchmarks csrc pyproject.toml build/sanitize
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/python -m pytest tests/ops --capture=sys -k "not (interpreter or gpu or features)"

# On a GPU. These use the current Python and download nothing. Most of the time goes on compiling,
# so the checks run together, while a first pass of the benchmarks fills torch.compile's cache.
WITHIN = timeout --signal INT --kill-after 10
gpu: gpu-build
	$(WITHIN) 260 $(MAKE) --jobs 4 --keep-going --output-sync --old-file gpu-build \
	  gpu-test gpu-memcheck gpu-racecheck gpu-warm; checked=$$?; \
	$(WITHIN) 230 $(GPU_BENCHMARKS) -k "$(GPU_TARGETS)" --report $(REPORT) && exit $$checked

gpu-build:
	RSFAST_CUDA=1 $(PYTHON) setup.py --quiet build_ext --inplace

gpu-test: gpu-build
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup tests/ops tests/integrations \
	  tests/pipeline/test_processes.py tests/inference/test_for_inference.py \
	  -k "cuda or test_gpu.py or test_for_inference.py"

# A recording counts a kernel's parameters by asking the driver for one too many.
SANITIZER = compute-sanitizer --report-api-errors no --error-exitcode 1 --kernel-name regex=_kernel
KERNEL_TESTS = $(PYTHON) -m pytest -q -n 2 tests/ops \
  -k "cuda and (test_accuracy or test_map_sizes or test_folded.py or test_nms.py or test_mosaic.py)"
gpu-sanitize: gpu-memcheck gpu-racecheck

gpu-memcheck: gpu-build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool memcheck $(KERNEL_TESTS)

gpu-racecheck: gpu-build
	$(SANITIZER) --tool racecheck $(KERNEL_TESTS)

GPU_BENCHMARKS = $(PYTHON) -m pytest -q benchmarks --device cuda --benchmark-quiet
GPU_TARGETS = test_targets or test_sam or loss and not sweep or test_nms or test_epoch \
  or (test_network and -float16) or (test_training.py and test_step and bfloat16)
gpu-warm: gpu-build
	-$(GPU_BENCHMARKS) -n 6 -k "$(GPU_TARGETS)" > /dev/null

gpu-bench: gpu-build
	$(GPU_BENCHMARKS) --report $(REPORT)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/with-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -e ".[$*]"
	touch $@ $(VENV)/installed
