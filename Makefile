PYTHON ?= python$(shell cat .python-version)
PYTHONS ?= 3.14 3.15
BIN := .venv/bin
PEERS := .venv/peers

.PHONY: docs demo test lint bench install-check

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

install-check:
	$(PYTHON) .github/install_check.py $(PYTHONS)

bench: export OMP_NUM_THREADS = 1
bench: .venv/dev-installed $(PEERS)/installed
	$(BIN)/python benchmarks/speed_arrays.py
	$(BIN)/python benchmarks/speed_start.py
	$(BIN)/python benchmarks/logging_speed.py
	$(BIN)/python benchmarks/env_speed.py
	$(BIN)/python benchmarks/speed_agents.py
	$(BIN)/python benchmarks/speed_table.py
	$(BIN)/python benchmarks/speed_interfaces.py
	$(BIN)/python benchmarks/speed_features.py
	$(BIN)/python benchmarks/speed_scale.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/dev-installed: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[sb3,minari]"
	touch $@

$(PEERS)/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $$(grep ^torch== $<)
	$(PEERS)/bin/pip install --quiet -r $<
	touch $@
