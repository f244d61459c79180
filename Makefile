PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --find-links .venv/wheels

# The light install leaves bytecode to be written at first use. Without it, every start is slow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat test gpu lint wheel install

chat: .venv/light-installed
	@$(BIN)/edgespec chat $(ARGS)

test: lint .venv/nginx
	$(BIN)/pytest tests/protocols --numprocesses=2 --dist=worksteal \
		--cov=edgespec_protocols --cov-branch --cov-fail-under=100 --cov-report=term:skip-covered
	$(BIN)/pytest --ignore=tests/protocols --numprocesses=2 --dist=worksteal
	$(MAKE) wheel

# The torch engine takes a card if there is one. Without one, these tests would pass on the CPU.
# `-k torch` takes all of its folder, DSpark included, and its cases of the suites for every engine.
gpu: .venv/dev-installed
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA card. To hear why, run: $(BIN)/edgespec doctor")'
	$(BIN)/pytest -k torch tests/engines/backends/torch tests/engines/states tests/engines/heads \
		tests/engines/test_engine.py tests/engines/test_families.py
	$(BIN)/python -m edgespec_lab.passes
	$(BIN)/python -m benchmarks.hybrid --gpu

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel: .venv/installed
	PYTHON=$(PYTHON) .ci/try-wheel .venv/wheels

install: .venv/installed

# For the test of replicas behind a proxy, which is skipped where no nginx is to be had.
# Debian's package is only unpacked, so that no service starts.
.venv/nginx: | .venv/installed
	-command -v nginx || (cd .venv && apt-get download -qq nginx && dpkg -x nginx_*.deb nginx)

# All that the default chat needs: every dependency but llama.cpp, which would have to be compiled.
.venv/light-installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "edgespec needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	@echo "Installing what the chat needs. For every engine, run: make install"
	$(PYTHON) -m venv .venv
	@mkdir -p .venv/wheels
	@$(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| grep -v '^llama-cpp-python' > .venv/light.txt
	$(INSTALL) --no-compile --requirement .venv/light.txt
	$(INSTALL) --quiet --no-deps --editable .
	@touch $@

# pip's cache would hand back a build for another CPU, or with other CMAKE_ARGS.
.venv/installed: .venv/light-installed
	@echo "Installing every engine. Compiling llama.cpp takes some minutes, and torch is gigabytes."
	CMAKE_ARGS="$(CMAKE_ARGS) -DCMAKE_PROJECT_INCLUDE='$(CURDIR)/engines/llama.cmake'" \
		$(BIN)/pip wheel --no-cache-dir --no-deps --constraint constraints.txt \
		--find-links .venv/wheels --wheel-dir .venv/wheels llama-cpp-python
	$(INSTALL) --editable '.[plot,torch]'
	$(INSTALL) --quiet --editable '.[mlx]' || echo "MLX has no build for this machine, and is left out."
	@touch $@

.venv/dev-installed: .venv/installed
	$(INSTALL) --quiet --editable '.[dev]'
	@touch $@
