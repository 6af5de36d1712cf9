PYTHON ?= python3
BIN := .venv/bin
# Kernels are also compiled with these Triton releases, the oldest and newest supported.
OTHER_TRITONS := 3.6.0 3.9.0
# The compatibility layer is tested against this release, which loads with torch 2.14 and 2.15.
EXECUTORCH := 1.6.0

# The tests that spend their time in compilers, the tuner's among them.
COMPILING := tests/backends/test_compilation.py tests/export/test_packages.py tests/export/test_export_models.py \
	tests/integrations/test_transformers_compiled.py tests/backends/test_configs.py tests/tools/test_search.py
# The tests of attention inside something else: a model, a traced program, another API or a command.
INTEGRATION := tests/integrations/test_real_models.py tests/integrations/test_transformers.py tests/integrations/test_transformers_cache.py \
	tests/integrations/test_transformers_packing.py \
	tests/examples/test_finetune_example.py tests/backends/test_vulkan_programs.py tests/examples/test_docs.py \
	tests/api/test_tracing.py tests/export/test_export.py tests/context_parallel/test_distributed.py \
	tests/compat/test_compat_executorch.py tests/compat/test_compat_fbgemm.py tests/compat/test_compat_flash_attn.py \
	tests/tools/test_bench.py tests/tools/test_compare.py tests/tools/test_report.py tests/tools/test_check.py

PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: bench test integration compile lint

bench: .venv/installed
	$(BIN)/heedful bench $(or $(ARGS),quick)

test: .venv/installed-dev
	$(PYTEST) $(addprefix --ignore ,$(INTEGRATION) $(COMPILING)) $(ARGS)

integration: .venv/installed-dev
	$(PYTEST) $(INTEGRATION) $(ARGS)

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
