PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint tools

demo: .venv/.base
	$(BIN)/dali-pipes demo

test: .venv/.dev tools
	$(BIN)/pytest -q -n 2 --dist loadfile

# The tests that are parametrised by device, on the GPU. Without one they fail.
test-gpu: .venv/.dev tools
	$(BIN)/pytest -q -m gpu --require-gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p dali_pipes

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --no-compile -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@ .venv/.base

# The tests make videos with ffmpeg, and build the CUDA sources for the host with g++.
tools:
	@command -v ffmpeg >/dev/null && command -v g++ >/dev/null || { \
		root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$root apt-get update -qq && $$root apt-get install -y -qq ffmpeg g++; }
