PYTHON ?= python3
VENV ?= .venv
# Where torch comes from, if PyPI's does not suit the driver: see the README.
TORCH_INDEX ?=
# Which DALI to install: cuda11, cuda12 or cuda13. By default torch's CUDA. All three also run without a GPU.
DALI ?=
DEFAULT_MODEL := HuggingFaceTB/SmolVLM-256M-Instruct
OUT ?= cache
BIN := $(VENV)/bin
PEERS := $(VENV)-peers
TORCH := $(VENV)/.installed-torch-$(notdir $(TORCH_INDEX:/=))
CORE := $(VENV)/.installed-core
READY := $(VENV)/.installed-dali-$(or $(DALI),auto)
DEV := $(VENV)/.installed-dev

# Which image: default or visualglm.
STACK ?= default
PINS_default := docker/requirements.txt
PINS_visualglm := docker/requirements-visualglm.txt
PINS = $(or $(PINS_$(STACK)),$(error STACK must be default or visualglm, not $(STACK)))
IMAGE ?= gpucache:cuda11.8$(addprefix -,$(filter-out default,$(STACK)))
DOCKER_RUN := docker run --rm --gpus all --ipc host --user $$(id -u):$$(id -g)

.PHONY: demo build-cache bench bench-gpu bench-peers test test-all test-gpu lint docker-build docker-run docker-test

demo: $(READY)
	$(BIN)/python examples/demo.py

build-cache: $(if $(DATA),$(READY))
	$(if $(DATA),,$(error Give the data: make build-cache DATA=train.json [MODEL=...] [OUT=...] [ARGS=...]))
	$(if $(MODEL),,@echo "No MODEL was given, so the cache is for $(DEFAULT_MODEL).")
	$(BIN)/gpucache build $(if $(shell test -e "$(DATA)" && echo one),"$(DATA)",$(DATA)) --out "$(OUT)" --model "$(or $(MODEL),$(DEFAULT_MODEL))" $(ARGS)

bench: $(READY)
	$(BIN)/python -m gpucache.bench $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(if $(PHOTOS),--photos "$(PHOTOS)")

bench-peers: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.peers $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)

test: $(DEV)
	$(BIN)/pytest -n 2 -m "not slow and not cuda" $(ARGS)

test-all: $(DEV)
	$(BIN)/pytest -n 2 -m "not cuda" $(ARGS)

test-gpu: $(DEV)
	GPUCACHE_REQUIRE_CUDA=1 $(BIN)/pytest -m cuda $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile

docker-build:
	docker build --file docker/Dockerfile --tag $(IMAGE) --build-arg PINS=$(PINS) \
		--build-arg BASE=$(if $(filter visualglm,$(STACK)),devel,runtime) .

docker-run: docker-build
	$(DOCKER_RUN) --interactive --tty --volume "$(CURDIR)":/workspace $(IMAGE) bash

docker-test: docker-build
	$(DOCKER_RUN) --env GPUCACHE_REQUIRE_CUDA=1 --workdir /opt/gpucache $(IMAGE) \
		sh -c "gpucache doctor && pytest -p no:cacheprovider -m cuda && python -m gpucache.bench"

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# It replaces any torch that an earlier run has installed.
$(TORCH): | $(BIN)/pip
	$(BIN)/pip install --force-reinstall torch torchvision --index-url $(TORCH_INDEX)
	rm -f $(VENV)/.installed-torch-*
	touch $@

$(CORE): pyproject.toml $(wildcard gpucache/decode/*.[ch]) $(if $(TORCH_INDEX),$(TORCH)) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

# Done again when torch is replaced. A torch for the CPU alone needs no DALI. The flavours share their files,
# so any other is removed first.
TORCH_CUDA = $(shell $(BIN)/python -c "import torch; print((torch.version.cuda or '').partition('.')[0])")
FLAVOUR = $(or $(DALI),$(addprefix cuda,$(TORCH_CUDA)))
install_dali = $(BIN)/pip uninstall --quiet --yes \
	$(filter-out nvidia-dali-$(1)0,nvidia-dali-cuda110 nvidia-dali-cuda120 nvidia-dali-cuda130) 2>/dev/null \
	&& $(BIN)/pip install --editable ".[$(1)]"

$(READY): $(CORE) $(wildcard $(VENV)/lib/*/site-packages/torch/version.py)
	$(foreach flavour,$(FLAVOUR),$(call install_dali,$(flavour)))
	rm -f $(VENV)/.installed-dali-*
	touch $@

# The tests run DALI's graph on CPU operators, whatever torch is built for.
$(DEV): $(READY)
	$(BIN)/pip install --editable ".[dev,$(or $(FLAVOUR),cuda12)]"
	touch $@

# The peers are installed apart, and borrow everything else from the main environment.
$(PEERS)/.installed: benchmarks/peers.txt $(DEV)
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(PEERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(PEERS)/bin/pip install --requirement $<
	touch $@
