# NVIDIA's Triton wheel needs Python 3.11 or 3.12.
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# TensorRT for RTX builds plans without a GPU, but has no wheel for every platform.
EXTRAS := dev$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(shell echo ,rtx))

.PHONY: serve install test test-quick test-fid test-rehearsal lint

serve: .venv/.installed
	exec $(BIN)/meanflow serve $(ARGS)

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# The tests that need no server, export or download, without those marked `slow`.
test-quick: .venv/.installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 2 --dist loadfile tests/unit tests/released \
		--ignore tests/released/test_released_serving.py --ignore tests/released/test_release_0_6.py \
		-m "not slow" $(ARGS)

# These two run under the CUDA build of PyTorch, which torchvision and fake CUDA tensors need.
test-fid: .venv-cuda/.installed
	.venv-cuda/bin/pytest --noconftest tests/inception

test-rehearsal: .venv-cuda/.installed
	.venv-cuda/bin/pytest --numprocesses 2 tests/simulated_gpu $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$(EXTRAS)]"
	touch $@ .venv/.installed

.venv-cuda/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --no-compile --editable ".[fid,$(EXTRAS)]" torch==2.14.1
	touch $@
