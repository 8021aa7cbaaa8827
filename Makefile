# Each target sets up what it needs inside the checkout. Only `soak` needs root.
PYTHON ?= python3
export PYTHON

INSTALL := sh scripts/install.sh
SEEDS := 1 10000

.PHONY: help demo test quick lint docs faults soak kept-stores bench-install bench costs
.NOTPARALLEL:

help:
	@echo "make demo    install, and run a real job"
	@echo "make test    run all the tests; ARGS go to pytest"
	@echo "make quick   the same, without the slow ones"
	@echo "make lint    ruff, mypy and import-linter"
	@echo "make docs    regenerate the reference from the code"
	@echo "make faults  run 10,000 seeds of the fault simulation; SEEDS=7 replays one"
	@echo "make soak    as root: break real servers and workers for 30 minutes; ARGS=--help has more"
	@echo "make bench   run the benchmarks; ARGS=--help lists them"
	@echo "make costs   show where the time of a short task goes"

demo:
	@$(INSTALL) .venv --editable .
	@sh scripts/demo.sh .venv

test:
	@$(INSTALL) .venv --editable '.[test]'
	.venv/bin/python -m pytest -n 3 --dist worksteal $(ARGS)

quick:
	@$(INSTALL) .venv --editable '.[test]'
	.venv/bin/python -m pytest -n 3 --dist worksteal -m "not slow" $(ARGS)

lint:
	@$(INSTALL) .venv --editable '.[lint]'
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/python -m mypy
	.venv/bin/lint-imports

docs:
	@$(INSTALL) .venv --editable .
	.venv/bin/python scripts/reference.py

faults:
	@$(INSTALL) .venv --editable '.[test]'
	.venv/bin/python -m tests.core.faults $(SEEDS)

soak:
	@$(INSTALL) .venv --editable '.[test]'
	.venv/bin/python -m tests.soak $(ARGS)

kept-stores:
	@$(INSTALL) .venv --editable '.[test]'
	.venv/bin/python -m tests.store.keeping

# An editable install starts more slowly than the one that users have, so the benchmarks get a copy of their own.
bench-install:
	@$(INSTALL) .venv-bench '.[bench]'
	@.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps .

bench: bench-install
	@sh scripts/peers.sh .venv-bench
	.venv-bench/bin/python -m benchmarks $(ARGS)

costs: bench-install
	.venv-bench/bin/python -m benchmarks.costs
