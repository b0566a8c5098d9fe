PYTHON ?= python3
BIN := .venv/bin
# Compiled modules make every rank start several times sooner.
unexport PYTHONDONTWRITEBYTECODE
# A file's tests stay in one worker, where they share its trained models.
SHARED_OUT := --numprocesses 2 --dist loadfile

.PHONY: demo test test-all test-long test-slow test-gpu test-versions test-te test-te-versions lint benchmark gpu-check bundle docs

.venv/stamp: setup.cfg requirements/default.txt requirements/references.txt requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements/default.txt -c requirements/constraints.txt -e '.[test,lint]'
	$(BIN)/pip install -q --no-deps -r requirements/references.txt
	touch $@

demo: .venv/stamp
	rm -rf runs/demo
	$(BIN)/python examples/demo/prepare.py runs/demo/inputs
	CUDA_VISIBLE_DEVICES= $(BIN)/mcore-qwen35 train examples/demo/demo.yaml
	$(BIN)/python examples/demo/generate.py runs/demo/hf "The class"
	CUDA_VISIBLE_DEVICES= $(BIN)/mcore-qwen35 generate examples/demo/demo.yaml

# The main job, in a few minutes.
test: .venv/stamp
	$(BIN)/pytest $(SHARED_OUT) -m 'not te and not gpu and not slow'

# The rest of CI's tests. With --jobs, the longest starts first.
test-all: test-te test-slow test-gpu

# Those, with the ones that CI has no time for. The second run is for a test that needs Triton and no Transformer Engine.
test-long:
	PYTEST_ADDOPTS=--long $(MAKE) test-all
	VIRTUAL_GPU=1 $(MAKE) test-in-megatron-0.21.0 TESTS="tests/planner -k 'hollow_counts and interleaved'"

test-slow: .venv/stamp
	$(BIN)/pytest $(SHARED_OUT) -m 'not te and not gpu and slow'

test-gpu: .venv/stamp
	VIRTUAL_GPU=1 $(BIN)/pytest -m gpu

# Each minor release of megatron-core that setup.cfg admits. The `floors` environment has 0.16.1.
test-versions: test-in-floors test-in-megatron-0.17.1 test-in-megatron-0.18.2 test-in-megatron-0.19.2 \
	test-in-megatron-0.20.1 test-in-megatron-0.21.0

test-te: test-in-te test-in-te-0.21.0 test-in-verl test-in-ms-swift

# The releases that test-te leaves out.
test-te-versions: test-in-te-floors test-in-te-0.16.1 test-in-te-0.17.1 test-in-te-0.18.2 test-in-te-0.20.1 test-in-ms-swift-bridge-1.6.5

# What each of the cached environments runs. The `te` one has megatron-core 0.19.2.
test-in-floors: TESTS = --long -m 'versions and not te and not gpu'
test-in-megatron-%: TESTS = --long -m 'versions and not te and not gpu'
test-in-te: TESTS = -m 'te and not fla or gpu and versions'
test-in-te-%: TESTS = --long -m 'te and versions'
test-in-te-0.21.0: TESTS = -m 'te and versions or fla'
test-in-ms-swift: TESTS = -m te tests/integrations --ignore tests/integrations/megatron_lm
test-in-ms-swift-bridge-1.6.5: TESTS = --long tests/integrations/test_megatron_sft.py
test-in-verl: TESTS = tests/integrations/verl
test-in-%:
	environment=$$(scripts/environment $*) && $$environment/bin/python -m pytest $(TESTS)

lint: .venv/stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/stamp
	$(BIN)/python -m benchmarks.training_speed
	$(BIN)/python -m benchmarks.step_profile
	$(BIN)/python -m benchmarks.metrics_cost
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.layouts
	$(BIN)/python -m benchmarks.layouts --memory
	$(BIN)/python -m benchmarks.published_steps
	$(BIN)/python -m benchmarks.loss_memory
	$(BIN)/python -m benchmarks.weights_io
	$(BIN)/python -m benchmarks.acceptance
	$(BIN)/python -m benchmarks.dflash_acceptance
	$(BIN)/python -m benchmarks.decoding_speed
	$(BIN)/python -m benchmarks.hidden_states

# In the environment that you train in, not in one of ours.
gpu-check:
	$(PYTHON) -m mcore_qwen35 gpu-check

bundle:
	PYTHON=$(PYTHON) scripts/bundle/pack

docs: .venv/stamp
	$(BIN)/python scripts/configuration_page.py > docs/configuration.md
