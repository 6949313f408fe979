# `make demo` and `make test` each set up all that they need, in .venv.
PYTHON ?= python3
BIN := .venv/bin
MODEL := ibm-granite/granite-3.1-1b-a400m-instruct
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --strict-skips -n auto --maxprocesses 8 --dist loadfile
# The tests that reach moeq/modeling/adapter.py, and so also run with the oldest transformers that moeq accepts.
ADAPTER_TESTS := tests/modeling tests/integrations tests/calibration/test_observers.py \
	tests/calibration/test_bit_allocation.py tests/verification/whole_model/test_compare_models.py
# An environment whose torch sees a GPU lends .venv its packages. Else pip chooses: the newest torch for an NVIDIA GPU.
GPU_PACKAGES = $(shell $(PYTHON) -c 'import torch; torch.cuda.is_available() and print(torch.__path__[0] + "/..")' 2>/dev/null)
TORCH ?= $(if $(GPU_PACKAGES)$(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),torch,torch==2.13.0)
VLLM := vllm==0.35.0 xgrammar==0.2.9 apache-tvm-ffi
# What `make interop` installs. Each may be overridden, as with the path of a wheel or of a clone.
SGLANG ?= sglang==1.0.1
VLLM_ASCEND ?= vllm-ascend==0.35.0rc1
ATOM_REPOSITORY ?= https://github.com/ROCm/ATOM.git
ATOM_COMMIT := ffdf3bb5ddf8a15a64d521a2eeb3bc7438f9ac21

.PHONY: demo test test-oldest test-vllm test-lm-eval test-install interop

demo: .venv/product
	$(BIN)/moeq quantize $(MODEL) --scheme mxfp4 --target rocm -o out --overwrite
	$(BIN)/moeq verify out

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)
	$(MAKE) test-oldest test-vllm test-lm-eval

test-vllm: .venv/vllm
	PYTHONPATH=$(CURDIR):$(CURDIR)/.venv/vllm $(PYTEST) tests/vllm

test-lm-eval: .venv/lm-eval
	PYTHONPATH=$(CURDIR)/.venv/lm-eval $(PYTEST) tests/lm_eval

# It builds moeq twice, for which pip downloads the build backend.
test-install: .venv/test
	$(PYTEST) tests/install

# The other engines' own loaders judge the support table. Each runs in a process of its own, beside vLLM's packages.
interop: .venv/vllm .venv/sglang .venv/atom .venv/vllm-ascend
	$(call judge,sglang) tests/interop/engines/test_sglang.py
	$(call judge,atom) tests/interop/engines/test_atom.py
	$(call judge,vllm-ascend) tests/interop/engines/test_vllm_ascend.py

judge = PYTHONPATH=$(CURDIR):$(CURDIR)/.venv/vllm:$(CURDIR)/.venv/$(1) OMP_NUM_THREADS=1 $(BIN)/pytest -q --strict-skips

# The newer huggingface_hub in .venv registers a pytest plug-in, which the older one does not have.
test-oldest: .venv/test .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) --oldest-transformers -p no:huggingface_hub $(ADAPTER_TESTS)

.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	echo '$(GPU_PACKAGES)' > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/gpu-torch.pth"
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/test: .venv/product
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

# A folder that goes first on the path. Its numpy is removed, since numba needs the one in .venv.
.venv/oldest: .venv/product
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --target $@.partial transformers==5.17.0 huggingface_hub==1.33.0
	rm -rf $@.partial/numpy*
	mv $@.partial $@

# vLLM's CUDA wheel, for its loader and model code, with what they import. Its own torch and transformers stay out.
.venv/vllm: .venv/test tests/vllm/requirements.txt
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-compile --target $@.partial --requirement tests/vllm/requirements.txt
	$(BIN)/pip install --quiet --no-compile --target $@.partial --upgrade --no-deps $(VLLM)
	rm -rf $@.partial/numpy*
	mv $@.partial $@

# lm-evaluation-harness, apart from .venv because it would change the versions of packages there.
.venv/lm-eval: .venv/test tests/lm_eval/requirements.txt
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-compile --target $@.partial --no-deps --requirement tests/lm_eval/requirements.txt
	mv $@.partial $@

# The engines' Python code alone. The tests stand in for the compiled packages that it imports.
.venv/sglang: WHEEL = $(SGLANG)
.venv/vllm-ascend: WHEEL = $(VLLM_ASCEND)
.venv/sglang .venv/vllm-ascend: | .venv/product
	rm -rf $@.partial
	$(BIN)/pip install --quiet --no-compile --target $@.partial --no-deps --only-binary :all: $(WHEEL)
	mv $@.partial $@

.venv/atom: | .venv/product
	rm -rf $@.partial
	git clone --quiet --no-checkout $(ATOM_REPOSITORY) $@.partial
	git -C $@.partial checkout --quiet $(ATOM_COMMIT) -- atom
	mv $@.partial $@
