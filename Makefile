# `make run` and `make test` first make the environment in .venv. ARGS goes to the command:
#   make run ARGS="--model Qwen/Qwen3-0.6B"        make test ARGS="-m gpu"
PYTHON ?= python3
# The processes that run the tests; 0 runs them in pytest's own, as a debugger needs.
JOBS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

# The newest CUDA major version that the NVIDIA driver supports; empty without a GPU.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
# Blackwell is compute capability 10 and up.
BLACKWELL := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]{2}\.')
# torch's default build needs a CUDA 13 driver.
TORCH_CUDA12_INDEX ?= https://download.pytorch.org/whl/cu126
TORCH := $(shell grep '^torch==' requirements.txt)
CUPY_VERSION := $(shell sed -n 's/^cupy[^=]*==\([0-9.]*\).*/\1/p' requirements.txt)

INSTALLED := .venv/installed-for-cuda-$(or $(DRIVER_CUDA),none)
DEV_INSTALLED := .venv/installed-dev

.PHONY: run test lint wheel-check install driver

run: $(INSTALLED)
	$(BIN)/python app.py $(ARGS)

# A file stays in one process, since its tests share compiled kernels, servers and browsers. In their own order the last
# files are quick ones, so the processes end together. Without kept bytecode, each would compile every test again.
test: $(DEV_INSTALLED)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest \
		--numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

wheel-check: $(DEV_INSTALLED)
	$(BIN)/python .ci/check_wheel.py

install: $(DEV_INSTALLED)

# Before anything is downloaded. torch's only CUDA 12 build, for 12.6, has no code for Blackwell.
driver:
ifneq ($(and $(filter 12,$(DRIVER_CUDA)),$(BLACKWELL)),)
	$(error A Blackwell card needs NVIDIA driver 580 or newer, for CUDA 13, and this driver is for CUDA 12. Update it, and run make again)
endif
ifneq ($(filter 9 10 11,$(DRIVER_CUDA)),)
	$(warning This NVIDIA driver is for CUDA $(DRIVER_CUDA), so models will run on the CPU. The GPU needs driver 525 or newer)
endif

$(BIN)/pip: | driver
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "monokernel needs Python 3.11 or newer: set PYTHON to one.")'
	$(PYTHON) -m venv .venv

$(INSTALLED): requirements.txt pyproject.toml | driver $(BIN)/pip
ifeq ($(DRIVER_CUDA),12)
	$(PIP) install '$(TORCH)+$(notdir $(TORCH_CUDA12_INDEX))' --index-url $(TORCH_CUDA12_INDEX)
endif
	grep -v '^cupy' requirements.txt > .venv/requirements.txt
	$(PIP) install -r .venv/requirements.txt --editable .
ifneq ($(DRIVER_CUDA),)
	@# CuPy borrows torch's CUDA libraries, so it follows torch's major version. Two CuPys can't share an environment.
	major=$$($(BIN)/python -c 'import torch; print((torch.version.cuda or "").partition(".")[0])') && \
	if [ -n "$$major" ]; then \
		$(PIP) uninstall --quiet --quiet --yes cupy-cuda12x cupy-cuda13x && \
		$(PIP) install cupy-cuda$${major}x==$(CUPY_VERSION); \
	fi
	-$(BIN)/monokernel doctor
endif
	touch $@

$(DEV_INSTALLED): requirements-dev.txt requirements-compilers.txt $(INSTALLED)
	$(PIP) install -r requirements-dev.txt
	rm -rf .venv/compilers
	$(PIP) install --no-deps --target .venv/compilers -r requirements-compilers.txt
	touch $@
