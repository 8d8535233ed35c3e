PYTHON ?= python3
BIN := .venv/bin
# A file's tests share their fixtures, so they stay in one process.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
SOURCE := api cli client common console server simulation strategies

.PHONY: setup demo test test-all lint docs reference dashboard rehearse

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedprompt needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/fedprompt demo $(ARGS)

test: setup
	$(PYTEST) tests/integration tests/unit $(ARGS)

test-all: test
	$(PYTEST) tests/system $(ARGS)

# The manual as a site, in build/docs. A broken link or anchor fails it.
docs: setup
	$(BIN)/mkdocs build --strict

# The manual's pages of settings, policy rules and commands, from the code. A test fails if one is stale.
reference: setup
	$(BIN)/python docs/reference/generate.py

# Real containers, with Docker or Podman. It needs nothing but Python's own library.
rehearse:
	$(PYTHON) deploy/rehearsal $(ARGS)

dashboard: setup
	$(BIN)/python deploy/grafana/dashboard.py > deploy/grafana/dashboards/fedprompt.json

# mypy and import-linter cannot follow the folder-to-package mapping, so they get a tree of links.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/links/fedprompt
	for folder in $(SOURCE); do ln -sfn ../../../$$folder .venv/links/fedprompt/$$folder; done
	MYPYPATH=.venv/links $(BIN)/mypy -p fedprompt
	$(BIN)/mypy deploy/rehearsal deploy/requirements.py
	PYTHONPATH=.venv/links $(BIN)/lint-imports
