# Each target sets up what it needs. Pick the interpreter with: make test PYTHON=python3.15
PYTHON ?= python3
BIN := .venv/bin
# Container images set this. Each process that a test starts would then compile opslib again.
unexport PYTHONDONTWRITEBYTECODE
# The tests write thousands of small files, so use memory if it has 4 GB for them.
TEST_TMPDIR = $(shell df -Pk /dev/shm 2>/dev/null | awk '$$4 + 0 > 4e6 { print "TMPDIR=/dev/shm" }')

.PHONY: demo test lab bench

demo: .venv/.has-opslib
	$(BIN)/opslib demo

test: .venv/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports
	command -v chromium || $(BIN)/playwright install chromium
	$(TEST_TMPDIR) $(BIN)/pytest -n auto

# JupyterLab has an environment to itself, because it slows the start of every headless run.
lab: .venv-lab/.has-lab
	.venv-lab/bin/opslib sandbox --lab

# For a first look: make bench ARGS="--size quick"
bench: .venv/.has-test
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.has-opslib: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.has-test: pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/.has-opslib

.venv-lab/.has-lab: pyproject.toml | .venv-lab/bin/pip
	.venv-lab/bin/pip install --quiet --editable '.[lab]'
	touch $@

.venv/bin/pip .venv-lab/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
	  echo "opslib needs Python 3.15 or newer, and $(PYTHON) is not. Name one: make PYTHON=python3.15" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)
