# Builds wheels on Linux with Zig's C compiler, and tests them under Wine and QEMU. The top Makefile includes this.
# Only the targets are named here. setup.py has the compiler's flags.
WORK := $(abspath build/wheels)
TOOLS := $(abspath $(BIN))
NATIVE := linux-$(shell uname -m)
WHEELS ?= linux-x86_64 linux-aarch64 win-amd64 macosx-11.0-arm64

zig_target.linux-x86_64 := x86_64-linux-gnu.2.17
zig_target.linux-aarch64 := aarch64-linux-gnu.2.17
zig_target.win-amd64 := x86_64-windows-gnu
zig_target.macosx-11.0-arm64 := aarch64-macos.11.0

conda_platform.linux-x86_64 := linux-64
conda_platform.linux-aarch64 := linux-aarch64
conda_platform.win-amd64 := win-64
conda_platform.macosx-11.0-arm64 := osx-arm64

# A Windows extension links to Python's library. Elsewhere, the interpreter supplies its symbols at import.
link.win-amd64 := $(WORK)/python/win-amd64/libs/python3.lib
link.macosx-11.0-arm64 := -undefined dynamic_lookup

# These are for the pattern rules below, whose stem is the platform.
python = $(WORK)/python/$*
zig_cc = $(TOOLS)/python-zig cc -target $(zig_target.$*)
finish = $(if $(filter linux-%,$*),PATH="$(TOOLS):$$PATH" auditwheel repair --plat auto --wheel-dir,cp --target-directory)

.PHONY: wheels all-wheels test-wine test-qemu

wheels: WHEELS := $(NATIVE)
wheels: $(WORK)/$(NATIVE)/checked
all-wheels: $(WHEELS:%=$(WORK)/%/checked)
wheels all-wheels:
	rm -rf dist
	mkdir dist
	cp $(WORK)/sdist/*.tar.gz $(WHEELS:%=$(WORK)/%/*.whl) dist
	$(BIN)/twine check --strict dist/*

# The folders are listed too, since deleting a file changes only its folder.
$(WORK)/sdist: $(BUILD_INPUTS) README.md tools/wheels.mk $(shell find fastseq -not -path '*/__pycache__*') \
		| .venv/extra-wheels .venv/extra-compile
	rm -rf $@ *.egg-info
	$(BIN)/python -m build --no-isolation --sdist --outdir $@

# Another platform's Python, in the oldest version that the wheels serve. It supplies the headers, and runs the tests.
$(WORK)/python/%/conda-meta:
	micromamba create --quiet --yes --prefix $(python) --platform $(conda_platform.$*) \
		--override-channels --channel conda-forge python=3.11

$(foreach platform,$(filter-out $(NATIVE),$(WHEELS)),\
	$(eval $(WORK)/$(platform)/checked: | $(WORK)/python/$(platform)/conda-meta))

# Each wheel is built from the sdist, which shows that the sdist is complete.
$(WORK)/%/checked: $(WORK)/sdist tools/check_wheel.py
	rm -rf $(@D)
	mkdir -p $(@D)
	tar --extract --file $</*.tar.gz --strip-components 1 --directory $(@D)
	_PYTHON_HOST_PLATFORM=$* CC="$(zig_cc)" CFLAGS=-DNDEBUG CPPFLAGS="-I$(python)/include/python3.11 -I$(python)/include" \
		LDSHARED="$(zig_cc) -shared -s $(link.$*)" $(BIN)/python -m build --no-isolation --wheel $(@D)
	$(finish) $(@D) $(@D)/dist/*.whl
	$(BIN)/abi3audit --strict --summary $(@D)/*.whl
	$(BIN)/python tools/check_wheel.py $(@D)/*.whl
	touch $@

# The tests are copied away from the checkout, so that they import the installed wheel.
copy_tests = rm -rf $(WORK)/$@ && mkdir $(WORK)/$@ && cp -R pyproject.toml tests $(WORK)/$@
PIP_FOR_OTHERS := $(BIN)/pip install --quiet --no-compile --upgrade --only-binary :all: --python-version 3.11
TEST_PACKAGES := filelock hypothesis numpy pytest pytest-benchmark safetensors scipy tqdm

# Windows Python runs in a Japanese locale, whose default encoding is cp932. It keeps its own C runtime.
WINDOWS := $(WORK)/python/win-amd64
WINE := WINEPREFIX=$(WORK)/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=" \
	LOCPATH=$(WORK)/wine LC_ALL=ja_JP.UTF-8 HF_HUB_OFFLINE=1 PYTHONDONTWRITEBYTECODE= wine
WINE_TESTS ?= tests/layers tests/training tests/cli tests/tasks

# colorama is named because pip ignores what a package needs only on another system.
$(WORK)/wine/ready: tests/wine/process_prng.c .venv/all.txt | $(WINDOWS)/conda-meta .venv/extra-wheels
	mkdir -p $(@D)
	localedef --inputfile ja_JP --charmap UTF-8 $(@D)/ja_JP.UTF-8
	$(WINE) winecfg -v win10
	$(TOOLS)/python-zig cc -target $(zig_target.win-amd64) -shared -s $< -o $(WINDOWS)/bcryptprimitives.dll
	$(PIP_FOR_OTHERS) --platform win_amd64 --target $(WINDOWS)/Lib/site-packages \
		--requirement .venv/all.txt $(TEST_PACKAGES) colorama ipython pip
	touch $@

# Windows Python cannot start under Wine if a standard stream is a file, so each command is given pipes.
test-wine: SHELL := bash -o pipefail
test-wine: $(WORK)/win-amd64/checked $(WORK)/wine/ready
	$(copy_tests)
	: | $(WINE) $(WINDOWS)/python.exe -m pip install --no-index --no-deps --force-reinstall $(<D)/*.whl 2>&1 | cat
	cd $(WORK)/$@ && : | $(WINE) $(WINDOWS)/python.exe -m pytest --basetemp 'C:\一時表' $(WINE_TESTS) 2>&1 | cat
	cd $(WORK)/$@ && : | $(WINE) $(WINDOWS)/Scripts/fastseq.exe demo 2>&1 | cat

ARM := $(WORK)/python/linux-aarch64
PIP_FOR_ARM := $(PIP_FOR_OTHERS) --platform manylinux_2_17_aarch64 --platform manylinux_2_28_aarch64 \
	--target $(ARM)/lib/python3.11/site-packages
QEMU_PYTHON := PYTHONDONTWRITEBYTECODE= qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu $(ARM)/bin/python3.11
QEMU_TESTS ?= tests/backends/test_ops.py

test-qemu: $(WORK)/linux-aarch64/checked | $(ARM)/conda-meta
	$(copy_tests)
	$(PIP_FOR_ARM) $(<D)/*.whl $(TEST_PACKAGES)
	cd $(WORK)/$@ && $(QEMU_PYTHON) -m pytest $(QEMU_TESTS)
	cd $(WORK)/$@ && $(QEMU_PYTHON) -m fastseq demo
