# Each command sets up a virtual environment of its own, and reuses it afterwards.
PYTHON ?= python3
# Without cached bytecode, every worker process would compile Ladle anew.
unexport PYTHONDONTWRITEBYTECODE
# Only `make check` and `make test-oldest` may try less.
unexport QUICK

# The folder of an environment's programs, for the commands that also run on Windows.
BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
# One for each version of Python.
CORE := .venv-core-$(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
# The environment that the tests run in, and their Python. `make test-oldest` changes both.
VENV := .venv-test
RUN = $(VENV)/bin/python
PYTEST := -m pytest -n auto --maxprocesses 4

# Ray takes over its process, and a process can have only one Keras backend. So their cases are
# parts of their own, which a path in ARGS leaves out.
KERAS := test-keras-tensorflow test-keras-torch test-keras-jax
APART := $(if $(filter tests% ./tests%,$(ARGS)),,test-ray $(KERAS))
ALONE = $(RUN) -m pytest -o cache_dir=.pytest_cache/$@
# pytest ends with 5 if it selects no test, as ARGS may make it do in some of the parts.
OR_NONE := $(if $(ARGS),|| test $$? = 5)
# The first target keeps the cores busy, and the others run beside it in turn. Each prints whole.
SIDE_BY_SIDE = --jobs=2 --keep-going --no-print-directory --old-file=$(VENV)/ready \
	$(if $(filter output-sync,$(.FEATURES)),--output-sync=target)

.PHONY: demo check test test-quick test-main test-ray $(KERAS) test-oldest test-core test-portable
.PHONY: test-gpu on-gpu test-hosts lint soak docs wheels ship bench clean

demo: .venv-demo/ready
	@mkdir -p build
	.venv-demo/$(BIN)/ladle demo --report build/demo.html

check: .venv-test/ready
	@$(MAKE) $(SIDE_BY_SIDE) test-quick lint

test: .venv-test/ready
	@$(MAKE) $(SIDE_BY_SIDE) test-main lint $(APART)

test-quick: .venv-test/ready
	QUICK=1 .venv-test/bin/python $(PYTEST) -p auto_skip $(ARGS)

test-main: $(VENV)/ready
	$(RUN) $(PYTEST) $(ARGS) $(if $(APART),$(OR_NONE))

# The last of these files shuts Ray down. Ray's own processes import from the three folders.
test-ray: CASES := tests/integration/ray_cases
test-ray: $(VENV)/ready
	PYTHONPATH="$(CURDIR)/tests:$(CURDIR)/$(CASES):$(CURDIR)/examples$${PYTHONPATH:+:$$PYTHONPATH}" \
	OPENBLAS_NUM_THREADS=1 $(ALONE) -p cluster -x \
		$(CASES)/on_laws.py $(CASES)/on_train.py $(CASES)/on_actors.py $(ARGS) -n 0 $(OR_NONE)

# First the backend's own cases, which set up devices or fork before anything has run.
# XLA gets two devices to distribute over, and compiles quickly instead of well.
$(KERAS): CASES := tests/integration/keras_cases
$(KERAS): test-keras-%: $(VENV)/ready
	KERAS_BACKEND=$* OMP_NUM_THREADS=1 \
	XLA_FLAGS="--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0" \
	$(ALONE) $(CASES)/on_$*.py $(CASES)/on_all.py $(ARGS) -n 0 $(OR_NONE)

# The tests on the oldest release that pyproject.toml allows of each library. Not all of those have
# wheels for a Python after 3.12.
test-oldest: VENV := .venv-oldest
test-oldest: .venv-oldest/ready
	$(RUN) tests/tools/floors.py --check
	@$(MAKE) $(SIDE_BY_SIDE) VENV=$(VENV) RUN='QUICK=1 $(RUN)' test-main $(APART)

# All the tests that need no framework, as in: make test-core PYTHON=python3.13
test-core: $(CORE)/ready
	$(CORE)/$(BIN)/python $(PYTEST) -p auto_skip $(ONLY) $(ARGS)

# Those of them that need nothing of Linux: orders, plans, batches, and the ids that a seed gives.
test-portable: ONLY = tests/orders/test_orders.py tests/plan/test_plan.py tests/plan/test_state.py \
	tests/test_arguments.py tests/test_batch.py $(wildcard tests/compatibility/test_stable_*.py)
test-portable: test-core

# The tests of tests/gpu on a real GPU, and then the timings. `make test` runs them on a CPU double.
test-gpu:
	@if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; \
	then $(MAKE) --no-print-directory on-gpu; \
	else echo "test-gpu was skipped: nvidia-smi finds no GPU."; fi

on-gpu: .venv-gpu/ready
	@.venv-gpu/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and f"torch {torch.__version__} cannot use this GPU. Install a build for your driver in .venv-gpu, and run this again.")'
	LADLE_TEST_DEVICE=cuda .venv-gpu/bin/python -m pytest tests/gpu $(ARGS) -n 0
	.venv-gpu/bin/python -m benchmarks.gpu

# Four hosts and an S3 server, as network namespaces. It needs Linux, root and iproute2.
test-hosts: .venv-test/ready
	.venv-test/bin/python tests/tools/hosts $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

soak: $(CORE)/ready
	$(CORE)/bin/python tests/tools/soak.py $(ARGS)

# The reference is written in the tests' environment, since it imports every framework.
docs: .venv-test/ready .venv-docs/ready
	.venv-test/bin/python docs/tools/reference.py
	.venv-docs/bin/mkdocs build

wheels: .venv-wheels/ready
	.venv-wheels/$(BIN)/cibuildwheel --output-dir dist $(ARGS)

ship:
	.ci/ship $(PYTHON)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv-* build dist

FLOORS = $(PYTHON) tests/tools/floors.py
# These floors are installed last, over what pip chose. huggingface_hub asks for a newer click, and
# the last `datasets` that takes pyarrow's floor asks for an older fsspec. Both work with these.
LAST := '^(click|fsspec|s3fs)=='

.venv-test/ready: GROUP = --group test
.venv-oldest/ready: GROUP = --group oldest --requirement .venv-oldest/floors.txt
.venv-oldest/ready: FIRST = $(FLOORS) | grep -vE $(LAST) > .venv-oldest/floors.txt
.venv-oldest/ready: BARE = $$($(FLOORS) | grep -E $(LAST))
.venv-docs/ready: GROUP = --group docs
.venv-wheels/ready: GROUP = --group wheels
.venv-gpu/ready: GROUP = --group gpu
.venv-bench/ready: GROUP = --group bench
.venv-bench/ready: BARE = --group bench-bare
$(CORE)/ready: GROUP = --group core

.venv-%/ready: pyproject.toml setup.py $(wildcard kernel/*.[ch] kernel/*/*.h)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ladle needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv-$*
	$(FIRST)
	.venv-$*/$(BIN)/python -m pip install --quiet 'pip>=25.1'
	.venv-$*/$(BIN)/python -m pip install --quiet --editable . $(GROUP)
	$(if $(BARE),.venv-$*/$(BIN)/python -m pip install --quiet --no-deps $(BARE))
	touch $@
