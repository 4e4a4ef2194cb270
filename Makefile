# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Two workers with one thread each: the tests are small, and most of their time goes to imports.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
AS_COMPACT = STYLELAB_PROFILE=ci
AS_PAPER = STYLELAB_PROFILE=paper-ci STYLELAB_MODEL="$(CURDIR)/tests/reference/checkpoint"
# Those with the most code that only the paper's model or metrics reach.
PAPER_NOTEBOOKS = $(wildcard notebooks/0[1267]_*.ipynb)
# uv compiles no bytecode, so Python must be free to cache it on the first import.
AS_COLAB = VENV=.venv-colab PYTHONDONTWRITEBYTECODE=
GPU_OUTPUT ?= outputs/gpu
GPU_CHECKS = cuda-tests precision $(addprefix memory-,transfer sdxl 01_algorithm 07_comparison) \
	$(patsubst notebooks/%.ipynb,notebook-%,$(sort $(wildcard notebooks/*.ipynb)))
# A step's file exists only once the step has succeeded. A failed step leaves a .log file.
SAVE_STEP = > $(@:.txt=.log) 2>&1 && mv $(@:.txt=.log) $@

.PHONY: demo lab test test-notebooks test-smoke test-colab test-colab-smoke test-gpu gpu-checks lint figures reference

demo: $(VENV)/.lab
	$(BIN)/stylelab transfer sample:red-panda sample:starry-night --model compact -o outputs/demo.png

lab: $(VENV)/.lab
	$(BIN)/jupyter lab --ServerApp.root_dir=. notebooks/00_quickstart.ipynb

test: $(VENV)/.test
	$(PYTEST) tests
	$(AS_PAPER) $(PYTEST) --nbmake $(PAPER_NOTEBOOKS)
	$(AS_COMPACT) $(PYTEST) --nbmake $(filter-out $(PAPER_NOTEBOOKS),$(wildcard notebooks/*.ipynb))

test-notebooks: $(VENV)/.test
	$(AS_PAPER) $(PYTEST) --nbmake notebooks
	$(AS_COMPACT) $(PYTEST) --nbmake notebooks

# No xdist workers: each would repeat the imports, which take most of the time.
test-smoke: $(VENV)/.test
	$(AS_COMPACT) OMP_NUM_THREADS=1 $(BIN)/pytest --nbmake tests/test_smoke.py notebooks/00_quickstart.ipynb

test-colab:
	$(MAKE) test $(AS_COLAB)

test-colab-smoke:
	$(MAKE) test-smoke $(AS_COLAB)

# One step at a time, so that the timings have the GPU to themselves.
test-gpu:
	$(MAKE) --jobs=1 --keep-going gpu-checks $(GPU_OUTPUT)/timings.txt

gpu-checks: $(GPU_CHECKS:%=$(GPU_OUTPUT)/%.txt)

# Fails without CUDA, where the other steps would skip their tests or run on the CPU.
$(GPU_OUTPUT)/device.txt: | $(VENV)/.test
	mkdir -p $(@D)
	$(BIN)/python tests/measure_gpu.py device > $(@:.txt=.log) && mv $(@:.txt=.log) $@

$(GPU_OUTPUT)/cuda-tests.txt: | $(GPU_OUTPUT)/device.txt
	$(BIN)/python -m pytest tests/test_cuda.py $(SAVE_STEP)

$(GPU_OUTPUT)/precision.txt: | $(GPU_OUTPUT)/device.txt
	$(BIN)/python tests/measure_gpu.py precision $(@:.txt=.jpg) $(SAVE_STEP)

$(GPU_OUTPUT)/memory-%.txt: | $(GPU_OUTPUT)/device.txt
	$(BIN)/python tests/measure_gpu.py memory $* $(SAVE_STEP)

$(GPU_OUTPUT)/notebook-%.txt: | $(GPU_OUTPUT)/device.txt
	$(AS_PAPER) $(BIN)/python -m pytest --nbmake notebooks/$*.ipynb $(SAVE_STEP)

$(GPU_OUTPUT)/timings.txt: | $(GPU_OUTPUT)/device.txt
	$(BIN)/python -m stylelab benchmark algorithm $(SAVE_STEP)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

figures: $(VENV)/.lab
	$(BIN)/stylelab figures

reference: $(VENV)/.test
	$(BIN)/python docs/generate_reference.py

$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# PYENV_VERSION overrides .python-version for pyenv's python3.13 shim. uv needs about half of pip's CPU time.
.venv-colab/.test: pyproject.toml tests/colab-constraints.txt
	PYENV_VERSION=3.13 python3.13 -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --editable ".[test]" --constraint tests/colab-constraints.txt
	touch $@
