# `make demo` and `make test` set up .venv first. Choose another interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-docs test-slow newcomer check setup peers benchmark

demo: setup
	$(BIN)/drl train pong --total_steps=300000 --run_dir=runs/demo
	$(BIN)/drl eval runs/demo --episodes=10
	$(BIN)/drl watch runs/demo --max_seconds=60
	$(BIN)/drl report runs/demo --out=report.html

test: setup
	$(BIN)/python -m pytest -m 'not slow'

test-docs: setup
	$(BIN)/python -m pytest -m slow tests/test_docs.py

newcomer:
	.ci/newcomer

test-slow: setup
	$(BIN)/python -m pytest -m slow

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: setup peers
	$(BIN)/python -m benchmarks.throughput

setup: .venv/.installed
peers: .venv-peers/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-peers/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@
