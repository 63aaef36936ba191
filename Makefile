# Each target sets up what it needs in .venv. PYTHON=... picks the interpreter that creates it.
PYTHON ?= python3
VENV := .venv
RUN := $(VENV)/bin/python
INSTALL := $(RUN) -m pip install --quiet
NATIVE_SOURCES := setup.py $(shell find include pyx -type f)
# A file's tests stay in one process, as they share fitted models.
IN_PARALLEL := --numprocesses=2 --dist=loadfile
BENCH := $(RUN) -m bench
QUICK := --seconds 0.002 --repeats 1
# Some tools start others by name.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: help build dist test test-install test-peers demo bench bench-suite bench-smoke docs lint peers clean
.PHONY: smoke-wide smoke-others smoke-with-data

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

build: $(VENV)/built ## Compile the extensions in place

dist: ## Build the source distribution and a manylinux wheel, in dist/
	PYTHON="$(PYTHON)" tools/build_dist.sh

test: build $(VENV)/extra-test $(VENV)/extra-serve $(VENV)/extra-mpich $(VENV)/extra-dask ## Run the tests that need no other framework
	$(RUN) -m pytest $(IN_PARALLEL) -m "not peer" $(ARGS)

test-install: ## Install the source distribution afresh, with a compiler that has no OpenMP
	PYTHON="$(PYTHON)" tools/check_install.sh

test-peers: build $(VENV)/extra-test peers ## Compare results with the other frameworks
	$(RUN) -m pytest $(IN_PARALLEL) -m peer $(ARGS)

demo: build ## Train a character model; TEXT=file trains it on your own text
	$(RUN) examples/demo.py $(if $(TEXT),"$(TEXT)")

bench: build $(VENV)/extra-plot peers ## Race the other frameworks; ARGS=--help lists the options
	$(BENCH) race --chart build/race.png --json build/race.json $(ARGS)

bench-suite: build $(VENV)/extra-test ## Time each layer, loss and optimiser
	$(RUN) -m pytest bench --benchmark-only --benchmark-max-time=0.2 $(ARGS)

bench-smoke: build $(VENV)/extra-test $(VENV)/extra-serve $(VENV)/extra-mpich $(VENV)/extra-dask peers ## Run every benchmark too briefly to measure anything
	$(RUN) -m pytest bench --benchmark-disable -q
	$(MAKE) --jobs=2 --output-sync smoke-wide smoke-others smoke-with-data
	$(BENCH) planner 3,7,20,17 $(QUICK)
	$(BENCH) distributed mpi --shapes 4,7,5,9 --seconds 0.00001 --repeats 1
	$(BENCH) distributed dask --samples 30 --epochs 1 --repeats 1
	$(BENCH) serving all --shapes 3,7,5,9 $(QUICK)
	$(BENCH) scaling --seconds 0.01 --repeats 1

# These use one thread and measure nothing, so they can run side by side.
smoke-wide:
	$(BENCH) wide --sizes small --peers pytorch ort --threads 1 $(QUICK)
	$(BENCH) wide crf cells --sizes small --peers jax --threads 1 $(QUICK)

smoke-others:
	$(BENCH) targets --shapes 1 --no-memory --rows step ragged int8 ort-int8 blas64 --threads 1 \
		$(QUICK) --json build/smoke.json
	$(BENCH) targets --redraw build/smoke.json --chart build/smoke.png
	$(BENCH) race 3,7,5,9,2 --bidirectional --mode inference train --cell gru --memory \
		--peers openvino jax --threads 1 $(QUICK) --chart build/smoke.png
	$(BENCH) costs all --shapes 3,20,5,9 --peers pytorch --threads 1 $(QUICK)
	$(BENCH) overheads --seconds 0.01
	$(BENCH) characters bench/cases/recurrent.py --steps 4 --every 2 --threads 1
	$(BENCH) architectures bench/cases/recurrent.py --seconds 0.1 --widths 8 32
	$(BENCH) startup --repeats 1
	$(BENCH) soak --requests 400

smoke-with-data:
ifdef LSTMFAST_DATA
	$(BENCH) accuracy "$(LSTMFAST_DATA)/data" BasicMotions --seeds 1
	$(BENCH) forecasts "$(LSTMFAST_DATA)/data" --tasks airline
	$(BENCH) published "$(LSTMFAST_DATA)/models/zoo.json" silero --streams 3 --threads 1 $(QUICK) \
		--json build/smoke-published.json
	$(BENCH) live "$(LSTMFAST_DATA)/models" --clients 4 --seconds 2 --untimed
endif

docs: $(VENV)/extra-lint ## Write docs/api.md from the docstrings
	$(RUN) tools/api_reference.py

lint: build $(VENV)/extra-lint $(VENV)/extra-forecast $(VENV)/extra-onnx $(VENV)/extra-plot ## Run ruff, cython-lint and mypy, and check that docs/api.md is current
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/cython-lint pyx
	$(RUN) -m mypy
	$(RUN) tools/api_reference.py --check

peers: $(VENV)/extra-peers ## Install the other frameworks, without OpenVINO's telemetry
	@$(RUN) -m pip uninstall --quiet --quiet --yes openvino-telemetry

clean: ## Remove the environment and all that was built
	rm -rf $(VENV) build dist *.egg-info lstmfast/*.so

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml $(NATIVE_SOURCES) | $(RUN)
	@echo "Compiling the extensions, which can take a minute or two"
	$(INSTALL) --editable .
	@touch $@

# Asking pip for ".[extra]" would compile the extensions again, so name the extra's packages.
$(VENV)/extra-%: pyproject.toml | $(RUN)
	$(RUN) -c "import tomllib; project = tomllib.load(open('$<', 'rb'))['project']; \
		print(*project['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@
