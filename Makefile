# make env | run | test | test-slow | test-oldest | lint | bench | test-gpu
# CAFFE_PYTHON=... names a Python with your own Caffe, in place of the one installed in .caffe/.
PYTHON ?= python3
TORCH_PYTHON ?= $(CURDIR)/.venv/bin/python
CAFFE_PYTHON ?= $(CURDIR)/.caffe/bin/python
export CAFFE_PYTHON

PIP = -m pip install --quiet --disable-pip-version-check
PYTEST = -m pytest -n 2 --dist worksteal
HAS_CAFFE = test -x "$$(command -v "$(CAFFE_PYTHON)")"
NO_CAFFE = echo "Real Caffe cannot be had here, so this runs on the torch engine and its pycaffe stand-in."

.PHONY: env caffe torch run test test-slow test-oldest lint bench test-gpu

env: torch caffe

ifeq ($(origin TORCH_PYTHON),file)
torch: .venv/.ready
endif

ifneq ($(origin CAFFE_PYTHON),file)
caffe:
	@"$(CAFFE_PYTHON)" -c "import caffe, fedcaffe, xdist" || { echo "$(CAFFE_PYTHON) needs pycaffe, and: -m pip install -e '.[test]'"; exit 2; }
else ifeq ($(shell uname -sm),Linux x86_64)
caffe:
	@$(MAKE) --silent .caffe/.ready || { rm -rf .caffe; echo "Installing real Caffe failed."; }
endif

.venv/.ready: setup.py requirements/dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -r requirements/dev.txt -e ".[parquet,ray,tensorboard,test,text]"
	@# The tests need none of these two's dependencies, which would replace PyTorch.
	.venv/bin/python $(PIP) --no-deps byzfl==0.0.11
	@# Apart, as transformers imports any torchvision that it finds, and this may not fit PyTorch.
	.venv/bin/python $(PIP) --no-deps --upgrade --target .venv/vision torchvision==0.28.0
	touch $@

.caffe/.ready: setup.py requirements/caffe-conda.txt requirements/caffe-pip.txt
	@echo "Installing real Caffe into .caffe/ (about 2 GB)"
	rm -rf .caffe
	$(PYTHON) -m venv .installer
	.installer/bin/python $(PIP) py-rattler==0.30.0
	.installer/bin/python tools/install_caffe.py .caffe
	.caffe/bin/python $(PIP) -r requirements/caffe-pip.txt -e .
	touch $@

run: caffe
	@if $(HAS_CAFFE); then "$(CAFFE_PYTHON)" tools/fed_train.py --solver demo; \
	else $(NO_CAFFE); $(MAKE) --silent torch && "$(TORCH_PYTHON)" tools/fed_train.py --solver demo; fi

test: CHOSEN = not slow
test-slow: CHOSEN = slow
test test-slow: env
	@if $(HAS_CAFFE); then echo "On real Caffe:"; "$(CAFFE_PYTHON)" $(PYTEST) -m "$(CHOSEN)"; else $(NO_CAFFE); fi
	@echo "On PyTorch:"; if $(HAS_CAFFE); then once="and not once"; fi; "$(TORCH_PYTHON)" $(PYTEST) -m "$(CHOSEN) $$once"

# The quick tests, on the oldest release of each library that setup.py allows.
test-oldest:
	$(PYTHON) -m venv --clear .oldest
	.oldest/bin/python $(PIP) uv
	.oldest/bin/uv pip install --quiet --python .oldest --resolution lowest-direct --only-binary :all: -e ".[text]"
	.oldest/bin/python $(PIP) -e ".[test]"
	.oldest/bin/python $(PYTEST) -m "not slow" --ignore tests/engines/pytorch/test_torchvision.py

lint: torch
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

bench: env
	"$(TORCH_PYTHON)" $(PIP) pfl==0.6.0
	"$(TORCH_PYTHON)" -m benchmarks $(if $(DATA),--data "$(DATA)") $(ONLY)

# With CAFFE_PYTHON, checks that CUDA build of Caffe. Without it, checks and times PyTorch's GPU path.
ifneq ($(origin CAFFE_PYTHON),file)
test-gpu: caffe
	FEDCAFFE_TEST_GPU=0 "$(CAFFE_PYTHON)" -m pytest tests/gpu
else
test-gpu: torch
	FEDCAFFE_TEST_GPU=0 "$(TORCH_PYTHON)" -m pytest tests/gpu
	"$(TORCH_PYTHON)" -m benchmarks $(if $(DATA),--data "$(DATA)") --passes 1 gpu
endif
