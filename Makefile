# Every target does its own set-up, in $(VENV).

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch

export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/pip --disable-pip-version-check install --quiet
# Python then imports the installed szmod_ext, and not the checkout's.
INSTALLED := PYTHONSAFEPATH=1

SOURCES := setup.py pyproject.toml CMakeLists.txt \
	$(shell find csrc python szmod_ext -type f -not -name '*.pyc' -not -name '*.so')
NATIVE := $(shell find csrc tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu')
SANITIZED := build/sanitize
SANITIZED_TESTS := tests/ext/test_bad_input.py tests/ext/test_ops.py tests/ext/test_alignment.py \
	tests/ext/test_layouts.py tests/core/test_simplex.py tests/test_oracle.py tests/test_bad_arguments.py

.PHONY: demo test lint sanitize clean

demo: $(VENV)/.szmod
	$(INSTALLED) $(VENV)/bin/python examples/quadratic.py

test: $(VENV)/.extra-test
	$(INSTALLED) PYTHONPATH='$(CURDIR)/tests' $(VENV)/bin/pytest $(PYTEST_ARGS)

lint: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

# The ops' tests and all bad arguments, on the CPU library and the emulated CUDA one, in a copy of the tree.
sanitize: export CXXFLAGS := -O1 -g1 -fsanitize=address,undefined,float-cast-overflow
sanitize: export UBSAN_OPTIONS ?= halt_on_error=1
sanitize: $(VENV)/.extra-test
	mkdir -p $(SANITIZED)
	tar -c --exclude '*.so' CMakeLists.txt pyproject.toml csrc szmod_ext tests | tar -xC $(SANITIZED)
	cd $(SANITIZED) && cmake -G Ninja -B build/cpu -DSZMOD_CUDA=OFF \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$$PWD/szmod_ext" \
		-DPython_EXECUTABLE="$$(which python)" -Dpybind11_DIR="$$(pybind11-config --cmakedir)" \
		-DTORCH_INCLUDE_DIR="$$(python -c 'import torch; print(*torch.__path__)')/include"
	cd $(SANITIZED) && cmake -G Ninja -B build/emulation -DSZMOD_EMULATION=ON
	cmake --build $(SANITIZED)/build/cpu --target szmod_cpu _native
	cmake --build $(SANITIZED)/build/emulation
	cd $(SANITIZED) && ATEN_CPU_CAPABILITY=default \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:hard_rss_limit_mb=4096:max_allocation_size_mb=1024 \
		python -m pytest -q --capture=sys $(SANITIZED_TESTS) $(PYTEST_ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

# torch comes first, since the build reads its headers.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)'
	$(PIP) setuptools pybind11 cmake ninja
	touch $@

# Without isolation, build/ is reused and only changed C++ is compiled again.
$(VENV)/.szmod: $(VENV)/.tools $(SOURCES)
	@echo "Building szmod; the first build takes a few minutes."
	rm -rf build/lib.*
	$(PIP) --no-build-isolation .
	touch $@

$(VENV)/.extra-%: $(VENV)/.szmod
	$(PIP) --no-build-isolation '.[$*]'
	touch $@
