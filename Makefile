PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed
TEST_WORKERS ?= 2
LIST_EXTRAS := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"], sep=",")

.PHONY: demo test lint check-extras

demo: $(INSTALLED)
	$(BIN)/tipray demo

# Collection order starts the slow cluster tests early. Spinning threads would slow the other worker.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -p tests.support.xdist_groups \
		--numprocesses $(TEST_WORKERS) --dist loadgroup --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# Resolve all extras together. pip downloads nothing that is already installed.
check-extras: $(INSTALLED)
	$(BIN)/pip install --quiet --dry-run --editable ".[$$($(BIN)/python -c '$(LIST_EXTRAS)')]"

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
