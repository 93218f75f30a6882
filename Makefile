PYTHON ?= python3
VENV ?= .venv
# Which DALI to install: cuda11, cuda12 or cuda13. All three also run without a GPU.
DALI ?= cuda12
DEFAULT_MODEL := HuggingFaceTB/SmolVLM-256M-Instruct
OUT ?= cache
IMAGE ?= gpucache:cuda11.8
BIN := $(VENV)/bin
PEERS := $(VENV)-peers
READY := $(VENV)/.installed-$(DALI)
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

test: $(READY)
	$(BIN)/pytest -n 2 -m "not slow and not cuda" $(ARGS)

test-all: $(READY)
	$(BIN)/pytest -n 2 -m "not cuda" $(ARGS)

test-gpu: $(READY)
	GPUCACHE_REQUIRE_CUDA=1 $(BIN)/pytest -m cuda $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile

docker-build:
	docker build --file docker/Dockerfile --tag $(IMAGE) .

docker-run: docker-build
	$(DOCKER_RUN) --interactive --tty --volume "$(CURDIR)":/workspace $(IMAGE) bash

docker-test: docker-build
	$(DOCKER_RUN) --env GPUCACHE_REQUIRE_CUDA=1 --workdir /opt/gpucache $(IMAGE) \
		sh -c "gpucache doctor && pytest -p no:cacheprovider -m cuda && python -m gpucache.bench"

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev,$(DALI)]"
	touch $@

# The peers are installed apart, and borrow everything else from the main environment.
$(PEERS)/.installed: benchmarks/peers.txt $(READY)
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(PEERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(PEERS)/bin/pip install --requirement $<
	touch $@
