PYTHON ?= python3
BIN := .venv/bin

.PHONY: chat test gpu lint install

chat: install
	@$(BIN)/edgespec chat $(ARGS)

test: lint .venv/nginx
	$(BIN)/pytest tests/protocols --cov=edgespec_protocols --cov-branch --cov-fail-under=100 --cov-report=term:skip-covered
	$(BIN)/pytest --ignore=tests/protocols --numprocesses=2 --dist=worksteal

gpu: .venv/dev-installed
	$(BIN)/pytest tests/engines/test_fused.py tests/engines/test_picking.py tests/engines/test_torch.py
	$(BIN)/python -m edgespec_lab.passes

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: .venv/installed

# For the test of replicas behind a proxy, which is skipped where no nginx is to be had.
# Debian's package is only unpacked, so that no service starts.
.venv/nginx: | .venv/installed
	-command -v nginx || (cd .venv && apt-get download -qq nginx && dpkg -x nginx_*.deb nginx)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "edgespec needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@echo "Installing. The first time, this fetches torch and compiles llama.cpp, which takes some minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[plot,torch]'
	@touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
