PYTHON ?= python3
VENV ?= .venv
# A requirement that narrows the Ray under test, such as ray==2.58.*
RAY ?= ray
BIN := $(VENV)/bin
THROUGHPUT_MODE := RAY_SERVE_THROUGHPUT_OPTIMIZED=1 RAY_SERVE_ENABLE_HA_PROXY=1
# Which tests the smoke targets run.
SMOKE ?= smoke
# The first and the last seed.
DIFFERENTIAL ?= 0 19
MATRIX_RAYS ?= 2.58 2.59 2.60 2.61
MATRIX_PYTHONS ?= python3.10 python3.13
# Ray publishes no wheel for these.
NO_WHEEL := python3.10-2.61
MATRIX := $(filter-out $(NO_WHEEL),$(foreach python,$(MATRIX_PYTHONS),$(MATRIX_RAYS:%=$(python)-%)))

.PHONY: test test-slow test-all lint unit smoke smoke-haproxy test-haproxy smoke-oldest installed matrix
.PHONY: verify-ray differential demo bench compare soak

# One stamp for each extra of setup.cfg. Compiling now saves each of Ray's processes seconds.
.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: setup.cfg pyproject.toml
	test -x $(BIN)/uv || { $(PYTHON) -m venv $(VENV) && $(BIN)/pip install -q uv; }
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e '.[$*]' '$(RAY)'
	touch $@

# With pip, which takes a CPU build where one is on offer.
$(VENV)/torch.installed: $(VENV)/test.installed
	$(BIN)/pip install -q 'torch==2.13.0'
	touch $@

$(VENV)/models.installed: | $(VENV)/torch.installed

test: lint $(VENV)/torch.installed
	$(BIN)/pytest -q -n auto tests/unit -m 'not slow'
	$(BIN)/pytest -q --ignore tests/unit -m 'not slow'

# The dashboard's queries are tested in a real Prometheus. If none is on the PATH, conda-forge's is used.
test-slow test-all test-haproxy: export PATH := $(PATH):$(abspath $(VENV))/prometheus/bin
$(VENV)/prometheus.installed: | $(VENV)/test.installed
	command -v prometheus || micromamba create -q -y -p $(abspath $(VENV))/prometheus -c conda-forge prometheus
	touch $@

test-slow: $(VENV)/models.installed $(VENV)/prometheus.installed
	$(BIN)/pytest -q --ignore tests/unit -m 'slow and not release'

test-all: lint $(VENV)/models.installed $(VENV)/prometheus.installed unit
	$(BIN)/pytest -q --ignore tests/unit

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

unit: $(VENV)/test.installed
	$(BIN)/pytest -q -n auto tests/unit

smoke: $(VENV)/test.installed
	$(BIN)/pytest -q tests/cluster -m '$(SMOKE)'

smoke-haproxy: $(VENV)/test.installed
	$(THROUGHPUT_MODE) $(BIN)/pytest -q tests/cluster -m '$(SMOKE)'

test-haproxy: $(VENV)/test.installed $(VENV)/prometheus.installed
	$(THROUGHPUT_MODE) $(BIN)/pytest -q tests/cluster

smoke-oldest:
	$(MAKE) smoke VENV=.venv-oldest RAY='ray==2.58.*'

# Builds a wheel from the committed HEAD, and uses it from another folder.
installed: $(VENV)/test.installed
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/uv venv -q --python $(BIN)/python $$away; \
	$(BIN)/uv pip install -q --python $$away/bin/python "git+file://$(CURDIR)"; \
	cd $$away; test -f lib/*/site-packages/serve_ext/py.typed; \
	bin/python -c 'import serve_ext; assert {s.state for s in serve_ext.status().values()} == {"active"}'; \
	bin/serve-ext check --strict --python "$(CURDIR)/examples"

matrix:
	failed=; for pair in $(MATRIX); do \
		$(MAKE) unit smoke PYTHON=$${pair%-*} VENV=.venv-$$pair RAY="ray==$${pair##*-}.*" \
			|| failed="$$failed $$pair"; \
	done; echo "Ran: $(MATRIX). Failed:$${failed:- none}."; test -z "$$failed"

# In Ray's default mode, and then in throughput mode.
differential: $(VENV)/test.installed
	$(BIN)/python -m testkit.differential $(DIFFERENTIAL)
	$(THROUGHPUT_MODE) $(BIN)/python -m testkit.differential $(DIFFERENTIAL)

# RAY is a version or a wheel here. SKIP may name pieces that are to stay unverified.
verify-ray: CANDIDATE = $(if $(filter %.whl,$(RAY)),ray @ file://$(abspath $(RAY)),ray==$(RAY))
verify-ray: IN_ITS_VENV = VENV=.venv-verify 'RAY=$(CANDIDATE)'
verify-ray:
	@test '$(RAY)' != ray || { echo 'Use make verify-ray RAY=2.62.0, or RAY=a/wheel.whl'; exit 2; }
	rm -rf .venv-verify
	$(MAKE) .venv-verify/test.installed $(IN_ITS_VENV)
	.venv-verify/bin/python -m testkit.verify_ray --skip '$(SKIP)' -- \
		$(MAKE) differential smoke smoke-haproxy $(IN_ITS_VENV)

demo: $(VENV)/demo.installed
	$(BIN)/python -m examples.demo

bench: $(VENV)/demo.installed $(VENV)/models.installed $(VENV)/compare.installed
	$(BIN)/python -m benchmarks $(ARGS)

compare: $(VENV)/demo.installed $(VENV)/compare.installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

soak: $(VENV)/test.installed
	$(BIN)/python -m benchmarks.soak $(ARGS)
