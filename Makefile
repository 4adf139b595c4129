PYTHON ?= python3
BIN := .venv/bin

.PHONY: docs demo test lint

demo: .venv/core-installed
	$(BIN)/gym-ope demo

test: .venv/dev-installed
	$(BIN)/pytest -n 2 --dist loadfile --durations 10

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev-installed
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/dev-installed: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[sb3,minari]"
	touch $@
