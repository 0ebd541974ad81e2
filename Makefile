PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
INSTALL := $(BIN)/pip install --quiet torch==$(TORCH)
# DeepSpeed compiles an extension with the ninja on the PATH. By default all environments would
# share that build, and redo it for each other.
DEEPSPEED_ENV := PATH="$(abspath $(BIN)):$$PATH" TORCH_EXTENSIONS_DIR="$(abspath .venv/extensions)"

.PHONY: demo demo-monitor demo-compare test test-device test-backward-thread test-gpu-kernels test-stacks lint bench

demo: .venv/with-demo
	$(BIN)/python examples/mixture_of_experts.py $(ARGS)

demo-monitor: .venv/with-demo
	$(BIN)/python examples/diverging_run.py $(ARGS)

demo-compare: .venv/with-demo .venv/with-transformers
	$(BIN)/python examples/porting.py $(ARGS)

test: .venv/with-dev
	$(PYTEST) $(ARGS)

DEVICE ?= sim
test-device: .venv/with-dev
	$(PYTEST) --device $(DEVICE) $(ARGS)

# The simulated device has no compiler. So the compile tests get a GPU's backward thread on the CPU.
test-backward-thread: .venv/with-dev
	$(PYTEST) --backward-on-thread -m "not network" \
		$(addprefix tests_compile/,attach backward recompute) $(ARGS)

# Triton lies in a folder of its own, since torch behaves differently once it can import it.
test-gpu-kernels: .venv/with-dev .venv/triton
	TRITON_INTERPRET=1 PYTHONPATH=.venv/triton $(BIN)/python -m pytest \
		tests_compile/attach/test_float16.py $(ARGS)

test-stacks: .venv/with-deepspeed
	$(DEEPSPEED_ENV) $(BIN)/python -m pytest tests/stacks $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/check_private_names.py

bench: .venv/with-demo
	$(BIN)/python benchmarks/run.py $(ARGS)

# Empty files in .venv say what it holds. Only one torch can be installed, so only one has a file.
# Until a torch has been installed, each try takes the interpreter anew.
.venv/torch-$(TORCH):
ifeq ($(wildcard .venv/torch-*),)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { echo \
		"This needs Python 3.10 or later, which $(PYTHON) is not. Try: make PYTHON=python3.11"; exit 1; }
	rm -f $(BIN)/python*
	$(PYTHON) -m venv .venv
endif
	$(INSTALL)
	rm -f .venv/torch-*
	touch $@

.venv/with-demo .venv/with-dev .venv/with-stacks .venv/with-transformers: \
		.venv/with-%: pyproject.toml .venv/torch-$(TORCH)
	$(INSTALL) --editable ".[$*]"
	touch $@

# DeepSpeed has no wheel, and its setup imports the installed torch. Its extension is compiled
# here, because that can take longer than a test waits for its ranks.
.venv/with-deepspeed: .venv/with-dev .venv/with-stacks
	$(INSTALL) setuptools wheel
	DS_BUILD_OPS=0 $(INSTALL) --no-build-isolation deepspeed
	rm -f .venv/extensions/*/lock
	$(DEEPSPEED_ENV) DS_ACCELERATOR=cpu $(BIN)/python -c \
		"from deepspeed.comm.torch import build_shm_op; build_shm_op()"
	touch $@

.venv/triton: | .venv/with-dev
	$(BIN)/pip install --quiet --no-deps --target $@ "triton==3.7.*"
