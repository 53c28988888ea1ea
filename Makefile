# Each target but gpu-report makes or updates its own virtual environment in .venv.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := setup.py pyproject.toml $(wildcard csrc/*.* csrc/*/*)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
PLATFORMS ?= gcc clang no-avx aarch64 no-dotprod i8mm windows

.PHONY: demo test lint docs peers bench report gpu-report sanitize platforms clean

demo: .venv/built
	$(BIN)/fastseq demo

# Many tests start a Python of their own, which may be told to write no bytecode.
test: .venv/extra-test
	$(BIN)/python -m compileall -q fastseq
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# mypy reads the types of the packages that the server, the GGUF export, images and audio use.
lint: .venv/extra-lint .venv/extra-serve .venv/extra-gguf .venv/extra-vision .venv/extra-audio
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml

# Any warning, such as a broken link, fails the build. Open build/docs/index.html to read the site.
docs: .venv/extra-docs
	$(BIN)/python -m tools.check_docstrings
	rm -rf build/docs docs/generated
	$(BIN)/python -m sphinx --quiet --fail-on-warning --jobs auto --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

# Installs the libraries that the benchmarks compare with.
peers: .venv/extra-test .venv/extra-peers

# For example: make bench SELECT="lora and not int8" OPTIONS="--benchmark-autosave --benchmark-compare"
bench: .venv/extra-test
	$(BIN)/pytest benchmarks -k "$(SELECT)" $(OPTIONS)

# Runs every benchmark, and rewrites the manual's tables and the README's chart.
report: .venv/extra-test
	mkdir -p build
	$(BIN)/pytest benchmarks -k "not reference" --benchmark-json build/benchmarks.json
	$(BIN)/python -m benchmarks.report build/benchmarks.json

# Installs nothing, and uses the packages of $(PYTHON). It writes build/gpu-report.md.
gpu-report:
	$(PYTHON) -m benchmarks.gpu $(OPTIONS)

include tools/wheels.mk

# The tests are copied beside the instrumented package, so that it is the one they import.
sanitize: .venv/extra-test .venv/extra-compile
	CC=gcc CFLAGS="$(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(BIN)/python setup.py --quiet build --debug --build-lib build/sanitize --build-temp build/sanitize-objects
	cp -R pyproject.toml tests build/sanitize
	cd build/sanitize && LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc setarch -R $(abspath $(BIN))/python -m pytest --quiet \
		--capture=sys tests/backends/test_ops.py tests/backends/test_binding.py tests/backends/test_bf16.py \
		tests/layers/test_arbitrary.py
	$(MAKE) -C tests/c TARGET=thread-sanitizer record
	$(MAKE) -C tests/c TARGET=thread-sanitizer check

platforms:
	$(MAKE) -C tests/c record
	for target in $(PLATFORMS); do $(MAKE) -C tests/c TARGET=$$target check || exit; done

clean:
	rm -rf .venv build dist docs/generated *.egg-info fastseq/backends/cpu/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installing ".[extra]" would compile the kernels again, so this installs the extra's own list.
.venv/extra-%: .venv/%.txt | .venv/built
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@

.PRECIOUS: .venv/%.txt
.venv/%.txt: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@
