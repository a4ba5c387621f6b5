# Each command sets up a virtual environment of its own, and reuses it afterwards.
PYTHON ?= python3
# Without cached bytecode, every worker process would compile Ladle anew.
unexport PYTHONDONTWRITEBYTECODE

# One for each version of Python.
CORE := .venv-core-$(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
PYTEST := -m pytest -n auto --maxprocesses 4

.PHONY: demo test test-core lint soak ship bench clean

demo: .venv-demo/ready
	@mkdir -p build
	.venv-demo/bin/ladle demo --report build/demo.html

test: lint
	.venv-test/bin/python $(PYTEST) $(ARGS)

# All the tests that need no framework, as in: make test-core PYTHON=python3.13
test-core: $(CORE)/ready
	$(CORE)/bin/python $(PYTEST) -p without_frameworks $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

soak: $(CORE)/ready
	$(CORE)/bin/python tests/tools/soak.py $(ARGS)

ship:
	.ci/ship $(PYTHON)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv-demo .venv-test .venv-core-* .venv-bench build dist

.venv-test/ready: GROUP = --group test
.venv-bench/ready: GROUP = --group bench
$(CORE)/ready: GROUP = --group core

.venv-%/ready: pyproject.toml setup.py $(wildcard kernel/*.[ch] kernel/*/*.h)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ladle needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet 'pip>=25.1'
	.venv-$*/bin/python -m pip install --quiet --editable . $(GROUP)
	touch $@
