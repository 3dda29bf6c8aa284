PYTHON ?= python3
VENV ?= .venv
PREFIX ?= $(HOME)/.local
# The tests mostly wait on other processes, so more workers than cores pay off.
JOBS ?= 4
# FLAGS=--both-modes runs each case with and without the daemon; by default half of the cases run in each mode.
PYTEST = $(VENV)/bin/python -m pytest -q -n $(JOBS) --dist worksteal $(FLAGS)
# Otherwise every worker of every suite compiles mcpc.py and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quick test interop conformance test-install test-sandbox test-catalogs test-windows
.PHONY: lint fmt coverage check build install dist bench clean

test: $(VENV)/.tests
	$(PYTEST)

quick: $(VENV)/.tests
	$(VENV)/bin/python -m pytest -q -n 2 -m quick

# The cache shortens each start of a Node server by a fifth.
interop conformance test-catalogs: export NODE_COMPILE_CACHE = $(CURDIR)/.interop/node-cache

interop: $(VENV)/.tests .interop/.ready
	$(PYTEST) tests/interop

conformance: $(VENV)/.tests .interop/.ready
	$(PYTEST) tests/conformance

test-install: $(VENV)/.tests .interop/tools/.ready
	$(PYTEST) tests/install

# Needs root, and Debian's bubblewrap, socat, ripgrep and iproute2. It runs in a network with loopback only.
test-sandbox: $(VENV)/.tests .interop/.ready .interop/sandbox/.ready
	unshare --net sh -c 'ip link set lo up && exec $(PYTEST) tests/sandbox'

# Needs root, and Debian's iproute2. It runs in a network with loopback only.
# One process, since the tests share one start of the servers.
test-catalogs: $(VENV)/.tests .interop/.ready .interop/catalogs/.node .interop/catalogs/python/.ready
	unshare --net sh -c 'ip link set lo up && exec $(VENV)/bin/python -m pytest -q tests/catalogs'

test-windows: .interop/.node
	PYTHON="$(PYTHON)" sh tests/windows/run.sh

bench: build .interop/.ready
	PYTHON="$(PYTHON)" sh tests/bench/run.sh $(PARTS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy --platform win32

fmt: $(VENV)/.lint
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .

coverage: $(VENV)/.tests .interop/.ready
	$(VENV)/bin/python tests/coverage/measure.py prepare build/coverage
	MCPC_UNDER_TEST="$(CURDIR)/build/coverage/mcpc.py" $(PYTEST) --both-modes --no-fork
	MCPC_UNDER_TEST="$(CURDIR)/build/coverage/mcpc.py" $(PYTEST) --no-fork tests/interop
	$(VENV)/bin/python tests/coverage/measure.py report build/coverage

check: lint test interop conformance test-install test-sandbox test-catalogs

build:
	$(PYTHON) mcpc.py _pack dist/mcpc --no-daemon

install:
	MCPC_PYTHON="$(PYTHON)" MCPC_INSTALL_DIR="$(PREFIX)/bin" sh install.sh

# `make dist BASE_URL=...` writes the release's URL into both installers. A BASE_URL in the environment is ignored.
# Neither make nor the shell expands the value, and the allowed characters need no escaping in sed or in single quotes.
BASE_URL =
unexport BASE_URL
dist: export RELEASE_URL := $(value BASE_URL)
dist:
	@case $$RELEASE_URL in \
		*[!]A-Za-z0-9._~:/@%+=,[-]*) false ;; \
		'' | http://[!/]* | https://[!/]*) ;; \
		*) false ;; \
	esac || { \
		printf "error: BASE_URL '%s' is not a valid base URL\nhint: %s\n" "$$RELEASE_URL" \
			'use an http:// or https:// URL with no query; percent-encode all but letters, digits and -._~:/@+=,[]' >&2; \
		exit 1; }
	rm -rf dist/release
	$(PYTHON) mcpc.py _pack dist/release/mcpc.pyz --portable --no-daemon
	cp mcpc.py install.sh install.ps1 dist/release/
	sed "s|^release_url=''|release_url='$$RELEASE_URL'|" install.sh > dist/release/install.sh
	sed "s|releaseUrl = ''|releaseUrl = '$$RELEASE_URL'|" install.ps1 > dist/release/install.ps1
	cd dist/release && { command -v sha256sum >/dev/null && sum=sha256sum || sum='shasum -a 256'; } \
		&& $$sum install.ps1 install.sh mcpc.py mcpc.pyz > SHA256SUMS

clean:
	rm -rf $(VENV) .interop .bench .windows dist build *.egg-info .mypy_cache .ruff_cache

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tests: tests/requirements.txt | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -qq -r $<
	touch $@

$(VENV)/.lint: tests/requirements-lint.txt | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install -qq -r $<
	touch $@

.interop/.ready: .interop/.node .interop/modern/.ready .interop/legacy/.ready
	touch $@

.interop/.node: tests/interop/package.json tests/interop/package-lock.json
	mkdir -p .interop
	cp $^ .interop/
	cd .interop && npm ci --no-audit --no-fund --loglevel=error
	touch $@

.interop/modern/.ready: tests/interop/requirements.txt
.interop/legacy/.ready: tests/interop/requirements-legacy.txt
.interop/modern/.ready .interop/legacy/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -qq --no-compile -r $^
	touch $@

.interop/tools/.ready: tests/install/tools.sh
	sh $<
	touch $@

.interop/sandbox/.ready: tests/sandbox/package.json tests/sandbox/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)/
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
	touch $@

.interop/catalogs/.node: tests/catalogs/package.json tests/catalogs/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)/
	cd $(@D) && npm ci --ignore-scripts --omit=optional --no-audit --no-fund --loglevel=error
	touch $@

.interop/catalogs/python/.ready: tests/catalogs/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -qq --no-compile -r $<
	touch $@
