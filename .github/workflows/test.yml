# The README's test command, on Linux and on Apple silicon. This workflow has never been run.
name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the tests run the last release against this commit
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ runner.os }}-${{ hashFiles('tests/test_real_model.py') }}
      - name: Add clang and an ARM toolchain, for the kernel's tests
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y clang qemu-user g++-aarch64-linux-gnu
      - run: make test
        env:
          # torch's CPU build, since the one for CUDA is gigabytes that no runner can use.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
