# Each target sets up what it needs inside the checkout. Only `soak` and `vm-test` need root.
PYTHON ?= python3
export PYTHON

INSTALL := sh scripts/install.sh
# The versions are pinned, so that a new release of a library cannot change the result of a check.
CHECKOUT := --constraint scripts/versions.txt --editable
SEEDS := 1 10000
# These cover the CLI, TLS workers, calls, joblib, the pages, metrics, GPUs and PostgreSQL.
LOWEST_TESTS := tests/cli/test_bad_input.py tests/cli/foreground/test_run.py tests/cli/test_terminal.py \
	tests/access/test_joining.py tests/access/test_strangers.py \
	tests/calls/test_executor.py tests/calls/test_failures.py tests/calls/test_values.py \
	tests/contexts/test_joblib.py tests/internals \
	tests/web/test_browser.py tests/web/test_guards.py tests/server/monitoring/test_monitoring.py \
	tests/worker/host/test_gpus.py tests/failover/test_routes.py

.PHONY: help demo test quick test-lowest test-old-sqlite lint docs site faults soak vm-test kept-stores versions bench-install bench costs
.NOTPARALLEL:

help:
	@echo "make demo             install, and run a real job"
	@echo "make test             run all the tests; ARGS go to pytest"
	@echo "make quick            the same, without the slow ones"
	@echo "make test-lowest      some tests, on the lowest declared versions of the dependencies"
	@echo "make test-old-sqlite  the store's tests, on SQLite 3.26"
	@echo "make lint             ruff, mypy and import-linter"
	@echo "make versions         pin the newest versions of the dependencies, for all of these checks"
	@echo "make docs             regenerate the reference from the code"
	@echo "make site             build the manual into build/site, and check its links"
	@echo "make faults           run 10,000 seeds of the fault simulation; SEEDS=7 replays one"
	@echo "make soak             as root: break real servers and workers for 30 minutes; ARGS=--help has more"
	@echo "make vm-test          as root on Debian: test systemd units, a reboot and power cuts in a virtual machine"
	@echo "make bench            run the benchmarks; ARGS=--help lists them"
	@echo "make costs            show where the time of a short task goes"

demo:
	@$(INSTALL) .venv $(CHECKOUT) .
	@sh scripts/demo.sh .venv

test:
	@$(INSTALL) .venv $(CHECKOUT) '.[test]'
	.venv/bin/python -m pytest -n 3 --dist worksteal $(ARGS)

quick:
	@$(INSTALL) .venv $(CHECKOUT) '.[test]'
	.venv/bin/python -m pytest -n 3 --dist worksteal -m "not slow" $(ARGS)

test-lowest:
	@sh scripts/lowest.sh .venv-lowest
	.venv-lowest/bin/python -m pytest -n 3 --dist worksteal -m "not slow" $(LOWEST_TESTS) $(ARGS)
	.venv-lowest/bin/python -m pytest -k asked_for_once tests/engines/test_kubernetes.py tests/engines/test_ray.py

test-old-sqlite:
	@$(INSTALL) .venv $(CHECKOUT) '.[test]'
	.venv/bin/python -m tests.store.old_sqlite 3.26 -n 3 --dist worksteal -k "not postgresql" \
		tests/store tests/server/api/test_history.py tests/calls/test_values.py $(ARGS)

lint:
	@$(INSTALL) .venv $(CHECKOUT) '.[lint]'
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/python -m mypy
	.venv/bin/lint-imports

versions:
	@$(INSTALL) .venv-lowest uv
	.venv-lowest/bin/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make versions" --extra test --extra lint --extra site \
		--output-file scripts/versions.txt pyproject.toml

docs:
	@$(INSTALL) .venv $(CHECKOUT) .
	.venv/bin/python scripts/reference.py

site:
	@$(INSTALL) .venv-site $(CHECKOUT) '.[site]'
	@sh scripts/site.sh .venv-site

faults:
	@$(INSTALL) .venv $(CHECKOUT) '.[test]'
	.venv/bin/python -m tests.core.faults $(SEEDS)

soak:
	@$(INSTALL) .venv $(CHECKOUT) '.[test]'
	.venv/bin/python -m tests.soak $(ARGS)

vm-test:
	@sh scripts/debian.sh e2fsprogs mmdebstrap python3 qemu-system-x86
	@$(INSTALL) .venv $(CHECKOUT) .
	.venv/bin/python -m tests.vm $(ARGS)

kept-stores:
	@$(INSTALL) .venv $(CHECKOUT) '.[test]'
	.venv/bin/python -m tests.store.keeping

# An editable install starts more slowly than the one that users have, so the benchmarks get a copy of their own.
bench-install:
	@$(INSTALL) .venv-bench '.[bench]'
	@trap 'exit 143' TERM; .venv-bench/bin/python -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps .

bench: bench-install
	@sh scripts/peers.sh .venv-bench
	.venv-bench/bin/python -m benchmarks $(ARGS)

costs: bench-install
	.venv-bench/bin/python -m benchmarks.costs
