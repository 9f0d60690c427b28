# The server and its tests need root. sudo-rs keeps only the variables that are named.
KEPT := XDG_CONFIG_HOME %_proxy %_PROXY APT_CONFIG PIP_% NPM_CONFIG_% npm_config_% SSL_CERT_% \
	%_CA_BUNDLE NODE_EXTRA_CA_CERTS E2B_COMPAT_% TEST_% PYTEST_% CONDA_% MAMBA_%
KEPT_LIST := $(shell echo HOME $(filter $(KEPT),$(.VARIABLES)) | tr ' ' ,)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=$(KEPT_LIST))
BIN := $(CURDIR)/.venv/bin
# In a network namespace with no way out, once the images are built.
SEALED := $(AS_ROOT) $(BIN)/python -B -m tests.support.sealed
PYTEST := $(BIN)/python -B -m pytest -p no:cacheprovider

.PHONY: demo test test-host test-cluster quick soak lint lock setup test-setup

demo: setup
	$(AS_ROOT) $(BIN)/e2b-compat run --templates base -- $(BIN)/python examples/hello.py

test: lint
	$(SEALED) $(PYTEST) --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations 10 $(ARGS)

quick: lint
	$(SEALED) $(PYTEST) --numprocesses 2 --dist loadfile \
		-m 'quick or not (vm or soak or database or kubernetes)' $(ARGS)

soak: test-setup
	$(SEALED) --soak $(PYTEST) -m soak -s $(ARGS)

test-host: test-setup
	$(AS_ROOT) $(BIN)/python -B -m tests.host --verbose --durations 10 $(ARGS)

test-cluster: test-setup
	$(AS_ROOT) env "TEST_MICROMAMBA=$$(command -v micromamba)" \
		$(BIN)/python -B -m tests.cluster --verbose --durations 10 $(ARGS)

lint: test-setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy hatch_build.py
	$(BIN)/lint-imports
	scripts/lint-guests
	npm run --silent --prefix console lint

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header \
		--no-annotate --extra cluster --group dev pyproject.toml --output-file requirements.lock
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header \
		--no-annotate --constraint requirements.lock --group browser --output-file tests/browser.lock

setup:
	@scripts/setup

test-setup:
	@scripts/setup test
