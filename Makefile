PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
DEMO_DIR ?= runs/demo

# The tests start many Pythons, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo bench test lint test-quick test-slow test-long

install: $(VENV)/installed

# Compat mode puts this folder on sys.path, so that a run's own replay/ cannot hide the package.
$(VENV)/installed: setup.py pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[dev]' --config-settings editable_mode=compat
	touch $@

demo: install
	$(BIN)/python -m runner.train --gin_files=configs/demo.gin --base_dir='$(DEMO_DIR)'
	$(BIN)/python -m runner.coherence --checkpoint_dir='$(DEMO_DIR)'

bench: install
	$(BIN)/python -m benchmarks

# Side by side, as the linters leave a core idle.
test: install
	$(MAKE) --jobs=2 lint test-quick

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow -rs

test-long: install
	$(PYTEST) -m 'slow or not slow' -rs benchmarks/long
