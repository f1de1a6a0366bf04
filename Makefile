# Every target sets up what it needs in $(VENV), except the two that need a GPU: they use $(PYTHON) as it is.
PYTHON ?= python3
PYTHON_3_12 ?= python3.12
VENV ?= .venv
STACK ?= torch==2.13.0 "triton==3.7.1; sys_platform == 'linux'"
NEWEST_STACK ?= torch==2.16.0 triton==3.9.0
# Processes that run tests side by side: one for each core, but at most 4, since each starts ranks of its own.
WORKERS ?= logical --maxprocesses 4
NEMO_VENV := $(VENV)-nemo
TITAN_VENV := $(VENV)-torchtitan
NEWEST_VENV := $(VENV)-newest-quick
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
UNPACK := $(PIP) --no-deps --ignore-requires-python --upgrade --target
NEW_MEGATRON ?= 0.19.2 0.21.0
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS)
QUICK := -m "not (compiled or framework or network or slow)" --one-case
# A host's pip configuration may cap torch below the release that is to be tested.
UNCAPPED := PIP_CONSTRAINT=/dev/null
# $(call EXTEND,NEW,OLD) makes an environment that falls back on the packages of another.
EXTEND = $(PYTHON) -m venv $(1) && \
	$(2)/bin/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"

# Containers often set it, and then each of the tests' many processes compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

# Where setup.py would find no nvcc, the tests get NVIDIA's from PyPI.
ifeq ($(CUDA_HOME)$(shell command -v nvcc 2> /dev/null)$(wildcard /usr/local/cuda/bin/nvcc),)
NVCC := $(VENV)/cuda/.unpacked
WITH_NVCC := CUDA_HOME=$(abspath $(VENV))/cuda/nvidia/cu13
endif

.PHONY: demo check-system setup setup-newest test test-quick test-newest test-main test-nemo test-torchtitan \
	check-gpu-code test-gpu test-versions test-new-megatron test-bridge lint bench bench-gpu

demo: $(VENV)/.package
	$(BIN)/torchrun --standalone --nproc-per-node 2 examples/train_gpt.py $(ARGS)

# It names what the machine lacks for a few of the tests, before anything is downloaded.
check-system:
	@$(PYTHON) -m tests.system

setup: $(VENV)/.dev $(NVCC) $(NEMO_VENV)/.nemo

setup-newest: $(NEWEST_VENV)/.torch $(TITAN_VENV)/.torchtitan

test: test-main test-nemo

test-quick: $(VENV)/.dev
	$(PYTEST) $(QUICK) $(ARGS)

# The quick tests on the newest torch. The kernels do not link to torch, so those that $(VENV) has built serve here too.
test-newest: $(NEWEST_VENV)/.torch $(VENV)/.package
	PYTHONPATH=$(CURDIR) $(NEWEST_VENV)/bin/python -m pytest --numprocesses $(WORKERS) $(QUICK) \
		--ignore=tests/integrations --ignore=tests/optimizer/test_pretrained.py $(ARGS)

test-main: check-system $(VENV)/.dev $(NVCC)
	$(WITH_NVCC) $(PYTEST) $(ARGS)

test-nemo: $(NEMO_VENV)/.nemo
	$(NEMO_VENV)/bin/python -m pytest tests/integrations/nemo

test-torchtitan: $(TITAN_VENV)/.torchtitan $(VENV)/.package
	PYTHONPATH=$(CURDIR) $(TITAN_VENV)/bin/python -m pytest tests/integrations/torchtitan $(ARGS)

check-gpu-code: check-system $(VENV)/.dev $(NVCC)
	$(WITH_NVCC) $(PYTEST) tests/gpu_code

test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

test-versions:
	$(MAKE) test-main VENV=.venv-oldest PYTHON=$(PYTHON_3_12) STACK="torch==2.11.0 triton==3.6.0"
	$(UNCAPPED) $(MAKE) test-main test-new-megatron test-bridge VENV=.venv-newest STACK="$(NEWEST_STACK)"

# These releases ship pretrain(). Their metadata asks for Python 3.12, but the tests make them run on 3.11.
test-new-megatron: $(NEW_MEGATRON:%=$(VENV)/megatron-%/.unpacked)
	for version in $(NEW_MEGATRON); do \
		PYTHONPATH=$(abspath $(VENV))/megatron-$$version $(BIN)/python -m pytest \
			$(wildcard tests/integrations/megatron/test_*.py) tests/integrations/megatron/pretrain.py || exit; \
	done

test-bridge: $(VENV)/megatron-0.21.0/.unpacked $(VENV)/bridge/.unpacked
	PYTHONPATH=$(abspath $(VENV))/megatron-0.21.0:$(abspath $(VENV))/bridge $(BIN)/python -m pytest \
		tests/integrations/megatron/bridge.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks --device cuda $(ARGS)

$(VENV)/.package: pyproject.toml setup.py $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(STACK) --editable ".[examples]"
	touch $@

$(VENV)/.dev: $(VENV)/.package requirements-dev.txt
	$(PIP) $(STACK) --requirement requirements-dev.txt
	touch $@

# Only what the quick tests import. Most of torch's modules are never loaded, so they are not compiled ahead.
$(NEWEST_VENV)/.torch: Makefile requirements-dev.txt
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(UNCAPPED) $(NEWEST_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--constraint requirements-dev.txt $(NEWEST_STACK) \
		cloudpickle hypothesis numpy psutil pytest pytest-timeout pytest-xdist safetensors tqdm
	touch $@

# Apart from torch's own CUDA packages, whose versions it pins. This nvcc looks for its libraries in lib64.
$(VENV)/cuda/.unpacked: | $(VENV)/.package
	$(PIP) --upgrade --target $(@D) "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
	ln -sfn lib $(@D)/nvidia/cu13/lib64
	touch $@

$(VENV)/megatron-%/.unpacked: $(VENV)/.dev
	$(UNPACK) $(@D) megatron-core==$*
	touch $@

# Without Bridge's other requirements, several of which need CUDA. The tests stand in for those that it imports.
$(VENV)/bridge/.unpacked: $(VENV)/.dev
	$(UNPACK) $(@D) megatron-bridge==0.8.0 omegaconf==2.4.0 hydra-core==1.3.8 antlr4-python3-runtime==4.9.3
	touch $@

# NeMo needs an older Lightning, so it gets its own environment, which falls back on the first for torch.
$(NEMO_VENV)/.nemo: $(VENV)/.dev
	$(call EXTEND,$(NEMO_VENV),$(VENV))
	$(NEMO_VENV)/bin/python -m pip install --quiet --disable-pip-version-check $(STACK) "nemo-toolkit[core]==3.0.0"
	touch $@

# torchtitan needs torch 2.15 or newer, and an older `datasets`. It comes without its CUDA kernels and without wandb.
$(TITAN_VENV)/.torchtitan: $(NEWEST_VENV)/.torch
	$(call EXTEND,$(TITAN_VENV),$(NEWEST_VENV))
	$(UNCAPPED) $(TITAN_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		$(NEWEST_STACK) "datasets<4.8" "pyarrow<26" einops grain==0.2.18 pillow renderers==0.1.12 spmd_types==0.3.1 \
		tensorboard tokenizers torch_checkpointing==0.1.1 torch_remat==0.2.2
	$(TITAN_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps torchtitan==0.4.0
	touch $@
