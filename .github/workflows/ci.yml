name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # A new PyTorch can break an unchanged main.

permissions:
  contents: read

env:
  PIP_NO_CACHE_DIR: 1 # PyTorch for Linux takes several GB, and the disk is small.

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  versions:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        python: ["3.11", "3.12", "3.13", "3.14"]
        torch: ["torch==2.11.*", "torch"]
        include:
          - { os: ubuntu-latest, python: "3.14t", torch: "torch" }
          - { os: macos-latest, python: "3.11", torch: "torch==2.11.*" }
          - { os: macos-latest, python: "3.14", torch: "torch" }
    env:
      OMP_NUM_THREADS: 1
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "$TORCH" .
      - run: python tests/plain_install.py
      - run: python tests/corpus/check.py torch
      - run: python tests/corpus/check.py native
      - run: python tests/corpus/check.py native --grad
      - run: python tests/corpus/play.py auto flow tensors
      - run: pip install pytest pytest-timeout
      - run: pytest -q tests/capture/test_python_versions.py tests/jit
