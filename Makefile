PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
BIN := $(VENV)/bin

PAGE := dmql/ui/static/index.html
NPM := $(shell command -v npm)

.PHONY: demo ui test test-fast lint drivers benchmarks

demo: $(VENV)/.installed
	$(BIN)/dmql examples/tour.dmql

ui: $(VENV)/.installed $(PAGE)
	$(BIN)/dmql ui --demo $(UI_FLAGS)

# Without Node.js, the browser tests are skipped.
test: $(VENV)/.installed-test $(if $(NPM),$(PAGE))
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup

test-fast: $(VENV)/.installed-test
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup -m "not slow"

lint: $(VENV)/.installed-lint frontend/node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	cd frontend && npm run --silent lint

drivers: $(VENV)/.installed-postgres $(VENV)/.installed-mysql $(VENV)/.installed-spark

benchmarks: $(VENV)/.installed-benchmarks
	$(BIN)/python -m benchmarks

$(PAGE): frontend/node_modules/.installed $(wildcard frontend/index.html frontend/*.ts frontend/src/*.* frontend/src/*/*)
	cd frontend && npm run --silent build

frontend/node_modules/.installed: frontend/package.json
	cd frontend && npm install --silent
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
