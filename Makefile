# Each target makes or updates its own virtual environment in .venv.
PYTHON ?= python3
CUDA ?= 12
BIN := .venv/bin
BUILD_INPUTS := setup.py pyproject.toml $(wildcard csrc/*.* csrc/*/*)

.PHONY: demo test lint bench test-gpu bench-gpu clean

demo: .venv/built
	$(BIN)/fastseq demo

test: .venv/extra-test
	$(BIN)/pytest

lint: .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/extra-test
	$(BIN)/pytest benchmarks

test-gpu: .venv/extra-test .venv/extra-cuda$(CUDA)
	$(BIN)/pytest --gpu

bench-gpu: .venv/extra-test .venv/extra-cuda$(CUDA)
	$(BIN)/pytest benchmarks/test_libraries.py --device cuda

clean:
	rm -rf .venv build dist *.egg-info fastseq/backends/cpu/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installing ".[extra]" would compile the kernels again, so this installs the extra's own list.
.venv/extra-%: pyproject.toml | .venv/built
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@
