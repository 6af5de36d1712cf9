PYTHON ?= python3
BIN := .venv/bin
# Kernels are also compiled with these Triton releases, the oldest and newest supported.
OTHER_TRITONS := 3.6.0 3.9.0
# The compatibility layer is tested against this release, which loads with torch 2.14 and 2.15.
EXECUTORCH := 1.6.0

# The tests that spend their time in compilers, the tuner's among them.
COMPILING := tests/backends/test_compilation.py tests/export/test_packages.py tests/export/test_export_models.py \
	tests/export/test_executorch.py \
	tests/integrations/test_transformers_compiled.py tests/backends/test_configs.py tests/tools/test_search.py
OTHERS := $(addprefix --ignore ,$(COMPILING))

PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: bench test integration compile lint

bench: .venv/installed
	$(BIN)/heedful bench $(or $(ARGS),quick)

test: .venv/installed-dev
	$(PYTEST) $(OTHERS) -m 'not integration' $(ARGS)

integration: .venv/installed-dev
	$(PYTEST) $(OTHERS) -m integration $(ARGS)

compile: .venv/installed-dev
	$(PYTEST) $(COMPILING) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e . numpy
	touch $@

.venv/installed-dev: .venv/installed Makefile
	$(BIN)/pip install -q -e '.[dev]'
ifeq ($(shell uname -s),Linux)
	for version in $(OTHER_TRITONS); do \
		$(BIN)/pip install -q --no-deps --upgrade --target .venv/triton/$$version triton==$$version \
		|| exit; \
	done
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/executorch executorch==$(EXECUTORCH)
endif
	touch $@
