# Each command sets up a virtual environment of its own, and reuses it afterwards.
PYTHON ?= python3
# Without cached bytecode, every worker process would compile Ladle anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: lint
	.venv-test/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv-demo .venv-test .venv-bench build

.venv-%/ready: pyproject.toml setup.py $(wildcard kernel/*.[ch] kernel/*/*.h)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ladle needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet 'pip>=25.1'
	.venv-$*/bin/python -m pip install --quiet --editable . --group $*
	touch $@
