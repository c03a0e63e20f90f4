PYTHON ?= python3
VENV ?= .venv
# Empty for the newest versions.
PINS ?= constraints.txt
# Further extras, such as EXTRAS=cuda or EXTRAS=plan.
EXTRAS ?=
# Arguments for pytest, such as TESTS=tests/ops.
TESTS ?=

comma := ,
BIN := $(VENV)/bin
FLOORS := .venv-floors
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: run test quick scripts floors lint pins

run: $(VENV)/.installed-$(or $(EXTRAS),base)
	$(BIN)/python -m pipeline +sweep=quick

test: $(VENV)/.installed-dev$(if $(EXTRAS),$(comma)$(EXTRAS))
	$(BIN)/python -m pytest -n 2 --dist loadfile $(TESTS)

quick:
	$(MAKE) test TESTS=@tests/quick.txt

# Public libraries, each installed in an environment of its own under .venv-public. PUBLIC picks some by name.
scripts: $(VENV)/.installed-dev$(if $(EXTRAS),$(comma)$(EXTRAS))
	$(BIN)/python -m pytest -n 2 tests/public/test_public.py tests/public/test_public_plans.py $(if $(PUBLIC),-k "$(PUBLIC)")

# An environment of its own, in which every dependency is the oldest that pyproject.toml allows.
floors: $(FLOORS)/floors.txt
	$(MAKE) test VENV=$(FLOORS) PINS=$<

$(FLOORS)/floors.txt: pyproject.toml
	mkdir -p $(@D)
	sed -nE '/^dependencies/,/^]/s/^ *"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' $< >$@

lint: $(VENV)/.installed-dev$(if $(EXTRAS),$(comma)$(EXTRAS))
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pins:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml $(PINS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(if $(PINS),--constraint $(PINS)) \
		--editable ".$(if $(filter-out base,$*),[$*])"
	touch $@
