# Each target sets up what it needs, in a virtual environment of its own.
#
#   make test ARGS="-k guards"        ARGS goes to pytest, or to the target's runner
#   make bench COMPILERS=emberjit:jit leaves out torch.compile, which needs a C++ compiler
#   make test TORCH=torch==2.14.1     chooses the torch of an environment that is being set up

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
OTHER_TORCHES ?= 2.11.0 2.14.1
COMPILERS ?= emberjit:jit inductor
ARGS ?=
# timm needs torchvision, and torchrec fbgemm: both are built for one version of torch.
LIBRARIES_VENV ?= .venv-libraries
LIBRARIES_TORCH ?= torch==2.14.1 torchvision==0.29.1 fbgemm-gpu-cpu==1.9.0
TENSORFLOW_VENV ?= .venv-tensorflow

BIN := $(VENV)/bin
# Tests keep their kernels out of the user's own cache.
export EMBERJIT_CACHE := $(abspath $(VENV))/emberjit-cache
KERNELS := $(abspath $(VENV))/kernels
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: test-examples test-python-programs test-architectures test-keras test-libraries
.PHONY: test-opinfo test-modules test-tensor-programs test-tensorflow
.PHONY: test-nvrtc test-shim test-simulated test-cuda
.PHONY: test-endurance test-frameworks test-install test-saving
.PHONY: test-gradients test-gradient-programs
.PHONY: test test-cpython test-pythons test-all demo lint conformance setup
.PHONY: bench bench-embedding bench-products bench-rivals

# Each worker keeps all of torch's threads, which must not spin while another worker needs the core.
test: export COLLECTED_KERNELS := $(KERNELS)
test: setup
	rm -rf $(KERNELS) && mkdir $(KERNELS)
	OMP_WAIT_POLICY=PASSIVE PYTHONPATH=$(CURDIR)/tests/cuda/collecting \
		$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder $(ARGS)

# Compiles the kernels that the last `make test` planned, as CUDA C for sm_80 and sm_90.
test-nvrtc: setup
	$(BIN)/python tests/cuda/compile_collected.py $(KERNELS) $(ARGS)

# A sample of OpInfo and of the random programs, with their CUDA kernels on the host's shim.
test-shim: export PYTHONPATH := tests:tests/cuda
test-shim: setup
	$(BIN)/python -m hosted suites.opinfo --samples 1 $(ARGS)
	$(BIN)/python -m hosted --as-if-large suites.tensor_programs --count 500
	$(BIN)/python -m hosted suites.gradient_programs --count 200

# The tests that need a GPU, on two that are simulated in host memory.
test-simulated: setup
	PYTHONPATH=tests/cuda $(BIN)/python -m pytest -p simulated \
		$(patsubst %,tests/cuda/test_cuda_%.py,segments graphs state troubles) $(ARGS)

# On a GPU, in an environment with torch's CUDA build: its own tests, then the tensor suites.
test-cuda: export PYTHONPATH := tests:tests/cuda
test-cuda: setup
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(BIN)/python -m pytest tests/cuda
	$(BIN)/python -m on_gpu $(ARGS)
	$(BIN)/python -m on_gpu --graphs $(ARGS)

# Saves and loads generated programs and others' models, fuzzes both readers, and kills a run.
test-saving: export PYTHONPATH := tests:tests/saving
test-saving: setup
	$(BIN)/python -m suites.saved_programs $(ARGS)
	$(BIN)/python -m checkpoint_fuzzing
	$(BIN)/python -m program_fuzzing
	$(BIN)/python -m bad_arguments
	$(BIN)/python -m killed_runs

# A wheel, a git URL and the oldest dependencies, in a new environment; ARGS=wheel runs one.
test-install:
	$(PYTHON) tests/suites/installing.py --torch $(TORCH) $(ARGS)

# transformers' pipelines, sentence-transformers, Lightning and a notebook.
test-frameworks: $(VENV)/frameworks.stamp
	$(BIN)/python -m pytest tests/suites/frameworks.py $(ARGS)

# A million calls, 1,000 functions and a tensor of over 2^31 elements, which needs 7 GB.
test-endurance: setup
	ENDURANCE=1 $(BIN)/python -m pytest tests/hard_use -s $(ARGS)

# CPython's own tests under the jit, on the environment's Python or the version in ARGS.
test-cpython: setup
	$(BIN)/python tests/suites/cpython.py $(ARGS)

# The tests that need no torch, on every supported version of Python.
test-pythons: setup
	$(BIN)/python tests/suites/pythons.py $(ARGS)

# Fine-tunes the pretrained distilgpt2 beside eager, alone and on two processes.
test-examples: setup
	$(BIN)/python examples/fine_tune.py $(ARGS)
	$(BIN)/python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		examples/fine_tune.py $(ARGS)

# transformers' architectures from tiny configurations, with the causes of their cuts.
test-architectures: setup
	$(BIN)/python tests/suites/architectures.py $(ARGS)

# Keras's built-in layers, then whole models with fit, evaluate, predict and save.
test-keras: setup
	$(BIN)/python tests/suites/keras_layers.py $(ARGS)
	$(BIN)/python -m pytest tests/suites/keras_models.py

# generate, PEFT, diffusers, timm, pydantic, attrs, einops, torchrec and a custom operator.
test-libraries: $(LIBRARIES_VENV)/libraries.stamp
	$(LIBRARIES_VENV)/bin/python tests/suites/libraries.py $(ARGS)

# Random Python programs whose state changes between calls; ARGS is how many.
test-python-programs: setup
	cd tests && $(abspath $(BIN))/python -m suites.python_programs $(ARGS)

# torch's OpInfo database; ARGS="--samples 2 --shard 1/4" takes a part of it.
test-opinfo: setup
	PYTHONPATH=tests $(BIN)/python -m suites.opinfo $(ARGS)

# torch's database of modules, with and without gradients; ARGS as for test-opinfo.
test-modules: setup
	PYTHONPATH=tests $(BIN)/python -m suites.modules $(ARGS)

# Random tensor programs with views and writes; ARGS="--count 500" runs fewer.
test-tensor-programs: setup
	PYTHONPATH=tests $(BIN)/python -m suites.tensor_programs $(ARGS)

# Every gradient rule on OpInfo's samples; ARGS as for test-opinfo.
test-gradients: setup
	PYTHONPATH=tests $(BIN)/python -m suites.gradients $(ARGS)

# Random programs that track gradients, and random uses of their graphs; ARGS="--count 500" runs fewer.
test-gradient-programs: setup
	PYTHONPATH=tests $(BIN)/python -m suites.gradient_programs $(ARGS)

# TensorMap beside TensorFlow's map_ops; ARGS="--count 100" runs fewer scripts.
test-tensorflow: $(TENSORFLOW_VENV)/tensorflow.stamp
	TF_CPP_MIN_LOG_LEVEL=2 $(TENSORFLOW_VENV)/bin/python tests/suites/tensorflow_maps.py $(ARGS)

# Every test on the oldest and the newest torch too, each in an environment of several gigabytes.
test-all: test
	$(BIN)/python tests/suites/pythons.py --full
	for version in $(OTHER_TORCHES); do \
		$(MAKE) test VENV=.venv-$$version TORCH=torch==$$version || exit; \
	done

demo: setup
	$(BIN)/emberjit demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: setup
	$(BIN)/python tests/conformance/run.py emberjit $(ARGS)

bench: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run.py $(COMPILERS) $(ARGS)

# Single products, attention and convolutions, beside eager and the machine's peak.
bench-products: setup
	$(BIN)/python benchmarks/products.py

# MiniLM beside ONNX Runtime, and the NumPy programs beside JAX and Numba.
bench-rivals: $(VENV)/rivals.stamp
	$(BIN)/python benchmarks/onnx_rival.py
	$(BIN)/python benchmarks/numpy_rivals.py

# DynamicEmbedding beside TensorFlow's DenseHashTable and nn.Embedding.
bench-embedding: $(TENSORFLOW_VENV)/tensorflow.stamp
	$(TENSORFLOW_VENV)/bin/python benchmarks/embedding_tables.py $(ARGS)

setup: $(VENV)/dev.stamp

# torch goes first, since the project's own requirement would take the newest build. An editable
# install leaves the source uncompiled, which would count in every warm-up.
$(VENV)/dev.stamp: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/bench.stamp $(VENV)/frameworks.stamp $(VENV)/rivals.stamp: $(VENV)/%.stamp: $(VENV)/dev.stamp
	$(INSTALL) --editable '.[$*]'
	touch $@

# torchrec asks for the CUDA build of fbgemm, so it is installed without its requirements.
$(LIBRARIES_VENV)/libraries.stamp: BIN := $(LIBRARIES_VENV)/bin
$(LIBRARIES_VENV)/libraries.stamp: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(LIBRARIES_VENV)
	$(BIN)/pip install --quiet $(LIBRARIES_TORCH)
	$(BIN)/pip install --quiet --editable '.[libraries]'
	$(BIN)/pip install --quiet --no-deps 'torchrec==1.9.*'
	touch $@

$(TENSORFLOW_VENV)/tensorflow.stamp: pyproject.toml
	test -x $(TENSORFLOW_VENV)/bin/python || $(PYTHON) -m venv $(TENSORFLOW_VENV)
	$(TENSORFLOW_VENV)/bin/pip install --quiet $(TORCH)
	$(TENSORFLOW_VENV)/bin/pip install --quiet --editable '.[tensorflow]'
	touch $@
